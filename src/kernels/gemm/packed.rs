//! Weights, packed once.

use std::ops::Range;

use super::paired::{self, Scales};
use super::panels::block_depth;
use super::{Panels, TileShape, Unpacked};
use crate::error::Result;
use crate::pool::{self, SharedOutput};
use crate::simd::{self, Level};
use crate::tensor::Buffer;

/// Below this many values, packing is not worth a hand-off to other threads.
const PARALLEL_FROM: usize = 1 << 15;

/// Writes all of one panel, given the index of its matrix and its columns.
pub type FillPanel<'a> = &'a (dyn Fn(usize, Range<usize>, &mut [f32]) + Sync);

/// The sizes of what is to be packed.
#[derive(Clone, Copy, Debug)]
pub struct Packing {
    pub matrices: usize,
    pub depth: usize,
    pub columns: usize,
    /// The rows of a typical left side, if known. It only steers speed.
    pub expected_rows: Option<usize>,
}

/// Right sides of equal size, in the layout of the instruction set that was current when they were packed.
#[derive(Debug)]
pub struct PackedMatrices {
    level: Level,
    depth: usize,
    columns: usize,
    block_depth: usize,
    /// The values in the panels of one matrix.
    panels_len: usize,
    panels: Buffer,
    /// The values in the scales of one matrix.
    scales_len: usize,
    scales: Buffer,
    /// Which matrices are scaled for paired steps; empty if none is.
    paired: Vec<bool>,
}

impl PackedMatrices {
    /// Packs one matrix.
    pub fn new(source: Unpacked<'_>, expected_rows: Option<usize>) -> Result<Self> {
        let packing = Packing { matrices: 1, depth: source.depth, columns: source.columns, expected_rows };
        let level = simd::level();
        Self::filled_by(packing, &|_, columns, panel| source.fill_panel(level, columns, panel))
    }

    /// Packs matrices whose panels `fill` makes, in parallel.
    pub fn filled_by(packing: Packing, fill: FillPanel<'_>) -> Result<Self> {
        let Packing { matrices, depth, columns, expected_rows } = packing;
        let level = simd::level();
        let shape = TileShape::of(level);
        let panels_len = depth.saturating_mul(columns.next_multiple_of(shape.lanes));
        let block_depth = block_depth(level, depth);
        let pairs = paired::speedup(level, expected_rows, depth, columns) > 1.0;
        let scales_len = if pairs { Scales::len(depth, columns, block_depth) } else { 0 };
        let mut panels = Buffer::of::<f32>(panels_len.saturating_mul(matrices))?;
        let mut scales = Buffer::of::<f32>(scales_len.saturating_mul(matrices))?;
        let mut paired = vec![false; if pairs { matrices } else { 0 }];

        let fill_matrix = |matrix: usize, values: &mut [f32]| {
            let panel_len = depth * shape.columns;
            pool::for_each_rows(values, panel_len, PARALLEL_FROM.div_ceil(panel_len), |range, values| {
                for (index, panel) in range.zip(values.chunks_mut(panel_len)) {
                    fill(matrix, index * shape.columns..columns.min((index + 1) * shape.columns), panel);
                }
            });
        };
        if !panels.is_empty() {
            let all_panels = SharedOutput::new(panels.as_mut_slice::<f32>());
            let (all_scales, all_paired) = (SharedOutput::new(scales.as_mut_slice()), SharedOutput::new(&mut paired));
            let pack = |matrix: usize| {
                // SAFETY: each matrix is packed once, into its own part.
                let values = unsafe { all_panels.slice(matrix * panels_len, panels_len) };
                fill_matrix(matrix, values);
                if pairs {
                    // SAFETY: as above.
                    let (scales, paired) =
                        unsafe { (all_scales.slice(matrix * scales_len, scales_len), all_paired.slice(matrix, 1)) };
                    paired[0] = paired::balance(level, depth, columns, block_depth, values, scales);
                    if !paired[0] {
                        fill_matrix(matrix, values);
                    }
                }
            };
            if matrices < 2 * pool::threads() {
                (0..matrices).for_each(pack);
            } else {
                pool::for_each_range(matrices, PARALLEL_FROM.div_ceil(panels_len), |range| range.for_each(pack));
            }
        }
        Ok(Self { level, depth, columns, block_depth, panels_len, panels, scales_len, scales, paired })
    }

    /// Matrix number `index`.
    #[inline]
    pub fn panels(&self, index: usize) -> Panels<'_> {
        let Self { level, depth, columns, block_depth, .. } = *self;
        let values = &self.panels.as_slice()[index * self.panels_len..][..self.panels_len];
        let scales = (self.paired.get(index) == Some(&true)).then(|| {
            Scales::view(&self.scales.as_slice()[index * self.scales_len..][..self.scales_len], depth, columns)
        });
        Panels { level, depth, columns, block_depth, values, in_place_stride: None, scales }
    }

    pub fn depth(&self) -> usize {
        self.depth
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    /// The memory that they take.
    pub fn bytes(&self) -> usize {
        self.panels.len() + self.scales.len()
    }
}
