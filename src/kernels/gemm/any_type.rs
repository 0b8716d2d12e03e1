//! Matrix multiplication of doubles and integers, on one tile that the compiler vectorizes for each type.

#![allow(unsafe_code, reason = "tasks write tiles of one output")]

use std::ops::Range;

use crate::kernels::scalar::Scalar;
use crate::machine;
use crate::pool::{self, SharedOutput};
use crate::simd::{self, Isa, Level};

const TILE_ROWS: usize = 6;
/// The rows that meet a panel while it is in the cache.
const BLOCK_ROWS: usize = 8 * TILE_ROWS;

/// How a stack of right sides is packed: each in panels of `width` columns, filled up with zeros.
/// `WIDE` and `NARROW` are the columns in 256 and 64 bytes.
#[derive(Clone, Copy, Debug)]
pub struct Panels<const WIDE: usize, const NARROW: usize> {
    level: Level,
    depth: usize,
    columns: usize,
    width: usize,
}

impl<const WIDE: usize, const NARROW: usize> Panels<WIDE, NARROW> {
    pub fn new(depth: usize, columns: usize) -> Self {
        let level = simd::level();
        let width = if level.lanes() == simd::MAX_LANES && columns > 2 * NARROW { WIDE } else { NARROW };
        Self { level, depth, columns, width }
    }

    /// The packed elements of one matrix.
    pub fn len(self) -> usize {
        self.columns.next_multiple_of(self.width) * self.depth
    }

    /// `right` holds whole matrices, as `[columns, depth]` if they are `transposed`.
    pub fn pack<T: Scalar>(self, right: &[T], transposed: bool, out: &mut [T]) {
        let (Self { depth, columns, width, .. }, panels) = (self, self.columns.div_ceil(self.width));
        pool::for_each_rows(out, depth * width, machine::grain((depth * width) as f32), |range, out| {
            for (index, panel) in range.zip(out.chunks_exact_mut(depth * width)) {
                let (matrix, first) = (&right[index / panels * depth * columns..], index % panels * width);
                for (row, line) in panel.chunks_exact_mut(width).enumerate() {
                    let (line, padding) = line.split_at_mut(width.min(columns - first));
                    if transposed {
                        let values = matrix[first * depth + row..].iter().step_by(depth);
                        line.iter_mut().zip(values).for_each(|(to, from)| *to = *from);
                    } else {
                        line.copy_from_slice(&matrix[row * columns + first..][..line.len()]);
                    }
                    padding.fill(T::default());
                }
            }
        });
    }

    /// Fills `out` with matrices of `rows`. For each, `operands` gives the first row of `left` and the right side.
    pub fn multiply<T: Scalar>(
        self,
        [left, packed]: [&[T]; 2],
        rows: usize,
        operands: &(dyn Fn(usize) -> [usize; 2] + Sync),
        out: &mut [T],
    ) {
        let Self { depth, columns, width, .. } = self;
        let (matrices, blocks, panels) =
            (out.len() / (rows * columns), rows.div_ceil(BLOCK_ROWS), columns.div_ceil(width));
        let (cost, out) = (machine::multiplying(2 * rows.clamp(4, BLOCK_ROWS) * depth * width), SharedOutput::new(out));
        pool::for_each_range(matrices * blocks * panels, machine::grain(cost), |units| {
            for unit in units {
                let (matrix, start, column) =
                    (unit / panels / blocks, unit / panels % blocks * BLOCK_ROWS, unit % panels * width);
                let [first, right] = operands(matrix);
                let block = Block {
                    left: &left[first * depth..][..rows * depth],
                    panel: &packed[right * self.len() + column * depth..][..depth * width],
                    rows: start..rows.min(start + BLOCK_ROWS),
                    store: &|row, sums| {
                        let (at, len) = ((matrix * rows + row) * columns + column, width.min(columns - column));
                        // SAFETY: each unit has its own columns of its own rows.
                        unsafe { out.slice(at, len) }.copy_from_slice(&sums[..len]);
                    },
                };
                if width == WIDE { block.run::<WIDE>(self.level) } else { block.run::<NARROW>(self.level) }
            }
        });
    }
}

/// Some rows of a left side, and one panel.
struct Block<'a, T> {
    left: &'a [T],
    panel: &'a [T],
    rows: Range<usize>,
    store: &'a dyn Fn(usize, &[T]),
}

impl<T: Scalar> Block<'_, T> {
    fn run<const WIDTH: usize>(&self, level: Level) {
        let mut row = self.rows.start;
        while row < self.rows.end {
            row += match self.rows.end - row {
                1 | 2 => simd::dispatch!(level, |isa| self.tile::<_, 1, WIDTH>(isa, row)),
                _ => simd::dispatch!(level, |isa| self.tile::<_, TILE_ROWS, WIDTH>(isa, row)),
            };
        }
    }

    /// Gives `ROWS`. Past the end of the block, it repeats the last row and stores nothing.
    #[inline(always)]
    fn tile<I: Isa, const ROWS: usize, const WIDTH: usize>(&self, _: I, first: usize) -> usize {
        let panel = self.panel.as_chunks::<WIDTH>().0;
        let lines: [&[T]; ROWS] =
            std::array::from_fn(|row| &self.left[(first + row).min(self.rows.end - 1) * panel.len()..][..panel.len()]);
        let mut sums = [[T::default(); WIDTH]; ROWS];
        for (step, weights) in panel.iter().enumerate() {
            crate::kernels::lanes::unroll!(row in ROWS, {
                // For one row of integers, the compiler would otherwise vectorize along the depth, with gathers.
                let x = if ROWS == 1 { std::hint::black_box(lines[row][step]) } else { lines[row][step] };
                for (sum, &weight) in sums[row].iter_mut().zip(weights) {
                    *sum = sum.plus_product::<I>(x, weight);
                }
            });
        }
        // The copy keeps the sums out of memory until now.
        let finished = sums;
        (first..self.rows.end).zip(&finished).for_each(|(row, sums)| (self.store)(row, sums));
        ROWS
    }
}
