//! Winograd's minimal filtering (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2015).
//!
//! The image is cut into overlapping tiles. Tiles and filters are evaluated at a few points per axis, multiplied
//! point by point, which over all channels is one matrix product per point, and interpolated back. With 6 points, a
//! 3 x 3 filter gives 4 x 4 outputs for 36 multiplications in place of 144, but its weights grow fourfold.
//!
//! Rounding errors are a few times those of direct convolution, and follow all the values in the tile. The [`guard`]
//! finds the outputs for which that is too much, and direct convolution computes those again.

#![allow(unsafe_code, reason = "transforms address tiles whose bounds are checked once per run")]

mod guard;
mod maps;
mod on_the_fly;
mod points;
mod reliance;
mod survey;
mod tiles;
mod tiling;
mod weights;

use std::ops::Range;
use std::sync::Arc;

use once_cell::sync::OnceCell;

use guard::AtRisk;
pub(super) use guard::Guard;
use on_the_fly::{Directly, OnTheFly};
pub(super) use reliance::Reliance;
use tiles::{ImageTiles, Slots};
pub(super) use tiling::Tiling;
#[cfg(test)]
pub(super) use tiling::Variant;

use super::Filters;
use super::direct::Direct;
use super::windows::{SomeWindows, Windows};
use crate::error::Result;
use crate::kernels::Order;
use crate::kernels::gemm::{self, GatherRows, PackedMatrices, Usage};
use crate::kernels::product::{Destination, Matrix, Microkernel, OutType, Workload};
use crate::kernels::window::WindowAxis;
use crate::machine::{self, OutputSize};
use crate::pool;
use crate::simd::{self, MAX_LANES};

/// The fewest and the most of the microkernel's tiles in a block. Each block reads all the weights, so a small one is
/// worse than one that overflows the cache.
const BLOCK_TILES: [usize; 2] = [3, 12];

pub(super) struct Winograd {
    tiling: Tiling,
    guard: Guard,
    weights: Spectra,
    filters: Filters,
    /// For the outputs at risk. Filters that are transformed on the fly can be given back, so with fixed sizes they
    /// get this second copy only once more than a few pixels need it.
    direct: OnceCell<Arc<Direct>>,
}

enum Spectra {
    Transformed(PackedMatrices),
    OnTheFly(OnTheFly),
}

impl Winograd {
    pub fn new(plain: &Arc<Direct>, tiling: Tiling, guard: Guard, size: Option<OutputSize>) -> Result<Self> {
        let (filters, tiles) = (plain.filters, size.map(|size| tiling.tiles(&plain.filters, size)));
        let weights = if tiling.is_on_the_fly {
            Spectra::OnTheFly(OnTheFly::new(plain)?)
        } else {
            let usage =
                Usage { tenure: plain.derived_tenure(), is_guarded: true, ..Usage::often(tiles, Order::Fastest) };
            Spectra::Transformed(weights::pack(plain, &tiling, usage)?)
        };
        let direct = if tiling.is_on_the_fly && size.is_some() { OnceCell::new() } else { plain.clone().into() };
        Ok(Self { tiling, guard, weights, filters, direct })
    }

    pub fn run(&self, axes: &[WindowAxis; 3], input: Matrix<'_>, mut out: Destination<'_>) -> Result<()> {
        let batch = out.size()[0] / axes.iter().map(|window| window.output).product::<usize>();
        let AtRisk::Some(at_risk) = self.guard.inspect(&self.tiling, axes, input, batch) else {
            log::trace!("Winograd leaves a whole convolution to the direct algorithm");
            return self.direct().map(|direct| direct.run(axes, input, out));
        };
        if !at_risk.is_empty() {
            log::trace!("Winograd leaves {} pixels of a convolution to the direct algorithm", at_risk.len());
        }
        match &self.weights {
            Spectra::OnTheFly(weights) if (1..=on_the_fly::FEW_PIXELS).contains(&at_risk.len()) => {
                self.run_also_directly(weights, axes, input, out, &at_risk);
            }
            _ if at_risk.is_empty() => self.run_unguarded(axes, input, &mut out),
            _ => {
                self.run_unguarded(axes, input, &mut out);
                self.direct()?.run_some(axes, input, &mut out, &at_risk);
            }
        }
        Ok(())
    }

    fn run_also_directly(
        &self,
        weights: &OnTheFly,
        axes: &[WindowAxis; 3],
        input: Matrix<'_>,
        mut out: Destination<'_>,
        chosen: &[(usize, usize)],
    ) {
        let (level, Filters { inputs, outputs, .. }) = (simd::level(), self.filters);
        let depth = inputs * self.filters.taps();
        let all = Windows { level, axes: *axes, input, taken: 0..inputs, first_pixel: 0 };
        let stride = depth + MAX_LANES;
        pool::with_scratch(chosen.len() * (stride + outputs), |scratch: &mut [f32]| {
            let (windows, results) = scratch.split_at_mut(chosen.len() * stride);
            SomeWindows { all, chosen }.gather(0..chosen.len(), 0..depth, windows, stride);
            let tiles = ImageTiles::new(&self.tiling, axes, input, &mut out);
            weights.run(&tiles, Some(&Directly::new(windows.chunks(stride).map(|window| &window[..depth]), results)));
            for (sums, &(_, pixel)) in results.chunks_exact_mut(outputs).zip(chosen) {
                out.part(pixel..pixel + 1, 0..outputs).store_all(level, sums);
            }
        });
    }

    pub fn run_unguarded(&self, axes: &[WindowAxis; 3], input: Matrix<'_>, out: &mut Destination<'_>) {
        let tiles = ImageTiles::new(&self.tiling, axes, input, out);
        match &self.weights {
            Spectra::Transformed(packed) => self.run_products(packed, &tiles),
            Spectra::OnTheFly(weights) => weights.run(&tiles, None),
        }
    }

    fn direct(&self) -> Result<&Arc<Direct>> {
        self.direct.get_or_try_init(|| match &self.weights {
            Spectra::OnTheFly(weights) => weights.to_direct(&self.filters).map(Arc::new),
            Spectra::Transformed(_) => unreachable!("transformed weights come with the direct algorithm"),
        })
    }

    fn run_products(&self, weights: &PackedMatrices, tiles: &ImageTiles<'_>) {
        let (tiling, Filters { inputs, outputs, .. }, points) =
            (&self.tiling, self.filters, self.tiling.variant.points());
        // Threads that share tiles split the output channels: by products, or else by panels.
        let unit =
            if tiling.products == 1 { Microkernel::fastest(size_of::<f32>()).columns() } else { weights.columns() };
        let all = weights.workload(tiles.count).times(points * tiling.products);
        // The product at each point must be long enough to repay its start.
        let least = machine::grain(2.0 * all.row_cycles * all.tile_rows as f32 / all.panels as f32);
        let workload = Workload {
            panels: outputs.div_ceil(unit),
            // Transforming a tile costs as much again as fetching it.
            preparing: 2.0 * all.preparing,
            row_bytes: points * (tiling.pieces.len() * inputs).max(outputs) * size_of::<f32>(),
            block_tiles: least.clamp(BLOCK_TILES[0], BLOCK_TILES[1])..=BLOCK_TILES[1],
            ..all
        };
        workload.run(|block| {
            let channels = block.panels.start * unit..outputs.min(block.panels.end * unit);
            self.run_block(weights, tiles, block.rows.clone(), channels);
        });
    }

    fn run_block(&self, weights: &PackedMatrices, tiles: &ImageTiles<'_>, range: Range<usize>, channels: Range<usize>) {
        let (tiling, rows, depth, columns) = (&self.tiling, range.len(), weights.depth(), weights.columns());
        let products = channels.start / columns..channels.end.div_ceil(columns);
        let per_product = self.filters.inputs / tiling.products;
        let inputs = products.start * per_product..products.end * per_product;
        let spilled = inputs.len().next_multiple_of(tiles.level.lanes()) - inputs.len();
        let [left_stride, out_stride] =
            [products.len() * depth + spilled, channels.len()].map(|len| len.next_multiple_of(MAX_LANES));
        // Each point has a slot. An odd number of lines spreads the slots over the cache's sets.
        let slot_len = ((rows * left_stride.max(out_stride) / MAX_LANES) | 1) * MAX_LANES;
        pool::with_scratch((tiling.variant.points() + 1) * slot_len, |slots: &mut [f32]| {
            let operands = Slots { start: slots[slot_len..].as_mut_ptr(), row_stride: left_stride, slot_len };
            // SAFETY: the tiles exist, and each has a row in every slot but the first.
            unsafe { tiles.evaluate(range.clone(), inputs, operands) };
            // The products at a point overwrite the operands of the point before.
            for point in 0..tiling.variant.points() {
                let (out, values) = slots[point * slot_len..].split_at_mut(slot_len);
                for (index, product) in products.clone().enumerate() {
                    let left = Matrix::new(&values[index * depth..], rows, depth, left_stride);
                    let right = weights.panels(point * tiling.products + product);
                    let right = if tiling.products == 1 { right.part(channels.clone()) } else { right };
                    let size = [rows, channels.len() / products.len()];
                    gemm::multiply(
                        left,
                        right,
                        Destination::new(&mut out[index * columns..], size, out_stride, &[], OutType::Real),
                    );
                }
            }
            let results = Slots { start: slots.as_mut_ptr(), row_stride: out_stride, slot_len };
            // SAFETY: each tile has a row in every slot but the last, and blocks do not overlap.
            unsafe { tiles.interpolate(range, channels, results) };
        });
    }
}
