//! Reusable working memory for kernels.
//!
//! Buffers sit on one shelf rather than in thread-local storage, whose destructors would keep the library loaded
//! after `dlclose`. A thread remembers which buffer it used last, so that it finds its cache warm.

use std::cell::Cell;

use bytemuck::Pod;
use parking_lot::Mutex;

use crate::error::Result;
use crate::limits::memory::{self, Charge};

const LINE_BYTES: usize = 64;
const SHELF_LEN: usize = 512;
/// Nesting depths for which a thread remembers its buffer.
const REMEMBERED: usize = 4;

#[repr(align(128))]
struct Buffer(Mutex<Space>);

struct Space {
    bytes: Vec<u8>,
    _charge: Charge,
}

impl Space {
    const EMPTY: Self = Self { bytes: Vec::new(), _charge: Charge::NONE };

    fn new(len: usize) -> Result<Self> {
        let (_charge, mut bytes) = (Charge::new(len)?, Vec::new());
        bytes.try_reserve_exact(len).map_err(|_| memory::refused(len))?;
        bytes.resize(len, 0);
        Ok(Self { bytes, _charge })
    }
}

static SHELF: [Buffer; SHELF_LEN] = [const { Buffer(Mutex::new(Space::EMPTY)) }; SHELF_LEN];

struct Habit {
    depth: Cell<usize>,
    places: [Cell<usize>; REMEMBERED],
}

thread_local! {
    static HABIT: Habit = const { Habit { depth: Cell::new(0), places: [const { Cell::new(0) }; REMEMBERED] } };
}

/// Lends `work` `len` elements that start on a cache line and hold arbitrary values. Calls may nest.
///
/// Abandons the run when the memory cannot be had.
#[inline]
pub fn with_scratch<T: Pod, R>(len: usize, work: impl FnOnce(&mut [T]) -> R) -> R {
    let mut loan = Loan::take();
    work(bytemuck::cast_slice_mut(loan.bytes(len.saturating_mul(size_of::<T>()))))
}

/// Frees every buffer that is not in use.
pub(super) fn release_idle() {
    for mut buffer in SHELF.iter().filter_map(|buffer| buffer.0.try_lock()) {
        *buffer = Space::EMPTY;
    }
}

struct Loan {
    shelved: Option<parking_lot::MutexGuard<'static, Space>>,
    /// Serves when the whole shelf is lent out.
    spare: Space,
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
        Self { shelved, spare: Space::EMPTY }
    }

    fn bytes(&mut self, len: usize) -> &mut [u8] {
        let space = self.shelved.as_deref_mut().unwrap_or(&mut self.spare);
        let (needed, held) = (len.saturating_add(LINE_BYTES), space.bytes.len());
        if held < needed {
            *space = Space::EMPTY;
            // Some slack spares a decoder, whose needs grow with every token, a new buffer each time.
            *space = Space::new(needed.max(held + held / 4)).unwrap_or_else(|error| memory::abandon_run(error));
        }
        let buffer = &mut space.bytes;
        let start = buffer.as_ptr().addr().wrapping_neg() % LINE_BYTES;
        &mut buffer[start..start + len]
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        HABIT.with(|habit| habit.depth.set(habit.depth.get() - 1));
    }
}
