//! Maximum and average pooling on channels-last tensors of up to three spatial axes.

#![allow(unsafe_code, reason = "windows are read through pointers whose bounds are checked once per image")]

use super::fold::{Fold, Max, Sum};
use super::slide::Slide;
use super::{GRAIN_BYTES, lanes};
use crate::pool;
use crate::simd::{self, Isa};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    Max,
    /// The mean of the taps on the input.
    Average,
    /// The mean of the taps on the input and on its padding, which counts as zeros.
    AverageWithPadding,
}

/// Pools a batch of `[depth, height, width, channels]` volumes. [`Slide::UNIT`] stands for a missing axis.
pub fn pool(pooling: Pooling, slides: &[Slide; 3], channels: usize, input: &[f32], out: &mut [f32]) {
    let taps = slides.iter().fold(1usize, |taps, slide| taps.saturating_mul(slide.kernel.min(slide.input)));
    let grain = GRAIN_BYTES.div_ceil((taps + 4).saturating_mul(channels.max(16)));
    let (level, job) = (simd::level(), Job { pooling, slides, channels, input });
    pool::for_each_rows(out, channels, grain, |pixels, out| match pooling {
        Pooling::Max => simd::dispatch!(level, |isa| job.pixels::<_, Max>(isa, pixels.start, out)),
        _ => simd::dispatch!(level, |isa| job.pixels::<_, Sum>(isa, pixels.start, out)),
    });
}

struct Job<'a> {
    pooling: Pooling,
    slides: &'a [Slide; 3],
    channels: usize,
    input: &'a [f32],
}

/// The taps of one output pixel that fall on the input.
struct Window {
    first: *const f32,
    taps: [usize; 3],
    steps: [usize; 3],
    scale: f32,
}

impl Job<'_> {
    #[inline(always)]
    fn pixels<I: Isa, F: Fold>(&self, isa: I, first: usize, mut out: &mut [f32]) {
        let ([depth, height, width], channels) = (self.slides, self.channels);
        let strides = [height.input * width.input * channels, width.input * channels, channels];
        let steps = [depth.dilation * strides[0], height.dilation * strides[1], width.dilation * strides[2]];
        let (mut row, mut first_x) = (first / width.output, first % width.output);
        while !out.is_empty() {
            let (y, z, image) =
                (row % height.output, row / height.output % depth.output, row / height.output / depth.output);
            let volume = &self.input[image * depth.input * strides[0]..][..depth.input * strides[0]];
            let ((start_z, taps_z, divisor_z), (start_y, taps_y, divisor_y)) =
                (self.span(depth, z), self.span(height, y));
            let row_start =
                volume.as_ptr().wrapping_offset(start_z * strides[0] as isize + start_y * strides[1] as isize);
            let pixels;
            (pixels, out) = out.split_at_mut(out.len().min((width.output - first_x) * channels));
            for (x, pixel) in (first_x..).zip(pixels.chunks_exact_mut(channels)) {
                let (start_x, taps_x, divisor_x) = self.span(width, x);
                let first = row_start.wrapping_offset(start_x * channels as isize);
                let scale = 1.0 / (divisor_z * divisor_y * divisor_x);
                let window = Window { first, taps: [taps_z, taps_y, taps_x], steps, scale };
                let mut channel = 0;
                // SAFETY: the window holds only taps on the volume, whose length was checked.
                unsafe {
                    while channel + 4 * I::LANES <= channels {
                        window.fold::<I, F, 4>(isa, channel, I::LANES, pixel);
                        channel += 4 * I::LANES;
                    }
                    lanes::for_vectors!(I, channels - channel, |at, count| window.fold::<I, F, 1>(
                        isa,
                        channel + at,
                        count,
                        pixel
                    ));
                }
            }
            (row, first_x) = (row + 1, 0);
        }
    }

    /// The first input position of a window along one axis, its taps on the input, and its share of the divisor.
    #[inline(always)]
    fn span(&self, slide: &Slide, output: usize) -> (isize, usize, f32) {
        let taps = slide.taps(output);
        let divisor = match self.pooling {
            Pooling::Max => 1,
            Pooling::Average => taps.len(),
            Pooling::AverageWithPadding => slide.padded_taps(output),
        };
        (slide.origin(output) + (taps.start * slide.dilation) as isize, taps.len(), divisor as isize as f32)
    }
}

impl Window {
    /// # Safety
    /// `VECTORS` vectors of `count` lanes must be readable from `channel` on, at every tap.
    #[inline(always)]
    unsafe fn fold<I: Isa, F: Fold, const VECTORS: usize>(
        &self,
        isa: I,
        channel: usize,
        count: usize,
        out: &mut [f32],
    ) {
        let mut totals = [isa.splat(F::EMPTY); VECTORS];
        for z in 0..self.taps[0] {
            for y in 0..self.taps[1] {
                for x in 0..self.taps[2] {
                    let tap = channel + z * self.steps[0] + y * self.steps[1] + x * self.steps[2];
                    for (vector, total) in totals.iter_mut().enumerate() {
                        // SAFETY: by the caller's promise.
                        let x = unsafe { lanes::read(isa, self.first.add(tap + vector * I::LANES), count) };
                        *total = F::merge(isa, *total, x);
                    }
                }
            }
        }
        for (vector, total) in totals.into_iter().enumerate() {
            lanes::store(isa, out, channel + vector * I::LANES, count, isa.mul(total, isa.splat(self.scale)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::testing::{Guarded, coordinates, slide, sweep, tapped};

    #[test]
    fn any_window_matches_a_plain_loop() {
        sweep(30, |random| {
            let slides = match random.size(0, 5) {
                0 => [slide(random, 2), slide(random, 2), slide(random, 2)],
                1 | 2 => [Slide::UNIT, Slide::UNIT, slide(random, 90)],
                _ => [Slide::UNIT, slide(random, 6), slide(random, 9)],
            };
            let pooling = random.pick(&[Pooling::Max, Pooling::Average, Pooling::AverageWithPadding]);
            let (batch, channels) = (random.size(1, 2), random.size(1, if slides[0] == Slide::UNIT { 85 } else { 5 }));
            let input = random.floats(batch * channels * slides.iter().map(|s| s.input).product::<usize>(), 1.0);
            let shape = [batch, slides[0].output, slides[1].output, slides[2].output];
            let mut out = Guarded::new(shape.iter().product::<usize>() * channels);
            pool(pooling, &slides, channels, &input, out.slice());
            let kernel = slides.map(|slide| slide.kernel);
            let expected = coordinates(&shape).flat_map(|index| {
                let pixel = |tap: Vec<usize>| {
                    (0..3).try_fold(index[0], |at, a| {
                        Some(at * slides[a].input + tapped(&slides[a], index[a + 1], tap[a])?)
                    })
                };
                let (pixels, input): (Vec<usize>, _) = (coordinates(&kernel).filter_map(pixel).collect(), &input);
                (0..channels).map(move |channel| {
                    let values = pixels.iter().map(|pixel| f64::from(input[pixel * channels + channel]));
                    match pooling {
                        Pooling::Max => values.fold(f64::NEG_INFINITY, f64::max),
                        Pooling::Average => values.sum::<f64>() / pixels.len() as f64,
                        Pooling::AverageWithPadding => values.sum::<f64>() / kernel.iter().product::<usize>() as f64,
                    }
                })
            });
            out.assert_close(expected, 1e-6, &(pooling, slides, channels));
        });
    }
}
