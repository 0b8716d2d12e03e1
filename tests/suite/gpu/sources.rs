//! What can be checked of a real GPU's kernels without one.

use std::sync::Arc;

use onnxifi::backend::Backend;
use onnxifi::backend::gpu::Gpu;
use onnxifi::backend::gpu::driver::{self, Allocation, DeviceInfo, Dialect, Driver, Function, Location, Queue};
use onnxifi::error::Result;
use onnxifi::options::{KernelChoice, Options};
use onnxifi::pool::Lease;
use onnxifi::tensor::DeviceMemory;

use super::{RANDOM_GRAPHS, cases, options};
use crate::sketch::{check_on, random_graph};

/// The test device, claiming to be a large GPU so that it gets the tiles of one. If it also claims a dialect that is
/// not its own, kernels are compiled by NVRTC and cannot be run.
struct Posing(Arc<dyn Driver>, DeviceInfo);

struct NeverLaunched;

impl Function for NeverLaunched {}

impl Posing {
    fn gpu(dialect: Option<Dialect>, options: Options) -> Gpu {
        let device = super::driver();
        let own = device.info().clone();
        let (dialect, local_memory_bytes) = (dialect.unwrap_or(own.dialect), own.local_memory_bytes.min(48 << 10));
        let info = DeviceInfo { dialect, is_gpu: true, compute_units: 132, local_memory_bytes, ..own };
        Gpu::new(Arc::new(Self(device, info)), &Options { gpu_kernels: KernelChoice::Generated, ..options })
    }

    fn can_run(&self) -> bool {
        self.0.info().dialect == self.1.dialect
    }
}

impl Driver for Posing {
    fn info(&self) -> &DeviceInfo {
        &self.1
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Allocation>> {
        self.0.allocate(bytes)
    }

    fn compile(&self, source: &str) -> Result<Vec<u8>> {
        if self.can_run() { self.0.compile(source) } else { driver::compile_cuda(source, 90) }
    }

    fn load(&self, binary: &[u8]) -> Result<Arc<dyn Function>> {
        if self.can_run() { self.0.load(binary) } else { Ok(Arc::new(NeverLaunched)) }
    }

    fn new_queue(&self) -> Result<Box<dyn Queue>> {
        self.0.new_queue()
    }

    fn locate(&self, memory: DeviceMemory, bytes: usize) -> Result<Location> {
        self.0.locate(memory, bytes)
    }
}

#[test]
fn kernels_with_the_tiles_of_a_large_gpu() {
    let gpu = Posing::gpu(None, options());
    for (name, graph) in cases::PRODUCTS.iter().chain(cases::ATTENTION).flat_map(|case| case().into_iter().take(1)) {
        check_on(&gpu, &graph, &[&[1, 5, 3], &[3, 19, 9]], &name);
    }
}

#[test]
fn every_kernel_compiles_for_hopper() {
    let (gpu, _workers) = (Posing::gpu(Some(Dialect::Cuda), options()), Lease::new(0));
    let listed = cases::ALL.iter().copied().flatten().flat_map(|case| case());
    for (name, graph) in listed.chain((0..RANDOM_GRAPHS).map(|seed| (format!("seed {seed}"), random_graph(seed)))) {
        gpu.compile(graph).unwrap_or_else(|error| panic!("{name}: {error}"));
    }
    for (options, _) in super::coarse_options() {
        Posing::gpu(Some(Dialect::Cuda), options).compile(cases::PRODUCTS[0]().remove(0).1).unwrap();
    }
}
