//! The pool's protocol under every schedule with a few preemptions, and every reordering that loom models.
//!
//! Tasks count themselves in plain cells, so loom reports any task that is not ordered with the caller or with the
//! tasks of other jobs.

#[allow(dead_code, reason = "the rest of the pool uses more of it")]
#[path = "../../src/pool/crew.rs"]
mod crew;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering;

use crew::Crew;
use loom::cell::Cell;

/// Stands for `src/pool/sync.rs`.
mod sync {
    use std::sync::atomic::Ordering;
    use std::time::Duration;

    pub use loom::cell::Cell;
    pub use loom::sync::atomic::{AtomicU64, AtomicUsize, fence};

    pub mod thread {
        pub use loom::thread::{Builder, JoinHandle, park};

        pub fn sleep(_: std::time::Duration) {
            loom::thread::yield_now();
        }
    }

    /// Patience runs out after one look, so that every wait can end in sleep.
    pub fn spin_until(_: Duration, ready: impl Fn() -> bool) -> bool {
        let is_ready = ready();
        if is_ready {
            loom::thread::yield_now();
        }
        is_ready
    }

    /// Loom gives sequential consistency only to fences, so a store that asks for it gets one.
    #[derive(Default)]
    pub struct AtomicBool(loom::sync::atomic::AtomicBool);

    impl AtomicBool {
        pub fn new(value: bool) -> Self {
            Self(value.into())
        }

        pub fn store(&self, value: bool, order: Ordering) {
            self.0.store(value, order);
            if order == Ordering::SeqCst {
                fence(order);
            }
        }
    }

    impl std::ops::Deref for AtomicBool {
        type Target = loom::sync::atomic::AtomicBool;

        fn deref(&self) -> &Self::Target {
            &self.0
        }
    }

    pub struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }
}

struct Scope;

impl Scope {
    fn enter(_threads: usize) -> Self {
        Self
    }
}

fn split(len: usize, parts: usize, index: usize) -> Range<usize> {
    len * index / parts..len * (index + 1) / parts
}

struct Counts(Vec<Cell<usize>>);

// SAFETY: loom fails the test on any two accesses that are not ordered.
unsafe impl Sync for Counts {}

impl Counts {
    fn new(tasks: usize) -> Self {
        Self((0..tasks).map(|_| Cell::new(0)).collect())
    }

    fn add(&self, task: usize) {
        self.0[task].set(self.0[task].get() + 1);
    }

    fn all(&self) -> Vec<usize> {
        self.0.iter().map(Cell::get).collect()
    }
}

fn check(preemptions: usize, scenario: fn()) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(preemptions);
    model.check(scenario);
}

#[test]
fn each_task_of_two_jobs_runs_once_and_before_its_job_returns() {
    check(2, || {
        let (mut crew, counts) = (Crew::start(2), Counts::new(3));
        crew.run(2, 3, &|task| counts.add(task));
        assert_eq!(counts.all(), [1, 1, 1]);
        crew.run(2, 2, &|task| counts.add(2 - task));
        assert_eq!(counts.all(), [1, 2, 2]);
    });
}

#[test]
fn two_workers_and_the_caller_steal_from_each_other() {
    check(1, || {
        let (mut crew, counts) = (Crew::start(3), Counts::new(3));
        crew.run(3, 3, &|task| counts.add(task));
        assert_eq!(counts.all(), [1, 1, 1]);
    });
}

/// The caller would do a sleeping worker's tasks and hide a lost wake-up, so its first task waits for the worker's.
#[test]
fn a_parked_worker_is_woken() {
    check(3, || {
        let (mut crew, arrived) = (Crew::start(2), sync::AtomicBool::new(false));
        crew.run(2, 2, &|task| {
            while task == 0 && !arrived.load(Ordering::Acquire) {
                loom::thread::yield_now();
            }
            arrived.store(true, Ordering::Release);
        });
    });
}

#[test]
fn a_panic_reaches_its_own_caller_and_not_the_next() {
    check(1, || {
        let (mut crew, counts) = (Crew::start(2), Counts::new(2));
        let fail_second = |task| if task == 1 { resume_unwind(Box::new(7)) } else { counts.add(task) };
        let panic = catch_unwind(AssertUnwindSafe(|| crew.run(2, 2, &fail_second))).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&7));
        crew.run(2, 2, &|task| counts.add(task));
        assert_eq!(counts.all(), [2, 1]);
    });
}
