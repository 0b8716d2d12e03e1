//! Products whose right side changes from call to call.

use super::product::STEPS_PER_THREAD;
use super::{Addend, Epilogue, Matrix, Panels, TileShape, Unpacked, extent, multiply};
use crate::kernels::lanes;
use crate::pool::{self, SharedOutput};
use crate::simd::{self, Isa};

/// Values that are worth handing to another thread to pack.
const PACKING_GRAIN: usize = 1 << 14;
/// Up to this many rows, dot products cost less than transposing the right side.
const MAX_DOT_ROWS: usize = 3;

/// Packs `right` into scratch space for the length of `work`, which may multiply by it many times.
pub fn with_panels<R>(right: Unpacked<'_>, work: impl FnOnce(Panels<'_>) -> R) -> R {
    let level = simd::level();
    pool::with_scratch(right.depth * right.columns.next_multiple_of(level.lanes()), |values| {
        fill_panels(right, values);
        work(Panels::plain(level, right.depth, right.columns, values))
    })
}

/// Writes every panel of `right`, one after the other.
pub fn fill_panels(right: Unpacked<'_>, values: &mut [f32]) {
    let level = simd::level();
    let width = TileShape::of(level).columns;
    let panel_len = (right.depth * width).max(1);
    pool::for_each_rows(values, panel_len, PACKING_GRAIN.div_ceil(panel_len), |panels, values| {
        for (index, panel) in panels.zip(values.chunks_mut(panel_len)) {
            right.fill_panel(level, index * width..right.columns.min((index + 1) * width), panel);
        }
    });
}

/// [`multiply`] for a right side that is used once.
pub fn multiply_unpacked(
    left: Matrix<'_>,
    right: Unpacked<'_>,
    out: &mut [f32],
    out_stride: usize,
    epilogue: &Epilogue<'_>,
) {
    if left.rows == 0 || right.columns == 0 {
        return;
    }
    let level = simd::level();
    let shape = TileShape::of(level);
    let mut done = 0;
    if let Ok(values) = bytemuck::try_cast_slice::<u8, f32>(right.bytes)
        && right.depth >= shape.lanes
    {
        if right.transposed && left.rows <= MAX_DOT_ROWS || right.columns == 1 && right.stride == 1 {
            let right_rows = Matrix { values, rows: right.columns, stride: right.stride };
            return dot_products(left, right_rows, right.depth, out, out_stride, epilogue);
        }
        // One tile reads each value once, so a copy would only add to that.
        if !right.transposed && left.rows <= shape.rows {
            done = right.columns - right.columns % shape.lanes;
            let in_place =
                Panels { in_place_stride: Some(right.stride), ..Panels::plain(level, right.depth, done, values) };
            multiply(left, in_place, out, out_stride, epilogue);
        }
    }
    // A part at a time bounds the scratch space, whatever the size of the right side.
    let part_len = pool::threads() * simd::caches().l2 / size_of::<f32>();
    let part_columns = (part_len / right.depth.max(1)).max(512).next_multiple_of(shape.columns);
    for first in (done..right.columns).step_by(part_columns) {
        with_panels(right.columns_from(first, part_columns), |panels| {
            multiply(left, panels, &mut out[first..], out_stride, &epilogue.starting_at(first, first));
        });
    }
}

/// Multiplies each row of `left` by each row of `right`. One of the two has only a few.
fn dot_products(
    left: Matrix<'_>,
    right: Matrix<'_>,
    depth: usize,
    out: &mut [f32],
    out_stride: usize,
    epilogue: &Epilogue<'_>,
) {
    const GROUP: usize = 4;
    assert!(extent(left.rows, right.rows, out_stride) <= out.len(), "the output is too short");
    assert!(left.rows == 1 || out_stride >= right.rows, "rows of the output overlap");
    let level = simd::level();
    let left_is_long = left.rows > right.rows;
    let (long, short) = if left_is_long { (left, right) } else { (right, left) };
    let shared = SharedOutput::new(out);
    let grain = STEPS_PER_THREAD.div_ceil(4 * GROUP * depth.div_ceil(level.lanes()));
    pool::for_each_range(long.rows.div_ceil(GROUP), grain, |groups| {
        for (group, other) in groups.flat_map(|group| (0..short.rows).map(move |other| (group, other))) {
            let indices: [usize; GROUP] = std::array::from_fn(|step| (GROUP * group + step).min(long.rows - 1));
            let rows = indices.map(|index| &long.values[index * long.stride..][..depth]);
            let sums = simd::dispatch!(level, |isa| dot(isa, rows, &short.values[other * short.stride..][..depth]));
            for (index, sum) in (GROUP * group..long.rows).zip(sums) {
                let (row, column) = if left_is_long { (index, other) } else { (other, index) };
                let at = row * out_stride + column;
                // SAFETY: each element belongs to one group.
                let out = unsafe { &mut shared.slice(at, 1)[0] };
                *out = sum
                    + epilogue.bias.map_or(0.0, |bias| bias[column])
                    + match epilogue.addend {
                        Addend::None => 0.0,
                        Addend::Values(values) => values[at],
                        Addend::Output => *out,
                    };
            }
        }
    });
    // SAFETY: the assertions checked the rows.
    unsafe { epilogue.activation.apply_rows(level, out.as_mut_ptr(), left.rows, right.rows, out_stride) };
}

#[inline(always)]
fn dot<I: Isa, const N: usize>(isa: I, rows: [&[f32]; N], other: &[f32]) -> [f32; N] {
    let mut sums = [isa.zero(); N];
    lanes::for_vectors!(I, other.len(), |at, count| {
        let x = lanes::load(isa, other, at, count);
        for (sum, row) in sums.iter_mut().zip(rows) {
            *sum = isa.mul_add(x, lanes::load(isa, row, at, count), *sum);
        }
    });
    let mut totals = [0.0; N];
    for (total, sum) in totals.iter_mut().zip(sums) {
        *total = isa.sum_lanes(sum);
    }
    totals
}
