//! The windows of a convolution as the left side of a product: one row per output pixel, holding the channels of
//! each tap in turn. Only a cache-sized block of it exists at a time.

#![allow(unsafe_code, reason = "short runs are copied as whole vectors")]

use std::ops::Range;

use crate::kernels::gemm::{self, GatherRows, Panels};
use crate::kernels::product::{Destination, Matrix};
use crate::kernels::window::WindowAxis;
use crate::simd::{self, Isa, Level};

pub(super) struct Windows<'a> {
    pub level: Level,
    pub axes: [WindowAxis; 3],
    /// A row for each pixel, and the channels that the windows take.
    pub input: Matrix<'a>,
    pub taken: Range<usize>,
    /// The output pixel, counted over the whole batch, that is row zero.
    pub first_pixel: usize,
}

impl Windows<'_> {
    /// Fills `out`, which has a row for each window. Windows of one pixel are read where they lie.
    pub fn multiply(&self, weights: Panels<'_>, out: Destination<'_>) {
        let is_pointwise = |along: &WindowAxis| {
            [along.kernel, along.stride] == [1; 2] && along.input == along.output && along.pad_before == 0
        };
        if self.taken.is_empty() || !self.axes.iter().all(is_pointwise) {
            return gemm::multiply_gathered(self, weights, out);
        }
        let pixels = self.first_pixel..self.first_pixel + out.size()[0];
        gemm::multiply(self.input.part(pixels, self.taken.clone()), weights, out);
    }
}

impl GatherRows for Windows<'_> {
    fn gather(&self, rows: Range<usize>, depth: Range<usize>, to: &mut [f32], stride: usize) {
        if depth.is_empty() {
            return;
        }
        assert!(depth.len() + self.level.lanes() <= stride && rows.len() * stride <= to.len());
        let line_len = self.axes[2].output;
        let (mut pixel, end) = (self.first_pixel + rows.start, self.first_pixel + rows.end);
        let mut to = to.as_mut_ptr();
        while pixel < end {
            let (line, start) = (pixel / line_len, pixel % line_len);
            let outputs = start..line_len.min(start + end - pixel);
            pixel += outputs.len();
            let next = to.wrapping_add(outputs.len() * stride);
            // SAFETY: the assertion checked the rows and their spare room.
            simd::dispatch!(self.level, |isa| unsafe { self.gather_line(isa, line, outputs, &depth, to, stride) });
            to = next;
        }
    }
}

/// The windows of some pixels of one group.
pub(super) struct SomeWindows<'a> {
    pub all: Windows<'a>,
    /// Pairs of that group and a pixel, in ascending order.
    pub chosen: &'a [(usize, usize)],
}

impl GatherRows for SomeWindows<'_> {
    fn gather(&self, rows: Range<usize>, depth: Range<usize>, mut to: &mut [f32], stride: usize) {
        for neighbours in self.chosen[rows].chunk_by(|a, b| a.1 + 1 == b.1) {
            let first = neighbours[0].1;
            self.all.gather(first..first + neighbours.len(), depth.clone(), to, stride);
            to = &mut to[neighbours.len() * stride..];
        }
    }
}

impl Windows<'_> {
    /// Gathers for neighbours along the last axis.
    #[inline(always)]
    unsafe fn gather_line<I: Isa>(
        &self,
        isa: I,
        line: usize,
        outputs: Range<usize>,
        depth: &Range<usize>,
        to: *mut f32,
        stride: usize,
    ) {
        let [planes, lines, pixels] = self.axes;
        let (image, plane, line) =
            (line / lines.output / planes.output, line / lines.output % planes.output, line % lines.output);
        let (channels, dense) = (self.input.size()[1], self.input.as_slice());
        // A run is as many taps as lie side by side in the input.
        let are_adjacent = pixels.dilation == 1 && self.taken.len() == channels && dense.is_some();
        let run_taps = if are_adjacent { pixels.kernel } else { 1 };
        let (run_len, input_line_len) = (run_taps * self.taken.len(), pixels.input * channels);
        let (first_tap, mut skipped) = (depth.start / run_len * run_taps, depth.start % run_len);
        let mut tap = [
            first_tap / pixels.kernel / lines.kernel,
            first_tap / pixels.kernel % lines.kernel,
            first_tap % pixels.kernel,
        ];
        let mut done = 0;
        while done < depth.len() {
            let len = (run_len - skipped).min(depth.len() - done);
            let first = planes.input_at(plane, tap[0]).zip(lines.input_at(line, tap[1]));
            let first = first.map(|(plane, line)| (image * planes.input + plane) * lines.input + line);
            let (left, channel) = (
                pixels.origin(outputs.start) + (tap[2] * pixels.dilation) as isize,
                (self.taken.start + skipped) as isize,
            );
            // SAFETY: the run lies within the row, and what it spills is overwritten by the next or is spare.
            unsafe {
                if let Some(values) = dense {
                    let source = first.map_or(&[][..], |line| &values[line * input_line_len..][..input_line_len]);
                    let mut start = left * channels as isize + channel;
                    for row in 0..outputs.len() {
                        copy_run(isa, source, start, len, to.add(row * stride + done));
                        start += (pixels.stride * channels) as isize;
                    }
                } else {
                    for row in 0..outputs.len() {
                        let at = (left + (row * pixels.stride) as isize) as usize;
                        let pixel = first.filter(|_| at < pixels.input).map(|line| line * pixels.input + at);
                        let source = pixel.map_or(&[][..], |pixel| self.input.row(pixel));
                        copy_run(isa, source, channel, len, to.add(row * stride + done));
                    }
                }
            }
            (done, skipped) = (done + len, 0);
            tap[2] += run_taps;
            if tap[2] == pixels.kernel {
                tap = if tap[1] + 1 == lines.kernel { [tap[0] + 1, 0, 0] } else { [tap[0], tap[1] + 1, 0] };
            }
        }
    }
}

/// Copies `len` values from `start` on, with zeros for those outside `source`.
///
/// # Safety
/// `to` must have room for `len` values and a vector more.
#[inline(always)]
unsafe fn copy_run<I: Isa>(isa: I, source: &[f32], start: isize, len: usize, to: *mut f32) {
    // SAFETY: reads are checked against the source, and each write starts before `len`.
    unsafe {
        let mut at = 0;
        if start >= 0 && start as usize + len.next_multiple_of(I::LANES) <= source.len() {
            while at < len {
                isa.write(to.add(at), isa.read(source.as_ptr().add(start as usize + at)));
                at += I::LANES;
            }
            return;
        }
        let within_run = |position: isize| (position - start).clamp(0, len as isize) as usize;
        let present = within_run(0)..within_run(source.len() as isize);
        while at < len {
            let (end, x) = if present.contains(&at) {
                let count = I::LANES.min(present.end - at);
                (at + count, isa.read_partial(source.as_ptr().offset(start + at as isize), count))
            } else {
                ((at + I::LANES).min(if at < present.start { present.start } else { len }), isa.zero())
            };
            isa.write(to.add(at), x);
            at = end;
        }
    }
}
