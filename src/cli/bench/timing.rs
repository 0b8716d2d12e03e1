//! Times runs from one or several callers.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use crate::error;
use crate::error::Result;
use crate::runtime::STACK_BYTES;
use crate::session::Session;
use crate::tensor::Input;

/// When to stop.
#[derive(Clone, Copy)]
pub enum Limit {
    Runs(usize),
    /// Each caller runs at least once.
    Time(Duration),
}

pub struct Timing {
    /// Sorted.
    latencies: Vec<Duration>,
    pub wall: Duration,
}

impl Timing {
    pub fn measure(session: &Session, inputs: &[Input<'_>], callers: usize, limit: Limit) -> Result<Self> {
        let (began, started) = (Instant::now(), AtomicUsize::new(0));
        let call = || -> Result<Vec<Duration>> {
            let mut latencies = Vec::new();
            while match limit {
                Limit::Runs(runs) => started.fetch_add(1, Ordering::Relaxed) < runs,
                Limit::Time(time) => latencies.is_empty() || began.elapsed() < time,
            } {
                let start = Instant::now();
                session.run_values(inputs)?;
                latencies.push(start.elapsed());
            }
            Ok(latencies)
        };
        let mut latencies = std::thread::scope(|scope| {
            let spawn = |_| std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, call);
            let others = (1..callers).map(spawn).collect::<Result<Vec<_>, _>>();
            let others =
                others.map_err(|cause| error!(NoSystemResources, "cannot start {callers} callers: {cause}"))?;
            let mut latencies = call()?;
            for other in others {
                latencies.extend(other.join().map_err(|_| error!(Internal, "a caller failed"))??);
            }
            Ok::<_, crate::Error>(latencies)
        })?;
        let wall = began.elapsed();
        latencies.sort_unstable();
        Ok(Self { latencies, wall })
    }

    pub fn runs(&self) -> usize {
        self.latencies.len()
    }

    /// Runs a second.
    pub fn rate(&self) -> f64 {
        self.runs() as f64 / self.wall.as_secs_f64()
    }

    /// The least latency that this fraction of the runs do not exceed.
    pub fn percentile(&self, fraction: f64) -> Duration {
        let rank = (fraction * self.runs() as f64).ceil() as usize;
        self.latencies.get(rank.saturating_sub(1)).copied().unwrap_or_default()
    }
}
