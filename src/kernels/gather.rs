//! Copies whole slices by index.

use bytemuck::Pod;

use super::GRAIN_BYTES;
use crate::pool;
use crate::simd::{self, CACHE_LINE};

/// How many slices ahead the loop asks for memory, and how much of each.
const LOOKAHEAD: usize = 8;
const PREFETCHED_BYTES: usize = 4 * CACHE_LINE;

/// Takes `[outer, len, slice_bytes]` to `[outer, indices, slice_bytes]`. Every index is below `len`.
pub fn gather(data: &[u8], len: usize, slice_bytes: usize, indices: &[usize], out: &mut [u8]) {
    pool::for_each_rows(out, slice_bytes, GRAIN_BYTES.div_ceil(slice_bytes + 32), |slices, mut out| {
        let (mut outer, mut first) = (slices.start / indices.len(), slices.start % indices.len());
        while !out.is_empty() {
            let part;
            (part, out) = out.split_at_mut(out.len().min((indices.len() - first) * slice_bytes));
            let (table, indices) = (&data[outer * len * slice_bytes..][..len * slice_bytes], &indices[first..]);
            match slice_bytes {
                1 => pick::<[u8; 1]>(table, indices, part),
                2 => pick::<[u8; 2]>(table, indices, part),
                4 => pick::<[u8; 4]>(table, indices, part),
                8 => pick::<[u8; 8]>(table, indices, part),
                _ => pick_slices(table, slice_bytes, indices, part),
            }
            (outer, first) = (outer + 1, 0);
        }
    });
}

fn pick<T: Pod>(table: &[u8], indices: &[usize], out: &mut [u8]) {
    let table: &[T] = bytemuck::cast_slice(table);
    bytemuck::cast_slice_mut(out).iter_mut().zip(indices).for_each(|(out, &index)| *out = table[index]);
}

fn pick_slices(table: &[u8], slice_bytes: usize, indices: &[usize], out: &mut [u8]) {
    for (at, out) in out.chunks_exact_mut(slice_bytes).enumerate() {
        if let Some(&later) = indices.get(at + LOOKAHEAD) {
            for offset in (0..slice_bytes.min(PREFETCHED_BYTES)).step_by(CACHE_LINE) {
                simd::prefetch(table.as_ptr().wrapping_add(later * slice_bytes + offset));
            }
        }
        out.copy_from_slice(&table[indices[at] * slice_bytes..][..slice_bytes]);
    }
}
