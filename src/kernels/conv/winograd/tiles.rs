//! Moving tiles between images and points, a vector of channels at a time.

#![allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]

use std::hint::black_box;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use super::plan::{Plan, Variant};
use super::points;
use crate::kernels::gemm::{Addend, Epilogue};
use crate::kernels::slide::Slide;
use crate::kernels::{lanes, math};
use crate::pool::SharedOutput;
use crate::simd::{self, Isa, Level};

/// One of the two axes of a tile.
#[derive(Clone, Copy)]
struct Side {
    slide: Slide,
    /// The outputs of one tile, and the number of tiles.
    outputs: usize,
    tiles: usize,
    /// The values from one position to the next.
    input_pitch: usize,
    output_pitch: usize,
}

/// The tensors of one run, as tiles.
pub(super) struct Tiles<'a> {
    pub level: Level,
    pub count: usize,
    /// Whether the pieces are the four phases of a stride of two, and one vector holds the channels of them all.
    is_stem: bool,
    plan: &'a Plan,
    planes: Slide,
    sides: [Side; 2],
    input: &'a [f32],
    out: SharedOutput<'a, f32>,
    /// The values in a plane of the input and of the output.
    plane_lens: [usize; 2],
    epilogue: &'a Epilogue<'a>,
    spoiled: AtomicBool,
}

/// Where a tile lies in the output.
#[derive(Clone, Copy)]
struct Place {
    /// Counted over the whole batch.
    plane: usize,
    /// Among the tiles of each side.
    index: [usize; 2],
}

/// Calls a method with the sizes of the variant as constants: points and outputs across the lines, then along them.
macro_rules! with_sizes {
    ($tiles:ident.$method:ident($($argument:expr),*)) => {
        match $tiles.plan.variant {
            Variant::Square2Of3 => with_sizes!(@call $tiles.$method::<4, 2, 4, 2>($($argument),*)),
            Variant::Square4Of3 => with_sizes!(@call $tiles.$method::<6, 4, 6, 4>($($argument),*)),
            Variant::Square3Of4 => with_sizes!(@call $tiles.$method::<6, 3, 6, 3>($($argument),*)),
            Variant::Square2Of5 => with_sizes!(@call $tiles.$method::<6, 2, 6, 2>($($argument),*)),
            Variant::Line4Of3 => with_sizes!(@call $tiles.$method::<1, 1, 6, 4>($($argument),*)),
            Variant::Line3Of4 => with_sizes!(@call $tiles.$method::<1, 1, 6, 3>($($argument),*)),
        }
    };
    (@call $tiles:ident.$method:ident::<$($size:literal),*>($($argument:expr),*)) => {
        simd::dispatch!($tiles.level, |isa| $tiles.$method::<_, $($size),*>(isa, $($argument),*))
    };
}

impl<'a> Tiles<'a> {
    /// Each tensor comes with its channel count. Panics unless the lengths agree.
    pub fn new(
        plan: &'a Plan,
        slides: &[Slide; 3],
        (input, inputs): (&'a [f32], usize),
        (out, outputs): (&'a mut [f32], usize),
        epilogue: &'a Epilogue<'a>,
    ) -> Self {
        let [planes, height, width] = *slides;
        let plane_lens = [height.input * width.input * inputs, height.output * width.output * outputs];
        let batch = out.len() / (planes.output * plane_lens[1]);
        assert_eq!(input.len(), batch * planes.input * plane_lens[0]);
        assert!(!matches!(epilogue.addend, Addend::Values(values) if values.len() < out.len()));
        assert!(epilogue.bias.is_none_or(|bias| bias.len() >= outputs));
        let sides = [0, 1].map(|index| {
            let (axis, algorithm) = (plan.axes[index], plan.variant.axes()[index]);
            let (input_pitch, output_pitch) =
                if axis == 1 { (width.input * inputs, width.output * outputs) } else { (inputs, outputs) };
            let (slide, outputs) = (slides[axis], algorithm.outputs);
            Side { slide, outputs, tiles: algorithm.tiles(slide.output, slide.dilation), input_pitch, output_pitch }
        });
        let count = batch * planes.output * sides[0].tiles * sides[1].tiles;
        let level = simd::level();
        let is_stem = plan.is_stem(inputs) && planes == Slide::UNIT && [height.stride, width.stride] == [2, 2];
        Self {
            level,
            is_stem,
            count,
            plan,
            planes,
            sides,
            input,
            out: SharedOutput::new(out),
            plane_lens,
            epilogue,
            spoiled: AtomicBool::new(false),
        }
    }

    /// Writes `channels` of the inputs of `tiles` at each point: a row for each tile, `stride` apart, in slots
    /// `slot_len` apart.
    ///
    /// # Safety
    /// The tiles and channels must exist, and each slot have room for the rows and a vector more.
    pub unsafe fn evaluate(
        &self,
        tiles: Range<usize>,
        channels: Range<usize>,
        to: *mut f32,
        stride: usize,
        slot_len: usize,
    ) {
        for (row, place) in self.places(tiles).enumerate() {
            let to = to.wrapping_add(row * stride);
            // SAFETY: by the caller's promise. What a piece spills is overwritten by the next.
            unsafe {
                if self.is_stem && with_sizes!(self.evaluate_stem(place, to, slot_len)) {
                    continue;
                }
                for (index, &piece) in self.plan.pieces.iter().enumerate() {
                    with_sizes!(self.evaluate_piece(place, piece, &channels, to.add(index * channels.len()), slot_len));
                }
            }
        }
    }

    /// Writes `channels` of the outputs of `tiles`, from products laid out as `evaluate` lays out inputs.
    ///
    /// # Safety
    /// As for `evaluate`, and nothing else may touch these outputs.
    pub unsafe fn interpolate(
        &self,
        tiles: Range<usize>,
        channels: Range<usize>,
        from: *const f32,
        stride: usize,
        slot_len: usize,
    ) {
        for (row, place) in self.places(tiles).enumerate() {
            // SAFETY: by the caller's promise.
            unsafe { with_sizes!(self.interpolate_tile(place, &channels, from.add(row * stride), slot_len)) }
        }
    }

    /// Whether some output was non-finite or enormous, so that its neighbours cannot be trusted.
    pub fn are_spoiled(&self) -> bool {
        self.spoiled.load(Ordering::Relaxed)
    }

    fn places(&self, tiles: Range<usize>) -> impl Iterator<Item = Place> {
        let [lines, per_line] = self.sides.map(|side| side.tiles);
        let line = tiles.start / per_line;
        let first = Place { plane: line / lines, index: [line % lines, tiles.start % per_line] };
        let next = move |&Place { plane, index: [y, x] }: &Place| {
            Some(match (x + 1 < per_line, y + 1 < lines) {
                (true, _) => Place { plane, index: [y, x + 1] },
                (false, true) => Place { plane, index: [y + 1, 0] },
                (false, false) => Place { plane: plane + 1, index: [0, 0] },
            })
        };
        std::iter::successors(Some(first), next).take(tiles.len())
    }

    /// The first output of a tile along one side.
    #[inline(always)]
    fn first_output(&self, place: Place, side: usize) -> usize {
        let (tile, Side { slide, outputs, .. }) = (place.index[side], self.sides[side]);
        match slide.dilation {
            1 => tile * outputs,
            dilation => tile / dilation * dilation * outputs + tile % dilation,
        }
    }

    /// Along one side, the offset of a piece's first input, the step to the next, and which of them exist.
    #[inline(always)]
    fn inputs_along<const POINTS: usize>(
        &self,
        place: Place,
        side: usize,
        tap: usize,
    ) -> (isize, usize, [bool; POINTS]) {
        let Side { slide, input_pitch, .. } = self.sides[side];
        let first = slide.origin(self.first_output(place, side)) + (tap * slide.dilation) as isize;
        let step = slide.stride * slide.dilation;
        let exist = std::array::from_fn(|point| ((first + (point * step) as isize) as usize) < slide.input);
        (first.wrapping_mul(input_pitch as isize), step.wrapping_mul(input_pitch), exist)
    }

    #[inline(always)]
    unsafe fn evaluate_piece<I: Isa, const PY: usize, const OY: usize, const PX: usize, const OX: usize>(
        &self,
        isa: I,
        place: Place,
        piece: [usize; 3],
        channels: &Range<usize>,
        to: *mut f32,
        slot_len: usize,
    ) {
        let (top, row_step, mut rows) = self.inputs_along::<PY>(place, 0, piece[1]);
        let (left, column_step, columns) = self.inputs_along::<PX>(place, 1, piece[2]);
        let mut plane = place.plane;
        if self.planes != Slide::UNIT {
            let Slide { input, output, dilation, .. } = self.planes;
            let position = (self.planes.origin(plane % output) + (piece[0] * dilation) as isize) as usize;
            (plane, rows) = if position < input { (plane / output * input + position, rows) } else { (0, [false; PY]) };
        }
        let corner = self.input.as_ptr().wrapping_add(plane * self.plane_lens[0] + channels.start);
        let corner = corner.wrapping_offset(top).wrapping_offset(left);
        let last = corner.wrapping_add((PY - 1) * row_step + (PX - 1) * column_step);
        let is_inside = rows[0] && rows[PY - 1] && columns[0] && columns[PX - 1];

        for at in (0..channels.len()).step_by(I::LANES) {
            let (count, to) = (I::LANES.min(channels.len() - at), to.wrapping_add(at));
            let (from, steps) = (corner.wrapping_add(at), [row_step, column_step]);
            // SAFETY: only pixels inside the image are read, and the caller vouches for the slots.
            unsafe {
                // Lanes past the channels are never used, so they may hold anything.
                if is_inside && last.wrapping_add(at + I::LANES) <= self.input.as_ptr_range().end {
                    transform::<I, PY, PX>(
                        isa,
                        from,
                        steps,
                        to,
                        slot_len,
                        #[inline(always)]
                        |_, _, from| isa.read(from),
                    );
                } else {
                    transform::<I, PY, PX>(
                        isa,
                        from,
                        steps,
                        to,
                        slot_len,
                        #[inline(always)]
                        |y, x, from| {
                            if rows[y] && columns[x] { isa.read_partial(from, count) } else { isa.zero() }
                        },
                    );
                }
            }
        }
    }

    /// Evaluates all pieces of a stem at once, and returns true, unless the tile is near a border.
    #[inline(always)]
    unsafe fn evaluate_stem<I: Isa, const PY: usize, const OY: usize, const PX: usize, const OX: usize>(
        &self,
        isa: I,
        place: Place,
        to: *mut f32,
        slot_len: usize,
    ) -> bool {
        let [across, along] = self.sides;
        let (top, left) =
            (across.slide.origin(self.first_output(place, 0)), along.slide.origin(self.first_output(place, 1)));
        let is_inside = |first: isize, len: usize, side: Side| first >= 0 && first as usize + len <= side.slide.input;
        if const { PY < 6 } || !is_inside(top, 2 * PY, across) || !is_inside(left, 2 * PX, along) {
            return false;
        }
        // A vector takes two pixels from one line and, in the lanes after them, two from the next.
        let corner =
            place.plane * self.plane_lens[0] + top as usize * across.input_pitch + left as usize * along.input_pitch;
        let steps = [2 * across.input_pitch, 2 * along.input_pitch];
        let (upper, to_lower) = (isa.first_lanes(steps[1]), across.input_pitch - steps[1]);
        if corner + (PY - 1) * steps[0] + (PX - 1) * steps[1] + to_lower + I::LANES > self.input.len() {
            return false;
        }
        // SAFETY: the last read has been checked, and the caller vouches for the slots.
        unsafe {
            transform::<I, PY, PX>(
                isa,
                self.input.as_ptr().add(corner),
                steps,
                to,
                slot_len,
                #[inline(always)]
                |_, _, from| isa.select(upper, isa.read(from), isa.read(from.add(to_lower))),
            );
        }
        true
    }

    #[inline(always)]
    unsafe fn interpolate_tile<I: Isa, const PY: usize, const OY: usize, const PX: usize, const OX: usize>(
        &self,
        isa: I,
        place: Place,
        channels: &Range<usize>,
        from: *const f32,
        slot_len: usize,
    ) {
        let [across, along] = self.sides;
        let (top, left) = (self.first_output(place, 0), self.first_output(place, 1));
        let pitch = [across.slide.dilation * across.output_pitch, along.slide.dilation * along.output_pitch];
        let corner =
            place.plane * self.plane_lens[1] + top * across.output_pitch + left * along.output_pitch + channels.start;
        let rows = (0..OY).take_while(|y| top + y * across.slide.dilation < across.slide.output).count();
        let columns = (0..OX).take_while(|x| left + x * along.slide.dilation < along.slide.output).count();
        let out = self.out.as_mut_ptr().wrapping_add(corner);
        let addend = match self.epilogue.addend {
            Addend::Values(values) => Some(values[corner..].as_ptr()),
            _ => None,
        };
        let bounds = self.epilogue.activation.bounds();
        let (low, high) = bounds.unwrap_or((f32::NEG_INFINITY, f32::INFINITY));
        let mut all_squares = isa.zero();

        for at in (0..channels.len()).step_by(I::LANES) {
            let count = I::LANES.min(channels.len() - at);
            let bias = match self.epilogue.bias {
                Some(bias) => isa.load_partial(&bias[channels.start + at..]),
                None => isa.zero(),
            };
            // As in `transform`.
            let (pitch, slot_len) = black_box((pitch, slot_len));
            let mut half = [[isa.zero(); OX]; PY];
            for y in 0..PY {
                let mut row = [isa.zero(); PX];
                for x in 0..PX {
                    // SAFETY: the caller vouches for the slots.
                    row[x] = unsafe { isa.read(from.add((y * PX + x) * slot_len + at)) };
                }
                half[y] = points::interpolate(isa, row);
            }
            let mut squares = isa.zero();
            for x in 0..OX {
                let mut column = [isa.zero(); PY];
                for y in 0..PY {
                    column[y] = half[y][x];
                }
                let column = points::interpolate::<I, PY, OY>(isa, column);
                // Every point reaches one of the four corners.
                if x == 0 || x + 1 == OX {
                    squares = isa.mul_add(column[0], column[0], isa.mul_add(column[OY - 1], column[OY - 1], squares));
                }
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
            all_squares = isa.add(all_squares, lanes::fill_rest(isa, squares, count, 0.0));
        }
        if isa.any(isa.is_nan(isa.sub(all_squares, all_squares))) {
            self.spoiled.store(true, Ordering::Relaxed);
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

/// Evaluates the vectors that `read` gives for the positions `steps` apart from `from` on, into slots from `to` on.
#[inline(always)]
unsafe fn transform<I: Isa, const PY: usize, const PX: usize>(
    isa: I,
    from: *const f32,
    steps: [usize; 2],
    to: *mut f32,
    slot_len: usize,
    read: impl Fn(usize, usize, *const f32) -> I::F32,
) {
    // Or else the compiler works out every address before the caller's loop, and spills them all.
    let (steps, slot_len) = black_box((steps, slot_len));
    let mut half = [[isa.zero(); PY]; PX];
    for x in 0..PX {
        for y in 0..PY {
            half[x][y] = read(y, x, from.wrapping_add(y * steps[0] + x * steps[1]));
        }
        half[x] = points::evaluate(isa, half[x]);
    }
    for y in 0..PY {
        let mut row = [isa.zero(); PX];
        for x in 0..PX {
            row[x] = half[x][y];
        }
        let row = points::evaluate(isa, row);
        for x in 0..PX {
            // SAFETY: the caller vouches for the slots.
            unsafe { isa.write(to.add((y * PX + x) * slot_len), row[x]) };
        }
    }
}
