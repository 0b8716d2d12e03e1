//! Memory for packed weights.
//!
//! Weights are read once per run, so with small pages some of a product's time goes to translating addresses. Few
//! layers fill a huge page, so they are laid one after the other in shared regions of huge pages. That also puts
//! a layer's weights where the layer before it prefetches.

#![allow(unsafe_code, reason = "storages are disjoint parts of one mapping")]

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;

use super::pages::Joinable;
use super::{Buffer, Purpose};
use crate::error::Result;
use crate::limits::memory::Charge;
use crate::os::{self, HUGE_PAGE};
use crate::pool::HeldScratch;
use crate::simd::CACHE_LINE;

/// Address space only: pages take memory once they are written.
const REGION_LEN: usize = 256 << 20;
/// A region starts with small pages, so that a small model does not pay for clearing a huge one.
const SMALL_PAGED_LEN: usize = 1 << 20;
/// Smaller weights come from the heap.
const SHARED_FROM: usize = 32 << 10;

/// The region being filled, and its first unused byte. No byte is handed out twice.
static OPEN_REGION: Mutex<(Weak<Region>, usize)> = Mutex::new((Weak::new(), 0));

#[derive(Debug)]
struct Region {
    map: MmapRaw,
    /// The offset of the first huge page.
    origin: usize,
    /// How many storages have values in each huge page. They change only while [`OPEN_REGION`] is locked.
    users: [AtomicU32; REGION_LEN / HUGE_PAGE],
}

impl Region {
    fn new() -> Option<Self> {
        let map = MmapRaw::from(MmapOptions::new().len(REGION_LEN + HUGE_PAGE).no_reserve_swap().map_anon().ok()?);
        let origin = map.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        Some(Self { map, origin, users: [const { AtomicU32::new(0) }; _] })
    }

    fn address(&self, start: usize) -> *mut f32 {
        self.map.as_mut_ptr().wrapping_add(self.origin + start).cast()
    }
}

/// The huge pages under `len` values from byte `start` on.
fn pages(start: usize, len: usize) -> Range<usize> {
    start / HUGE_PAGE..(start + len * size_of::<f32>()).div_ceil(HUGE_PAGE)
}

/// How long packed weights live.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tenure {
    /// They serve many runs.
    Lasting,
    /// Other forms are made from them, after which they may be dropped.
    Interim,
    /// They are dropped before their kernel returns.
    OneCall,
}

/// Values that start on a cache line.
#[derive(Debug)]
pub struct WeightStorage(Memory);

#[derive(Debug)]
enum Memory {
    Own(Buffer),
    Scratch(HeldScratch),
    Shared { _pages: Joinable, region: Arc<Region>, start: usize, len: usize, _charge: Charge },
}

impl WeightStorage {
    pub fn zeroed(tenure: Tenure, len: usize) -> Result<Self> {
        let mut storage = Self::to_overwrite(tenure, len)?;
        // The other kinds are fresh from the system.
        if tenure == Tenure::OneCall {
            storage.values_mut().fill(0.0);
        }
        Ok(storage)
    }

    /// The values are arbitrary.
    pub fn to_overwrite(tenure: Tenure, len: usize) -> Result<Self> {
        match tenure {
            Tenure::Lasting => Self::lasting(len),
            Tenure::Interim => Buffer::of::<f32>(len).map(Memory::Own).map(Self),
            Tenure::OneCall => HeldScratch::new(len.saturating_mul(size_of::<f32>())).map(Memory::Scratch).map(Self),
        }
    }

    /// Zeroed values for many runs.
    pub fn lasting(len: usize) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<f32>());
        if !(SHARED_FROM..REGION_LEN / 8).contains(&bytes) {
            return Buffer::zeroed_for(Purpose::Lasting, bytes).map(|buffer| Self(Memory::Own(buffer)));
        }
        let mut open = OPEN_REGION.lock();
        let (region, start) = match open.0.upgrade() {
            Some(region) if open.1 + bytes <= REGION_LEN => (region, open.1),
            _ => match Region::new() {
                Some(region) => (Arc::new(region), HUGE_PAGE - SMALL_PAGED_LEN),
                // Under a limit on address space, the weights may still fit by themselves.
                None => return Self::zeroed(Tenure::Interim, len),
            },
        };
        let _charge = Charge::new(bytes)?;
        for users in &region.users[pages(start, len)] {
            users.fetch_add(1, Ordering::Relaxed);
        }
        *open = (Arc::downgrade(&region), start + bytes.next_multiple_of(CACHE_LINE));
        drop(open);
        // The huge pages that begin within these values are new.
        let [first, end] = [start, start + bytes].map(|at| at.next_multiple_of(HUGE_PAGE));
        let _pages = super::pages::prepare(region.address(first).cast(), end - first, Purpose::Lasting);
        Ok(Self(Memory::Shared { _pages, region, start, len, _charge }))
    }

    #[inline]
    pub fn values(&self) -> &[f32] {
        match &self.0 {
            Memory::Own(buffer) => buffer.as_slice(),
            Memory::Scratch(scratch) => bytemuck::cast_slice(scratch.bytes()),
            // SAFETY: this part of the region is mapped, aligned and ours alone.
            Memory::Shared { region, start, len, .. } => unsafe {
                std::slice::from_raw_parts(region.address(*start), *len)
            },
        }
    }

    pub fn values_mut(&mut self) -> &mut [f32] {
        match &mut self.0 {
            Memory::Own(buffer) => buffer.as_mut_slice(),
            Memory::Scratch(scratch) => bytemuck::cast_slice_mut(scratch.bytes_mut()),
            // SAFETY: as in `values`.
            Memory::Shared { region, start, len, .. } => unsafe {
                std::slice::from_raw_parts_mut(region.address(*start), *len)
            },
        }
    }
}

impl Drop for WeightStorage {
    /// Returns the pages that fall empty, since another model may keep the region alive.
    fn drop(&mut self) {
        let Memory::Shared { region, start, len, .. } = &self.0 else { return };
        let _open = OPEN_REGION.lock();
        for page in pages(*start, *len) {
            if region.users[page].fetch_sub(1, Ordering::Relaxed) == 1 {
                // SAFETY: nobody has values in this page, and the lock keeps anybody from getting some meanwhile.
                unsafe { os::release_pages(region.address(page * HUGE_PAGE).cast(), HUGE_PAGE) };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_survive_a_drop() {
        const LEN: usize = 1_100_001;
        let mut parts: Vec<WeightStorage> = (0..3).map(|_| WeightStorage::lasting(LEN).unwrap()).collect();
        for part in &mut parts {
            assert!(
                part.values().as_ptr().addr().is_multiple_of(CACHE_LINE) && part.values().iter().all(|&x| x == 0.0)
            );
            part.values_mut().fill(1.0);
        }
        parts.remove(1);
        assert!(parts.iter().all(|part| part.values().iter().all(|&x| x == 1.0)));
    }
}
