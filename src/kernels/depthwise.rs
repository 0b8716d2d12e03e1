//! Depthwise convolution on channels-last images.
//!
//! A tile is one vector of channels for [`PIXELS`] neighbours in an output row, summed in registers. The common
//! widths and strides have tiles that load each input once per kernel row; the others load once per tap.

#![allow(unsafe_code, reason = "tiles read through pointers whose bounds are checked once per band")]

use std::ops::Range;

use super::activation::Activation;
use super::slide::Slide;
use super::{GRAIN_BYTES, copy, lanes, math};
use crate::pool;
use crate::simd::{self, Isa, Level, MAX_LANES};

/// Enough sums to hide the latency of a multiply-add, and a divisor of the usual image widths.
const PIXELS: usize = 7;

/// One tap's weights for [`MAX_LANES`] channels.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line([f32; MAX_LANES]);

/// Weights and bias, packed for every instruction set.
pub struct Depthwise {
    /// Output channels.
    channels: usize,
    multiplier: usize,
    kernel: [usize; 2],
    /// For each group of channels, the bias and then the taps in row-major order.
    lines: Vec<Line>,
    activation: Activation,
}

/// Some rows of one image's output, and the input that they read.
pub struct Band<'a> {
    /// Height, then width.
    pub slides: &'a [Slide; 2],
    pub rows: Range<usize>,
    /// The input rows `slides[0].inputs_of(rows)`, with one channel for each output channel.
    pub input: &'a [f32],
    /// Added before the activation; laid out like the band's output.
    pub residual: Option<&'a [f32]>,
}

impl Depthwise {
    /// Packs `weights` of shape `[input channels * multiplier, 1, kernel height, kernel width]`.
    pub fn new(
        weights: &[f32],
        bias: Option<&[f32]>,
        kernel: [usize; 2],
        multiplier: usize,
        activation: Activation,
    ) -> Self {
        let taps = kernel[0] * kernel[1];
        let channels = weights.len() / taps;
        let mut lines = vec![Line([0.0; MAX_LANES]); channels.div_ceil(MAX_LANES) * (taps + 1)];
        for (channel, weights) in weights.chunks_exact(taps).enumerate() {
            let bias = bias.map_or(0.0, |bias| bias[channel]);
            for (line, &value) in lines[channel / MAX_LANES * (taps + 1)..].iter_mut().zip([bias].iter().chain(weights))
            {
                line.0[channel % MAX_LANES] = value;
            }
        }
        Self { channels, multiplier, kernel, lines, activation }
    }

    pub fn channels(&self) -> usize {
        self.channels
    }

    /// Convolves a batch of `[height, width, channels]` images; a signal is an image of height one.
    pub fn run(&self, slides: &[Slide; 2], input: &[f32], residual: Option<&[f32]>, out: &mut [f32]) {
        if self.multiplier == 1 {
            return self.run_matched(slides, input, residual, out);
        }
        pool::with_scratch(input.len() * self.multiplier, |repeated: &mut [f32]| {
            let from = copy::Layout { offset: 0, strides: &[1, 0] };
            let to = copy::Layout { offset: 0, strides: &[self.multiplier as isize, 1] };
            let (source, target) = (bytemuck::cast_slice(input), bytemuck::cast_slice_mut(repeated));
            copy::copy(&[input.len(), self.multiplier], size_of::<f32>(), source, from, target, to);
            self.run_matched(slides, repeated, residual, out);
        });
    }

    /// [`run`](Self::run) on an input with as many channels as the output.
    fn run_matched(&self, slides: &[Slide; 2], input: &[f32], residual: Option<&[f32]>, out: &mut [f32]) {
        let (level, [height, width]) = (simd::level(), slides);
        if *height == Slide::UNIT {
            return self.run_signals(level, width, input, residual, out);
        }
        let (input_row, output_row) = (width.input * self.channels, width.output * self.channels);
        pool::for_each_rows(out, output_row, self.grain(output_row), |rows, out| {
            for (image, within, done) in pieces(rows.clone(), height.output) {
                let read = height.inputs_of(within.clone());
                let input = &input[(image * height.input + read.start) * input_row..][..read.len() * input_row];
                let len = within.len() * output_row;
                let residual = residual.map(|all| &all[(rows.start + done) * output_row..][..len]);
                let band = Band { slides, rows: within, input, residual };
                self.run_band(level, &band, &mut out[done * output_row..][..len]);
            }
        });
    }

    /// A signal is a single row, so threads divide its length instead.
    fn run_signals(&self, level: Level, width: &Slide, input: &[f32], residual: Option<&[f32]>, out: &mut [f32]) {
        let channels = self.channels;
        pool::for_each_rows(out, channels, self.grain(channels).max(PIXELS), |pixels, out| {
            for (signal, within, done) in pieces(pixels.clone(), width.output) {
                let read = width.inputs_of(within.clone());
                let pad_before = (read.start as isize - width.origin(within.start)).max(0) as usize;
                let slides = [Slide::UNIT, Slide { input: read.len(), output: within.len(), pad_before, ..*width }];
                let input = &input[(signal * width.input + read.start) * channels..][..read.len() * channels];
                let len = within.len() * channels;
                let residual = residual.map(|all| &all[(pixels.start + done) * channels..][..len]);
                let band = Band { slides: &slides, rows: 0..1, input, residual };
                self.run_band(level, &band, &mut out[done * channels..][..len]);
            }
        });
    }

    /// How many rows of `row_len` outputs are worth a task.
    fn grain(&self, row_len: usize) -> usize {
        GRAIN_BYTES.div_ceil((row_len * (4 + self.kernel[0] * self.kernel[1] / 2)).max(1))
    }

    /// Computes one band on the calling thread.
    pub fn run_band(&self, level: Level, band: &Band, out: &mut [f32]) {
        let [height, width] = band.slides;
        let read = height.inputs_of(band.rows.clone());
        let (input_row, output_row) = (width.input * self.channels, width.output * self.channels);
        assert_eq!([height.kernel, width.kernel], self.kernel);
        assert_eq!((band.input.len(), out.len()), (read.len() * input_row, band.rows.len() * output_row));
        assert!(band.residual.is_none_or(|residual| residual.len() == out.len()));
        let bounds = self.activation.bounds();
        for (done, (y, out)) in band.rows.clone().zip(out.chunks_exact_mut(output_row)).enumerate() {
            let taps = height.taps(y);
            let first_row = height.origin(y) + (taps.start * height.dilation) as isize - read.start as isize;
            let row = Row {
                input: band.input.as_ptr().wrapping_offset(first_row * input_row as isize),
                row_step: height.dilation * input_row,
                taps,
                width: *width,
                channels: self.channels,
                lines: self.lines.as_ptr().cast(),
                group_len: (self.kernel[0] * self.kernel[1] + 1) * MAX_LANES,
                residual: band.residual.map(|residual| residual[done * output_row..].as_ptr()),
                bounds: bounds.unwrap_or((f32::NEG_INFINITY, f32::INFINITY)),
                out: out.as_mut_ptr(),
            };
            // SAFETY: the lengths were checked above, and `taps` names only rows that the band holds.
            unsafe { row.run(level) };
            if bounds.is_none() {
                self.activation.apply(level, out);
            }
        }
    }
}

/// Cuts `range` at the multiples of `period`. Gives each piece's period, its place in it, and the count before it.
fn pieces(range: Range<usize>, period: usize) -> impl Iterator<Item = (usize, Range<usize>, usize)> {
    (range.start / period..range.end.div_ceil(period)).map(move |index| {
        let (start, end) = (range.start.max(index * period), range.end.min((index + 1) * period));
        (index, start - index * period..end - index * period, start - range.start)
    })
}

/// One output row.
struct Row {
    /// The input row under the first of `taps`.
    input: *const f32,
    row_step: usize,
    /// The kernel rows that fall on the image.
    taps: Range<usize>,
    width: Slide,
    channels: usize,
    lines: *const f32,
    group_len: usize,
    residual: Option<*const f32>,
    bounds: (f32, f32),
    out: *mut f32,
}

/// The kernel width of the tile that takes its sizes at run time.
const ANY: usize = 0;

impl Row {
    /// # Safety
    /// The pointers must be valid for the sizes in the other fields. The same holds for the methods below.
    unsafe fn run(&self, level: Level) {
        macro_rules! tiles {
            ($kernel:expr, $stride:expr, $channels:expr) => {
                // SAFETY: by the caller's promise.
                simd::dispatch!(level, |isa| unsafe { self.tiles::<_, $kernel, $stride>(isa, $channels) })
            };
        }
        let mut whole = self.channels & !(level.lanes() - 1);
        match (self.width.kernel, self.width.stride, self.width.dilation) {
            (3, 1, 1) => tiles!(3, 1, 0..whole),
            (3, 2, 1) => tiles!(3, 2, 0..whole),
            (5, 1, 1) => tiles!(5, 1, 0..whole),
            (5, 2, 1) => tiles!(5, 2, 0..whole),
            (7, 1, 1) => tiles!(7, 1, 0..whole),
            _ => whole = 0,
        }
        if whole < self.channels {
            tiles!(ANY, ANY, whole..self.channels);
        }
    }

    #[inline(always)]
    unsafe fn tiles<I: Isa, const KERNEL: usize, const STRIDE: usize>(&self, isa: I, channels: Range<usize>) {
        for x in (0..self.width.output).step_by(PIXELS) {
            let (origin, pixels) = (self.width.origin(x), PIXELS.min(self.width.output - x));
            let span = (PIXELS - 1) * self.width.stride + (self.width.kernel - 1) * self.width.dilation + 1;
            let inside = origin >= 0 && origin as usize + span <= self.width.input;
            let mut channel = channels.start;
            while channel < channels.end {
                let count = if KERNEL == ANY { I::LANES.min(channels.end - channel) } else { I::LANES };
                // SAFETY: by the caller's promise.
                unsafe {
                    let sums = match (KERNEL, inside) {
                        (ANY, _) => self.sum_by_taps(isa, origin, channel, count),
                        (_, true) => self.sum_by_columns::<I, KERNEL, STRIDE, true>(isa, origin, channel),
                        (_, false) => self.sum_by_columns::<I, KERNEL, STRIDE, false>(isa, origin, channel),
                    };
                    self.finish(isa, sums, x * self.channels + channel, pixels, count);
                }
                channel += I::LANES;
            }
        }
    }

    /// The bias of `channel`, and its weights from the first kernel row in use.
    #[inline(always)]
    unsafe fn weights<I: Isa>(&self, isa: I, channel: usize) -> (I::F32, *const f32) {
        // SAFETY: every channel has a group of lines.
        unsafe {
            let group = self.lines.add(channel / MAX_LANES * self.group_len + channel % MAX_LANES);
            (isa.read(group), group.wrapping_add((1 + self.taps.start * self.width.kernel) * MAX_LANES))
        }
    }

    #[inline(always)]
    unsafe fn sum_by_columns<I: Isa, const KERNEL: usize, const STRIDE: usize, const INSIDE: bool>(
        &self,
        isa: I,
        origin: isize,
        channel: usize,
    ) -> [I::F32; PIXELS] {
        // SAFETY: by the caller's promise; a column is read only if it lies on the image.
        unsafe {
            let (bias, mut weights) = self.weights(isa, channel);
            let mut sums = [bias; PIXELS];
            let mut input = self.input.wrapping_offset(origin * self.channels as isize + channel as isize);
            for _ in self.taps.clone() {
                lanes::unroll!(column in (PIXELS - 1) * STRIDE + KERNEL, {
                    if INSIDE || ((origin + column as isize) as usize) < self.width.input {
                        let x = isa.read(input.wrapping_add(column * self.channels));
                        for (pixel, sum) in sums.iter_mut().enumerate() {
                            let tap = column.wrapping_sub(pixel * STRIDE);
                            if tap < KERNEL {
                                *sum = isa.mul_add(x, isa.read(weights.add(tap * MAX_LANES)), *sum);
                            }
                        }
                    }
                });
                (input, weights) = (input.wrapping_add(self.row_step), weights.wrapping_add(KERNEL * MAX_LANES));
            }
            sums
        }
    }

    #[inline(always)]
    unsafe fn sum_by_taps<I: Isa>(&self, isa: I, origin: isize, channel: usize, count: usize) -> [I::F32; PIXELS] {
        let Slide { kernel, stride, dilation, input: columns, .. } = self.width;
        // SAFETY: by the caller's promise; a column is read only if it lies on the image.
        unsafe {
            let (bias, mut weights) = self.weights(isa, channel);
            let mut sums = [bias; PIXELS];
            for row in 0..self.taps.len() {
                for tap in 0..kernel {
                    let (first, weight) = (origin + (tap * dilation) as isize, isa.read(weights));
                    let input = self.input.wrapping_add(row * self.row_step + channel);
                    let input = input.wrapping_offset(first * self.channels as isize);
                    if count == I::LANES && first >= 0 && first as usize + (PIXELS - 1) * stride < columns {
                        for (pixel, sum) in sums.iter_mut().enumerate() {
                            *sum = isa.mul_add(isa.read(input.add(pixel * stride * self.channels)), weight, *sum);
                        }
                    } else {
                        for (pixel, sum) in sums.iter_mut().enumerate() {
                            if ((first + (pixel * stride) as isize) as usize) < columns {
                                let x = isa.read_partial(input.wrapping_add(pixel * stride * self.channels), count);
                                *sum = isa.mul_add(x, weight, *sum);
                            }
                        }
                    }
                    weights = weights.add(MAX_LANES);
                }
            }
            sums
        }
    }

    #[inline(always)]
    unsafe fn finish<I: Isa>(&self, isa: I, sums: [I::F32; PIXELS], at: usize, pixels: usize, count: usize) {
        lanes::unroll!(pixel in PIXELS, {
            if pixel < pixels {
                let (at, mut sum) = (at + pixel * self.channels, sums[pixel]);
                // SAFETY: the pixel and its `count` channels lie within the row.
                unsafe {
                    if let Some(residual) = self.residual {
                        sum = isa.add(sum, lanes::read(isa, residual.add(at), count));
                    }
                    lanes::write(isa, self.out.add(at), count, math::clamp(isa, sum, self.bounds.0, self.bounds.1));
                }
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::testing::{ACTIVATIONS, Guarded, activate, coordinates, slide, sweep, tapped};

    #[test]
    fn any_window_matches_a_plain_loop() {
        sweep(70, |random| {
            let slides = match random.size(0, 3) {
                0 => [Slide::UNIT, slide(random, 200)],
                _ => [slide(random, 5), slide(random, 26)],
            };
            let [height, width] = &slides;
            let (batch, inputs, multiplier) = (random.size(1, 2), random.size(1, 36), random.pick(&[1, 1, 1, 2]));
            let (channels, taps) = (inputs * multiplier, height.kernel * width.kernel);
            let shape = [batch, height.output, width.output, channels];
            let (len, activation) = (shape.iter().product(), random.pick(&ACTIVATIONS));
            let input = random.floats(batch * height.input * width.input * inputs, 1.0);
            let weights = random.floats(channels * taps, 1.0);
            let bias = random.flag().then(|| random.floats(channels, 1.0));
            let residual = random.flag().then(|| random.floats(len, 1.0));

            let mut out = Guarded::new(len);
            let packed =
                Depthwise::new(&weights, bias.as_deref(), [height.kernel, width.kernel], multiplier, activation);
            packed.run(&slides, &input, residual.as_deref(), out.slice());
            let expected = coordinates(&shape).enumerate().map(|(at, index)| {
                let product = |tap: usize| {
                    let (y, x) =
                        (tapped(height, index[1], tap / width.kernel)?, tapped(width, index[2], tap % width.kernel)?);
                    let pixel = (index[0] * height.input + y) * width.input + x;
                    Some(f64::from(input[pixel * inputs + index[3] / multiplier] * weights[index[3] * taps + tap]))
                };
                let added = bias.as_ref().map_or(0.0, |b| b[index[3]]) + residual.as_ref().map_or(0.0, |r| r[at]);
                activate(activation, (0..taps).filter_map(product).sum::<f64>() + f64::from(added))
            });
            out.assert_close(expected, 5e-6, &(slides, channels, activation));
        });
    }
}
