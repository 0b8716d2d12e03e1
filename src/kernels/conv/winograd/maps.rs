//! The sums that the [guard](super::guard) keeps for each pixel of one block and group.

use std::ops::Range;

use super::reliance::Reliance;
use crate::kernels::lanes::{self, for_vectors};
use crate::kernels::product::Matrix;
use crate::simd::{Isa, MAX_LANES};

/// After this many outputs along a line, tiles and vectors start together again.
pub(super) const PERIOD: usize = 3 * MAX_LANES;
/// How far the inputs of a tile can lie before and after the first input of one of its windows.
pub(super) const REACH: [usize; 2] = [3, 5];
/// The most taps in a piece.
const MAX_TAPS: usize = 25;
/// A pixel that is not zero has at least this sum of squares, since smaller ones underflow.
const LEAST_SQUARES: f32 = 1e-30;

/// All rows are `stride` apart, and end in spare vectors.
pub(super) struct Maps<'a> {
    stride: usize,
    /// At each input of the current piece.
    sizes: &'a mut [f32],
    squares: &'a mut [f32],
    /// At each input, over all pieces.
    tile_squares: &'a mut [f32],
    /// At each output, over its window.
    window_sizes: &'a mut [f32],
    window_squares: &'a mut [f32],
    /// One row of `tile_squares`, amplified across the lines, between two vectors of zeros.
    line: &'a mut [f32],
}

fn stride(columns: usize) -> usize {
    columns.next_multiple_of(MAX_LANES) + MAX_LANES
}

impl<'a> Maps<'a> {
    /// The scratch space for blocks with up to so many rows and columns of inputs.
    pub fn len([rows, columns]: [usize; 2]) -> usize {
        (5 * rows + 1) * stride(columns) + MAX_LANES
    }

    pub fn new(scratch: &'a mut [f32], [rows, columns]: [usize; 2]) -> Self {
        let stride = stride(columns);
        let (line, maps) = scratch.split_at_mut(MAX_LANES + stride);
        let mut maps = maps.chunks_exact_mut(rows * stride);
        let [sizes, squares, tile_squares, window_sizes, window_squares] =
            [(); 5].map(|()| maps.next().expect("`len` has room for five maps"));
        Self { stride, sizes, squares, tile_squares, window_sizes, window_squares, line }
    }

    #[inline(always)]
    pub fn clear_row<I: Isa>(&mut self, isa: I, row: usize, columns: usize) {
        for at in (row * self.stride..row * self.stride + columns + REACH[1]).step_by(I::LANES) {
            isa.store(&mut self.sizes[at..], isa.zero());
            isa.store(&mut self.squares[at..], isa.zero());
        }
    }

    /// Fills some `columns` of a row of the current piece from as many pixels.
    #[inline(always)]
    pub fn sum_channels<I: Isa>(
        &mut self,
        isa: I,
        row: usize,
        columns: Range<usize>,
        pixels: Matrix<'_>,
        reliance: &Reliance,
    ) {
        let (last, step, channels) = (pixels.row(columns.len() - 1).as_ptr(), pixels.pitch(), pixels.size()[1]);
        let padded = channels.next_multiple_of(I::LANES);
        let (size_weights, square_weights) = (reliance.sizes[..padded].as_ptr(), reliance.squares[..padded].as_ptr());
        let within = row * self.stride + columns.start..row * self.stride + columns.end + 3;
        let (sizes, squares) = (&mut self.sizes[within.clone()], &mut self.squares[within]);
        let mut next = pixels.at(0, 0);
        for (to_sizes, to_squares) in sizes.as_chunks_mut().0.iter_mut().zip(squares.as_chunks_mut().0) {
            // The last pixel stands in for those past it.
            let mut pixels = [next; 4];
            for pixel in &mut pixels {
                (*pixel, next) = (next, if next == last { last } else { next.wrapping_add(step) });
            }
            let [mut sizes, mut squares] = [[isa.zero(); 4]; 2];
            // SAFETY: the weights and the last pixel have been checked, and no pixel lies past that.
            for_vectors!(I, channels, |at, count| unsafe {
                let weights = (isa.read(size_weights.add(at)), isa.read(square_weights.add(at)));
                for ((size, square), pixel) in sizes.iter_mut().zip(&mut squares).zip(pixels) {
                    let x = lanes::read(isa, pixel.add(at), count);
                    *size = isa.mul_add(isa.abs(x), weights.0, *size);
                    // Squaring first overflows for an enormous value, even in a channel without weights.
                    *square = isa.mul_add(isa.mul(x, x), weights.1, *square);
                }
            });
            (*to_sizes, *to_squares) = (isa.sum_lanes_of_four(sizes), isa.sum_lanes_of_four(squares));
        }
        sizes[columns.len()..].copy_from_slice(&[0.0; 3]);
        squares[columns.len()..].copy_from_slice(&[0.0; 3]);
    }

    /// Adds the sizes and squares of the current piece to the tiles' and the windows'.
    #[inline(always)]
    pub fn add_piece<I: Isa>(
        &mut self,
        isa: I,
        inputs: [usize; 2],
        outputs: [usize; 2],
        taps: &[[usize; 3]],
        reliance: &Reliance,
        is_first: bool,
    ) {
        for start in (0..inputs[0]).map(|row| row * self.stride) {
            for at in (start..start + inputs[1]).step_by(I::LANES) {
                let is_zero = isa.eq(isa.load(&self.sizes[at..]), isa.zero());
                let least = isa.select(is_zero, isa.zero(), isa.splat(LEAST_SQUARES));
                let before = if is_first { isa.zero() } else { isa.load(&self.tile_squares[at..]) };
                let squares = isa.add(before, isa.max(least, isa.load(&self.squares[at..])));
                isa.store(&mut self.tile_squares[at..], squares);
            }
        }
        let (mut terms, mut farthest) = ([(0, 0.0, 0.0); MAX_TAPS], 0);
        for (term, &[down, right, tap]) in terms[..taps.len()].iter_mut().zip(taps) {
            *term = (down * self.stride + right, reliance.taps[tap], reliance.taps[tap].powi(2));
            farthest = farthest.max(term.0);
        }
        for start in (0..outputs[0]).map(|row| row * self.stride) {
            for at in (start..start + outputs[1]).step_by(I::LANES) {
                let (mut size, mut square) = (isa.zero(), isa.zero());
                if !is_first {
                    (size, square) = (isa.load(&self.window_sizes[at..]), isa.load(&self.window_squares[at..]));
                }
                let read = at..at + farthest + I::LANES;
                let (sizes, squares) = (self.sizes[read.clone()].as_ptr(), self.squares[read].as_ptr());
                for &(offset, share, squared_share) in &terms[..taps.len()] {
                    // SAFETY: the slicing has checked the farthest tap.
                    unsafe {
                        size = isa.mul_add(isa.read(sizes.add(offset)), isa.splat(share), size);
                        square = isa.mul_add(isa.read(squares.add(offset)), isa.splat(squared_share), square);
                    }
                }
                isa.store(&mut self.window_sizes[at..], size);
                isa.store(&mut self.window_squares[at..], square);
            }
        }
    }

    /// Makes [`Self::variance`] ready for the outputs of `row`. Rows must come in order.
    #[inline(always)]
    pub fn amplify_across<I: Isa>(&mut self, isa: I, row: usize, columns: usize, amplification: &[Vec<f32>]) {
        if row == 0 {
            self.line.fill(0.0);
        }
        let within = row % amplification.len();
        for at in (0..columns).step_by(I::LANES) {
            let mut sum = isa.zero();
            for (input, &factor) in (row - within..).zip(&amplification[within]) {
                sum = isa.mul_add(isa.load(&self.tile_squares[input * self.stride + at..]), isa.splat(factor), sum);
            }
            isa.store(&mut self.line[MAX_LANES + at..], sum);
        }
    }

    /// For a vector of outputs, the square of the size of terms that their errors call for.
    #[inline(always)]
    pub fn variance<I: Isa, const N: usize>(&self, isa: I, at: usize, amplification: &[[f32; PERIOD]; N]) -> I::F32 {
        let (mut variance, line) = (isa.zero(), &self.line[MAX_LANES + at - REACH[0]..][..N - 1 + I::LANES]);
        for (distance, factors) in amplification.iter().enumerate() {
            variance = isa.mul_add(isa.load(&line[distance..]), isa.load(&factors[at % PERIOD..]), variance);
        }
        variance
    }

    /// For a vector of outputs, the size that their terms surely have. It may be negative.
    #[inline(always)]
    pub fn sure_size<I: Isa>(&self, isa: I, row: usize, at: usize, reliance: &Reliance) -> I::F32 {
        let at = row * self.stride + at;
        let norm = isa.sqrt(isa.load(&self.window_squares[at..]));
        isa.neg_mul_add(norm, isa.splat(reliance.absent), isa.load(&self.window_sizes[at..]))
    }
}
