//! Depthwise convolution with any window.
//!
//! A tile is one vector of channels for [`PIXELS`] neighbours in an output row, summed in registers. The common
//! widths and strides have tiles that load each input once per kernel row; the others load once per tap.

use super::OutputRows;
use crate::kernels::accuracy::LONGEST_SUM;
use crate::kernels::long_sums::LongSums;
use crate::kernels::window::WindowAxis;
use crate::kernels::{lanes, math};
use crate::simd::{self, Isa, Level, MAX_LANES};

/// Enough sums to hide the latency of a multiply-add, and a divisor of the usual image widths.
pub(super) const PIXELS: usize = 7;
/// The kernel width of the tile that takes its sizes at run time.
const ANY: usize = 0;
/// The kernel width of the tile that takes its taps in runs of [`PIXELS`].
const WIDE: usize = 1;
/// In place of a stride beside [`ANY`]: the window has too many taps for one running sum.
const LONG: usize = 1;

/// Computes one row.
///
/// # Safety
/// The tensors in `row` must have its sizes, and no other thread may touch its output. The same holds for the functions below.
pub(super) unsafe fn run(level: Level, row: &OutputRows) {
    macro_rules! tiles {
        ($kernel:expr, $stride:expr) => {
            // SAFETY: the constants are those of the row's window, or stand for any.
            simd::dispatch!(level, |isa| unsafe { tiles::<_, $kernel, $stride>(isa, row) })
        };
    }
    match (row.width.kernel, row.width.stride, row.width.dilation) {
        _ if row.filter.taps > LONGEST_SUM => tiles!(ANY, LONG),
        _ if row.filter.channels < level.lanes() => tiles!(ANY, ANY),
        (3, 1, 1) => tiles!(3, 1),
        (3, 2, 1) => tiles!(3, 2),
        (5, 1, 1) => tiles!(5, 1),
        (5, 2, 1) => tiles!(5, 2),
        (7, 1, 1) => tiles!(7, 1),
        (7.., 1, 1) => tiles!(WIDE, 1),
        _ => tiles!(ANY, ANY),
    }
}

/// What one tile reads.
#[derive(Clone, Copy)]
struct TileInput {
    /// The first column of the first kernel row on the image; the column itself may lie in the padding.
    input: *const f32,
    origin: isize,
    /// The weights of that kernel row.
    weights: *const f32,
    kernel_rows: usize,
    /// From one kernel row to the next, in the input and the weights.
    row_steps: [usize; 2],
    /// The planes of the kernel that lie on the input, and the steps between them in the input and the weights.
    planes: usize,
    plane_steps: [usize; 2],
    /// From one pixel of the input to the next.
    pitch: usize,
}

#[inline(always)]
unsafe fn tiles<I: Isa, const KERNEL: usize, const STRIDE: usize>(isa: I, row: &OutputRows) {
    let &OutputRows { filter, depth, height, width, z, y, input, ref out } = row;
    let (bounds, pitch) = (out.limits(), input.pitch());
    let (channels, taps) = (filter.channels, height.taps(y));
    let count = if KERNEL == ANY { I::LANES.min(channels) } else { I::LANES };
    let planes = depth.taps(z);
    let first_plane = depth.origin(z) + (planes.start * depth.dilation) as isize;
    let first_row = first_plane * height.input as isize + height.origin(y) + (taps.start * height.dilation) as isize;
    let plane_steps = [depth.dilation * height.input * width.input * pitch, height.kernel * width.kernel * MAX_LANES];
    let span = width.reach(PIXELS);
    for x in (0..width.output).step_by(PIXELS) {
        let (origin, pixels) = (width.origin(x), PIXELS.min(width.output - x));
        let inside = origin >= 0 && origin as usize + span <= width.input;
        let corner = input.at(0, 0).wrapping_offset((first_row * width.input as isize + origin) * pitch as isize);
        for start in (0..channels).step_by(I::LANES) {
            let (channel, lines) = filter.vector::<I>(start);
            let tile = TileInput {
                input: corner.wrapping_add(channel),
                origin,
                weights: lines.wrapping_add(planes.start * plane_steps[1] + taps.start * width.kernel * MAX_LANES),
                planes: planes.len(),
                plane_steps,
                kernel_rows: taps.len(),
                row_steps: [height.dilation * width.input * pitch, width.kernel * MAX_LANES],
                pitch,
            };
            // SAFETY: `count` channels exist from `channel` on, and only this row's pixels are written.
            unsafe {
                let mut sums = [row.bias(isa, channel, count); PIXELS];
                match (KERNEL, inside) {
                    (ANY, _) => tile.add_by_taps(isa, &width, count, STRIDE == LONG, &mut sums),
                    (WIDE, _) => tile.add_by_runs(isa, &width, &mut sums),
                    (_, true) => tile.add_by_columns::<I, KERNEL, STRIDE, true>(isa, width.input, &mut sums),
                    (_, false) => tile.add_by_columns::<I, KERNEL, STRIDE, false>(isa, width.input, &mut sums),
                }
                let (to, addend, [out_pitch, addend_pitch]) =
                    (out.at::<f32>(x, channel), out.addend(x, channel), out.pitches());
                lanes::unroll!(pixel in PIXELS, {
                    if pixel < pixels {
                        let mut sum = sums[pixel];
                        if !addend.is_null() {
                            sum = isa.add(sum, lanes::read(isa, addend.add(pixel * addend_pitch), count));
                        }
                        lanes::write(isa, to.add(pixel * out_pitch), count, math::clamp(isa, sum, bounds.0, bounds.1));
                    }
                });
            }
        }
    }
}

impl TileInput {
    /// The input and the weights of a kernel row.
    #[inline(always)]
    fn row(&self, plane: usize, row: usize) -> [*const f32; 2] {
        [
            self.input.wrapping_add(plane * self.plane_steps[0] + row * self.row_steps[0]),
            self.weights.wrapping_add(plane * self.plane_steps[1] + row * self.row_steps[1]),
        ]
    }

    #[inline(always)]
    unsafe fn add_by_columns<I: Isa, const KERNEL: usize, const STRIDE: usize, const INSIDE: bool>(
        &self,
        isa: I,
        columns: usize,
        sums: &mut [I::F32; PIXELS],
    ) {
        for plane in 0..self.planes {
            for row in 0..self.kernel_rows {
                // SAFETY: the tile has only kernel rows that lie on the image, and a column is read only if it does too.
                unsafe {
                    let ([input, first_weight], mut weights) = (self.row(plane, row), [isa.zero(); KERNEL]);
                    for (tap, weight) in weights.iter_mut().enumerate() {
                        *weight = isa.read(first_weight.add(tap * MAX_LANES));
                    }
                    lanes::unroll!(column in (PIXELS - 1) * STRIDE + KERNEL, {
                        if INSIDE || ((self.origin + column as isize) as usize) < columns {
                            let x = isa.read(input.wrapping_add(column * self.pitch));
                            for (pixel, sum) in sums.iter_mut().enumerate() {
                                if let Some(&weight) = weights.get(column.wrapping_sub(pixel * STRIDE)) {
                                    *sum = isa.mul_add(x, weight, *sum);
                                }
                            }
                        }
                    });
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn add_by_runs<I: Isa>(mut self, isa: I, width: &WindowAxis, sums: &mut [I::F32; PIXELS]) {
        // SAFETY: each run of taps, and the rest after them, is a narrower kernel on the same rows.
        unsafe {
            for _ in 0..width.kernel / PIXELS {
                if self.origin >= 0 && self.origin as usize + 2 * PIXELS - 1 <= width.input {
                    self.add_by_columns::<I, PIXELS, 1, true>(isa, width.input, sums);
                } else {
                    self.add_by_columns::<I, PIXELS, 1, false>(isa, width.input, sums);
                }
                self.input = self.input.wrapping_add(PIXELS * self.pitch);
                (self.weights, self.origin) =
                    (self.weights.wrapping_add(PIXELS * MAX_LANES), self.origin + PIXELS as isize);
            }
            self.add_by_taps(isa, &WindowAxis { kernel: width.kernel % PIXELS, ..*width }, I::LANES, false, sums);
        }
    }

    #[inline(always)]
    unsafe fn add_by_taps<I: Isa>(
        &self,
        isa: I,
        width: &WindowAxis,
        count: usize,
        is_long: bool,
        sums: &mut [I::F32; PIXELS],
    ) {
        let &WindowAxis { kernel, stride, dilation, input: columns, .. } = width;
        let (mut earlier, mut taken) = (LongSums::none(), 0);
        for plane in 0..self.planes {
            for row in 0..self.kernel_rows {
                let [input, weights] = self.row(plane, row);
                for tap in 0..kernel {
                    if is_long && taken == LONGEST_SUM {
                        earlier.carry(isa, sums);
                        taken = 0;
                    }
                    taken += 1;
                    let first = self.origin + (tap * dilation) as isize;
                    let input = input.wrapping_add(tap * dilation * self.pitch);
                    // SAFETY: the tile has only kernel rows that lie on the image, and a column is read only if it does too.
                    unsafe {
                        let weight = isa.read(weights.add(tap * MAX_LANES));
                        if count == I::LANES && first >= 0 && first as usize + (PIXELS - 1) * stride < columns {
                            for (pixel, sum) in sums.iter_mut().enumerate() {
                                *sum = isa.mul_add(isa.read(input.add(pixel * stride * self.pitch)), weight, *sum);
                            }
                            continue;
                        }
                        for (pixel, sum) in sums.iter_mut().enumerate() {
                            if ((first + (pixel * stride) as isize) as usize) < columns {
                                let x = isa.read_partial(input.wrapping_add(pixel * stride * self.pitch), count);
                                *sum = isa.mul_add(x, weight, *sum);
                            }
                        }
                    }
                }
            }
        }
        earlier.finish(isa, sums);
    }
}
