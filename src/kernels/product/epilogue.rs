//! The steps that take a product's sums to its result.
//!
//! Every processor rounds at the same points, and so gives the same bytes. Only activations other than a clamp may
//! differ in their last bit.

use std::ops::Range;

use super::requantize::within;
use super::{Destination, Matrix};
use crate::kernels::activation::Activation;
use crate::kernels::{lanes, math};
use crate::simd::{self, Isa, Level, MAX_LANES};

/// The real numbers that a byte can stand for.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub scale: f32,
    pub(super) inverse: f32,
    pub zero_point: i32,
    pub signed: bool,
    /// The ends, in steps from zero.
    pub(super) low: f32,
    pub(super) high: f32,
}

impl Grid {
    pub fn new(scale: f32, zero_point: i32, signed: bool) -> Self {
        let low = (if signed { -128 } else { 0 } - zero_point) as f32;
        Self { scale, inverse: scale.recip(), zero_point, signed, low, high: low + 255.0 }
    }

    /// `x` in steps from zero, limited to the grid but not yet rounded.
    #[inline(always)]
    fn steps<I: Isa>(&self, isa: I, x: I::F32) -> I::F32 {
        within(isa, isa.mul(x, isa.splat(self.inverse)), [self.low, self.high])
    }
}

/// One operation on the sums, once they are floats.
#[derive(Clone, Copy, Debug)]
pub enum PostOp<'a> {
    /// By one value for each column.
    Scale(&'a [f32]),
    ScaleRows(&'a [f32]),
    /// Adds one value for each column.
    Shift(&'a [f32]),
    /// Adds one value for each element.
    Add(Matrix<'a>),
    AddStored(Matrix<'a, u8>, Grid),
    /// Moves to the nearest point of the grid.
    Round(Grid),
    Activate(Activation),
}

impl PostOp<'_> {
    /// Whether its operand has so many rows and columns.
    #[inline]
    pub(super) fn covers(&self, rows: usize, columns: usize) -> bool {
        let [own_rows, own_columns] = match self {
            Self::Scale(line) | Self::Shift(line) => [rows, line.len()],
            Self::ScaleRows(line) => [line.len(), columns],
            Self::Add(values) => values.size(),
            Self::AddStored(values, _) => values.size(),
            Self::Round(_) | Self::Activate(_) => return true,
        };
        own_rows >= rows && own_columns >= columns
    }
}

/// The type of the result.
#[derive(Clone, Copy, Debug)]
pub enum OutType {
    /// Integer sums as they are, without any steps.
    Sums,
    Real,
    Stored(Grid),
}

impl OutType {
    pub fn bytes(&self) -> usize {
        if matches!(self, Self::Stored(_)) { 1 } else { 4 }
    }
}

/// Some elements of a destination, and their values on the way there.
pub(super) struct OutputTile<'a> {
    pub out: &'a Destination<'a>,
    pub rows: Range<usize>,
    row_step: usize,
    pub columns: Range<usize>,
    /// They may be the elements themselves.
    pub values: *mut f32,
    pub pitch: usize,
}

/// Steps that run in registers, from one trip through memory to the next.
struct Pass<'a> {
    steps: &'a [PostOp<'a>],
    /// Whether it begins by turning integers into floats.
    converts: bool,
    is_last: bool,
}

impl<'a> OutputTile<'a> {
    #[inline]
    pub fn new(
        out: &'a Destination<'a>,
        rows: Range<usize>,
        row_step: usize,
        columns: Range<usize>,
        values: *mut f32,
        pitch: usize,
    ) -> Self {
        assert!(rows.end <= out.size()[0] && columns.end <= out.size()[1], "a region lies outside the output");
        Self { out, rows, row_step, columns, values, pitch }
    }

    /// Takes the values, which are integers if it `converts`, through `steps` and into the destination.
    ///
    /// # Safety
    /// The values must be writable, and no other thread may touch them or the elements.
    pub unsafe fn apply(&self, level: Level, mut steps: &[PostOp<'_>], mut converts: bool) {
        // Activations beyond a clamp have loops of their own, which keeps the one here small.
        let has_loop =
            |step: &PostOp<'_>| matches!(step, PostOp::Activate(activation) if activation.bounds().is_none());
        let is_in_place = self.out.outcome.bytes() == size_of::<f32>()
            && self.values == self.out.at(self.rows.start, self.columns.start);
        loop {
            let (plain, rest) = steps.split_at(steps.iter().position(has_loop).unwrap_or(steps.len()));
            let pass = Pass { steps: plain, converts, is_last: rest.is_empty() };
            if !plain.is_empty() || converts || pass.is_last && !is_in_place {
                // SAFETY: `new` has checked the elements, and the destination its operands against those.
                simd::dispatch!(level, |isa| unsafe { self.run(isa, &pass) });
            }
            let [PostOp::Activate(activation), rest @ ..] = rest else { return };
            let rows = if self.row_step == 1 { self.rows.len() } else { self.rows.len().div_ceil(self.row_step) };
            // SAFETY: these are the values, which the caller has to itself.
            unsafe { activation.map_rows(level, self.values, self.values, [rows, self.columns.len()], self.pitch) };
            (steps, converts) = (rest, false);
        }
    }

    /// # Safety
    /// The values must be writable, and no other thread may touch them or the elements.
    #[inline(always)]
    unsafe fn run<I: Isa>(&self, isa: I, pass: &Pass<'_>) {
        let (Range { start, end }, mut values, mut row) = (self.columns.clone(), self.values, self.rows.start);
        while row < self.rows.end {
            let mut column = start;
            macro_rules! take {
                ($vectors:literal, $count:expr) => {{
                    // SAFETY: these columns of this row belong to the region.
                    unsafe {
                        self.vectors::<I, $vectors>(isa, pass, [row, column], $count, values.add(column - start))
                    };
                    column += $vectors * I::LANES;
                }};
            }
            while column + 4 * I::LANES <= end {
                take!(4, I::LANES);
            }
            while column + 2 * I::LANES <= end {
                take!(2, I::LANES);
            }
            while column < end {
                take!(1, I::LANES.min(end - column));
            }
            (row, values) = (row + self.row_step, values.wrapping_add(self.pitch));
        }
    }

    /// Takes `N` neighbouring vectors of `count` lanes through a pass.
    #[inline(always)]
    unsafe fn vectors<I: Isa, const N: usize>(
        &self,
        isa: I,
        pass: &Pass<'_>,
        place: [usize; 2],
        count: usize,
        sums: *mut f32,
    ) {
        let (row, column) = (self.out.origin[0] + place[0], self.out.origin[1] + place[1]);
        let mut values = [isa.zero(); N];
        macro_rules! each {
            (|$x:ident, $at:ident| $body:expr) => {
                for (vector, $x) in values.iter_mut().enumerate() {
                    let $at = vector * I::LANES;
                    $body;
                }
            };
        }
        // SAFETY: the vectors lie within the region, and `Destination::with_steps` has checked the operands' sizes.
        unsafe {
            macro_rules! read {
                ($values:expr, $at:expr) => {
                    lanes::read(isa, $values.as_ptr().add($at), count)
                };
            }
            each!(|x, at| *x = lanes::read(isa, sums.add(at), count));
            if pass.converts {
                each!(|x, _at| *x = isa.to_f32(isa.to_bits(*x)));
            }
            for step in pass.steps {
                match step {
                    PostOp::Scale(line) => each!(|x, at| *x = isa.mul(*x, read!(line, column + at))),
                    PostOp::ScaleRows(line) => each!(|x, _at| *x = isa.mul(*x, isa.splat(line[row]))),
                    PostOp::Shift(line) => each!(|x, at| *x = isa.add(*x, read!(line, column + at))),
                    PostOp::Add(addend) => {
                        each!(|x, at| *x = isa.add(*x, lanes::read(isa, addend.at(row, column + at), count)))
                    }
                    PostOp::AddStored(addend, grid) => {
                        let bytes = std::slice::from_raw_parts(addend.at(row, column), N * count);
                        let codes = load_codes::<I, N>(isa, bytes, grid.signed);
                        each!(|x, at| {
                            let steps = isa.to_f32(isa.sub_i32(codes[at / I::LANES], isa.splat_i32(grid.zero_point)));
                            *x = isa.add(*x, isa.mul(steps, isa.splat(grid.scale)));
                        });
                    }
                    PostOp::Round(grid) => {
                        each!(|x, _at| *x = isa.mul(isa.round(grid.steps(isa, *x)), isa.splat(grid.scale)));
                    }
                    PostOp::Activate(activation) => {
                        if let Some((low, high)) = activation.bounds() {
                            each!(|x, _at| *x = math::clamp(isa, *x, low, high));
                        }
                    }
                }
            }
            match self.out.outcome {
                _ if !pass.is_last => each!(|x, at| lanes::write(isa, sums.add(at), count, *x)),
                OutType::Sums | OutType::Real => {
                    each!(|x, at| lanes::write(isa, self.out.at(place[0], place[1] + at), count, *x));
                }
                OutType::Stored(grid) => {
                    let mut codes = [isa.splat_i32(grid.zero_point); N];
                    each!(|x, at| codes[at / I::LANES] =
                        isa.add_i32(isa.to_i32(grid.steps(isa, *x)), codes[at / I::LANES]));
                    isa.store_bytes(std::slice::from_raw_parts_mut(self.out.at(place[0], place[1]), N * count), codes);
                }
            }
        }
    }
}

/// Widens `N` whole vectors of bytes, or a part of one.
#[inline(always)]
pub fn load_codes<I: Isa, const N: usize>(isa: I, bytes: &[u8], signed: bool) -> [I::I32; N] {
    let (mut from, mut padded, mut codes) = (bytes, [0; MAX_LANES], [isa.splat_i32(0); N]);
    if from.len() < I::LANES {
        padded[..from.len()].copy_from_slice(from);
        from = &padded;
    }
    for (vector, codes) in codes.iter_mut().enumerate() {
        let from = &from[vector * I::LANES..];
        *codes = if signed { isa.load_i8(bytemuck::cast_slice(from)) } else { isa.load_u8(from) };
    }
    codes
}
