//! The maximum pool of channels-last images, in any type. Float32 has the faster [`pooling`](super::pooling).

use super::scalar::Scalar;
use super::window::WindowAxis;
use crate::machine;
use crate::{pool, simd};

/// A window that lies wholly on padding gives the least value of the type.
pub fn max_pool<T: Scalar>(axes: &[WindowAxis; 3], channels: usize, input: &[T], out: &mut [T]) {
    let (&[deep, down, across], level) = (axes, simd::level());
    let (input_line, output_line) = (across.input * channels, across.output * channels);
    let grain = machine::grain_of_bytes(1 + size_of::<T>() * input_line * deep.kernel * down.kernel);
    pool::for_each_rows(out, output_line, grain, |lines, out| {
        pool::with_scratch(input_line, |columns: &mut [T]| {
            for (line, out) in lines.zip(out.chunks_exact_mut(output_line)) {
                let (plane, y) = (line / down.output, line % down.output);
                simd::dispatch!(level, |_isa| {
                    columns.fill(T::LEAST);
                    for z in deep.positions(plane % deep.output) {
                        for y in down.positions(y) {
                            let line = (plane / deep.output * deep.input + z) * down.input + y;
                            for (column, &value) in columns.iter_mut().zip(&input[line * input_line..]) {
                                *column = value.greater(*column);
                            }
                        }
                    }
                    for (x, out) in out.chunks_exact_mut(channels).enumerate() {
                        let done = pool_across::<T, 32>(columns, across, x, out, 0);
                        let done = pool_across::<T, 8>(columns, across, x, out, done);
                        pool_across::<T, 1>(columns, across, x, out, done);
                    }
                });
            }
        });
    });
}

/// Pools one pixel's channels from `first` on, `N` at a time, and gives the first that is left.
#[inline(always)]
fn pool_across<T: Scalar, const N: usize>(
    line: &[T],
    along: WindowAxis,
    x: usize,
    out: &mut [T],
    mut first: usize,
) -> usize {
    while first + N <= out.len() {
        let mut largest = [T::LEAST; N];
        for x in along.positions(x) {
            for (largest, &value) in largest.iter_mut().zip(&line[x * out.len() + first..][..N]) {
                *largest = value.greater(*largest);
            }
        }
        out[first..][..N].copy_from_slice(&largest);
        first += N;
    }
    first
}
