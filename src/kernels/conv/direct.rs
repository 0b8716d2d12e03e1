//! Convolution as one product per group: windows times filters.

#![allow(unsafe_code, reason = "blocks write different parts of one output")]

use std::ops::Range;

use super::Filters;
use super::windows::{SomeWindows, Windows};
use crate::error::Result;
use crate::kernels::Order;
use crate::kernels::gemm::{self, Extent, PackedMatrices, Unpacked, Usage};
use crate::kernels::product::{Destination, Matrix};
use crate::kernels::window::WindowAxis;
use crate::tensor::Tenure;
use crate::{pool, simd};

/// The tiles of pixels that go through every group in turn, so that their channels are fetched once.
const GROUPED_TILES: usize = 12;
/// The most chosen pixels in one product.
const CHOSEN_PIXELS: usize = 480;

/// One matrix for each group, whose depth runs over taps and then channels.
pub(super) struct Direct {
    pub filters: Filters,
    pub weights: PackedMatrices,
}

impl Direct {
    /// For panels that hold the weights as they are, which the methods that read weights need.
    pub const PLAIN: Usage = Usage { tenure: Tenure::Interim, ..Usage::once(Order::Fixed) };

    pub fn new(filters: &Filters, weights: &[u8], usage: Usage) -> Result<Self> {
        let (channels, columns) = (filters.inputs / filters.groups, filters.outputs / filters.groups);
        let (level, taps) = (simd::level(), filters.taps());
        Self::filled_by(filters, usage, &|group, range, panel| {
            let bytes = &weights[group * columns * channels * taps * size_of::<f32>()..];
            Unpacked::filters(bytes, columns, channels, taps).fill_panel(level, range, panel);
        })
    }

    pub fn filled_by(filters: &Filters, usage: Usage, fill: gemm::FillPanel<'_>) -> Result<Self> {
        let (depth, columns) = (filters.inputs / filters.groups * filters.taps(), filters.outputs / filters.groups);
        let packing = Extent { matrices: filters.groups, depth, columns, usage };
        Ok(Self { filters: *filters, weights: PackedMatrices::filled_by(packing, fill)? })
    }

    /// That of the forms which are made from these plain weights.
    pub fn derived_tenure(&self) -> Tenure {
        if self.weights.tenure() == Tenure::OneCall { Tenure::OneCall } else { Tenure::Lasting }
    }

    pub fn repacked(&self, usage: Usage) -> Result<Self> {
        Self::filled_by(&self.filters, usage, &|group, columns, panel| {
            panel.copy_from_slice(self.panel(group, columns.start).0)
        })
    }

    /// The weights from filter `first` of a group on, and the pitch from one tap's channel to the next.
    pub fn panel(&self, group: usize, first: usize) -> (&[f32], usize) {
        self.weights.panels(group).panel_at(first)
    }

    /// Copies a vector of filters as `[channels, taps, lanes]`.
    pub fn copy_kernels(&self, group: usize, first: usize, to: &mut [f32]) {
        let ((panel, pitch), taps) = (self.panel(group, first), self.filters.taps());
        let (channels, lanes) = (self.weights.depth() / taps, to.len() / self.weights.depth());
        for (channel, kernel) in to.chunks_exact_mut(taps * lanes).enumerate() {
            for (tap, to) in kernel.as_chunks_mut::<4>().0.chunks_exact_mut(lanes / 4).enumerate() {
                to.iter_mut()
                    .zip(panel[(tap * channels + channel) * pitch..].as_chunks().0)
                    .for_each(|(to, from)| *to = *from);
            }
        }
    }

    pub fn run(&self, axes: &[WindowAxis; 3], input: Matrix<'_>, mut out: Destination<'_>) {
        let (Filters { inputs, groups, .. }, [rows, _], columns) = (self.filters, out.size(), self.weights.columns());
        let (level, axes) = (simd::level(), *axes);
        let run_group = |group: usize, pixels: Range<usize>, out: Destination<'_>| {
            let (weights, taken) = (self.weights.panels(group), group * inputs / groups..(group + 1) * inputs / groups);
            Windows { level, axes, input, taken, first_pixel: pixels.start }.multiply(weights, out);
        };
        // A wide group is better split among threads by itself, since each then reads only part of its weights.
        if groups == 1 || columns > 2 * rows.min(64) {
            return (0..groups)
                .for_each(|at| run_group(at, 0..rows, out.part(0..rows, at * columns..(at + 1) * columns)));
        }
        let mut workload = self.weights.workload(rows).times(groups);
        workload.block_tiles = GROUPED_TILES / 3..=GROUPED_TILES;
        workload.run(|block| {
            for group in block.panels.clone() {
                // SAFETY: blocks do not overlap.
                let out = unsafe { out.shared_part(block.rows.clone(), group * columns..(group + 1) * columns) };
                run_group(group, block.rows.clone(), out);
            }
        });
    }

    /// Writes only the `chosen` pixels of the chosen groups, which are pairs of group and pixel in ascending order.
    pub fn run_some(
        &self,
        axes: &[WindowAxis; 3],
        input: Matrix<'_>,
        out: &mut Destination<'_>,
        chosen: &[(usize, usize)],
    ) {
        let (channels, columns) = (self.filters.inputs / self.filters.groups, self.weights.columns());
        let (level, axes) = (simd::level(), *axes);
        for chosen in chosen.chunk_by(|a, b| a.0 == b.0).flat_map(|group| group.chunks(CHOSEN_PIXELS)) {
            let group = chosen[0].0;
            let taken = group * channels..(group + 1) * channels;
            let all = Windows { level, axes, input, taken, first_pixel: 0 };
            pool::with_scratch(chosen.len() * columns, |results: &mut [f32]| {
                let (left, weights) = (SomeWindows { all, chosen }, self.weights.panels(group));
                gemm::multiply_gathered(&left, weights, Destination::plain(results, columns));
                for (sums, &(_, pixel)) in results.chunks_exact_mut(columns).zip(chosen) {
                    out.part(pixel..pixel + 1, group * columns..(group + 1) * columns).store_all(level, sums);
                }
            });
        }
    }
}
