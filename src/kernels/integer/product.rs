//! Splits a product over threads, and each thread's part into tiles.
//!
//! A task takes a block of rows through a range of panels. It sums the whole depth at once: the weights of a tile are
//! few enough to stream from the second-level cache, and meanwhile the next panel is fetched from memory.

use std::ops::Range;

use super::engine::{STEP_BYTES, TILE_COLUMNS, TILE_ROWS, Tile};
use super::finish::{Block, Destination, Finish};
use super::panels::{Panel, Panels};
use crate::pool;
use crate::simd::{self, CACHE_LINE, Level};

/// The most rows in a task.
const BLOCK_ROWS: usize = if cfg!(test) { 18 } else { 216 };
/// The multiply-adds that are worth handing to another thread.
const GRAIN: usize = if cfg!(test) { 1 << 8 } else { 1 << 19 };
/// How much dearer a byte from another core is than one of the weights, which are fetched ahead.
const EXCHANGE_COST: usize = 4;
/// Below this many rows, reading the weights takes longer than multiplying by them.
const ROWS_TO_HIDE_READING: usize = 8;

/// The left side, in the form that the engine wants. All distances are in bytes.
pub(super) struct Left<'a> {
    pub bytes: &'a [u8],
    /// Rows start on a grid with these sizes and strides, outermost first.
    pub grid: [(usize, usize); 4],
    /// Where each run starts within a row.
    pub runs: &'a [usize],
    pub group_stride: usize,
}

impl Left<'_> {
    fn rows(&self) -> usize {
        self.grid.iter().map(|axis| axis.0).product()
    }

    fn locate(&self, first: usize, starts: &mut [usize]) {
        let (mut position, mut rest, mut start) = ([0; 4], first, 0);
        for (at, (size, stride)) in position.iter_mut().zip(self.grid).rev() {
            (*at, rest) = (rest % size, rest / size);
            start += *at * stride;
        }
        for out in starts {
            *out = start;
            for (at, &(size, stride)) in position.iter_mut().zip(&self.grid).rev() {
                if *at + 1 < size {
                    (*at, start) = (*at + 1, start + stride);
                    break;
                }
                (*at, start) = (0, start - *at * stride);
            }
        }
    }
}

/// What turns sums of stored values into sums of centered ones.
#[derive(Clone, Copy)]
pub(super) struct Centering<'a> {
    /// Writes what the sums of some columns start from.
    pub initial: &'a (dyn Fn(Range<usize>, &mut [i32]) + Sync),
    /// A column of ones, which sums rows, and the weights' zero points, unless those are all zero.
    pub asymmetry: Option<(&'a Panels, &'a [i32])>,
}

#[repr(align(64))]
struct Sums([i32; TILE_ROWS * TILE_COLUMNS]);

struct Product<'a> {
    level: Level,
    left: &'a Left<'a>,
    right: &'a Panels,
    centering: Centering<'a>,
    out: Destination<'a>,
}

pub(super) fn multiply(left: &Left<'_>, right: &Panels, centering: Centering<'_>, finish: &Finish<'_>, out: &mut [u8]) {
    let (rows, panels) = (left.rows(), right.list.len());
    if rows == 0 || panels == 0 {
        return;
    }
    let last_row: usize = left.grid.iter().map(|(size, stride)| (size - 1) * stride).sum();
    let last_run = left.runs.iter().max().unwrap_or(&0) + (right.extents.groups - 1) * left.group_stride;
    assert!(last_row + last_run + right.steps * STEP_BYTES <= left.bytes.len(), "the left side is too short");
    assert_eq!(left.runs.len(), right.extents.runs);

    let work = (rows.max(ROWS_TO_HIDE_READING)).saturating_mul(right.bytes().len());
    let threads = pool::threads().min(work / GRAIN).max(1);
    let tiles = rows.div_ceil(right.engine.rows);
    // Threads that split the rows each read all the weights. Those that split the columns each read all the rows, and
    // leave results in each other's caches.
    let exchanged = |parts: usize| left.bytes.len() * (parts - 1) + out.len() * usize::from(parts > 1);
    let traffic = |parts: usize| exchanged(parts) * EXCHANGE_COST + right.bytes().len() * (threads / parts);
    let longest = |parts: usize| panels.div_ceil(parts) * tiles.div_ceil(threads / parts);
    let divisors = || (1..=threads).filter(|parts| threads.is_multiple_of(*parts));
    let shortest = divisors().map(longest).min().unwrap_or(0);
    let even_enough = divisors().filter(|&parts| longest(parts) <= shortest + shortest / 8);
    let column_parts = even_enough.min_by_key(|&parts| traffic(parts)).unwrap_or(1);
    let row_bytes = left.bytes.len().div_ceil(rows).max(1);
    let block_rows = (simd::caches().l2 / 2 / row_bytes).clamp(BLOCK_ROWS / 6, BLOCK_ROWS);
    let blocks = rows.div_ceil(block_rows).next_multiple_of(threads / column_parts);

    let out = Destination::new(finish, out, rows, right.columns());
    let product = Product { level: simd::level(), left, right, centering, out };
    let task = |task: usize| {
        product.run(pool::split(rows, blocks, task % blocks), pool::split(panels, column_parts, task / blocks));
    };
    if threads == 1 { (0..blocks).for_each(task) } else { pool::for_each(blocks * column_parts, task) }
}

impl Product<'_> {
    fn run(&self, rows: Range<usize>, panels: Range<usize>) {
        let (mut starts, mut row_sums) = ([0; BLOCK_ROWS], [0; BLOCK_ROWS]);
        let starts = &mut starts[..rows.len()];
        self.left.locate(rows.start, starts);
        let (mut sums, mut initial) = (Sums([0; _]), [0; TILE_COLUMNS]);
        let (tiles, mut summed_group) = (rows.len().div_ceil(self.right.engine.rows), None);
        if tiles == 0 {
            return;
        }
        // Rows are spread evenly, since a tile of one or two runs far below the peak.
        let (short, longer) = (rows.len() / tiles, rows.len() % tiles);
        let part = |tile: usize| tile * short + tile.min(longer)..(tile + 1) * short + longer.min(tile + 1);

        for panel in &self.right.list[panels] {
            if let Some((ones, _)) = self.centering.asymmetry
                && summed_group.replace(panel.group) != Some(panel.group)
            {
                for part in (0..tiles).map(part) {
                    self.sum(ones, &ones.list[0], panel.group, &starts[part.clone()], &[0; _], [0, 0], &mut sums);
                    part.zip(sums.0.chunks(TILE_COLUMNS)).for_each(|(row, sums)| row_sums[row] = sums[0]);
                }
            }
            (self.centering.initial)(panel.columns.clone(), &mut initial[..panel.columns.len()]);
            let ahead_stride = (panel.vectors * self.right.engine.vector_bytes()).div_ceil(tiles).min(CACHE_LINE);
            for tile in 0..tiles {
                let (part, fetched) = (part(tile), tile * ahead_stride * self.right.steps * self.left.runs.len());
                let ahead = [panel.bytes.end + fetched, ahead_stride];
                let rows = rows.start + part.start..rows.start + part.end;
                let block = Block { rows, columns: panel.columns.clone(), stride: TILE_COLUMNS };
                self.out.prefetch(&block);
                self.sum(self.right, panel, panel.group, &starts[part.clone()], &initial, ahead, &mut sums);
                if let Some((_, zero_points)) = self.centering.asymmetry {
                    let (row_sums, zero_points) = (&row_sums[part.clone()], &zero_points[panel.columns.clone()]);
                    simd::dispatch!(self.level, |_isa| subtract_products(&mut sums.0, row_sums, zero_points));
                }
                // SAFETY: tasks have different rows or different columns.
                unsafe { self.out.write(self.level, &block, &mut sums.0) };
            }
        }
    }

    #[inline]
    #[allow(clippy::too_many_arguments, reason = "they are the fields of a tile")]
    fn sum(
        &self,
        right: &Panels,
        panel: &Panel,
        group: usize,
        rows: &[usize],
        initial: &[i32; TILE_COLUMNS],
        [ahead, ahead_stride]: [usize; 2],
        sums: &mut Sums,
    ) {
        let tile = Tile {
            left: self.left.bytes[group * self.left.group_stride..].as_ptr(),
            rows,
            runs: self.left.runs,
            steps: right.steps,
            weights: right.bytes()[panel.bytes.clone()].as_ptr(),
            vectors: panel.vectors,
            ahead: right.bytes().as_ptr().wrapping_add(ahead),
            ahead_stride,
            initial,
            sums: sums.0.as_mut_ptr(),
        };
        // SAFETY: only detection makes engines, `multiply` has checked the left side, and the panel is this engine's.
        unsafe { (right.engine.sum)(&tile) };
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
