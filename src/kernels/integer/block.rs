//! Takes a block of rows through a range of panels.
//!
//! It sums the whole depth at once: the weights of a tile are few enough to stream from the second-level cache, and
//! meanwhile the next panel is fetched from memory.

use std::ops::Range;

use smallvec::SmallVec;

use super::panels::IntegerPanels;
use super::tile::{STEP_BYTES, TILE_COLUMNS};
use crate::kernels::product::{Block, Destination, IntegerDestination, Workload};
use crate::kernels::window::WindowAxis;
use crate::simd::{self, Level};
use crate::{machine, pool};

/// The most rows in a block.
const BLOCK_ROWS: usize = if cfg!(test) { 30 } else { 216 };
/// The tiles whose sums are stored together. One alone would mostly wait for its last, long chain of operations.
const STORED_TILES: usize = if cfg!(test) { 3 } else { 5 };

/// The left side, in the form that the microkernel wants. All distances are in bytes.
pub(super) struct ByteRows<'a> {
    pub bytes: &'a [u8],
    /// Rows start on a grid with these sizes and strides, outermost first.
    pub grid: [(usize, usize); 4],
    /// Where each run starts within a row.
    pub runs: &'a [usize],
    pub group_stride: usize,
    /// The window down the grid's third axis, if its padding is zeros that are worth skipping. Its taps share the runs
    /// equally.
    pub zero_padded: Option<WindowAxis>,
}

impl ByteRows<'_> {
    fn rows(&self) -> usize {
        self.grid.iter().map(|axis| axis.0).product()
    }

    /// Cuts `rows` into parts that need the same runs.
    fn parts(&self, rows: Range<usize>) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let (mut start, width) = (rows.start, self.grid[3].0);
        std::iter::from_fn(move || {
            let first = Some(std::mem::replace(&mut start, rows.end)).filter(|&first| first < rows.end)?;
            let Some(down) = self.zero_padded else { return Some((first..rows.end, 0..self.runs.len())) };
            let taps_at = |line: usize| down.taps(line % down.output);
            let (taps, per_tap) = (taps_at(first / width), self.runs.len() / down.kernel);
            let next = (first / width + 1..rows.end.div_ceil(width)).find(|&line| taps_at(line) != taps);
            start = next.map_or(rows.end, |line| line * width);
            Some((first..start, taps.start * per_tap..taps.end * per_tap))
        })
    }

    fn locate(&self, mut first: usize, mut starts: &mut [usize]) {
        // The innermost axes whose rows are evenly spaced make one line.
        let (mut width, mut step) = (1, 0);
        for (size, stride) in self.grid.into_iter().rev().filter(|axis| axis.0 > 1) {
            if width > 1 && stride != width * step {
                break;
            }
            (width, step) = (width * size, stride / width);
        }
        while !starts.is_empty() {
            let (mut rest, mut start) = (first, 0);
            for (size, stride) in self.grid.into_iter().rev() {
                (start, rest) = (start + rest % size * stride, rest / size);
            }
            let line = starts.split_off_mut(..starts.len().min(width - first % width)).unwrap_or_default();
            for out in &mut *line {
                (*out, start) = (start, start + step);
            }
            first += line.len();
        }
    }
}

/// What turns sums of stored values into sums of centered ones.
#[derive(Clone, Copy)]
pub(super) struct Centering<'a> {
    /// Writes what the sums of some columns start from.
    pub initial: &'a (dyn Fn(Range<usize>, &mut [i32]) + Sync),
    /// A column of ones, which sums rows, and the weights' zero points, unless those are all zero.
    pub asymmetry: Option<(&'a IntegerPanels, &'a [i32])>,
}

struct Multiplication<'a> {
    level: Level,
    left: &'a ByteRows<'a>,
    right: &'a IntegerPanels,
    centering: Centering<'a>,
    out: IntegerDestination<'a>,
}

pub(super) fn multiply(left: &ByteRows<'_>, right: &IntegerPanels, centering: Centering<'_>, out: Destination<'_>) {
    let (rows, kernel, extents) = (left.rows(), right.kernel, right.extents);
    assert_eq!((out.size(), left.runs.len()), ([rows, right.columns()], extents.runs));
    if rows == 0 || right.list.is_empty() {
        return;
    }
    let last_row: usize = left.grid.iter().map(|(size, stride)| (size - 1) * stride).sum();
    let last_run = left.runs.iter().max().unwrap_or(&0) + (extents.groups - 1) * left.group_stride;
    assert!(last_row + last_run + right.steps * STEP_BYTES <= left.bytes.len(), "the left side is too short");

    // Windows overlap, so a row brings in only its share of the image.
    let (row_bytes, most_tiles) = (left.bytes.len().div_ceil(rows), BLOCK_ROWS / kernel.rows);
    let workload = Workload {
        panels: right.list.len(),
        preparing: machine::exchanging(row_bytes + right.columns()) / 2.0,
        row_bytes,
        block_tiles: most_tiles.div_ceil(6)..=most_tiles,
        ..Workload::of(kernel, rows, extents.runs * extents.run_len, extents.columns).times(extents.groups)
    };
    let job = Multiplication { level: simd::level(), left, right, centering, out: IntegerDestination::new(out) };
    workload.run(|block| pool::with_scratch(STORED_TILES * kernel.rows * TILE_COLUMNS, |sums| job.run(block, sums)));
}

impl Multiplication<'_> {
    fn run(&self, Block { rows, panels, own_rows, .. }: &Block, sums: &mut [i32]) {
        let (mut starts, mut row_sums) = ([0; BLOCK_ROWS], [0; BLOCK_ROWS]);
        let starts = &mut starts[..rows.len()];
        self.left.locate(rows.start, starts);
        let (kernel, mut initial, mut summed_group) = (self.right.kernel, [0; TILE_COLUMNS], None);
        // Results in floats are better stored a tile at a time, while the next tile is summed.
        let together = if self.out.is_folded() { STORED_TILES } else { 1 };
        assert!(together * kernel.rows * TILE_COLUMNS <= sums.len());
        let mut batches = SmallVec::<[_; 64]>::new();
        for (part, runs) in self.left.parts(rows.clone()) {
            let tiles = part.len().div_ceil(kernel.rows);
            let start_of =
                |tile: usize| part.start - rows.start + pool::split(part.len(), tiles, tile.min(tiles)).start;
            batches.extend(
                (0..tiles).step_by(together).map(|tile| (start_of(tile)..start_of(tile + together), runs.clone())),
            );
        }
        let fetching =
            batches.iter().map(|(rows, runs)| rows.len() * runs.len()).sum::<usize>() / self.left.runs.len().max(1);

        for panel in &self.right.list[panels.clone()] {
            let left = (&self.left.bytes[panel.group * self.left.group_stride..], self.left.runs);
            if let Some((ones, _)) = self.centering.asymmetry
                && summed_group.replace(panel.group) != Some(panel.group)
            {
                let mut tiles = ones.tiles(&ones.list[0], left, &[0; _], 0);
                for batch in batches.iter().map(|batch| batch.0.clone()) {
                    // SAFETY: `multiply` has checked the left side, and the assertion the sums.
                    unsafe { tiles.sum_rows(kernel, &starts[batch.clone()], sums.as_mut_ptr()) };
                    batch.zip(sums.chunks(TILE_COLUMNS)).for_each(|(row, sums)| row_sums[row] = sums[0]);
                }
            }
            (self.centering.initial)(panel.columns.clone(), &mut initial[..panel.columns.len()]);
            // The next layer's weights often follow the last panel. If nothing does, each request for them is slow.
            let fetches = panel.bytes.end < self.right.bytes().len() || own_rows.len() <= 2 * rows.len();
            let mut tiles = self.right.tiles(panel, left, &initial, if fetches { fetching } else { 0 });
            tiles.results = self.out.lines(rows.start, panel.columns.start);
            let (weights, run_bytes) = (tiles.weights, self.right.steps * panel.vectors * kernel.vector_bytes());
            for (batch, runs) in batches.iter().cloned() {
                let own = rows.start + batch.start..rows.start + batch.end;
                (tiles.weights, tiles.runs) = (weights.wrapping_add(runs.start * run_bytes), &self.left.runs[runs]);
                // SAFETY: these runs are some of those that `multiply` has checked, with their part of the panel.
                unsafe { tiles.sum_rows(kernel, &starts[batch.clone()], sums.as_mut_ptr()) };
                if let Some((_, zero_points)) = self.centering.asymmetry {
                    let (row_sums, zero_points) = (&row_sums[batch], &zero_points[panel.columns.clone()]);
                    simd::dispatch!(self.level, |_isa| subtract_products(sums, row_sums, zero_points));
                }
                // SAFETY: blocks do not overlap.
                unsafe { self.out.store(self.level, own, panel.columns.clone(), sums, TILE_COLUMNS) };
            }
        }
    }
}

#[inline(always)]
fn subtract_products(sums: &mut [i32], rows: &[i32], columns: &[i32]) {
    let mut padded = [0; TILE_COLUMNS];
    padded[..columns.len()].copy_from_slice(columns);
    for (sums, &row) in sums.as_chunks_mut::<TILE_COLUMNS>().0.iter_mut().zip(rows) {
        for (sum, column) in sums.iter_mut().zip(padded) {
            *sum = sum.wrapping_sub(row.wrapping_mul(column));
        }
    }
}
