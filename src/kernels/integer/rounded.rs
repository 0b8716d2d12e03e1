//! The product of floats by way of 16-bit integers, which needs no calibration.
//!
//! Each row of the left side and each column of the weights gets a scale that gives it a fixed Euclidean length. By
//! the Cauchy-Schwarz inequality no sum can then leave 32 bits. The error is relative to those lengths, so the size of
//! each row of weights is first moved to the left side: a huge feature with tiny weights does not drown the others.

use super::block::{self, ByteRows, Centering};
use super::nearest;
use super::panels::{Extents, IntegerPanels};
use super::tile::STEP_BYTES;
use crate::error::Result;
use crate::kernels::lanes::{for_vectors, load};
use crate::kernels::product::{Destination, Matrix, Microkernel, PostOp};
use crate::machine;
use crate::pool::{self, SharedOutput};
use crate::simd::{self, Isa};
use crate::tensor::Tenure;

/// Their product is below 2³¹, with room for what rounding adds to each.
const ROW_LENGTH: f64 = 32_000.0;
const COLUMN_LENGTH: f64 = 64_000.0;

/// Packed weights.
pub struct RoundedWeights {
    panels: IntegerPanels,
    /// What each column of the left side is multiplied by.
    balance: Vec<f32>,
    column_scales: Vec<f32>,
}

impl RoundedWeights {
    /// Longer rows would leave each value fewer than 8 bits.
    pub const MAX_DEPTH: usize = 1 << 14;

    /// Packs `[depth, columns]` floats at any alignment, or their transpose. `None` if one is not finite.
    pub fn new(
        kernel: &'static Microkernel,
        bytes: &[u8],
        [depth, columns]: [usize; 2],
        transposed: bool,
    ) -> Result<Option<Self>> {
        assert!((1..=Self::MAX_DEPTH).contains(&depth) && columns > 0);
        let weights = bytes.as_chunks().0;
        let norms = row_norms(weights, [depth, columns], transposed);
        let largest = norms.iter().copied().fold(f64::from(f32::MIN_POSITIVE), f64::max);
        if !norms.iter().all(|&norm| (norm as f32).is_finite()) {
            return Ok(None);
        }
        let balance: Vec<f32> = norms.iter().map(|norm| (norm / largest) as f32).collect();
        let inverse = |&factor: &f32| if factor > 0.0 { (f64::from(factor) * largest).recip() } else { 0.0 };
        let inverses: Vec<f64> = balance.iter().map(inverse).collect();
        let (level, extents) = (simd::level(), Extents { groups: 1, columns, runs: 1, run_len: depth });
        let (column_stride, depth_stride) = if transposed { (depth, 1) } else { (1, columns) };
        let (panels, column_scales) = IntegerPanels::new(kernel, extents, Tenure::Lasting, &|column, words, _| {
            pool::with_scratch(depth, |values: &mut [f32]| {
                let column = weights[column * column_stride..].iter().step_by(depth_stride);
                for ((value, &weight), inverse) in values.iter_mut().zip(column).zip(&inverses) {
                    *value = (f64::from(f32::from_ne_bytes(weight)) * inverse) as f32;
                }
                (simd::dispatch!(level, |isa| round_column(isa, values, words)) * largest) as f32
            })
        })?;
        Ok(Some(Self { panels, balance, column_scales }))
    }

    /// Applies `steps` to the product, in place of those of `out`, which has none. A row with a value that is not finite gives NaN throughout.
    pub fn run(&self, left: Matrix<'_>, steps: &[PostOp<'_>], out: Destination<'_>) {
        let (level, depth) = (simd::level(), self.balance.len());
        let (rows, pitch) = (left.size()[0], self.panels.steps * STEP_BYTES);
        pool::with_scratch(rows * pitch + rows * size_of::<f32>(), |scratch: &mut [u8]| {
            let (words, scales) = scratch.split_at_mut(rows * pitch);
            let scales: &mut [f32] = bytemuck::cast_slice_mut(scales);
            let shared_scales = SharedOutput::new(scales);
            pool::for_each_rows(words, pitch, machine::grain_of_bytes(4 * pitch), |rows, words| {
                // SAFETY: tasks have different rows.
                let scales = unsafe { shared_scales.slice(rows.start, rows.len()) };
                for ((row, words), scale) in rows.zip(words.chunks_exact_mut(pitch)).zip(scales) {
                    let (values, words) = (&left.row(row)[..depth], bytemuck::cast_slice_mut(words));
                    *scale = simd::dispatch!(level, |isa| round_row(isa, values, &self.balance, words));
                }
            });
            let mut all_steps = smallvec::SmallVec::<[PostOp<'_>; 6]>::new();
            all_steps.extend([PostOp::Scale(&self.column_scales), PostOp::ScaleRows(scales)]);
            all_steps.extend_from_slice(steps);
            let left = ByteRows {
                bytes: words,
                grid: [(1, 0), (1, 0), (1, 0), (rows, pitch)],
                runs: &[0],
                group_stride: 0,
                zero_padded: None,
            };
            let centering = Centering { initial: &|_, _| (), asymmetry: None };
            block::multiply(&left, &self.panels, centering, out.with_steps(&all_steps, 0));
        });
    }
}

/// The Euclidean length of the weights that each column of the left side meets.
fn row_norms(weights: &[[u8; 4]], [depth, columns]: [usize; 2], transposed: bool) -> Vec<f64> {
    let square = |weight: &[u8; 4]| f64::from(f32::from_ne_bytes(*weight)).powi(2);
    let mut norms = vec![0.0; depth];
    pool::for_each_rows(&mut norms, 1, machine::grain_of_bytes(columns).max(64), |rows, norms: &mut [f64]| {
        if transposed {
            for column in weights.chunks_exact(depth) {
                norms.iter_mut().zip(&column[rows.clone()]).for_each(|(norm, weight)| *norm += square(weight));
            }
        } else {
            for (norm, row) in norms.iter_mut().zip(weights[rows.start * columns..].chunks_exact(columns)) {
                let mut sums = [0.0; 8];
                row.chunks(8)
                    .for_each(|part| sums.iter_mut().zip(part).for_each(|(sum, weight)| *sum += square(weight)));
                *norm = sums.iter().sum();
            }
        }
        norms.iter_mut().for_each(|norm| *norm = norm.sqrt());
    });
    norms
}

/// Writes values of at most 1 as words, and gives their scale.
#[inline(always)]
fn round_column<I: Isa>(isa: I, values: &[f32], words: &mut [i16]) -> f64 {
    let (mut squares, mut largest) = (isa.zero(), isa.zero());
    for_vectors!(I, values.len(), |at, count| {
        let x = load(isa, values, at, count);
        (squares, largest) = (isa.mul_add(x, x, squares), isa.max(isa.abs(x), largest));
    });
    let length = precise_length(isa.sum_lanes(squares), values.iter().copied());
    let scale = (length / COLUMN_LENGTH).max(f64::from(isa.max_lanes(largest)) / ROW_LENGTH);
    let inverse = finite_inverse(scale);
    for (word, value) in words.iter_mut().zip(values) {
        *word = nearest(value * inverse) as i16;
    }
    scale
}

/// Writes `values * balance` as words, and gives their scale.
#[inline(always)]
fn round_row<I: Isa>(isa: I, values: &[f32], balance: &[f32], words: &mut [i16]) -> f32 {
    let mut squares = [isa.zero(); 4];
    for_vectors!(I, values.len(), |at, count| {
        let x = isa.mul(load(isa, values, at, count), load(isa, balance, at, count));
        // Taking turns hides the latency of the sums.
        squares = [squares[1], squares[2], squares[3], isa.mul_add(x, x, squares[0])];
    });
    let squares = isa.sum_lanes(isa.add(isa.add(squares[0], squares[1]), isa.add(squares[2], squares[3])));
    let scale = precise_length(squares, values.iter().zip(balance).map(|(x, factor)| x * factor)) / ROW_LENGTH;
    let inverse = finite_inverse(scale);
    for ((word, value), factor) in words.iter_mut().zip(values).zip(balance) {
        *word = nearest(value * factor * inverse) as i16;
    }
    if scale.is_finite() { scale as f32 } else { f32::NAN }
}

/// The root of `squares`, summed again in double precision if it may have overflowed or vanished.
#[inline(always)]
fn precise_length(squares: f32, values: impl Iterator<Item = f32>) -> f64 {
    if (1e-25..1e35).contains(&squares) { squares.into() } else { values.map(|x| f64::from(x).powi(2)).sum::<f64>() }
        .sqrt()
}

/// Zero for a scale so small that its values are flushed.
#[inline(always)]
fn finite_inverse(scale: f64) -> f32 {
    Some(scale.recip() as f32).filter(|inverse| inverse.is_finite()).unwrap_or(0.0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::testing::{Guarded, sweep};

    fn check(left: &[f32], weights: &[f32], [depth, columns]: [usize; 2], transposed: bool, unit: f64) {
        let weight =
            |k: usize, column: usize| weights[if transposed { column * depth + k } else { k * columns + column }];
        let sum = |at: usize| -> f64 {
            (0..depth).map(|k| f64::from(left[at / columns * depth + k]) * f64::from(weight(k, at % columns))).sum()
        };
        let (len, scales) = (left.len() / depth * columns, vec![unit.recip() as f32; columns]);
        for kernel in Microkernel::available(2) {
            let product = RoundedWeights::new(kernel, bytemuck::cast_slice(weights), [depth, columns], transposed);
            let mut out = Guarded::new(len);
            product.unwrap().unwrap().run(
                Matrix::new(left, len / columns, depth, depth),
                &[PostOp::Scale(&scales)],
                Destination::plain(out.slice(), columns),
            );
            out.assert_close((0..len).map(|at| sum(at) / unit), 1e-3, &(kernel.name, depth, columns));
        }
    }

    #[test]
    fn products_keep_three_digits_at_any_magnitude() {
        sweep(15, |random| {
            let (rows, depth, columns) = (random.size(1, 20), random.size(1, 50), random.size(1, 80));
            let (transposed, unit) = (random.flag(), random.pick(&[1.0, 1e-22, 1e22]));
            let (mut left, mut weights) = (random.floats(rows * depth, unit), random.floats(depth * columns, 1.0));
            // A row of zeros, and a huge feature with tiny weights.
            left[..depth].fill(0.0);
            left.iter_mut().step_by(depth).for_each(|x| *x *= 1e6);
            weights.iter_mut().step_by(if transposed { depth } else { 1 }).take(columns).for_each(|x| *x *= 1e-6);
            check(&left, &weights, [depth, columns], transposed, unit.into());
        });
    }

    #[test]
    fn parallel_rows_and_columns_do_not_overflow() {
        let depth = RoundedWeights::MAX_DEPTH;
        check(&vec![1.0; depth], &vec![-1.0; depth], [depth, 1], false, 1.0);
    }

    #[test]
    fn values_that_are_not_finite_are_never_hidden() {
        let pack = |weights: &[f32]| {
            RoundedWeights::new(Microkernel::fastest(2), bytemuck::cast_slice(weights), [2, 1], false)
        };
        assert!(pack(&[1.0, f32::INFINITY]).unwrap().is_none());
        let (mut out, left) = ([0.0; 3], Matrix::new(&[f32::NAN, 1.0, 1.0, f32::INFINITY, 1.0, 2.0], 3, 2, 2));
        pack(&[1.0, 1.0]).unwrap().unwrap().run(left, &[], Destination::plain(&mut out, 1));
        assert!(out[0].is_nan() && out[1].is_nan() && (out[2] - 3.0).abs() < 1e-3, "{out:?}");
    }
}
