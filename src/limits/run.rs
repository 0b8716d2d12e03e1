//! What one run may spend, and the way to end it early.
//!
//! Loops and allocations lie deep below a run's entry, so the [`Allowance`] belongs to the thread for the length of
//! the run, and whoever spends asks for it here. Outside a run, nothing is limited.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::RELEASE_GRACE;
use crate::error::Result;
use crate::options::Options;
use crate::{check, error};

thread_local! {
    /// It has no destructor, which would block `dlclose`. Each [`Allowance::scope`] leaves it as it found it.
    static CURRENT: ManuallyDrop<RefCell<Option<Arc<Allowance>>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

/// Ends the runs of one model, from any thread.
#[derive(Debug, Default)]
pub struct Brake {
    /// A run ends when this differs from what it was at the run's start.
    stops: AtomicU64,
    released_at: OnceLock<Instant>,
}

impl Brake {
    /// Ends the runs that are computing now.
    pub fn stop_runs(&self) {
        self.stops.fetch_add(1, Relaxed);
    }

    /// Leaves the loops of each run [`RELEASE_GRACE`] from now, or from its start if that is later.
    pub fn release(&self) {
        self.released_at.get_or_init(Instant::now);
    }
}

/// The limits of one run, and what all its threads have spent.
#[derive(Debug)]
pub struct Allowance {
    brake: Arc<Brake>,
    stops_at_start: u64,
    began: Instant,
    max_time: Duration,
    iterations: AtomicU64,
    max_iterations: u64,
    bytes: AtomicUsize,
    max_bytes: Option<usize>,
}

impl Allowance {
    pub fn new(options: &Options, brake: &Arc<Brake>) -> Arc<Self> {
        let limit = |option: u64| if option == 0 { u64::MAX } else { option };
        Arc::new(Self {
            brake: Arc::clone(brake),
            stops_at_start: brake.stops.load(Relaxed),
            began: Instant::now(),
            max_time: Duration::from_millis(limit(options.max_run_milliseconds)),
            iterations: AtomicU64::new(0),
            max_iterations: limit(options.max_loop_iterations),
            bytes: AtomicUsize::new(0),
            max_bytes: usize::try_from(options.max_run_memory.saturating_mul(1024)).ok().filter(|&bytes| bytes > 0),
        })
    }

    /// That of the run on this thread, for the other threads that it uses.
    pub fn current() -> Option<Arc<Self>> {
        CURRENT.with(|current| current.borrow().clone())
    }

    /// Has `work` spend from `allowance`.
    pub fn scope<T>(allowance: Option<Arc<Self>>, work: impl FnOnce() -> T) -> T {
        struct Restore(Option<Arc<Allowance>>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.with(|current| current.replace(self.0.take()));
            }
        }
        let _outer = Restore(CURRENT.with(|current| current.replace(allowance)));
        work()
    }

    /// The current one, if it limits memory.
    pub(super) fn for_memory() -> Option<Arc<Self>> {
        CURRENT.with(|current| current.borrow().as_ref().filter(|own| own.max_bytes.is_some()).cloned())
    }

    pub(super) fn take_bytes(&self, bytes: usize) -> Result<()> {
        let limit = self.max_bytes.unwrap_or(usize::MAX);
        let raised = |held: usize| held.checked_add(bytes).filter(|&total| total <= limit);
        self.bytes.fetch_update(Relaxed, Relaxed, raised).map(drop).map_err(|held| {
            error!(
                NoSystemMemory,
                "cannot allocate {bytes} bytes: the run holds {held}, and max_run_memory allows {limit}"
            )
        })
    }

    pub(super) fn return_bytes(&self, bytes: usize) {
        self.bytes.fetch_sub(bytes, Relaxed);
    }

    fn check_time(&self, now: Instant) -> Result<()> {
        check!(self.brake.stops.load(Relaxed) == self.stops_at_start, Stopped, "the run was stopped on request")?;
        let limit = self.max_time;
        check!(now - self.began <= limit, Stopped, "the run is past max_run_milliseconds, {}", limit.as_millis())
    }

    fn count_iteration(&self) -> Result<()> {
        let (done, limit, now) = (self.iterations.fetch_add(1, Relaxed), self.max_iterations, Instant::now());
        check!(done < limit, Stopped, "the run's loops are past max_loop_iterations, {limit}")?;
        let is_late =
            self.brake.released_at.get().is_some_and(|&released| now - released.max(self.began) > RELEASE_GRACE);
        check!(!is_late, Stopped, "the loop was still running {RELEASE_GRACE:?} after its graph was released")?;
        self.check_time(now)
    }
}

/// Fails if the run must end. It reads the clock, so it belongs after some microseconds of work.
pub fn checkpoint() -> Result<()> {
    CURRENT.with(|current| current.borrow().as_ref().map_or(Ok(()), |own| own.check_time(Instant::now())))
}

/// Fails unless the run may begin another iteration of a loop.
pub fn begin_iteration() -> Result<()> {
    CURRENT.with(|current| current.borrow().as_ref().map_or(Ok(()), |own| own.count_iteration()))
}
