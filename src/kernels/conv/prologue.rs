//! Pixels whose channels are changed on their way into a product, so that the changed image never exists whole.

use std::ops::Range;

use crate::kernels::gemm::GatherRows;
use crate::kernels::lanes::{self, for_vectors};
use crate::kernels::product::Matrix;
use crate::kernels::walk::pieces;
use crate::simd::{self, Isa, Level};

pub struct ChangedPixels<'a> {
    pub level: Level,
    /// A row for each pixel.
    pub input: Matrix<'a>,
    pub change: PixelChange<'a>,
}

/// The operands of a [`Prologue`](crate::ir::ops::Prologue).
pub enum PixelChange<'a> {
    /// A row for each image.
    Gates(Matrix<'a>),
    /// The scales and the shifts.
    Preactivation([&'a [f32]; 2]),
}

impl GatherRows for ChangedPixels<'_> {
    fn gather(&self, rows: Range<usize>, depth: Range<usize>, to: &mut [f32], stride: usize) {
        let pixel = |row: usize| &self.input.row(rows.start + row)[depth.clone()];
        match self.change {
            PixelChange::Gates(gates) => {
                for (image, pixels, done) in pieces(rows.clone(), self.input.size()[0] / gates.size()[0]) {
                    let gates = &gates.row(image)[depth.clone()];
                    simd::dispatch!(self.level, |isa| for row in done..done + pixels.len() {
                        multiply(isa, pixel(row), gates, &mut to[row * stride..]);
                    });
                }
            }
            PixelChange::Preactivation(lines) => {
                let lines = lines.map(|line| &line[depth.clone()]);
                simd::dispatch!(self.level, |isa| for row in 0..rows.len() {
                    preactivate(isa, pixel(row), lines, &mut to[row * stride..]);
                });
            }
        }
    }
}

#[inline(always)]
fn multiply<I: Isa>(isa: I, values: &[f32], gates: &[f32], to: &mut [f32]) {
    for_vectors!(I, gates.len(), |at, count| {
        isa.store(&mut to[at..], isa.mul(lanes::load(isa, values, at, count), lanes::load(isa, gates, at, count)));
    });
}

#[inline(always)]
fn preactivate<I: Isa>(isa: I, values: &[f32], [scales, shifts]: [&[f32]; 2], to: &mut [f32]) {
    for_vectors!(I, values.len(), |at, count| {
        let scaled = isa.mul(lanes::load(isa, values, at, count), lanes::load(isa, scales, at, count));
        isa.store(&mut to[at..], isa.max(isa.zero(), isa.add(scaled, lanes::load(isa, shifts, at, count))));
    });
}
