//! The finish of nearly every layer of a quantized network, with its scales multiplied out beforehand.
//!
//! It takes half the operations of the steps that it stands for. It rounds less often than they do, so a value within
//! rounding of a half may land on the other neighbour, but on the same one on every processor.

use super::finish::{Block, Finish, Grid, Outcome, Step, load_codes};
use crate::kernels::lanes;
use crate::simd::Isa;

/// A scale, perhaps a shift, perhaps a sum with other bytes, and the rounding to bytes.
#[derive(Clone, Copy)]
pub(super) struct Folded<'a> {
    scales: &'a [f32],
    shifts: Option<&'a [f32]>,
    /// Takes real values to steps of the first grid that they meet.
    inverse: f32,
    residual: Option<Residual<'a>>,
    /// The limits of the result, in steps from zero.
    bounds: [f32; 2],
    zero_point: i32,
}

/// The product is rounded to its own grid, and bytes are added to it.
#[derive(Clone, Copy)]
struct Residual<'a> {
    bounds: [f32; 2],
    addend: &'a [u8],
    grid: Grid,
    /// A step of the product's grid and one of the addend's, in steps of the result's.
    ratios: [f32; 2],
}

/// Takes a leading clamp off `steps`, and gives the limits that it and `grid` set together.
fn bounds_within(steps: &mut &[Step<'_>], grid: impl FnOnce(&[Step<'_>]) -> Option<Grid>) -> Option<(Grid, [f32; 2])> {
    let mut clamp = (f32::NEG_INFINITY, f32::INFINITY);
    if let [Step::Activate(activation), rest @ ..] = steps {
        (clamp, *steps) = (activation.bounds().filter(|(low, high)| low <= high)?, rest);
    }
    let grid = grid(steps)?;
    Some((grid, [clamp.0, clamp.1].map(|limit| (limit * grid.inverse).clamp(grid.low, grid.high))))
}

impl<'a> Folded<'a> {
    pub fn of(finish: &Finish<'a>) -> Option<Self> {
        let (Outcome::Stored(result), [Step::Scale(scales), steps @ ..]) = (finish.outcome, finish.steps) else {
            return None;
        };
        let (shifts, mut steps) = match steps {
            [Step::Shift(shifts), rest @ ..] => (Some(*shifts), rest),
            _ => (None, steps),
        };
        let (first, mut bounds) = bounds_within(&mut steps, |rest| match rest {
            [] => Some(result),
            [Step::Round(grid), ..] => Some(*grid),
            _ => None,
        })?;
        let mut residual = None;
        if let [_, Step::AddStored(addend, grid), rest @ ..] = steps {
            let ratios = [first.scale, grid.scale].map(|scale| scale / result.scale);
            (residual, steps) = (Some(Residual { bounds, addend, grid: *grid, ratios }), rest);
            (_, bounds) = bounds_within(&mut steps, |_| Some(result))?;
        }
        let (inverse, zero_point) = (first.inverse, result.zero_point);
        steps.is_empty().then_some(Self { scales, shifts, inverse, residual, bounds, zero_point })
    }

    /// The bytes that are added to the product.
    #[inline]
    pub fn addend(&self) -> Option<&'a [u8]> {
        self.residual.as_ref().map(|residual| residual.addend)
    }

    /// # Safety
    /// The block must lie within `sums`, the operands, and the rows of `out`, which are `pitch` long.
    #[inline(always)]
    pub unsafe fn write<I: Isa>(&self, isa: I, block: &Block, sums: *const f32, out: *mut u8, pitch: usize) {
        let (mut column, end) = (block.columns.start, block.columns.end);
        // SAFETY: by the caller's promise.
        unsafe {
            while column + 4 * I::LANES <= end {
                self.strip::<I, 4>(isa, block, [column, I::LANES], sums, out, pitch);
                column += 4 * I::LANES;
            }
            while column + I::LANES <= end {
                self.strip::<I, 1>(isa, block, [column, I::LANES], sums, out, pitch);
                column += I::LANES;
            }
            if column < end {
                self.strip::<I, 1>(isa, block, [column, end - column], sums, out, pitch);
            }
        }
    }

    /// Finishes `N` neighbouring vectors of `count` lanes in every row.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant ranges unroll, which keeps the arrays in registers")]
    unsafe fn strip<I: Isa, const N: usize>(
        self,
        isa: I,
        block: &Block,
        [column, count]: [usize; 2],
        sums: *const f32,
        out: *mut u8,
        pitch: usize,
    ) {
        let (mut scales, mut shifts, inverse) = ([isa.zero(); N], [isa.zero(); N], isa.splat(self.inverse));
        let (rows, stride, zero_point) = (block.rows.clone(), block.stride, isa.splat_i32(self.zero_point));
        // SAFETY: by the caller's promise.
        unsafe {
            for vector in 0..N {
                let at = column + vector * I::LANES;
                scales[vector] = isa.mul(lanes::read(isa, self.scales.as_ptr().add(at), count), inverse);
                if let Some(line) = self.shifts {
                    shifts[vector] = isa.mul(lanes::read(isa, line.as_ptr().add(at), count), inverse);
                }
            }
            let (mut sums, mut index) = (sums.add(column - block.columns.start), rows.start * pitch + column);
            for _ in rows {
                let (mut values, mut codes) = ([isa.zero(); N], [zero_point; N]);
                for vector in 0..N {
                    let sum = isa.to_f32(isa.to_bits(lanes::read(isa, sums.add(vector * I::LANES), count)));
                    values[vector] = isa.fused_mul_add(sum, scales[vector], shifts[vector]);
                }
                if let Some(Residual { bounds, addend, grid, ratios }) = self.residual {
                    let bytes = addend.get_unchecked(index..index + N * count);
                    let others = load_codes::<I, N>(isa, bytes, grid.signed);
                    for vector in 0..N {
                        let own = isa.round(within(isa, values[vector], bounds));
                        let other = isa.to_f32(isa.sub_i32(others[vector], isa.splat_i32(grid.zero_point)));
                        values[vector] =
                            isa.fused_mul_add(own, isa.splat(ratios[0]), isa.mul(other, isa.splat(ratios[1])));
                    }
                }
                for vector in 0..N {
                    codes[vector] = isa.add_i32(isa.to_i32(within(isa, values[vector], self.bounds)), zero_point);
                }
                isa.store_bytes(std::slice::from_raw_parts_mut(out.add(index), N * count), codes);
                (sums, index) = (sums.wrapping_add(stride), index + pitch);
            }
        }
    }
}

/// NaN becomes the lower bound.
#[inline(always)]
pub(super) fn within<I: Isa>(isa: I, x: I::F32, [low, high]: [f32; 2]) -> I::F32 {
    isa.min(isa.max(x, isa.splat(low)), isa.splat(high))
}
