//! Reusable working memory for kernels.
//!
//! Buffers lie in one table rather than in thread-local storage, whose destructors would keep the library loaded
//! after `dlclose`. Each has a lock of its own, and a thread remembers which it used last, so that threads do not
//! contend and find their caches warm. A buffer serves only the session that it is charged to.

use std::cell::Cell;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytemuck::Pod;
use parking_lot::{Mutex, MutexGuard};

use crate::error::Result;
use crate::limits::idle::{self, Reclaim, Scope};
use crate::limits::memory::{self, Charge, SessionId};

const LINE_BYTES: usize = 64;
const BUFFER_COUNT: usize = 512;
/// Nesting depths for which a thread remembers its buffer.
const REMEMBERED: usize = 4;

#[repr(align(128))]
struct Entry(Mutex<Space>);

struct Space {
    bytes: Vec<u8>,
    charge: Charge,
}

impl Space {
    const EMPTY: Self = Self { bytes: Vec::new(), charge: Charge::NONE };

    fn new(len: usize) -> Result<Self> {
        static REGISTERED: OnceLock<Arc<AllBuffers>> = OnceLock::new();
        REGISTERED.get_or_init(|| {
            let all = Arc::new(AllBuffers);
            idle::register(&all);
            all
        });
        let (charge, mut bytes) = (Charge::new(len)?, Vec::new());
        memory::allocate(len, || bytes.try_reserve_exact(len).ok())?;
        bytes.resize(len, 0);
        Ok(Self { bytes, charge })
    }

    /// The place of `len` bytes that start on a cache line.
    #[inline]
    fn reserve(&mut self, len: usize) -> Result<Range<usize>> {
        let (needed, held) = (len.saturating_add(LINE_BYTES), self.bytes.len());
        if held < needed {
            *self = Self::EMPTY;
            // Some slack spares a decoder, whose needs grow with every token, a new buffer each time.
            *self = Self::new(needed.max(held + held / 4)).or_else(|_| Self::new(needed))?;
        }
        let start = self.bytes.as_ptr().addr().wrapping_neg() % LINE_BYTES;
        Ok(start..start + len)
    }
}

static BUFFERS: [Entry; BUFFER_COUNT] = [const { Entry(Mutex::new(Space::EMPTY)) }; BUFFER_COUNT];

struct AllBuffers;

impl Reclaim for AllBuffers {
    fn reclaim(&self, scope: Scope) {
        free_scratch(scope);
    }
}

/// The buffers that one thread used last, by nesting depth.
struct LastUsed {
    depth: Cell<usize>,
    indices: [Cell<usize>; REMEMBERED],
}

thread_local! {
    static LAST_USED: LastUsed =
        const { LastUsed { depth: Cell::new(0), indices: [const { Cell::new(0) }; REMEMBERED] } };
}

/// Lends `work` `len` elements that start on a cache line and hold arbitrary values. Calls may nest.
///
/// Abandons the run when the memory cannot be had.
#[inline]
pub fn with_scratch<T: Pod, R>(len: usize, work: impl FnOnce(&mut [T]) -> R) -> R {
    let mut loan = Loan::take();
    work(bytemuck::cast_slice_mut(loan.bytes(len.saturating_mul(size_of::<T>()))))
}

/// Frees the buffers of `scope` that are not in use.
pub fn free_scratch(scope: Scope) {
    let unused = BUFFERS.iter().filter_map(|entry| entry.0.try_lock());
    unused.filter(|space| scope.includes(space.charge.session())).for_each(|mut space| *space = Space::EMPTY);
}

/// A buffer of the table, if it is free and no other session's, or may be taken from that.
#[inline]
fn lock(index: usize, session: SessionId, may_evict: bool) -> Option<MutexGuard<'static, Space>> {
    let mut space = BUFFERS[index].0.try_lock()?;
    if !space.bytes.is_empty() && space.charge.session() != session {
        *space = may_evict.then_some(Space::EMPTY)?;
    }
    Some(space)
}

/// Working memory that a value holds during one kernel's call. The next such value gets it without page faults.
pub struct HeldScratch {
    kept: Option<MutexGuard<'static, Space>>,
    spare: Space,
    place: Range<usize>,
}

impl HeldScratch {
    /// Its `len` bytes hold arbitrary values.
    pub fn new(len: usize) -> Result<Self> {
        // From the far end of the table, away from the buffers that threads keep warm.
        let session = SessionId::current();
        let (mut kept, mut spare) =
            ((0..BUFFER_COUNT).rev().find_map(|index| lock(index, session, false)), Space::EMPTY);
        let space = kept.as_deref_mut().unwrap_or(&mut spare);
        // A buffer cannot be reclaimed while it is held.
        if space.bytes.len() / 2 > len && memory::is_scarce() {
            *space = Space::EMPTY;
        }
        let place = space.reserve(len)?;
        Ok(Self { kept, spare, place })
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.kept.as_deref().unwrap_or(&self.spare).bytes[self.place.clone()]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.kept.as_deref_mut().unwrap_or(&mut self.spare).bytes[self.place.clone()]
    }
}

impl fmt::Debug for HeldScratch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HeldScratch({} bytes)", self.place.len())
    }
}

struct Loan {
    kept: Option<MutexGuard<'static, Space>>,
    /// Serves when every buffer of the table is in use.
    spare: Space,
}

impl Loan {
    fn take() -> Self {
        let session = SessionId::current();
        let kept = LAST_USED.with(|last_used| {
            let last = &last_used.indices[last_used.depth.replace(last_used.depth.get() + 1) % REMEMBERED];
            let lock = |index: usize, may_evict: bool| lock(index, session, may_evict).inspect(|_| last.set(index));
            let search = |may_evict| (0..BUFFER_COUNT).find_map(|index| lock(index, may_evict));
            lock(last.get(), false).or_else(|| search(false)).or_else(|| search(true))
        });
        Self { kept, spare: Space::EMPTY }
    }

    fn bytes(&mut self, len: usize) -> &mut [u8] {
        let space = self.kept.as_deref_mut().unwrap_or(&mut self.spare);
        let place = space.reserve(len).unwrap_or_else(|error| memory::abandon_run(error));
        &mut space.bytes[place]
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        LAST_USED.with(|last_used| last_used.depth.set(last_used.depth.get() - 1));
    }
}
