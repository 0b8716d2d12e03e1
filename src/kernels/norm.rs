//! Layer and root-mean-square normalization of contiguous rows.

#![allow(unsafe_code, reason = "a second output is written alongside the first")]

use super::GRAIN_BYTES;
use super::fold::{Fold, Sum, SumOfSquares};
use super::lanes::{self, for_vectors};
use crate::pool::{self, SharedOutput};
use crate::simd::{self, Isa};

/// Long rows are summed in pieces of this length, so that rounding errors do not grow with them.
const PIECE: usize = 4096;

/// `(x - mean) / sqrt(variance + epsilon) * scale + bias` for each row.
#[derive(Clone, Copy, Debug)]
pub struct RowNorm<'a> {
    pub len: usize,
    pub epsilon: f32,
    /// Without it, the mean is taken as zero: root-mean-square normalization.
    pub centre: bool,
    pub scale: Option<&'a [f32]>,
    pub bias: Option<&'a [f32]>,
}

impl RowNorm<'_> {
    /// Normalizes `input`, plus `residual` if given. `sum` receives the values before normalization.
    pub fn run(&self, input: &[f32], residual: Option<&[f32]>, sum: Option<&mut [f32]>, out: &mut [f32]) {
        let (level, len, sum) = (simd::level(), self.len, sum.map(SharedOutput::new));
        pool::for_each_rows(out, len, GRAIN_BYTES.div_ceil(8 * (len + 64)), |rows, out| {
            simd::dispatch!(level, |isa| {
                for (row, out) in rows.zip(out.chunks_exact_mut(len)) {
                    // SAFETY: each row belongs to one task.
                    let sum = sum.as_ref().map(|sum| unsafe { sum.slice(row * len, len) });
                    self.row(isa, &input[row * len..][..len], residual.map(|all| &all[row * len..][..len]), sum, out);
                }
            });
        });
    }

    #[inline(always)]
    fn row<I: Isa>(&self, isa: I, input: &[f32], residual: Option<&[f32]>, sum: Option<&mut [f32]>, out: &mut [f32]) {
        if let Some(residual) = residual {
            out.iter_mut().zip(input.iter().zip(residual)).for_each(|(out, (a, b))| *out = a + b);
        }
        let values = if residual.is_some() { &*out } else { input };
        if let Some(sum) = sum {
            sum.copy_from_slice(values);
        }
        let (mean, factor) = mean_and_factor(isa, values, self.centre, self.epsilon);
        let (scale, bias) = (self.scale.map(|scale| &scale[..out.len()]), self.bias.map(|bias| &bias[..out.len()]));
        for_vectors!(I, out.len(), |at, count| {
            let x = lanes::load(isa, if residual.is_some() { out } else { input }, at, count);
            let mut x = isa.mul(isa.sub(x, isa.splat(mean)), isa.splat(factor));
            if let Some(scale) = scale {
                x = isa.mul(x, lanes::load(isa, scale, at, count));
            }
            if let Some(bias) = bias {
                x = isa.add(x, lanes::load(isa, bias, at, count));
            }
            lanes::store(isa, out, at, count, x);
        });
    }
}

/// The mean, or zero without `centre`, and `1 / sqrt(variance + epsilon)` about it. Taking the variance in a second
/// pass keeps it right when the mean is large.
#[inline(always)]
pub fn mean_and_factor<I: Isa>(isa: I, values: &[f32], centre: bool, epsilon: f32) -> (f32, f32) {
    let mean = if centre { average(isa, Sum, values) } else { 0.0 };
    (mean, 1.0 / (average(isa, SumOfSquares(mean), values) + epsilon).sqrt())
}

#[inline(always)]
fn average<I: Isa>(isa: I, fold: impl Fold, values: &[f32]) -> f32 {
    let mut total = 0.0;
    for piece in values.chunks(PIECE) {
        total += f64::from(fold.of_slice(isa, piece));
    }
    (total / values.len() as f64) as f32
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::testing::{Guarded, sweep};

    #[test]
    fn rows_match_a_plain_loop_even_far_from_zero() {
        sweep(40, |random| {
            let (rows, longest) = (random.size(1, 5), random.pick(&[20, 200, 5000]));
            let (len, offset) = (random.size(4, longest), random.pick(&[0.0, 100.0]));
            let input: Vec<f32> = random.floats(rows * len, 2.0).iter().map(|x| x + offset).collect();
            let [scale, bias, residual] =
                [len, len, rows * len].map(|len| random.flag().then(|| random.floats(len, 1.0)));
            let norm =
                RowNorm { len, epsilon: 1e-5, centre: random.flag(), scale: scale.as_deref(), bias: bias.as_deref() };
            let (mut out, mut sum) = (Guarded::new(input.len()), Guarded::new(input.len()));
            norm.run(&input, residual.as_deref(), Some(sum.slice()), out.slice());

            let or =
                |values: &Option<Vec<f32>>, at: usize, absent| values.as_ref().map_or(absent, |v| f64::from(v[at]));
            let sums: Vec<f64> = (0..input.len()).map(|at| f64::from(input[at]) + or(&residual, at, 0.0)).collect();
            let mut expected = Vec::new();
            for row in sums.chunks(len) {
                let mean = if norm.centre { row.iter().sum::<f64>() / len as f64 } else { 0.0 };
                let spread = (row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / len as f64 + 1e-5).sqrt();
                expected
                    .extend((0..len).map(|at| (row[at] - mean) / spread * or(&scale, at, 1.0) + or(&bias, at, 0.0)));
            }
            out.assert_close(expected, 5e-5, &(rows, len, offset));
            sum.assert_close(sums, 2e-7, &(rows, len, offset));
        });
    }
}
