//! Which variant, if any, is expected to beat direct convolution.

use super::points::Algorithm;
use crate::kernels::conv::{ExpectedOutput, Filters};
use crate::kernels::gemm;
use crate::{pool, simd};

/// The outputs of a tile, and the kernel that it serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::kernels::conv) enum Variant {
    Square2Of3,
    Square4Of3,
    Square2Of5,
    Line4Of3,
    Line2Of5,
}

impl Variant {
    pub const ALL: [Self; 5] = [Self::Square2Of3, Self::Square4Of3, Self::Square2Of5, Self::Line4Of3, Self::Line2Of5];

    /// Along the height and the width.
    #[inline]
    pub(super) fn axes(self) -> [Algorithm; 2] {
        let sizes = match self {
            Self::Square2Of3 => [(4, 2); 2],
            Self::Square4Of3 => [(6, 4); 2],
            Self::Square2Of5 => [(6, 2); 2],
            Self::Line4Of3 => [(1, 1), (6, 4)],
            Self::Line2Of5 => [(1, 1), (6, 2)],
        };
        sizes.map(|(points, outputs)| Algorithm { points, outputs })
    }

    pub fn kernel(self) -> [usize; 3] {
        let [height, width] = self.axes();
        [1, height.kernel(), width.kernel()]
    }

    pub(super) fn points(self) -> usize {
        let [height, width] = self.axes();
        height.points * width.points
    }

    /// The tiles of a typical run.
    pub(super) fn tiles(self, filters: &Filters<'_>, expected: Option<ExpectedOutput>) -> usize {
        let ExpectedOutput { batch, size } = expected.unwrap_or_else(|| guess(filters));
        let along = |axis: usize| super::tiles::count(size[axis + 1], filters.dilations[axis + 1], self.axes()[axis]);
        batch.saturating_mul(along(0)).saturating_mul(along(1))
    }
}

/// Networks halve the side of their images as they double the channels.
fn guess(filters: &Filters<'_>) -> ExpectedOutput {
    let side = (4096 / filters.inputs.max(1)).clamp(8, 64);
    ExpectedOutput { batch: 1, size: if filters.kernel[1] == 1 { [1, 1, side * side] } else { [1, side, side] } }
}

/// The bytes of weights that arrive from memory in one cycle, for all cores together.
const BYTES_PER_CYCLE: f32 = 13.0;

pub(in crate::kernels::conv) fn choose(filters: &Filters<'_>, expected: Option<ExpectedOutput>) -> Option<Variant> {
    let Filters { inputs, outputs, .. } = *filters;
    if filters.groups != 1 || filters.strides != [1; 3] || inputs == 0 || outputs == 0 {
        return None;
    }
    let level = simd::level();
    let vectors = |channels: usize| channels.div_ceil(level.lanes()) as f32;
    // The cycles of `products` products of `rows` rows, with `moved` vectors gathered or transformed for each row.
    let cost = |products: usize, rows: usize, depth: usize, moved: f32| {
        let steps = depth as f32 * vectors(outputs) / 2.0 / gemm::paired_speedup(level, Some(rows), depth, outputs);
        let compute = products as f32 * rows.max(4) as f32 * (steps + moved) / pool::threads().min(4) as f32;
        let fetch = (products * depth * outputs * size_of::<f32>()) as f32 / BYTES_PER_CYCLE;
        compute.max(fetch) + 0.4 * compute.min(fetch)
    };
    let (depth, pixels) = (inputs * filters.taps(), expected.unwrap_or_else(|| guess(filters)).pixels());
    // Direct convolution is more accurate and smaller, so it wins a close call.
    let mut best = (0.9 * cost(1, pixels, depth, 1.5 * vectors(depth)), None);
    for variant in Variant::ALL.into_iter().filter(|variant| variant.kernel() == filters.kernel) {
        let moved = 4.0 * vectors(inputs) + 4.0 * vectors(outputs) + 8.0;
        let cost = cost(variant.points(), variant.tiles(filters, expected), inputs, moved);
        if cost < best.0 {
            best = (cost, Some(variant));
        }
    }
    best.1
}
