//! Pixels whose channels are multiplied by their image's gates, as the left side of a product.

use std::ops::Range;

use crate::kernels::gemm::Gather;
use crate::kernels::lanes::{self, for_vectors};
use crate::kernels::walk::pieces;
use crate::simd::{self, Isa, Level};

pub struct GatedPixels<'a> {
    pub level: Level,
    /// `[images, pixels, channels]`
    pub input: &'a [f32],
    /// `[images, channels]`
    pub gates: &'a [f32],
    pub pixels: usize,
    pub channels: usize,
}

impl Gather for GatedPixels<'_> {
    fn gather(&self, rows: Range<usize>, depth: Range<usize>, to: &mut [f32], stride: usize) {
        for (image, pixels, done) in pieces(rows, self.pixels) {
            let gates = &self.gates[image * self.channels..][depth.clone()];
            let input = &self.input[(image * self.pixels + pixels.start) * self.channels..];
            simd::dispatch!(self.level, |isa| for row in 0..pixels.len() {
                multiply(isa, &input[row * self.channels..][depth.clone()], gates, &mut to[(done + row) * stride..]);
            });
        }
    }
}

#[inline(always)]
fn multiply<I: Isa>(isa: I, values: &[f32], gates: &[f32], to: &mut [f32]) {
    for_vectors!(I, gates.len(), |at, count| {
        isa.store(&mut to[at..], isa.mul(lanes::load(isa, values, at, count), lanes::load(isa, gates, at, count)));
    });
}
