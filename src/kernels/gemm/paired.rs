//! Paired products: Winograd's inner product of 1968.
//!
//! `a0·b0 + a1·b1 = (a0 + b1)·(a1 + b0) − a0·a1 − b0·b1`, where the last two terms belong to a row and a column alone
//! and are summed beforehand. On a processor whose adders sit beside its multipliers, one such pair and one plain step
//! do three steps' work in the time of two.
//!
//! The sums `a + b` lose the smaller operand, so both sides are first brought to the same size by powers of two,
//! which are exact:
//!
//! 1. Each row of the weights is scaled to the same size, and the matching column of the left side the other way.
//!    A huge feature with tiny weights thereby becomes an ordinary one. The signs of these scales alternate, so that
//!    the terms `a0·a1` cancel even if the left side is all positive.
//! 2. Each column of the weights and each row of the left side is scaled to a root mean square near 1.
//!
//! The error is then that of a plain product whose terms have the typical size of that row's terms. This is only as
//! good as the plain bound if every output depends on nearly every input, so sparse weights are not paired. Nor is a
//! block of the left side that holds non-finite, huge or vanishing rows.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::TileShape;
use super::tile::MIN_PAIRED_ROWS;
use crate::kernels::lanes;
use crate::pool::{self, SharedOutput};
use crate::simd::{self, Isa, Level, MAX_LANES};

/// The sums of squares for which neither scaling nor pairing can overflow or vanish.
const SAFE_SQUARES: std::ops::Range<f32> = 1e-30..1e30;
/// Rows and columns of weights whose mean size is below this are left as they are.
const NEGLIGIBLE: f32 = 1e-30;
/// A balanced weight below this counts as absent; one in a thousand normally distributed ones is.
const ABSENT: f32 = 1.0 / 1024.0;
/// Weights are not paired if more than one in this many is absent.
const SPARSE_FROM: usize = 16;
/// Weights that are worth a hand-off to another thread.
const GRAIN: usize = 1 << 15;

/// How many times faster than plain steps a product of these sizes is expected to run. It is 1 where weights would
/// not be paired.
pub(super) fn speedup(level: Level, rows: Option<usize>, depth: usize, columns: usize) -> f32 {
    let shape = TileShape::of(level);
    if !level.adds_beside_multiplying()
        || columns < shape.columns
        || rows.is_some_and(|rows| rows < 2 * MIN_PAIRED_ROWS)
    {
        return 1.0;
    }
    // Cycles per row of the left side. AVX2 has too few registers for the full gain.
    let vectors = |len: usize| len as f32 / shape.lanes as f32;
    let (plain, gain) = (depth as f32 * vectors(columns) / 2.0, if shape.lanes == 16 { 1.4 } else { 1.2 });
    let paired = plain / gain + 20.0 + 4.0 * vectors(depth) + vectors(columns);
    if plain > 1.03 * paired { plain / paired } else { 1.0 }
}

/// What undoes the scaling of one matrix of weights. Each part is padded to whole vectors.
#[derive(Clone, Copy)]
pub(super) struct Scales<'a> {
    /// What each column of the left side is multiplied by.
    pub depth: &'a [f32],
    /// At the first index of each pair, the entry of `depth` for the second; zero elsewhere.
    pub partners: &'a [f32],
    /// What each column of the output is multiplied by.
    pub columns: &'a [f32],
    /// For each block of the depth and each column, `−Σ b0·b1`.
    pub offsets: &'a [f32],
    /// From one block's offsets to the next.
    pub offsets_stride: usize,
}

fn padded(len: usize) -> usize {
    len.next_multiple_of(MAX_LANES)
}

impl<'a> Scales<'a> {
    pub fn len(depth: usize, columns: usize, block_depth: usize) -> usize {
        2 * padded(depth) + (1 + depth.div_ceil(block_depth)) * padded(columns)
    }

    #[inline]
    pub fn view(values: &'a [f32], depth: usize, columns: usize) -> Self {
        let (depth_scales, rest) = values.split_at(padded(depth));
        let (partners, rest) = rest.split_at(padded(depth));
        let (columns, offsets) = rest.split_at(padded(columns));
        Self { depth: depth_scales, partners, columns, offsets, offsets_stride: columns.len() }
    }
}

/// The power of two nearest to `x` in ratio. Zero stays zero, and NaN becomes infinite.
#[inline(always)]
fn nearest_power_of_two(x: f32) -> f32 {
    f32::from_bits((x * std::f32::consts::SQRT_2).to_bits() & 0x7F80_0000)
}

/// Scales the panels `values` of one matrix and fills in its [`Scales`]. Returns false, leaving `values` as they are, if
/// the matrix should not be paired.
pub(super) fn balance(
    level: Level,
    depth: usize,
    columns: usize,
    block_depth: usize,
    values: &mut [f32],
    scales: &mut [f32],
) -> bool {
    let panel_columns = TileShape::of(level).columns;
    let panel_len = depth * panel_columns;
    let (depth_scales, rest) = scales.split_at_mut(padded(depth));
    let (partners, rest) = rest.split_at_mut(padded(depth));
    let (column_scales, offsets) = rest.split_at_mut(padded(columns));

    let column_scales = &mut column_scales[..values.len() / depth];

    // Rows are measured against the size of each column, or else the largest column would decide for all.
    pool::for_each_rows(column_scales, panel_columns, GRAIN.div_ceil(panel_len), |panels, weights| {
        for (panel, weights) in values.chunks(panel_len).skip(panels.start).zip(weights.chunks_mut(panel_columns)) {
            simd::dispatch!(level, |isa| weigh_columns(isa, panel, weights));
        }
    });
    let live_columns = column_scales.iter().filter(|&&weight| weight > 0.0).count();
    pool::for_each_rows(&mut depth_scales[..depth], 1, GRAIN.div_ceil(columns), |rows, sizes| {
        simd::dispatch!(level, |isa| measure_rows(isa, values, panel_columns, column_scales, rows.start, sizes));
    });
    if !depth_scales.iter().all(|size| size.is_finite()) || live_columns == 0 {
        return false;
    }

    // The weights are divided by what the left side is multiplied by; `partners` holds the inverses for now.
    let mut live_rows = 0;
    for (row, (scale, inverse)) in depth_scales[..depth].iter_mut().zip(&mut *partners).enumerate() {
        let size = *scale / live_columns as f32;
        live_rows += usize::from(size > NEGLIGIBLE);
        let sign = if row % 6 == 0 { -1.0 } else { 1.0 };
        *scale = if size > 0.0 { sign * nearest_power_of_two(size.max(NEGLIGIBLE)) } else { 0.0 };
        *inverse = if size > 0.0 { 1.0 / *scale } else { 1.0 };
    }

    let (inverses, present) = (&partners[..depth], AtomicUsize::new(0));
    pool::for_each_rows(column_scales, panel_columns, GRAIN.div_ceil(panel_len), |panels, scales| {
        for (panel, scales) in values.chunks(panel_len).skip(panels.start).zip(scales.chunks_mut(panel_columns)) {
            let found = simd::dispatch!(level, |isa| measure_columns(isa, panel, inverses, scales));
            present.fetch_add(found, Ordering::Relaxed);
        }
    });
    let live = live_rows * live_columns;
    if present.into_inner() < live - live / SPARSE_FROM || !column_scales.iter().all(|scale| scale.is_finite()) {
        return false;
    }

    let offsets = SharedOutput::new(offsets);
    pool::for_each_rows(values, panel_len, GRAIN.div_ceil(panel_len), |panels, values| {
        for (index, panel) in panels.zip(values.chunks_mut(panel_len)) {
            let (first, width) = (index * panel_columns, panel.len() / depth);
            let blocks = panel.chunks_mut(block_depth * width).zip(inverses.chunks(block_depth));
            for (block, (rows, inverses)) in blocks.enumerate() {
                // SAFETY: these columns belong to this panel alone.
                let offsets = unsafe { offsets.slice(block * padded(columns) + first, width) };
                simd::dispatch!(level, |isa| scale_block(isa, rows, inverses, &column_scales[first..], offsets));
            }
        }
    });
    for (row, partner) in partners.iter_mut().enumerate() {
        *partner = if row % 3 == 0 && row + 2 < depth { depth_scales[row + 1] } else { 0.0 };
    }
    true
}

/// Sets each of `weights` to the inverse of its column's mean size, or to zero if that is negligible.
#[inline(always)]
fn weigh_columns<I: Isa>(isa: I, panel: &[f32], weights: &mut [f32]) {
    let width = weights.len();
    for at in (0..width).step_by(I::LANES) {
        let mut sum = isa.zero();
        for row in panel.chunks_exact(width) {
            sum = isa.add(sum, isa.abs(isa.load(&row[at..])));
        }
        let mean = isa.div(sum, isa.splat((panel.len() / width) as f32));
        let weight = isa.select(isa.lt(mean, isa.splat(NEGLIGIBLE)), isa.zero(), isa.div(isa.splat(1.0), mean));
        isa.store(&mut weights[at..], weight);
    }
}

/// Sets `sizes` to the weighted sums of magnitudes of the rows from `first_row` on.
#[inline(always)]
fn measure_rows<I: Isa>(
    isa: I,
    values: &[f32],
    panel_columns: usize,
    weights: &[f32],
    first_row: usize,
    sizes: &mut [f32],
) {
    const ROWS: usize = 64;
    let panel_len = values.len() / weights.len() * panel_columns;
    for (first_row, sizes) in (first_row..).step_by(ROWS).zip(sizes.chunks_mut(ROWS)) {
        let mut sums = [isa.zero(); ROWS];
        for (panel, weights) in values.chunks(panel_len).zip(weights.chunks(panel_columns)) {
            let rows = panel[first_row * weights.len()..].chunks_exact(weights.len());
            for (sum, row) in sums.iter_mut().zip(rows).take(sizes.len()) {
                for (values, weights) in row.chunks_exact(I::LANES).zip(weights.chunks_exact(I::LANES)) {
                    *sum = isa.mul_add(isa.abs(isa.load(values)), isa.load(weights), *sum);
                }
            }
        }
        for (size, sum) in sizes.iter_mut().zip(sums) {
            *size = isa.sum_lanes(sum);
        }
    }
}

/// Replaces the columns' weights in `scales` by their sizes once the rows are scaled by `row_factors`. Returns how
/// many values are present.
#[inline(always)]
fn measure_columns<I: Isa>(isa: I, panel: &[f32], row_factors: &[f32], scales: &mut [f32]) -> usize {
    let (width, mut present) = (scales.len(), 0);
    for at in (0..width).step_by(I::LANES) {
        // The weights keep the squares in range.
        let weights = isa.load(&scales[at..]);
        let (mut squares, mut largest, mut count) = (isa.zero(), isa.zero(), isa.zero());
        for (row, &factor) in panel.chunks_exact(width).zip(row_factors) {
            let size = isa.abs(isa.load(&row[at..]));
            let x = isa.mul(isa.mul(size, weights), isa.splat(factor.abs()));
            (squares, largest) = (isa.mul_add(x, x, squares), isa.max(largest, size));
            count = isa.add(count, isa.select(isa.lt(isa.splat(ABSENT), x), isa.splat(1.0), isa.zero()));
        }
        present += isa.sum_lanes(count) as usize;
        let sizes = isa.div(isa.sqrt(isa.div(squares, isa.splat(row_factors.len() as f32))), weights);
        let sizes = isa.select(isa.eq(weights, isa.zero()), isa.splat(NEGLIGIBLE), sizes);
        // A zero scale makes the result of an empty column exactly zero.
        isa.store(&mut scales[at..], isa.select(isa.eq(largest, isa.zero()), largest, sizes));
    }
    scales.iter_mut().for_each(|scale| *scale = nearest_power_of_two(*scale));
    present
}

/// Multiplies `rows` by `row_factors`, divides their columns by `column_scales`, and sets `offsets` to `−Σ b0·b1`.
#[inline(always)]
fn scale_block<I: Isa>(isa: I, rows: &mut [f32], row_factors: &[f32], column_scales: &[f32], offsets: &mut [f32]) {
    let width = offsets.len();
    for at in (0..width).step_by(I::LANES) {
        let scales = isa.load(&column_scales[at..]);
        let factors = isa.select(isa.eq(scales, isa.zero()), scales, isa.div(isa.splat(1.0), scales));
        let mut sum = isa.zero();
        for (triple, row_factors) in rows.chunks_mut(3 * width).zip(row_factors.chunks(3)) {
            for (row, &factor) in triple.chunks_exact_mut(width).zip(row_factors) {
                let x = isa.mul(isa.mul(isa.load(&row[at..]), factors), isa.splat(factor));
                isa.store(&mut row[at..], x);
            }
            if row_factors.len() == 3 {
                sum = isa.neg_mul_add(isa.load(&triple[at..]), isa.load(&triple[width + at..]), sum);
            }
        }
        isa.store(&mut offsets[at..], sum);
    }
}

/// Rows of the left side on their way to being scaled. `from` and `to` may be the same.
pub(super) struct Rows<'a> {
    pub from: *const f32,
    pub from_stride: usize,
    /// Rows here are padded to whole vectors.
    pub to: *mut f32,
    pub to_stride: usize,
    pub depth: usize,
    /// The parts of the weights' [`Scales`] from the start of the block on.
    pub depth_scales: &'a [f32],
    pub partners: &'a [f32],
}

impl Rows<'_> {
    /// Scales one row for each of `scales` and sets that to what undoes it, and `offsets` to `−Σ a0·a1`. Returns
    /// whether the rows may be paired.
    ///
    /// # Safety
    /// `from` must be readable and `to` writable for that many rows.
    pub unsafe fn scale(&self, level: Level, scales: &mut [f32], offsets: &mut [f32]) -> bool {
        assert!(self.depth_scales.len().min(self.partners.len()) >= padded(self.depth));
        let (mut pairable, whole) = (true, scales.len() - scales.len() % 4);
        // SAFETY: by the caller's promise and the assertion.
        simd::dispatch!(level, |isa| unsafe {
            // Several rows at once hide the latency of their sums.
            for row in (0..whole).step_by(4) {
                pairable &= self.scale_rows::<_, 4>(isa, row, &mut scales[row..], &mut offsets[row..]);
            }
            for row in whole..scales.len() {
                pairable &= self.scale_rows::<_, 1>(isa, row, &mut scales[row..], &mut offsets[row..]);
            }
        });
        pairable
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
    unsafe fn scale_rows<I: Isa, const ROWS: usize>(
        &self,
        isa: I,
        first: usize,
        scales: &mut [f32],
        offsets: &mut [f32],
    ) -> bool {
        if const { TileShape::of_isa::<I>().paired_rows == 0 } {
            unreachable!("weights are not scaled for this instruction set");
        }
        let Self { from, from_stride, to, to_stride, depth, .. } = *self;
        let (from, to) = (from.wrapping_add(first * from_stride), to.wrapping_add(first * to_stride));
        let (depth_scales, partners) = (self.depth_scales.as_ptr(), self.partners.as_ptr());
        let (mut squares, mut pairs, mut at) = ([isa.zero(); ROWS], [isa.zero(); ROWS], 0);
        let (mut factors, mut pairable) = ([1.0; ROWS], true);
        // SAFETY: reads stay within the rows, and writes within their padding.
        unsafe {
            macro_rules! measure {
                ($count:expr, $partner_count:expr) => {
                    let (scale, partner) = (isa.read(depth_scales.add(at)), isa.read(partners.add(at)));
                    for row in 0..ROWS {
                        let from = from.add(row * from_stride + at);
                        let x = isa.mul(lanes::read(isa, from, $count), scale);
                        let y = isa.mul(lanes::read(isa, from.add(1), $partner_count), partner);
                        (squares[row], pairs[row]) =
                            (isa.mul_add(x, x, squares[row]), isa.neg_mul_add(x, y, pairs[row]));
                    }
                };
            }
            while at + I::LANES < depth {
                measure!(I::LANES, I::LANES);
                at += I::LANES;
            }
            measure!(depth - at, depth - at - 1);
            for row in 0..ROWS {
                let squares = isa.sum_lanes(squares[row]);
                if SAFE_SQUARES.contains(&squares) {
                    // Halving the exponent takes the square root, and negating it the inverse.
                    let exponent = ((squares * (1.0 / depth as f32)).to_bits() >> 24) + 64;
                    (scales[row], factors[row]) =
                        (f32::from_bits(exponent << 23), f32::from_bits((254 - exponent) << 23));
                } else {
                    // A zero scale makes the result of an empty row exactly zero.
                    let values = std::slice::from_raw_parts(from.add(row * from_stride), depth);
                    let is_empty = values.iter().fold(true, |is_empty, &x| is_empty & (x == 0.0));
                    (scales[row], pairable) = (f32::from(!is_empty), pairable & is_empty);
                }
                offsets[row] = isa.sum_lanes(pairs[row]) * factors[row] * factors[row];
            }
            lanes::for_vectors!(I, depth, |at, count| {
                let scale = isa.read(depth_scales.add(at));
                for row in 0..ROWS {
                    let x = isa.mul(lanes::read(isa, from.add(row * from_stride + at), count), scale);
                    isa.write(to.add(row * to_stride + at), isa.mul(x, isa.splat(factors[row])));
                }
            });
        }
        pairable
    }
}
