//! How a convolution maps onto tiles, and what that is expected to cost.

use super::on_the_fly;
use super::points::LineAlgorithm;
use crate::kernels::conv::Filters;
use crate::kernels::conv::choice::products_cost;
use crate::machine::{Cycles, Machine, OutputSize, holding};
use crate::simd;

/// The outputs of a tile, and the kernel that it serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::kernels::conv) enum Variant {
    Square2Of3,
    Square4Of3,
    Square3Of4,
    Square2Of5,
    Line4Of3,
    Line3Of4,
}

impl Variant {
    pub const ALL: [Self; 6] =
        [Self::Square2Of3, Self::Square4Of3, Self::Square3Of4, Self::Square2Of5, Self::Line4Of3, Self::Line3Of4];

    /// Across the lines and along them.
    #[inline]
    pub(super) fn axes(self) -> [LineAlgorithm; 2] {
        let sizes = match self {
            Self::Square2Of3 => [(4, 2); 2],
            Self::Square4Of3 => [(6, 4); 2],
            Self::Square3Of4 => [(6, 3); 2],
            Self::Square2Of5 => [(6, 2); 2],
            Self::Line4Of3 => [(1, 1), (6, 4)],
            Self::Line3Of4 => [(1, 1), (6, 3)],
        };
        sizes.map(|(points, outputs)| LineAlgorithm { points, outputs })
    }

    pub(super) fn points(self) -> usize {
        let [across, along] = self.axes();
        across.points * along.points
    }
}

/// A variant, fitted to some filters.
///
/// A kernel that is larger than the variant's, or strided, is the sum of *pieces* that fit it, each with taps one
/// stride apart. The pieces are transformed separately and lie side by side in the depth of the products.
#[derive(Clone, Debug)]
pub(in crate::kernels::conv) struct Tiling {
    pub(super) variant: Variant,
    /// The axes of the tensor that the variant's two run over: height and width, or swapped for an upright kernel.
    pub(super) axes: [usize; 2],
    /// The first tap of each piece, along the depth of the tensor and the variant's two axes.
    pub(super) pieces: Vec<[usize; 3]>,
    /// The products at each point. Narrow groups share one, with zeros between them, to fill a vector.
    pub(super) products: usize,
    /// Whether the filters are transformed [on each run](super::on_the_fly).
    pub(super) is_on_the_fly: bool,
}

/// The most pieces that are worth considering; each adds to the rounding error as a channel does.
const MAX_PIECES: usize = 64;

impl Tiling {
    pub fn new(filters: &Filters, variant: Variant) -> Option<Self> {
        let Filters { kernel, strides, dilations, groups, inputs, outputs, .. } = *filters;
        let axes = if kernel[2] == 1 { [2, 1] } else { [1, 2] };
        let fits = |axis: usize| strides[axis] == 1 || dilations[axis] == 1;
        if inputs == 0 || outputs == 0 || !fits(1) || !fits(2) || filters.taps() > 16 * MAX_PIECES {
            return None;
        }
        let [across, along] = [0, 1].map(|index| {
            let (kernel, stride, span) = (kernel[axes[index]], strides[axes[index]], variant.axes()[index].kernel());
            (0..kernel).filter(|tap| (tap / stride).is_multiple_of(span)).collect::<Vec<_>>()
        });
        let in_plane = || across.iter().flat_map(|&y| along.iter().map(move |&x| (y, x)));
        let pieces: Vec<_> = (0..kernel[0]).flat_map(|z| in_plane().map(move |(y, x)| [z, y, x])).collect();
        let fills_one_vector = |shared: usize| shared * inputs.max(outputs) / groups <= simd::level().lanes();
        let shared = (1..=groups)
            .take_while(|&shared| fills_one_vector(shared))
            .filter(|&shared| groups.is_multiple_of(shared))
            .last();
        let products = groups / shared.unwrap_or(1);
        (pieces.len() <= if products == 1 { MAX_PIECES } else { 1 }).then_some(Self {
            variant,
            axes,
            pieces,
            products,
            is_on_the_fly: false,
        })
    }

    pub fn on_the_fly(filters: &Filters) -> Option<Self> {
        let fits = filters.groups == 1 && filters.kernel == [1, 3, 3] && filters.strides[1..] == [1; 2];
        let tiling = Self::new(filters, Variant::Square4Of3)
            .filter(|_| fits && simd::level().registers() >= on_the_fly::REGISTERS)?;
        Some(Self { is_on_the_fly: true, ..tiling })
    }

    /// Whether the pieces are two by two neighbours whose channels fit one vector together.
    pub(super) fn is_stem(&self, inputs: usize) -> bool {
        self.pieces == [[0, 0, 0], [0, 0, 1], [0, 1, 0], [0, 1, 1]] && 4 * inputs <= simd::level().lanes()
    }

    /// The taps of a piece: their place in it along the variant's two axes, and their index in the kernel.
    pub(super) fn taps_of(&self, filters: &Filters, piece: [usize; 3]) -> Vec<[usize; 3]> {
        let [across, along] = [0, 1].map(|index| {
            let axis = self.axes[index];
            let taps = (piece[index + 1]..filters.kernel[axis]).step_by(filters.strides[axis]);
            let pitch = if axis == 1 { filters.kernel[2] } else { 1 };
            taps.take(self.variant.axes()[index].kernel()).map(move |tap| tap * pitch).enumerate()
        });
        let first = piece[0] * filters.kernel[1] * filters.kernel[2];
        across.flat_map(|(y, down)| along.clone().map(move |(x, right)| [y, x, first + down + right])).collect()
    }

    /// The depth and the columns of each product.
    pub(super) fn product_size(&self, filters: &Filters) -> (usize, usize) {
        (self.pieces.len() * filters.inputs / self.products, filters.outputs / self.products)
    }

    pub(super) fn tiles(&self, filters: &Filters, [batch, size @ ..]: OutputSize) -> usize {
        let counts = self.axes.iter().zip(self.variant.axes());
        let counts = counts.map(|(&axis, algorithm)| algorithm.tiles(size[axis], filters.dilations[axis]));
        counts.fold(batch.saturating_mul(size[0]), usize::saturating_mul)
    }

    /// How many times larger the packed filters are than the plain ones.
    pub fn growth(&self, filters: &Filters) -> f32 {
        let transformed = self.variant.points() * self.pieces.len() * filters.groups / self.products;
        if self.is_on_the_fly { 1.0 } else { transformed as f32 / filters.taps() as f32 }
    }

    /// All that fit these filters.
    pub fn all(filters: &Filters) -> Vec<Self> {
        Variant::ALL
            .into_iter()
            .filter_map(|variant| Self::new(filters, variant))
            .chain(Self::on_the_fly(filters))
            .collect()
    }

    pub fn cost(&self, machine: &Machine, filters: &Filters, size: OutputSize) -> Cycles {
        let (Filters { inputs, outputs, groups, .. }, lanes) = (*filters, machine.level.lanes());
        let (tiles, pieces, [read, written]) =
            (self.tiles(filters, size), self.pieces.len(), [inputs, outputs].map(|len| machine.vectors(len)));
        if self.is_on_the_fly {
            let (passes, steps) = (tiles.div_ceil(on_the_fly::TILES) as f32, inputs as f32 * written);
            let work = passes * (steps * on_the_fly::CYCLES + 600.0 * (2.0 * read + written));
            return machine.overlapping(work, steps * (filters.taps() * lanes * size_of::<f32>()) as f32);
        }
        // Pieces that end within a vector make the next one's stores straddle cache lines.
        let per_vector = if pieces == 1 || inputs.is_multiple_of(lanes) { 4.5 } else { 12.0 };
        let evaluating = if self.is_stem(inputs) { 10.0 } else { per_vector * pieces as f32 * read };
        // The guard sums the channels of each group by themselves, once for each output and piece.
        let guarding = (groups * pieces) as f32 * (10.0 + machine.vectors(inputs / groups));
        let (points, [across, along]) = (self.variant.points() as f32, self.variant.axes());
        let overhead = evaluating + 3.5 * written + guarding * (across.outputs * along.outputs) as f32 / points;
        let (depth, columns) = self.product_size(filters);
        let transformed_bytes = points * (self.products * depth * columns * size_of::<f32>()) as f32;
        points * products_cost(machine, self.products, tiles, (depth, columns), overhead) + holding(transformed_bytes)
    }
}
