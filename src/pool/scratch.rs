//! Reusable working memory for kernels.
//!
//! Buffers sit on one shelf rather than in thread-local storage, whose destructors would keep the library loaded
//! after `dlclose`. A thread remembers which buffer it used last, so that it finds its cache warm.

use std::cell::Cell;

use bytemuck::Pod;
use parking_lot::Mutex;

const LINE_BYTES: usize = 64;
const SHELF_LEN: usize = 512;
/// Nesting depths for which a thread remembers its buffer.
const REMEMBERED: usize = 4;

#[repr(align(128))]
struct Buffer(Mutex<Vec<u8>>);

static SHELF: [Buffer; SHELF_LEN] = [const { Buffer(Mutex::new(Vec::new())) }; SHELF_LEN];

struct Habit {
    depth: Cell<usize>,
    places: [Cell<usize>; REMEMBERED],
}

thread_local! {
    static HABIT: Habit = const { Habit { depth: Cell::new(0), places: [const { Cell::new(0) }; REMEMBERED] } };
}

/// Lends `work` `len` elements that start on a cache line and hold arbitrary values. Calls may nest.
///
/// Panics, rather than aborting the process, when the memory cannot be had.
#[inline]
pub fn with_scratch<T: Pod, R>(len: usize, work: impl FnOnce(&mut [T]) -> R) -> R {
    let mut loan = Loan::take();
    work(bytemuck::cast_slice_mut(loan.bytes(len.saturating_mul(size_of::<T>()))))
}

/// Frees every buffer that is not in use.
pub(super) fn release_idle() {
    for mut buffer in SHELF.iter().filter_map(|buffer| buffer.0.try_lock()) {
        *buffer = Vec::new();
    }
}

struct Loan {
    shelved: Option<parking_lot::MutexGuard<'static, Vec<u8>>>,
    /// Serves when the whole shelf is lent out.
    spare: Vec<u8>,
}

impl Loan {
    fn take() -> Self {
        let shelved = HABIT.with(|habit| {
            let place = &habit.places[habit.depth.replace(habit.depth.get() + 1) % REMEMBERED];
            (0..SHELF_LEN).map(|step| (place.get() + step) % SHELF_LEN).find_map(|index| {
                let buffer = SHELF[index].0.try_lock()?;
                place.set(index);
                Some(buffer)
            })
        });
        Self { shelved, spare: Vec::new() }
    }

    fn bytes(&mut self, len: usize) -> &mut [u8] {
        let buffer = self.shelved.as_deref_mut().unwrap_or(&mut self.spare);
        let needed = len.saturating_add(LINE_BYTES);
        if buffer.len() < needed {
            // Some slack spares a decoder, whose needs grow with every token, a new buffer each time.
            let needed = needed.max(buffer.len() + buffer.len() / 4);
            *buffer = Vec::new();
            assert!(buffer.try_reserve_exact(needed).is_ok(), "out of memory for {len} bytes of scratch space");
            buffer.resize(needed, 0);
        }
        let start = buffer.as_ptr().addr().wrapping_neg() % LINE_BYTES;
        &mut buffer[start..start + len]
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        HABIT.with(|habit| habit.depth.set(habit.depth.get() - 1));
    }
}
