//! Maximum and average pooling on channels-last tensors of up to three spatial axes.
//!
//! The input rows under an output row are first folded into one line, with its padding written out, and that line is
//! then folded along itself. Both steps run over flat memory, so few channels vectorize as well as many.

#![allow(unsafe_code, reason = "taps are read through pointers whose bounds are checked once per run of values")]

use std::ops::Range;

use super::fold::{Fold, Max, Sum};
use super::slide::Slide;
use super::walk::pieces;
use super::{GRAIN_BYTES, lanes};
use crate::pool;
use crate::simd::{self, Isa};

/// The values in a line that stays in the first-level cache.
const LINE_LEN: usize = 4096;
/// With fewer channels, a strided window is cheaper to compute at every position and then thin out.
const FEW_CHANNELS: usize = 4;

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
    let [depth, height, width] = slides;
    let taps = (depth.kernel * height.kernel).saturating_mul(width.stride).saturating_add(width.kernel + 4);
    let extent = (width.kernel - 1) * width.dilation + 1;
    // Neighbouring lines overlap by a window, so a line holds at least two.
    let longest = ((LINE_LEN / channels).max(2 * extent) - extent) / width.stride + 1;
    let job = Job { pooling, slides, channels, input, longest: longest.min(width.output), extent };
    let (level, line_len) =
        (simd::level(), (job.columns(job.longest) * channels + 1).next_multiple_of(simd::MAX_LANES));
    pool::for_each_rows(out, channels, GRAIN_BYTES.div_ceil(taps.saturating_mul(channels)), |pixels, out| {
        pool::with_scratch(2 * line_len, |lines| match pooling {
            Pooling::Max => simd::dispatch!(level, |isa| job.run::<_, Max>(isa, pixels, lines, out)),
            _ => simd::dispatch!(level, |isa| job.run::<_, Sum>(isa, pixels, lines, out)),
        });
    });
}

struct Job<'a> {
    pooling: Pooling,
    slides: &'a [Slide; 3],
    channels: usize,
    input: &'a [f32],
    /// The most output pixels that one line serves.
    longest: usize,
    /// The columns that a window covers.
    extent: usize,
}

impl Job<'_> {
    /// The columns of the padded input under a run of output pixels.
    fn columns(&self, pixels: usize) -> usize {
        (pixels - 1) * self.slides[2].stride + self.extent
    }

    #[inline(always)]
    fn run<I: Isa, F: Fold>(&self, isa: I, pixels: Range<usize>, lines: &mut [f32], out: &mut [f32]) {
        let ([depth, height, width], channels) = (self.slides, self.channels);
        let (row_len, (line, spare)) = (width.input * channels, lines.split_at_mut(lines.len() / 2));
        let first_row = pixels.start / width.output;
        let (mut y, mut z, mut image) = (
            first_row % height.output,
            first_row / height.output % depth.output,
            first_row / height.output / depth.output,
        );
        for (_, within, done) in pieces(pixels, width.output) {
            let (planes, rows) = (depth.taps(z), height.taps(y));
            let taps =
                [(planes.len(), depth.dilation * height.input * row_len), (rows.len(), height.dilation * row_len)];
            let corner = |slide: &Slide, at: usize, tap: usize| {
                (slide.origin(at) + (tap * slide.dilation) as isize).max(0) as usize
            };
            let top = ((image * depth.input + corner(depth, z, planes.start)) * height.input
                + corner(height, y, rows.start))
                * row_len;
            let divisor = self.divisor(depth, z) * self.divisor(height, y);
            for first in within.clone().step_by(self.longest) {
                let run = first..within.end.min(first + self.longest);
                let (line, read) = (&mut line[..self.columns(run.len()) * channels], width.inputs_of(run.clone()));
                let before = ((-width.origin(first)).max(0) as usize * channels).min(line.len());
                let (padding, line_rest) = line.split_at_mut(before);
                let (inside, after) = line_rest.split_at_mut(read.len() * channels);
                padding.iter_mut().chain(after).for_each(|x| *x = F::EMPTY);
                fold_taps::<I, F>(isa, self.input, top + read.start * channels, taps, 1.0, inside);
                let out = &mut out[(done + first - within.start) * channels..][..run.len() * channels];
                self.fold_line::<I, F>(isa, line, spare, divisor, out);
                self.correct_borders(run, out);
            }
            y += 1;
            if y == height.output {
                (y, z, image) = if z + 1 == depth.output { (0, 0, image + 1) } else { (0, z + 1, image) };
            }
        }
    }

    /// Divides averages as if each window were whole along the line.
    #[inline(always)]
    fn fold_line<I: Isa, F: Fold>(&self, isa: I, line: &[f32], spare: &mut [f32], divisor: f32, out: &mut [f32]) {
        let (width, channels) = (&self.slides[2], self.channels);
        let taps = [(1, 0), (width.kernel, width.dilation * channels)];
        let scale = if self.pooling == Pooling::Max { 1.0 } else { 1.0 / (divisor * width.kernel as f32) };
        let step = width.stride * channels;
        if width.stride > 1 && channels >= FEW_CHANNELS {
            for (pixel, out) in out.chunks_exact_mut(channels).enumerate() {
                fold_taps::<I, F>(isa, line, pixel * step, taps, scale, out);
            }
            return;
        }
        let everywhere =
            if width.stride == 1 { &mut *out } else { &mut spare[..line.len() - (self.extent - 1) * channels] };
        fold_taps::<I, F>(isa, line, 0, taps, scale, everywhere);
        match (width.stride, channels) {
            (1, _) => {}
            (2, 1) => out.iter_mut().zip(spare.as_chunks::<2>().0).for_each(|(out, pair)| *out = pair[0]),
            (_, 1) => out.iter_mut().zip(spare.iter().step_by(step)).for_each(|(out, &x)| *out = x),
            _ => out
                .chunks_exact_mut(channels)
                .zip(spare.chunks(step))
                .for_each(|(out, x)| out.copy_from_slice(&x[..channels])),
        }
    }

    /// Rescales the averages at either end of `run` whose windows are not whole.
    #[inline(always)]
    fn correct_borders(&self, mut run: Range<usize>, out: &mut [f32]) {
        if self.pooling == Pooling::Max {
            return;
        }
        let (width, first) = (&self.slides[2], run.start);
        for from_start in [true, false] {
            while let Some(x) = if from_start { run.next() } else { run.next_back() } {
                let factor = width.kernel as f32 / self.divisor(width, x);
                if factor == 1.0 {
                    break;
                }
                out[(x - first) * self.channels..][..self.channels].iter_mut().for_each(|mean| *mean *= factor);
            }
        }
    }

    /// One axis's share of an average's divisor.
    #[inline(always)]
    fn divisor(&self, slide: &Slide, output: usize) -> f32 {
        let taps = if self.pooling == Pooling::Average { slide.taps(output).len() } else { slide.padded_taps(output) };
        taps as isize as f32
    }
}

/// Folds the runs of `values` that lie at `start` plus any combination of `taps`, each a count and a step.
#[inline(always)]
fn fold_taps<I: Isa, F: Fold>(
    isa: I,
    values: &[f32],
    start: usize,
    taps: [(usize, usize); 2],
    scale: f32,
    out: &mut [f32],
) {
    let ([(outer, outer_step), (inner, inner_step)], len) = (taps, out.len());
    assert!(
        outer * inner * len == 0 || start + (outer - 1) * outer_step + (inner - 1) * inner_step + len <= values.len()
    );
    let (values, out) = (values.as_ptr().wrapping_add(start), out.as_mut_ptr());
    macro_rules! fold {
        ($offsets:expr, $count:expr) => {{
            let (offsets, empty) = ($offsets, isa.splat(F::EMPTY));
            let mut totals = offsets.map(|_| empty);
            // SAFETY: each offset and its count lie within `len`, and the assertion covers every tap.
            unsafe {
                for first in (0..outer).map(|tap| tap * outer_step) {
                    for tap in (0..inner).map(|tap| values.wrapping_add(first + tap * inner_step)) {
                        for (total, &offset) in totals.iter_mut().zip(&offsets) {
                            *total = F::merge(isa, *total, lanes::read(isa, tap.add(offset), $count));
                        }
                    }
                }
                for (&total, &offset) in totals.iter().zip(&offsets) {
                    lanes::write(isa, out.add(offset), $count, isa.mul(total, isa.splat(scale)));
                }
            }
        }};
    }
    if len >= I::LANES {
        // Vectors that would pass the end overlap the ones before them instead.
        for at in (0..len).step_by(4 * I::LANES) {
            fold!([0, 1, 2, 3].map(|vector| (at + vector * I::LANES).min(len - I::LANES)), I::LANES);
        }
    } else if len > 0 {
        fold!([0], len);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::testing::{Guarded, coordinates, slide, sweep, tapped};

    #[test]
    fn any_window_matches_a_plain_loop() {
        sweep(60, |random| {
            let slides = match random.size(0, 5) {
                0 => [slide(random, 2), slide(random, 2), slide(random, 2)],
                1 | 2 => [Slide::UNIT, Slide::UNIT, slide(random, 90)],
                _ => [Slide::UNIT, slide(random, 6), slide(random, 9)],
            };
            let pooling = random.pick(&[Pooling::Max, Pooling::Average, Pooling::AverageWithPadding]);
            let (batch, channels) =
                (random.size(1, 2), random.pick(&[1, 1, 2, 5, if slides[0] == Slide::UNIT { 85 } else { 3 }]));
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
