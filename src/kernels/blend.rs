//! Combining a few pixels of a channels-last image into one.

use super::lanes::{self, for_vectors};
use crate::simd::{self, Isa, Level};

/// Writes the sum of the weighted pixels, or with `max` the largest of them and `floor`. A term is the position of a
/// pixel's first channel in `image` and its weight.
pub fn blend(level: Level, image: &[f32], terms: &[(usize, f32)], max: Option<f32>, out: &mut [f32]) {
    simd::dispatch!(level, |isa| blend_with(isa, image, terms, max, out));
}

#[inline(always)]
fn blend_with<I: Isa>(isa: I, image: &[f32], terms: &[(usize, f32)], max: Option<f32>, out: &mut [f32]) {
    /// Independent sums, which hide the latency of each.
    const VECTORS: usize = 4;
    let start = isa.splat(max.unwrap_or(0.0));
    let blocked = if max.is_none() { out.len() - out.len() % (VECTORS * I::LANES) } else { 0 };
    for at in (0..blocked).step_by(VECTORS * I::LANES) {
        let mut sums = [start; VECTORS];
        for &(pixel, weight) in terms {
            let channels = &image[pixel + at..][..VECTORS * I::LANES];
            for (vector, sum) in sums.iter_mut().enumerate() {
                *sum = isa.mul_add(isa.load(&channels[vector * I::LANES..]), isa.splat(weight), *sum);
            }
        }
        for (vector, sum) in sums.into_iter().enumerate() {
            isa.store(&mut out[at + vector * I::LANES..], sum);
        }
    }
    for_vectors!(I, out.len() - blocked, |at, count| {
        let mut total = start;
        for &(pixel, weight) in terms {
            let term = isa.mul(lanes::load(isa, image, pixel + blocked + at, count), isa.splat(weight));
            total = if max.is_some() { isa.max(term, total) } else { isa.add(term, total) };
        }
        lanes::store(isa, out, blocked + at, count, total);
    });
}
