//! Means and variances over the positions of channels-last data, in one pass.
//!
//! A piece of rows is summed relative to its own first row, so a large mean does not cancel the variance away. The
//! pieces are merged in double precision.

use super::GRAIN_BYTES;
use crate::pool;
use crate::simd;

const PIECE_ROWS: usize = 128;

/// Statistics of `[batch, positions, channels]` over its positions and over groups of neighbouring channels.
#[derive(Clone, Copy, Debug)]
pub struct Moments {
    pub positions: usize,
    pub channels: usize,
    pub group_len: usize,
    pub epsilon: f32,
}

impl Moments {
    /// Writes the mean and `1 / sqrt(variance + epsilon)` of each channel's group, as `[batch, channels]`.
    pub fn run(self, input: &[f32], means: &mut [f32], factors: &mut [f32]) {
        let (Self { positions, channels, .. }, level) = (self, simd::level());
        let pieces = positions.div_ceil(PIECE_ROWS);
        let piece = |image: usize, index: usize| {
            let (first, rows) = (index * PIECE_ROWS, PIECE_ROWS.min(positions - index * PIECE_ROWS));
            &input[(image * positions + first) * channels..][..rows * channels]
        };
        pool::with_scratch(2 * means.len() * pieces, |sums: &mut [f32]| {
            pool::for_each_rows(sums, 2 * channels, GRAIN_BYTES.div_ceil(4 * PIECE_ROWS * channels), |range, sums| {
                for (index, sums) in range.zip(sums.chunks_exact_mut(2 * channels)) {
                    let (sums, squares) = sums.split_at_mut(channels);
                    simd::dispatch!(level, |_isa| sum_piece(piece(index / pieces, index % pieces), sums, squares));
                }
            });
            pool::with_scratch(2 * channels, |totals: &mut [f64]| {
                for (image, (means, factors)) in
                    means.chunks_mut(channels).zip(factors.chunks_mut(channels)).enumerate()
                {
                    totals.fill(0.0);
                    for (index, sums) in
                        sums[2 * image * pieces * channels..].chunks_exact(2 * channels).take(pieces).enumerate()
                    {
                        self.merge(piece(image, 0), piece(image, index), sums, totals);
                    }
                    self.finish(input.get(image * positions * channels..).unwrap_or_default(), totals, means, factors);
                }
            });
        });
    }

    /// Adds a piece's sums to `totals`, which are relative to the first row of `image`.
    fn merge(self, image: &[f32], piece: &[f32], sums: &[f32], totals: &mut [f64]) {
        let (rows, len) = ((piece.len() / self.channels) as f64, self.channels);
        let ((sums, squares), (total, total_squares)) = (sums.split_at(len), totals.split_at_mut(len));
        let (image, piece, squares, total_squares) =
            (&image[..len], &piece[..len], &squares[..len], &mut total_squares[..len]);
        for channel in 0..len {
            let (shift, sum) = (f64::from(piece[channel]) - f64::from(image[channel]), f64::from(sums[channel]));
            total[channel] += sum + rows * shift;
            total_squares[channel] += f64::from(squares[channel]) + shift * (2.0 * sum + rows * shift);
        }
    }

    fn finish(self, image: &[f32], totals: &[f64], means: &mut [f32], factors: &mut [f32]) {
        let per_position = 1.0 / self.positions as f64;
        let offset = |channel: usize| totals[channel] * per_position;
        let mean_of = |channel: usize| image.get(channel).map_or(0.0, |&first| f64::from(first)) + offset(channel);
        for group in (0..self.channels).step_by(self.group_len).map(|first| first..first + self.group_len) {
            let mean = group.clone().map(mean_of).sum::<f64>() / self.group_len as f64;
            let spread = |channel: usize| {
                totals[self.channels + channel] * per_position - offset(channel).powi(2)
                    + (mean_of(channel) - mean).powi(2)
            };
            let variance = (group.clone().map(spread).sum::<f64>() / self.group_len as f64).clamp(0.0, f64::INFINITY);
            means[group.clone()].fill(mean as f32);
            factors[group].fill((variance + f64::from(self.epsilon)).sqrt().recip() as f32);
        }
    }
}

/// Sums each column's distances from the first row, and their squares.
#[inline(always)]
fn sum_piece(piece: &[f32], sums: &mut [f32], squares: &mut [f32]) {
    sums.fill(0.0);
    squares.fill(0.0);
    let (first, rest) = piece.split_at(sums.len());
    for row in rest.chunks_exact(sums.len()) {
        for ((sum, square), (x, origin)) in sums.iter_mut().zip(&mut *squares).zip(row.iter().zip(first)) {
            let distance = x - origin;
            (*sum, *square) = (*sum + distance, *square + distance * distance);
        }
    }
}
