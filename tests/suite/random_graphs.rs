//! The optimized CPU run of random graphs against the unoptimized interpreter.

use onnxifi::options::DeviceKind;
use onnxifi::pool::Lease;

use crate::sketch::{check_on, open, random_graph};

/// `RANDOM_GRAPHS=100000 cargo test --release random_graphs` searches further.
#[test]
fn the_cpu_agrees_with_the_interpreter() {
    let count = std::env::var("RANDOM_GRAPHS").map_or(600, |count| count.parse().unwrap());
    let (cpu, _workers) = (open(DeviceKind::Cpu), Lease::new(2));
    for seed in 0..count {
        check_on(&*cpu, &random_graph(seed), &[&[2, 7, 5], &[1], &[0, 4, 6], &[3, 8, 9]], &format!("seed {seed}"));
    }
}
