//! Aligned memory whose allocation can fail without ending the process.

use std::sync::Weak;

use bytemuck::Pod;
use memmap2::MmapMut;

use super::pages::{self, Joinable, Purpose};
use crate::error::Result;
use crate::limits::idle::IdlePool;
use crate::limits::memory::{self, Charge};
use crate::os::HUGE_PAGE;

const LINE: usize = 64;
/// From this size on, memory comes straight from the kernel: already zeroed, and returned when dropped.
const MAPPED_FROM: usize = 256 << 10;
/// What a tensor takes besides its elements, which decides when a loop keeps millions of scalars.
const OVERHEAD: usize = 256;

/// Zero-initialized bytes that start on a cache line. Large buffers ask for huge pages.
#[derive(Default)]
pub struct Buffer {
    memory: Backing,
    /// Bytes skipped to reach the alignment.
    start: usize,
    len: usize,
    /// The length that it was allocated with.
    capacity: usize,
    /// Where it goes when it is dropped.
    home: Weak<IdlePool<Self>>,
    _charge: Charge,
}

#[derive(Default)]
enum Backing {
    #[default]
    None,
    Heap(Vec<u8>),
    Mapped {
        _pages: Joinable,
        map: MmapMut,
    },
}

/// Gives empty buffers an aligned address.
#[repr(align(64))]
struct Nothing([u8; 0]);

impl Buffer {
    /// Allocates `len` zero bytes.
    pub(crate) fn zeroed(len: usize) -> Result<Self> {
        Self::zeroed_for(Purpose::Passing, len)
    }

    pub(crate) fn zeroed_for(purpose: Purpose, len: usize) -> Result<Self> {
        if len == 0 {
            return Ok(Self::default());
        }
        let _charge = Charge::new(len.saturating_add(OVERHEAD))?;
        if len < MAPPED_FROM {
            let mut heap = Vec::new();
            memory::allocate(len, || heap.try_reserve_exact(len + LINE).ok())?;
            heap.resize(len + LINE, 0);
            let start = heap.as_ptr().addr().wrapping_neg() % LINE;
            return Ok(Self { start, len, capacity: len, memory: Backing::Heap(heap), home: Weak::new(), _charge });
        }
        let alignment = if len >= HUGE_PAGE { HUGE_PAGE } else { LINE };
        let map = memory::allocate(len, || MmapMut::map_anon(len.checked_add(alignment)?).ok())?;
        let start = map.as_ptr().addr().wrapping_neg() % alignment;
        // Only whole huge pages are asked for, so that the tail costs no more memory than it holds.
        let prepare = || pages::prepare(map[start..].as_ptr(), len - len % HUGE_PAGE, purpose);
        let memory = Backing::Mapped { _pages: if len >= HUGE_PAGE { prepare() } else { Joinable::default() }, map };
        Ok(Self { start, len, capacity: len, memory, home: Weak::new(), _charge })
    }

    /// Allocates `count` zero elements of `T`.
    pub(crate) fn of<T: Pod>(count: usize) -> Result<Self> {
        Self::zeroed(count.saturating_mul(size_of::<T>()))
    }

    pub(crate) fn copy_of(bytes: &[u8]) -> Result<Self> {
        let mut buffer = Self::zeroed(bytes.len())?;
        buffer.bytes_mut().copy_from_slice(bytes);
        Ok(buffer)
    }

    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    /// Its first `len` bytes, which go back to `home` when they are dropped.
    pub(super) fn lent(mut self, len: usize, home: Weak<IdlePool<Self>>) -> Self {
        (self.len, self.home) = (len, home);
        self
    }

    /// The size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The contents.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match &self.memory {
            Backing::None => &Nothing([]).0,
            Backing::Heap(heap) => &heap[self.start..][..self.len],
            Backing::Mapped { map, .. } => &map[self.start..][..self.len],
        }
    }

    /// The contents, to write. Their address stays the same when the buffer is moved.
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.memory {
            Backing::None => &mut Box::leak(Box::new(Nothing([]))).0,
            Backing::Heap(heap) => &mut heap[self.start..][..self.len],
            Backing::Mapped { map, .. } => &mut map[self.start..][..self.len],
        }
    }

    /// The contents as elements of `T`, whose size must divide the length.
    #[inline]
    pub(crate) fn as_slice<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(self.bytes())
    }

    #[inline]
    pub(crate) fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self.bytes_mut())
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        if let Some(home) = std::mem::take(&mut self.home).upgrade() {
            home.put(std::mem::take(self));
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self.bytes()
    }
}

impl std::fmt::Debug for Buffer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Buffer({} bytes)", self.len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    #[test]
    fn every_size_is_aligned_and_zeroed() {
        for len in [0, 1, 100, MAPPED_FROM, HUGE_PAGE + 3] {
            let mut buffer = Buffer::zeroed(len).unwrap();
            assert_eq!(buffer.bytes().as_ptr().addr() % LINE, 0);
            assert_eq!(buffer.bytes_mut().as_ptr().addr() % LINE, 0);
            assert_eq!(buffer.bytes(), vec![0; len]);
        }
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        for len in [1 << 60, usize::MAX] {
            assert_eq!(Buffer::zeroed(len).unwrap_err().kind(), ErrorKind::NoSystemMemory);
        }
    }
}
