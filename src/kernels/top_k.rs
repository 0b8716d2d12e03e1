//! The best few values of each line, in order. A NaN is greater than every number, and the earlier of equals wins.
//!
//! Values become integer keys whose order is the wanted one. The least key of each of many groups gives a bound that
//! at least `k` keys meet and few others do, so only a handful is left to sort.

#![allow(unsafe_code, reason = "tasks write strided lines of two outputs")]

use std::ops::BitXor;

use bytemuck::Pod;

use super::scalar::Scalar;
use crate::machine;
use crate::pool::{self, SharedOutput};
use crate::simd::{self, Level};

/// Keys are screened in runs of this many, as one vector comparison.
const RUN: usize = 32;

/// A selection along the middle axis of `[outer, len, inner]`, with `len` below 2^32.
#[derive(Clone, Copy, Debug)]
pub struct Selection {
    pub len: usize,
    pub inner: usize,
    pub k: usize,
    pub greatest: bool,
}

/// The order of a value as an unsigned integer.
pub trait Key: Pod + Sync + Ord + BitXor<Output = Self> {
    const MAX: Self;
    /// A key above a position, so that entries sort by both.
    type Entry: Pod + Ord;
    fn entry(self, position: usize) -> Self::Entry;
    fn position(entry: Self::Entry) -> usize;
}

macro_rules! keys {
    ($($key:ty => $entry:ty),*) => {$(
        impl Key for $key {
            const MAX: Self = <$key>::MAX;
            type Entry = $entry;
            #[inline(always)]
            fn entry(self, position: usize) -> $entry {
                <$entry>::from(self) << 32 | position as $entry
            }
            #[inline(always)]
            fn position(entry: $entry) -> usize {
                entry as u32 as usize
            }
        }
    )*};
}
keys!(u32 => u64, u64 => u128);

impl Selection {
    pub fn run<T: Scalar<Key = K>, K: Key>(self, input: &[T], values: &mut [T], positions: &mut [i64]) {
        let (Self { len, inner, k, .. }, level, lines) = (self, simd::level(), values.len() / self.k);
        let (values, positions) = (SharedOutput::new(values), SharedOutput::new(positions));
        let flip = if self.greatest { K::MAX } else { K::zeroed() };
        pool::for_each_range(lines, machine::grain_of_bytes(16 * len + 1024 * k), |lines| {
            pool::with_scratch(len + len.div_ceil(2), |scratch: &mut [K::Entry]| {
                let (keys, best) = scratch.split_at_mut(len.div_ceil(2));
                let keys: &mut [K] = &mut bytemuck::cast_slice_mut(keys)[..len];
                for (outer, column) in lines.map(|line| (line / inner, line % inner)) {
                    let (line, fill) = (&input[outer * len * inner + column..], |(key, x): (&mut K, &T)| {
                        *key = x.ascending_key() ^ flip
                    });
                    if inner == 1 {
                        simd::dispatch!(level, |_isa| keys.iter_mut().zip(line).for_each(fill));
                    } else {
                        keys.iter_mut().zip(line.iter().step_by(inner)).for_each(fill);
                    }
                    sort_least(level, k, keys, best);
                    for (rank, position) in best[..k].iter().map(|&entry| K::position(entry)).enumerate() {
                        let at = (outer * k + rank) * inner + column;
                        // SAFETY: each line has its own elements.
                        unsafe {
                            (values.slice(at, 1)[0], positions.slice(at, 1)[0]) =
                                (line[position * inner], position as i64)
                        };
                    }
                }
            });
        });
    }
}

/// Starts `best` with the entries of the `k` least keys, in order.
fn sort_least<K: Key>(level: Level, k: usize, keys: &[K], best: &mut [K::Entry]) {
    let found = simd::dispatch!(level, |_isa| screen(k, keys, best));
    if found > 2 * k {
        best[..found].select_nth_unstable(k);
    }
    best[..if found > 2 * k { k } else { found }].sort_unstable();
}

/// Writes at least the `k` best entries, and returns their number.
#[inline(always)]
fn screen<K: Key>(k: usize, keys: &[K], best: &mut [K::Entry]) -> usize {
    let (groups, mut bound) = ((2 * k).next_multiple_of(RUN), K::MAX);
    if 2 * groups <= keys.len() {
        let least = &mut bytemuck::cast_slice_mut::<_, K>(best)[..groups];
        least.fill(K::MAX);
        for keys in keys.chunks_exact(groups) {
            for (least, keys) in least.as_chunks_mut::<RUN>().0.iter_mut().zip(keys.as_chunks::<RUN>().0) {
                *least = std::array::from_fn(|lane| least[lane].min(keys[lane]));
            }
        }
        bound = *least.select_nth_unstable(k - 1).1;
    }
    let (mut found, (runs, rest)) = (0, keys.as_chunks::<RUN>());
    for index in 0..=runs.len() {
        // Once `k` keys meet the bound, a later one that only equals it cannot win.
        let takes_ties = found < k;
        let passes = |key: K| (key < bound) | (takes_ties & (key == bound));
        let passing =
            |run: &[K]| run.iter().enumerate().fold(0u32, |bits, (lane, &key)| bits | u32::from(passes(key)) << lane);
        let mut bits = if index < runs.len() { passing(&runs[index]) } else { passing(rest) };
        while bits != 0 {
            let position = index * RUN + bits.trailing_zeros() as usize;
            best[found] = keys[position].entry(position);
            (found, bits) = (found + 1, bits & (bits - 1));
        }
    }
    found
}
