//! Moving tiles between images and points, a vector of channels at a time.

#![allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]

use std::ops::Range;

use super::Variant;
use super::points::{self, Algorithm};
use crate::kernels::gemm::{Addend, Epilogue};
use crate::kernels::math;
use crate::kernels::slide::Slide;
use crate::pool::SharedOutput;
use crate::simd::{self, Isa, Level};

/// The tiles along an axis. With dilation, a tile takes every `dilation`th position, and that many are interleaved.
pub(super) fn count(outputs: usize, dilation: usize, algorithm: Algorithm) -> usize {
    let span = dilation.saturating_mul(algorithm.outputs);
    outputs / span * dilation + (outputs % span).min(dilation)
}

/// The images of one run, whose lengths have been checked.
pub(super) struct Tiles<'a> {
    pub level: Level,
    variant: Variant,
    slides: [Slide; 2],
    counts: [usize; 2],
    input: &'a [f32],
    inputs: usize,
    out: SharedOutput<'a, f32>,
    outputs: usize,
    epilogue: &'a Epilogue<'a>,
}

/// Calls a method with the sizes of the variant as constants: points and outputs along the height, then the width.
macro_rules! with_sizes {
    ($tiles:ident.$method:ident($($argument:expr),*)) => {
        match $tiles.variant {
            Variant::Square2Of3 => with_sizes!(@call $tiles.$method::<4, 2, 4, 2>($($argument),*)),
            Variant::Square4Of3 => with_sizes!(@call $tiles.$method::<6, 4, 6, 4>($($argument),*)),
            Variant::Square2Of5 => with_sizes!(@call $tiles.$method::<6, 2, 6, 2>($($argument),*)),
            Variant::Line4Of3 => with_sizes!(@call $tiles.$method::<1, 1, 6, 4>($($argument),*)),
            Variant::Line2Of5 => with_sizes!(@call $tiles.$method::<1, 1, 6, 2>($($argument),*)),
        }
    };
    (@call $tiles:ident.$method:ident::<$($size:literal),*>($($argument:expr),*)) => {
        simd::dispatch!($tiles.level, |isa| $tiles.$method::<_, $($size),*>(isa, $($argument),*))
    };
}

impl<'a> Tiles<'a> {
    pub fn new(
        variant: Variant,
        slides: [Slide; 2],
        input: &'a [f32],
        inputs: usize,
        out: SharedOutput<'a, f32>,
        outputs: usize,
        epilogue: &'a Epilogue<'a>,
    ) -> Self {
        let counts = [0, 1].map(|axis| count(slides[axis].output, slides[axis].dilation, variant.axes()[axis]));
        Self { level: simd::level(), variant, slides, counts, input, inputs, out, outputs, epilogue }
    }

    pub fn per_image(&self) -> usize {
        self.counts[0] * self.counts[1]
    }

    /// Writes the input channels of tile `index` at each point, `slot_len` apart.
    ///
    /// # Safety
    /// The tile must exist, and each slot have room for the channels in whole vectors.
    pub unsafe fn evaluate(&self, index: usize, to: *mut f32, slot_len: usize) {
        // SAFETY: by the caller's promise.
        unsafe { with_sizes!(self.evaluate_with(index, to, slot_len)) }
    }

    /// Writes `channels` of the outputs of tile `index` from the products at each point, `slot_len` apart.
    ///
    /// # Safety
    /// As for `evaluate`, and nothing else may touch the tile's outputs.
    pub unsafe fn interpolate(&self, index: usize, channels: &Range<usize>, from: *const f32, slot_len: usize) {
        // SAFETY: by the caller's promise.
        unsafe { with_sizes!(self.interpolate_with(index, channels, from, slot_len)) }
    }

    /// The image of a tile, and its first output along each axis.
    #[inline(always)]
    fn locate(&self, index: usize, outputs: [usize; 2]) -> (usize, [usize; 2]) {
        let (line, x) = (index / self.counts[1], index % self.counts[1]);
        let (image, y) = (line / self.counts[0], line % self.counts[0]);
        let first = |axis: usize, tile: usize| match self.slides[axis].dilation {
            1 => tile * outputs[axis],
            dilation => tile / dilation * dilation * outputs[axis] + tile % dilation,
        };
        (image, [first(0, y), first(1, x)])
    }

    #[inline(always)]
    unsafe fn evaluate_with<I: Isa, const PY: usize, const OY: usize, const PX: usize, const OX: usize>(
        &self,
        isa: I,
        index: usize,
        to: *mut f32,
        slot_len: usize,
    ) {
        let ([height, width], (image, [top, left])) = (self.slides, self.locate(index, [OY, OX]));
        let (top, left) = (height.origin(top), width.origin(left));
        let pitch = [height.dilation * width.input * self.inputs, width.dilation * self.inputs];
        let pixel = ((image * height.input) as isize + top) * width.input as isize + left;
        let corner = self.input.as_ptr().wrapping_offset(pixel * self.inputs as isize);
        let rows: [bool; PY] =
            std::array::from_fn(|y| ((top + (y * height.dilation) as isize) as usize) < height.input);
        let columns: [bool; PX] =
            std::array::from_fn(|x| ((left + (x * width.dilation) as isize) as usize) < width.input);
        let is_inside = rows[0] && rows[PY - 1] && columns[0] && columns[PX - 1];

        macro_rules! transform {
            ($at:expr, |$y:ident, $x:ident, $from:ident| $read:expr) => {{
                let mut half = [[isa.zero(); PY]; PX];
                for $x in 0..PX {
                    for $y in 0..PY {
                        let $from = corner.wrapping_add($y * pitch[0] + $x * pitch[1] + $at);
                        half[$x][$y] = $read;
                    }
                    half[$x] = points::evaluate(isa, half[$x]);
                }
                for y in 0..PY {
                    let mut row = [isa.zero(); PX];
                    for x in 0..PX {
                        row[x] = half[x][y];
                    }
                    let row = points::evaluate(isa, row);
                    for x in 0..PX {
                        isa.write(to.add((y * PX + x) * slot_len + $at), row[x]);
                    }
                }
            }};
        }
        for at in (0..self.inputs).step_by(I::LANES) {
            let count = I::LANES.min(self.inputs - at);
            // SAFETY: only pixels inside the image are read, and the caller vouches for the slots.
            unsafe {
                if is_inside && count == I::LANES {
                    transform!(at, |y, x, from| isa.read(from));
                } else {
                    transform!(at, |y, x, from| if rows[y] && columns[x] {
                        isa.read_partial(from, count)
                    } else {
                        isa.zero()
                    });
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn interpolate_with<I: Isa, const PY: usize, const OY: usize, const PX: usize, const OX: usize>(
        &self,
        isa: I,
        index: usize,
        channels: &Range<usize>,
        from: *const f32,
        slot_len: usize,
    ) {
        let ([height, width], (image, [top, left])) = (self.slides, self.locate(index, [OY, OX]));
        let pitch = [height.dilation * width.output * self.outputs, width.dilation * self.outputs];
        let corner = ((image * height.output + top) * width.output + left) * self.outputs + channels.start;
        let rows = (0..OY).take_while(|y| top + y * height.dilation < height.output).count();
        let columns = (0..OX).take_while(|x| left + x * width.dilation < width.output).count();
        let out = self.out.as_mut_ptr().wrapping_add(corner);
        let addend = match self.epilogue.addend {
            Addend::None => None,
            Addend::Values(values) => Some(values[corner..].as_ptr()),
            Addend::Output => Some(out.cast_const()),
        };
        let bounds = self.epilogue.activation.bounds();
        let (low, high) = bounds.unwrap_or((f32::NEG_INFINITY, f32::INFINITY));

        for at in (0..channels.len()).step_by(I::LANES) {
            let count = I::LANES.min(channels.len() - at);
            let bias = match self.epilogue.bias {
                Some(bias) => isa.load_partial(&bias[channels.start + at..]),
                None => isa.zero(),
            };
            let mut half = [[isa.zero(); OX]; PY];
            for y in 0..PY {
                let mut row = [isa.zero(); PX];
                for x in 0..PX {
                    // SAFETY: the caller vouches for the slots.
                    row[x] = unsafe { isa.read(from.add((y * PX + x) * slot_len + at)) };
                }
                half[y] = points::interpolate(isa, row);
            }
            for x in 0..OX {
                let mut column = [isa.zero(); PY];
                for y in 0..PY {
                    column[y] = half[y][x];
                }
                let column = points::interpolate::<I, PY, OY>(isa, column);
                for y in 0..OY {
                    if y < rows && x < columns {
                        let (at, mut value) = (y * pitch[0] + x * pitch[1] + at, isa.add(column[y], bias));
                        // SAFETY: the pixel is inside the image.
                        unsafe {
                            if let Some(addend) = addend {
                                value = isa.add(value, isa.read_partial(addend.add(at), count));
                            }
                            isa.write_partial(out.add(at), count, math::clamp(isa, value, low, high));
                        }
                    }
                }
            }
        }
        for y in (0..rows).filter(|_| bounds.is_none()) {
            // SAFETY: these are the pixels just written.
            unsafe {
                self.epilogue.activation.apply_rows(
                    self.level,
                    out.add(y * pitch[0]),
                    columns,
                    channels.len(),
                    pitch[1],
                )
            };
        }
    }
}
