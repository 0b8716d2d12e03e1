//! What the runtime needs to know of its process: the machine's memory, thread numbers and whether it has forked.

#![allow(unsafe_code, reason = "calls into the C library")]

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Once, OnceLock};

/// The number of `fork`s between the process that loaded the library and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The machine's memory in bytes.
pub(super) fn physical_memory() -> u64 {
    // SAFETY: `sysconf` takes any key and touches no memory of ours.
    let [pages, page_size] = [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|key| unsafe { libc::sysconf(key) });
    u64::try_from(pages).map_or(u64::MAX, |pages| pages.saturating_mul(page_size as u64))
}

/// The kernel's number for the calling thread, as profilers show it.
pub(super) fn thread_id() -> u32 {
    // SAFETY: the call has no arguments and cannot fail.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 }
}

/// A value that owns threads. They do not survive `fork`, so a child leaks its parent's value and makes its own.
pub(super) struct PerProcess<T> {
    forks: u32,
    value: Option<T>,
    in_child: OnceLock<Box<Self>>,
}

impl<T> PerProcess<T> {
    pub fn new(value: T) -> Self {
        extern "C" fn count_fork() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| {
            // SAFETY: the handler only writes an atomic, which is allowed in the child of a threaded process.
            unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
        });
        Self { forks: FORKS.load(Ordering::Relaxed), value: Some(value), in_child: OnceLock::new() }
    }

    /// This process's value. The first call after a `fork` gets it from `make`.
    pub fn get(&self, make: &dyn Fn() -> T) -> &T {
        match &self.value {
            Some(value) if self.forks == FORKS.load(Ordering::Relaxed) => value,
            _ => self.in_child.get_or_init(|| Box::new(Self::new(make()))).get(make),
        }
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        if self.forks != FORKS.load(Ordering::Relaxed) {
            std::mem::forget(self.value.take());
        }
    }
}
