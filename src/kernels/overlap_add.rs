//! Adds overlapping pieces into planes, a row of the input at a time.

use super::scalar::Scalar;
use super::walk::Walk;
use crate::{machine, pool, simd};

/// `walk` gives the place of each of a plane's inputs among its `len` outputs.
pub fn overlap_add<T: Scalar>(mut walk: Walk<1>, len: usize, input: &[T], out: &mut [T]) {
    let (level, count, row) = (simd::level(), walk.positions(), walk.pop());
    let step = row.strides[0] as usize;
    pool::for_each_rows(out, len, machine::grain_of_bytes(4 * (count + len) * size_of::<T>()), |planes, out| {
        out.fill(T::default());
        if count == 0 {
            return;
        }
        let mut rows = input[planes.start * count..].chunks_exact(row.len);
        simd::dispatch!(level, |_isa| for plane in out.chunks_exact_mut(len) {
            walk.visit(0..count / row.len, |[first]| {
                add_row(rows.next().expect("the walk has the input's shape"), step, &mut plane[first as usize..]);
            });
        });
    });
}

#[inline(always)]
fn add_row<T: Scalar>(row: &[T], step: usize, sums: &mut [T]) {
    if step == 1 {
        sums[..row.len()].iter_mut().zip(row).for_each(|(sum, &x)| *sum = sum.plus(x));
    } else {
        row.iter().enumerate().for_each(|(at, &x)| sums[at * step] = sums[at * step].plus(x));
    }
}
