//! What happens to integer sums on their way to memory.
//!
//! Every processor rounds at the same points, and so gives the same bytes. Only activations other than a clamp may
//! differ in their last bit.

use std::ops::Range;

use super::engine::Results;
use super::folded::{Folded, within};
use crate::kernels::activation::Activation;
use crate::kernels::{lanes, math};
use crate::pool::SharedOutput;
use crate::simd::{self, Isa, Level, MAX_LANES};

/// The real numbers that a byte can stand for.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub(super) scale: f32,
    pub(super) inverse: f32,
    pub(super) zero_point: i32,
    pub(super) signed: bool,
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
pub enum Step<'a> {
    /// By one value for each column.
    Scale(&'a [f32]),
    ScaleRows(&'a [f32]),
    /// Adds one value for each column.
    Shift(&'a [f32]),
    /// Adds values that are laid out like the result.
    Add(&'a [f32]),
    AddStored(&'a [u8], Grid),
    /// Moves to the nearest point of the grid.
    Round(Grid),
    Activate(Activation),
}

/// The type of the result.
#[derive(Clone, Copy, Debug)]
pub enum Outcome {
    /// The sums as they are, without any steps.
    Sums,
    Real,
    Stored(Grid),
}

impl Outcome {
    pub fn bytes(&self) -> usize {
        if matches!(self, Self::Stored(_)) { 1 } else { 4 }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Finish<'a> {
    pub steps: &'a [Step<'a>],
    pub outcome: Outcome,
}

/// A part of the result, and the distance between the rows of its sums.
pub(super) struct Block {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub stride: usize,
}

/// A result that tasks fill in, with operands whose sizes have been checked against it.
pub(super) struct Destination<'a> {
    finish: &'a Finish<'a>,
    folded: Option<Folded<'a>>,
    out: SharedOutput<'a, u8>,
    rows: usize,
    columns: usize,
}

/// Steps that run in registers, from one trip through memory to the next.
struct Pass<'a> {
    steps: &'a [Step<'a>],
    /// Whether it begins by turning integers into floats.
    converts: bool,
    is_last: bool,
}

impl<'a> Destination<'a> {
    pub fn new(finish: &'a Finish<'a>, out: &'a mut [u8], rows: usize, columns: usize) -> Self {
        assert_eq!(out.len(), rows * columns * finish.outcome.bytes());
        assert!(finish.steps.iter().all(|step| match *step {
            Step::Scale(line) | Step::Shift(line) => line.len() == columns,
            Step::ScaleRows(line) => line.len() == rows,
            Step::Add(values) => values.len() == rows * columns,
            Step::AddStored(values, _) => values.len() == rows * columns,
            Step::Round(_) | Step::Activate(_) => true,
        }));
        Self { finish, folded: Folded::of(finish), out: SharedOutput::new(out), rows, columns }
    }

    pub fn is_folded(&self) -> bool {
        self.folded.is_some()
    }

    /// The first lines that finishing touches, from this place down.
    #[inline]
    pub fn results(&self, row: usize, column: usize) -> Results {
        let (bytes, out) = (self.finish.outcome.bytes(), self.out.as_mut_ptr().cast_const());
        let addend = self.folded.as_ref().and_then(Folded::addend).map_or(out, <[u8]>::as_ptr);
        let lines = [out, addend].map(|start| start.wrapping_add((row * self.columns + column) * bytes));
        Results { lines, pitch: self.columns * bytes }
    }

    /// Finishes a block, and leaves `sums` dirty.
    ///
    /// # Safety
    /// No other thread may write this block.
    #[inline]
    pub unsafe fn write(&self, level: Level, block: &Block, sums: &mut [i32]) {
        // SAFETY: by the caller's promise.
        unsafe { self.write_from(level, block, bytemuck::cast_slice_mut(sums), true) }
    }

    /// [`write`](Self::write) for values that are floats already.
    pub unsafe fn write_real(&self, level: Level, block: &Block, values: &mut [f32]) {
        // SAFETY: by the caller's promise.
        unsafe { self.write_from(level, block, values, false) }
    }

    #[inline]
    unsafe fn write_from(&self, level: Level, block: &Block, sums: &mut [f32], are_integers: bool) {
        let Block { rows, columns, stride } = block;
        assert!(rows.end <= self.rows && columns.end <= self.columns && columns.len() <= *stride);
        let sums = sums[..rows.len() * stride].as_mut_ptr();
        if let Some(folded) = self.folded.as_ref().filter(|_| are_integers) {
            let out = self.out.as_mut_ptr();
            // SAFETY: the block is within `sums`, the operands and the result.
            return simd::dispatch!(level, |isa| unsafe { folded.write(isa, block, sums, out, self.columns) });
        }
        let converts = are_integers && !matches!(self.finish.outcome, Outcome::Sums);
        let mut pass = Pass { steps: self.finish.steps, converts, is_last: false };
        // Activations beyond a clamp have loops of their own, which keeps this one small.
        for (at, step) in self.finish.steps.iter().enumerate() {
            if let Step::Activate(activation) = step
                && activation.bounds().is_none()
            {
                pass.steps = &pass.steps[..pass.steps.len() - (self.finish.steps.len() - at)];
                // SAFETY: the block is within `sums`, the operands and the result.
                unsafe {
                    self.run(level, &pass, block, sums);
                    activation.apply_rows(level, sums, rows.len(), columns.len(), *stride);
                }
                (pass.steps, pass.converts) = (&self.finish.steps[at + 1..], false);
            }
        }
        // SAFETY: as above.
        unsafe { self.run(level, &Pass { is_last: true, ..pass }, block, sums) };
    }

    unsafe fn run(&self, level: Level, pass: &Pass<'_>, block: &Block, sums: *mut f32) {
        // SAFETY: by the caller's promise.
        simd::dispatch!(level, |isa| unsafe { self.run_with(isa, pass, block, sums) });
    }

    #[inline(always)]
    unsafe fn run_with<I: Isa>(&self, isa: I, pass: &Pass<'_>, block: &Block, sums: *mut f32) {
        let Range { start, end } = block.columns;
        for row in block.rows.clone() {
            let mut column = start;
            // SAFETY: by the caller's promise.
            unsafe {
                let sums = sums.add((row - block.rows.start) * block.stride);
                while column + 4 * I::LANES <= end {
                    self.vectors::<I, 4>(isa, pass, [row, column], I::LANES, sums.add(column - start));
                    column += 4 * I::LANES;
                }
                while column + 2 * I::LANES <= end {
                    self.vectors::<I, 2>(isa, pass, [row, column], I::LANES, sums.add(column - start));
                    column += 2 * I::LANES;
                }
                while column < end {
                    self.vectors::<I, 1>(
                        isa,
                        pass,
                        [row, column],
                        I::LANES.min(end - column),
                        sums.add(column - start),
                    );
                    column += I::LANES;
                }
            }
        }
    }

    /// Takes `N` neighbouring vectors of `count` lanes through a pass.
    #[inline(always)]
    unsafe fn vectors<I: Isa, const N: usize>(
        &self,
        isa: I,
        pass: &Pass<'_>,
        [row, column]: [usize; 2],
        count: usize,
        sums: *mut f32,
    ) {
        let (index, mut values) = (row * self.columns + column, [isa.zero(); N]);
        macro_rules! each {
            (|$x:ident, $at:ident| $body:expr) => {
                for (vector, $x) in values.iter_mut().enumerate() {
                    let $at = vector * I::LANES;
                    $body;
                }
            };
        }
        // SAFETY: by the caller's promise, and since `new` has checked the operands' sizes.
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
                    Step::Scale(line) => each!(|x, at| *x = isa.mul(*x, read!(line, column + at))),
                    Step::ScaleRows(line) => each!(|x, _at| *x = isa.mul(*x, isa.splat(line[row]))),
                    Step::Shift(line) => each!(|x, at| *x = isa.add(*x, read!(line, column + at))),
                    Step::Add(addend) => each!(|x, at| *x = isa.add(*x, read!(addend, index + at))),
                    Step::AddStored(addend, grid) => {
                        let codes =
                            load_codes::<I, N>(isa, addend.get_unchecked(index..index + N * count), grid.signed);
                        each!(|x, at| {
                            let steps = isa.to_f32(isa.sub_i32(codes[at / I::LANES], isa.splat_i32(grid.zero_point)));
                            *x = isa.add(*x, isa.mul(steps, isa.splat(grid.scale)));
                        });
                    }
                    Step::Round(grid) => {
                        each!(|x, _at| *x = isa.mul(isa.round(grid.steps(isa, *x)), isa.splat(grid.scale)));
                    }
                    Step::Activate(activation) => {
                        if let Some((low, high)) = activation.bounds() {
                            each!(|x, _at| *x = math::clamp(isa, *x, low, high));
                        }
                    }
                }
            }
            let out = self.out.as_mut_ptr();
            match self.finish.outcome {
                _ if !pass.is_last => each!(|x, at| lanes::write(isa, sums.add(at), count, *x)),
                Outcome::Sums | Outcome::Real => {
                    each!(|x, at| lanes::write(isa, out.cast::<f32>().add(index + at), count, *x));
                }
                Outcome::Stored(grid) => {
                    let mut codes = [isa.splat_i32(grid.zero_point); N];
                    each!(|x, at| codes[at / I::LANES] =
                        isa.add_i32(isa.to_i32(grid.steps(isa, *x)), codes[at / I::LANES]));
                    isa.store_bytes(std::slice::from_raw_parts_mut(out.add(index), N * count), codes);
                }
            }
        }
    }
}

/// Widens `N` whole vectors of bytes, or a part of one.
#[inline(always)]
pub(super) fn load_codes<I: Isa, const N: usize>(isa: I, bytes: &[u8], signed: bool) -> [I::I32; N] {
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
