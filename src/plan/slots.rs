//! Chooses which free slot a value takes.

/// Only this many of the most recently freed slots are considered, which keeps planning linear.
const CANDIDATES: usize = 32;
/// A value leaves alone a slot this many times its size, which a large value will soon want.
const MAX_SLACK: usize = 16;

#[derive(Default)]
pub(super) struct SlotAllocator {
    /// The nominal size of each slot.
    bytes: Vec<usize>,
    /// Most recently freed last.
    free: Vec<usize>,
}

impl SlotAllocator {
    /// The most recently freed slot that fits, since it is likely still in cache; else the largest that is too
    /// small, grown; else a new one.
    pub fn take(&mut self, bytes: usize) -> usize {
        let candidates =
            || self.free.iter().enumerate().rev().take(CANDIDATES).map(|(at, &slot)| (at, self.bytes[slot]));
        let fitting = candidates().find(|&(_, size)| size >= bytes && size / MAX_SLACK <= bytes);
        let growable = || candidates().filter(|&(_, size)| size < bytes).max_by_key(|&(at, size)| (size, at));
        let Some((at, size)) = fitting.or_else(growable) else {
            self.bytes.push(bytes);
            return self.bytes.len() - 1;
        };
        let slot = self.free.remove(at);
        self.bytes[slot] = size.max(bytes);
        slot
    }

    pub fn give_back(&mut self, slot: usize) {
        self.free.push(slot);
    }

    pub fn count(&self) -> usize {
        self.bytes.len()
    }
}
