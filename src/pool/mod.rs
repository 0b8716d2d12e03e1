//! The one fork-join pool of the process.
//!
//! [`for_each`] deals its tasks out in contiguous slices, the same slice to the same thread on every call, so
//! that data stays in that core's cache from one operator or run to the next. A thread that runs out steals from
//! the far end of the others' slices, so a worker that is asleep or descheduled delays nobody.
//!
//! Workers exist only while a [`ThreadPool`] handle does. A job takes its thread count from the current
//! [`RunContext`], and its tasks run under that context with one thread, so a nested job stays on its own thread.
//! Several jobs can have workers at once: [`sharing`] divides the cores among them.

#![allow(unsafe_code, reason = "tasks borrow from the caller's stack and write disjoint parts of one output")]

mod guests;
mod output;
mod scratch;
mod sharing;
mod sync;
mod team;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Once;

pub use guests::with_guests;
pub use output::{SharedOutput, for_each_chunk, for_each_rows};
pub use scratch::{HeldScratch, free_scratch, with_scratch};
use sharing::Pool;

use crate::limits::RunContext;
use crate::limits::idle::Scope;

/// The most threads that a handle can ask for.
pub const MAX_THREADS: usize = 1024;

/// Slices are cut finer than one per thread so that stealing can even out unequal progress.
const TASKS_PER_THREAD: usize = 4;

static POOL: Pool = Pool::new();

/// A handle to the process's pool. The workers start on first use and are joined when the last handle is dropped,
/// which must not happen inside a task.
#[derive(Debug)]
pub struct ThreadPool {
    threads: usize,
    cores: usize,
}

impl ThreadPool {
    /// A handle for runs of `threads` threads, the caller included. Zero means [`cores`].
    pub fn new(threads: usize) -> Self {
        extern "C" fn forget_threads() {
            // SAFETY: a forked child has only the thread that called `fork`, and no task calls it.
            unsafe { POOL.forget_threads() };
        }
        static FORK_HANDLER: Once = Once::new();
        FORK_HANDLER.call_once(|| crate::os::on_fork_in_child(forget_threads));
        let cores = cores();
        POOL.retain(cores);
        Self { threads: if threads == 0 { cores } else { threads }.min(MAX_THREADS), cores }
    }

    /// The number of threads that a lone run uses.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// How many runs keep the machine busy without any workers: one for each core, or for each thread if that is more.
    pub fn saturating_runs(&self) -> usize {
        self.cores.max(self.threads)
    }

    /// Runs `work` under the current context with this handle's thread count.
    #[cfg(test)]
    pub fn install<R>(&self, work: impl FnOnce() -> R) -> R {
        with_threads(self.threads, work)
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        if POOL.release() {
            free_scratch(Scope::Process);
        }
    }
}

/// The cores that affinity and the cgroup quota allow this process.
pub fn cores() -> usize {
    crate::os::cores()
}

/// Counts `run` among those that share the cores, so that their jobs leave room for its own. Jobs that are not counted
/// get a share too, and take none from the others.
pub fn count_run<R>(context: &RunContext<'_>, run: impl FnOnce(&RunContext<'_>) -> R) -> R {
    POOL.count_run(context, run)
}

/// How many threads to divide work for. It stays the same throughout a run, and is 1 inside a task.
#[inline]
pub fn threads() -> usize {
    RunContext::with_current(|context| context.threads)
}

/// Runs `work` without the workers.
#[cfg(test)]
pub fn alone<R>(work: impl FnOnce() -> R) -> R {
    with_threads(1, work)
}

#[cfg(test)]
fn with_threads<R>(threads: usize, work: impl FnOnce() -> R) -> R {
    RunContext::with_current(|context| context.with_threads(threads).enter(work))
}

/// Runs `task(0)` to `task(tasks - 1)`, each once, and returns when all are done. A panic in a task resumes here.
#[inline]
pub fn for_each(tasks: usize, task: impl Fn(usize) + Sync) {
    run(tasks, &task);
}

/// Covers `0..len` with ranges of at least `grain` items; fewer than two grains run inline as one range.
#[inline]
pub fn for_each_range(len: usize, grain: usize, task: impl Fn(Range<usize>) + Sync) {
    run_ranges(len, grain, &task);
}

/// Part `index` of `0..len` cut into `parts` ranges whose lengths differ by at most one.
#[inline]
pub fn split(len: usize, parts: usize, index: usize) -> Range<usize> {
    let (base, longer) = (len / parts, len % parts);
    let start = index * base + index.min(longer);
    start..start + base + usize::from(index < longer)
}

fn run_ranges(len: usize, grain: usize, task: &(dyn Fn(Range<usize>) + Sync)) {
    let threads = if len / 2 < grain { 1 } else { threads() };
    if threads == 1 {
        if len > 0 {
            task(0..len);
        }
        return;
    }
    let grains = len / grain.max(1);
    let parts = if grains < threads { grains } else { (grains / threads).min(TASKS_PER_THREAD) * threads };
    run(parts, &|part| task(split(len, parts, part)));
}

fn run(tasks: usize, task: &(dyn Fn(usize) + Sync)) {
    let share = |context: &RunContext<'_>| {
        context.threads > 1 && (guests::try_run(context, tasks, task) || POOL.try_run(context, tasks, task))
    };
    if !((2..=team::MAX_TASKS).contains(&tasks) && RunContext::with_current(share)) {
        (0..tasks).for_each(task);
    }
}
