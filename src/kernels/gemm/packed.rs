//! Weights, packed once.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use super::paired::{self, PairedSizes, Scales};
use super::panels::{PanelLayout, block_depth};
use super::{Panels, Unpacked, dots};
use crate::error::Result;
use crate::kernels::Order;
use crate::kernels::product::{FloatType, Microkernel, Workload};
use crate::machine::{self, Cycles};
use crate::pool;
use crate::simd::{self, Level};
use crate::tensor::{Tenure, WeightStorage};

/// Writes all of one panel, given the index of its matrix and its columns.
pub type FillPanel<'a> = &'a (dyn Fn(usize, Range<usize>, &mut [f32]) + Sync);

/// How weights will be used.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Only lasting weights repay the time that scaling them for paired steps takes.
    pub tenure: Tenure,
    /// The rows of a typical left side, if known. It only steers speed.
    pub rows: Option<usize>,
    pub order: Order,
    /// Whether the caller guards the results itself, and so needs each one's error to be small only beside the norms of
    /// its row and its column.
    pub is_guarded: bool,
}

impl Usage {
    pub const fn once(order: Order) -> Self {
        Self { tenure: Tenure::OneCall, rows: None, order, is_guarded: false }
    }

    pub fn often(rows: Option<usize>, order: Order) -> Self {
        Self { tenure: Tenure::Lasting, rows, order, is_guarded: false }
    }
}

/// The sizes of what is to be packed.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub matrices: usize,
    pub depth: usize,
    pub columns: usize,
    pub usage: Usage,
}

/// What weights of these sizes cost for each of about `rows` rows of the left side.
pub fn row_cycles(level: Level, rows: usize, depth: usize, columns: usize) -> Cycles {
    if dots::is_faster(level, depth, columns) {
        return dots::row_cycles(level, depth, columns);
    }
    let kernel = Microkernel::fastest(size_of::<f32>());
    let storing = 2.0 * kernel.vectors_for(columns) as f32;
    kernel.row_cycles(depth, columns) / paired::speedup(level, kernel, Some(rows), depth, columns) + storing
}

/// Right sides of equal size, in the layout of the instruction set that was current when they were packed.
#[derive(Debug)]
pub struct PackedMatrices {
    level: Level,
    kernel: &'static Microkernel,
    depth: usize,
    columns: usize,
    block_depth: usize,
    layout: PanelLayout,
    stored: FloatType,
    usage: Usage,
    /// For each matrix, its scales if it might be paired and then its panels.
    storage: WeightStorage,
    scales_len: usize,
    matrix_len: usize,
    /// Which matrices are scaled for paired steps; empty if none is.
    paired: Vec<bool>,
}

impl PackedMatrices {
    /// Packs one matrix.
    pub fn new(source: Unpacked<'_>, usage: Usage) -> Result<Self> {
        let packing = Extent { matrices: 1, depth: source.depth, columns: source.columns, usage };
        let level = simd::level();
        Self::filled_by(packing, &|_, columns, panel| source.fill_panel(level, columns, panel))
    }

    /// Packs matrices whose panels `fill` makes, in parallel.
    pub fn filled_by(packing: Extent, fill: FillPanel<'_>) -> Result<Self> {
        let Extent { matrices, depth, columns, usage } = packing;
        let level = simd::level();
        let kernel = Microkernel::fastest(size_of::<f32>());
        let block_depth = block_depth(kernel, depth);
        let is_free = usage.order == Order::Fastest;
        let pairs = is_free
            && usage.tenure == Tenure::Lasting
            && paired::speedup(level, kernel, usage.rows, depth, columns) > 1.0;
        let sizes = PairedSizes { depth, columns, block_depth, panel_columns: kernel.columns() };
        let scales_len = if pairs { sizes.scales_len() } else { 0 };
        let (layout, matrix_len) = if is_free && dots::is_faster(level, depth, columns) {
            let stride = depth.next_multiple_of(kernel.lanes);
            (PanelLayout::Columns(stride), stride.saturating_mul(columns))
        } else {
            (
                PanelLayout::Packed,
                depth.saturating_mul(columns.next_multiple_of(kernel.lanes)).saturating_add(scales_len),
            )
        };
        let allocate = if layout == PanelLayout::Packed { WeightStorage::to_overwrite } else { WeightStorage::zeroed };
        let mut storage = allocate(usage.tenure, matrix_len.saturating_mul(matrices))?;
        let paired: Vec<AtomicBool> = (0..if pairs { matrices } else { 0 }).map(|_| false.into()).collect();

        let panel_len = depth.saturating_mul(kernel.columns());
        let grain = |len: usize| machine::grain_of_bytes(len.saturating_mul(size_of::<f32>()));
        let pack = |indices: Range<usize>, values: &mut [f32]| {
            for (matrix, values) in indices.zip(values.chunks_mut(matrix_len.max(1))) {
                if let PanelLayout::Columns(stride) = layout {
                    pool::with_scratch(depth * kernel.lanes, |panel: &mut [f32]| {
                        fill(matrix, 0..columns, panel);
                        for (column, values) in values.chunks_exact_mut(stride).enumerate() {
                            values
                                .iter_mut()
                                .zip(panel.chunks_exact(kernel.lanes))
                                .for_each(|(to, row)| *to = row[column]);
                        }
                    });
                    continue;
                }
                let (scales, values) = values.split_at_mut(scales_len);
                let fill_all = |values: &mut [f32]| {
                    pool::for_each_rows(values, panel_len, grain(panel_len), |range, values| {
                        for (index, panel) in range.zip(values.chunks_mut(panel_len)) {
                            fill(matrix, index * kernel.columns()..columns.min((index + 1) * kernel.columns()), panel);
                        }
                    });
                };
                fill_all(values);
                if pairs && paired::balance(level, sizes, usage.is_guarded, values, scales) {
                    paired[matrix].store(true, Ordering::Relaxed);
                } else if pairs {
                    fill_all(values);
                }
            }
        };
        // Threads take whole matrices if there are enough, and else share each.
        let grain = if matrices < 2 * pool::threads() { matrices } else { grain(matrix_len) };
        pool::for_each_rows(storage.values_mut(), matrix_len, grain, pack);
        let paired = paired.into_iter().map(AtomicBool::into_inner).collect();
        let stored = FloatType::F32;
        Ok(Self {
            level,
            kernel,
            depth,
            columns,
            block_depth,
            layout,
            stored,
            usage,
            storage,
            scales_len,
            matrix_len,
            paired,
        })
    }

    /// Packs one matrix that has a depth, and whose weights the 16 bits of `stored` hold exactly.
    pub fn narrow(packing: Extent, stored: FloatType, fill: FillPanel<'_>) -> Result<Self> {
        /// Finding the scales of paired steps takes a wide copy, which would double the peak memory of a larger one.
        const MOST_PAIRED_WEIGHTS: usize = 1 << 24;
        let (Extent { depth, columns, usage, .. }, level) = (packing, simd::level());
        let kernel = Microkernel::fastest(size_of::<f32>());
        let block_depth = block_depth(kernel, depth);
        let sizes = PairedSizes { depth, columns, block_depth, panel_columns: kernel.columns() };
        let (len, panel_len) = (depth * columns.next_multiple_of(kernel.lanes), depth * kernel.columns());
        let pairs = usage.order == Order::Fastest
            && len <= MOST_PAIRED_WEIGHTS
            && paired::speedup(level, kernel, usage.rows, depth, columns) > 1.0;
        let scales_len = if pairs { sizes.scales_len() } else { 0 };
        let matrix_len = scales_len + len / 2;
        let mut storage = WeightStorage::lasting(matrix_len)?;
        let (scales, halves) = storage.values_mut().split_at_mut(scales_len);
        let halves = bytemuck::cast_slice_mut::<_, u8>(halves);
        let (fill_panel, grain) = (
            |index: usize, panel: &mut [f32]| {
                fill(0, index * kernel.columns()..columns.min((index + 1) * kernel.columns()), panel);
            },
            machine::grain_of_bytes(panel_len * size_of::<f32>()),
        );
        pool::for_each_rows(halves, 2 * panel_len, grain, |range, halves| {
            for (index, halves) in range.zip(halves.chunks_mut(2 * panel_len)) {
                pool::with_scratch(halves.len() / 2, |panel: &mut [f32]| {
                    fill_panel(index, panel);
                    stored.put(panel, halves);
                });
            }
        });
        let mut paired = Vec::new();
        if pairs {
            let mut wide = WeightStorage::zeroed(Tenure::Interim, len)?;
            pool::for_each_chunk(wide.values_mut(), panel_len, fill_panel);
            paired.push(paired::balance(level, sizes, usage.is_guarded, wide.values_mut(), scales));
        }
        let layout = PanelLayout::Packed;
        Ok(Self {
            level,
            kernel,
            depth,
            columns,
            block_depth,
            layout,
            stored,
            usage,
            storage,
            scales_len,
            matrix_len,
            paired,
        })
    }

    /// Matrix number `index`.
    #[inline(always)]
    pub fn panels(&self, index: usize) -> Panels<'_> {
        let Self { level, kernel, depth, columns, block_depth, layout, stored, usage, matrix_len, .. } = *self;
        let (scales, values) = self.storage.values()[index * matrix_len..][..matrix_len].split_at(self.scales_len);
        let scales = (self.paired.get(index) == Some(&true)).then(|| {
            let sizes = PairedSizes { depth, columns, block_depth, panel_columns: kernel.columns() };
            Scales::view(scales, sizes, usage.is_guarded)
        });
        let to_next = if (index + 1) * matrix_len < self.storage.values().len() { matrix_len } else { 0 };
        Panels {
            level,
            kernel,
            depth,
            columns,
            block_depth,
            values,
            stored,
            layout,
            order: usage.order,
            scales,
            to_next,
        }
    }

    /// The product of so many rows with one matrix.
    pub fn workload(&self, rows: usize) -> Workload {
        Workload::of(self.kernel, rows, self.depth, self.columns)
    }

    pub fn tenure(&self) -> Tenure {
        self.usage.tenure
    }

    pub fn depth(&self) -> usize {
        self.depth
    }

    pub fn columns(&self) -> usize {
        self.columns
    }
}
