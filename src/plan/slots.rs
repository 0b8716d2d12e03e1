//! Chooses which buffers take turns in a slot.
//!
//! The largest buffers choose first, so that a small one never occupies a slot just when a large one needs it
//! (Pisarchyk and Lee, "Efficient Memory Management for Deep Neural Net Inference", 2020).

use std::cmp::Reverse;
use std::collections::BTreeMap;

/// A buffer considers only this many slots, which keeps planning linear.
const CANDIDATES: usize = 64;

/// A buffer's nominal size, and the first and last node that use it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lifetime {
    pub bytes: usize,
    pub first: usize,
    pub last: usize,
}

/// The last node of each of a slot's tenants, by its first.
#[derive(Default)]
struct Tenants(BTreeMap<usize, usize>);

impl Tenants {
    /// For how many nodes the slot has been free when `buffer` begins, unless it is taken before that ends.
    fn idle_before(&self, buffer: Lifetime) -> Option<usize> {
        match self.0.range(..=buffer.last).next_back() {
            Some((_, &last)) => (last < buffer.first).then(|| buffer.first - last),
            None => Some(usize::MAX),
        }
    }
}

/// The slot of each buffer, and the number of slots.
pub(super) fn assign(buffers: &[Lifetime]) -> (Vec<usize>, usize) {
    let mut order = Vec::from_iter(0..buffers.len());
    order.sort_by_key(|&index| Reverse(buffers[index].bytes));
    let (mut slots, mut chosen, mut previous) = (Vec::<Tenants>::new(), vec![0; buffers.len()], 0);
    for index in order {
        let (buffer, count) = (buffers[index], slots.len());
        // The previous choice and those around it. Of these, the one that was used last is likely still in cache.
        let start = previous + count - count.min(CANDIDATES / 2);
        let near = (start..start + count.min(CANDIDATES)).map(|slot| slot % count);
        let free = near.filter_map(|slot| Some((slots[slot].idle_before(buffer)?, slot))).min();
        let slot = free.map_or(count, |(_, slot)| slot);
        slots.resize_with(count.max(slot + 1), Tenants::default);
        slots[slot].0.insert(buffer.first, buffer.last);
        (chosen[index], previous) = (slot, slot);
    }
    (chosen, slots.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn total_bytes(buffers: &[Lifetime]) -> usize {
        let (chosen, count) = assign(buffers);
        let mut sizes = vec![0; count];
        for (index, own) in buffers.iter().enumerate() {
            sizes[chosen[index]] = own.bytes.max(sizes[chosen[index]]);
            let overlaps = |other: &usize| buffers[*other].first <= own.last && own.first <= buffers[*other].last;
            assert!((0..index).filter(overlaps).all(|other| chosen[other] != chosen[index]));
        }
        sizes.iter().sum()
    }

    #[test]
    fn the_large_buffers_of_a_chain_share_one_slot() {
        let sizes = [16, 2, 2, 16, 2, 16];
        let chain = Vec::from_iter((0..).zip(sizes).map(|(first, bytes)| Lifetime { bytes, first, last: first + 1 }));
        assert_eq!(total_bytes(&chain), 16 + 2 + 2);
    }

    #[test]
    fn a_second_crowd_of_buffers_takes_the_slots_of_the_first() {
        let crowds = (0..1000).map(|first| Lifetime { bytes: 1, first, last: first / 500 * 500 + 499 });
        assert!(total_bytes(&Vec::from_iter(crowds)) <= 500);
    }
}
