//! Winograd's minimal filtering (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2015).
//!
//! The image is cut into overlapping tiles. Tiles and filters are evaluated at a few points per axis, multiplied
//! point by point, which over all channels is one matrix product per point, and interpolated back. With 6 points, a
//! 3 x 3 filter gives 4 x 4 outputs for 36 multiplications in place of 144, but its weights grow fourfold.
//!
//! Rounding errors are a few times those of direct convolution and follow the largest value in the tile, and a
//! non-finite input spoils its whole tile.

#![allow(unsafe_code, reason = "transforms address tiles whose bounds are checked once per run")]

mod choice;
mod points;
mod tiles;

use std::ops::Range;

pub(super) use choice::{Variant, choose};
use tiles::Tiles;

use super::{ExpectedOutput, Filters};
use crate::error::Result;
use crate::kernels::gemm::{self, Addend, Epilogue, Matrix, PackedMatrices, Packing, TileShape, Unpacked, Usage};
use crate::kernels::slide::Slide;
use crate::pool::{self, SharedOutput};
use crate::simd::{self, Isa, MAX_LANES};
use crate::tensor::Buffer;

/// The multiply-adds that are worth handing to another thread.
const GRAIN: usize = 1 << 18;
/// The share of the second-level cache for a block of transformed tiles.
const BLOCK_PERCENT: usize = 45;
/// Limits on a block, in multiples of [`TileShape::rows`]. Each block reads all the weights, so a small one is worse
/// than one that overflows the cache.
const MIN_BLOCK_HEIGHT: usize = 3;
const MAX_BLOCK_HEIGHT: usize = 4;
/// The least that makes it worth a thread's while to read all the weights.
const MIN_THREAD_HEIGHT: usize = 2;

#[derive(Debug)]
pub(super) struct Winograd {
    variant: Variant,
    /// One matrix per point.
    weights: PackedMatrices,
}

impl Winograd {
    pub fn new(filters: &Filters<'_>, variant: Variant, expected: Option<ExpectedOutput>) -> Result<Self> {
        let (level, Filters { inputs, outputs, .. }) = (simd::level(), *filters);
        let depth = inputs * filters.taps();
        let mut by_tap = Buffer::of::<f32>(depth * outputs.next_multiple_of(level.lanes()))?;
        gemm::fill_panels(Unpacked::filters(filters.bytes, outputs, inputs, filters.taps()), by_tap.as_mut_slice());
        let [height, width] = variant.axes();
        let usage = Usage::Often(Some(variant.tiles(filters, expected)));
        let packing = Packing { matrices: variant.points(), depth: inputs, columns: outputs, usage };
        let weights = PackedMatrices::filled_by(packing, &|point, columns, panel| {
            let (along_height, along_width) =
                (height.filter_row(point / width.points), width.filter_row(point % width.points));
            let factors: Vec<f32> =
                along_height.iter().flat_map(|y| along_width.iter().map(move |x| (y * x) as f32)).collect();
            let taps = &by_tap.as_slice()[columns.start * depth..];
            simd::dispatch!(level, |isa| combine_taps(isa, taps, &factors, panel));
        })?;
        Ok(Self { variant, weights })
    }

    pub fn run(&self, slides: &[Slide; 3], input: &[f32], out: &mut [f32], epilogue: &Epilogue<'_>) {
        let (inputs, outputs) = (self.weights.depth(), self.weights.columns());
        let images = out.len() / (slides[1].output * slides[2].output * outputs);
        assert!(slides[0] == Slide::UNIT && input.len() == images * slides[1].input * slides[2].input * inputs);
        assert!(!matches!(epilogue.addend, Addend::Values(values) if values.len() < out.len()));
        assert!(epilogue.bias.is_none_or(|bias| bias.len() >= outputs));
        let tiles =
            Tiles::new(self.variant, [slides[1], slides[2]], input, inputs, SharedOutput::new(out), outputs, epilogue);
        let count = images * tiles.per_image();

        let (points, shape) = (self.variant.points(), TileShape::of(tiles.level));
        let tile_bytes = points * inputs.max(outputs) * size_of::<f32>();
        let room = simd::caches().l2 * BLOCK_PERCENT / 100;
        let block = (room / tile_bytes / shape.rows).clamp(MIN_BLOCK_HEIGHT, MAX_BLOCK_HEIGHT) * shape.rows;
        let threads = pool::threads().min(count.saturating_mul(points * inputs * outputs) / GRAIN).max(1);
        // With too few tiles to go round, threads split the output channels and each transforms all the tiles.
        let panels = outputs.div_ceil(shape.columns);
        let by_tiles = (count / (MIN_THREAD_HEIGHT * shape.rows)).max(threads.div_ceil(panels)).min(threads).min(count);
        let (blocks, parts) = (count.div_ceil(block).next_multiple_of(by_tiles), (threads / by_tiles).min(panels));
        let run_block = |task| {
            let part = pool::split(panels, parts, task / blocks);
            let channels = part.start * shape.columns..outputs.min(part.end * shape.columns);
            self.run_block(&tiles, pool::split(count, blocks, task % blocks), channels);
        };
        if threads == 1 { (0..blocks).for_each(run_block) } else { pool::for_each(blocks * parts, run_block) }
    }

    fn run_block(&self, tiles: &Tiles<'_>, range: Range<usize>, channels: Range<usize>) {
        let (points, rows) = (self.variant.points(), range.len());
        let [left_stride, out_stride] =
            [self.weights.depth(), channels.len()].map(|len| len.next_multiple_of(MAX_LANES));
        // Each point has a slot. An odd number of lines spreads the slots over the cache's sets.
        let slot_len = ((rows * left_stride.max(out_stride) / MAX_LANES) | 1) * MAX_LANES;
        pool::with_scratch((points + 1) * slot_len, |slots: &mut [f32]| {
            for (row, tile) in range.clone().enumerate() {
                // SAFETY: the tile exists, and has this row in each slot but the first.
                unsafe { tiles.evaluate(tile, slots.as_mut_ptr().add(slot_len + row * left_stride), slot_len) };
            }
            // Each product overwrites the operand of the one before.
            for point in 0..points {
                let (out, values) = slots[point * slot_len..].split_at_mut(slot_len);
                let (left, right) = (Matrix { values, rows, stride: left_stride }, self.weights.panels(point));
                gemm::multiply(left, right.part(channels.clone()), out, out_stride, &Epilogue::default());
            }
            for (row, tile) in range.enumerate() {
                // SAFETY: as above, and these channels of the tile belong to this task alone.
                unsafe { tiles.interpolate(tile, &channels, slots.as_ptr().add(row * out_stride), slot_len) };
            }
        });
    }
}

/// Sets `panel` to the sum of the equal parts of `taps`, each times its factor.
#[inline(always)]
fn combine_taps<I: Isa>(isa: I, taps: &[f32], factors: &[f32], panel: &mut [f32]) {
    let len = panel.len();
    for (index, to) in panel.chunks_exact_mut(I::LANES).enumerate() {
        let mut sum = isa.zero();
        for (tap, &factor) in factors.iter().enumerate() {
            sum = isa.mul_add(isa.load(&taps[tap * len + index * I::LANES..]), isa.splat(factor), sum);
        }
        isa.store(to, sum);
    }
}
