//! Moving tiles between images and points, a vector of channels at a time.

#![allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]

use std::hint::black_box;
use std::ops::Range;

use super::points;
use super::tiling::{Tiling, Variant};
use crate::kernels::product::{Destination, Matrix};
use crate::kernels::window::WindowAxis;
use crate::kernels::{lanes, math};
use crate::simd::{self, Isa, Level};

/// One of the two axes of a tile.
#[derive(Clone, Copy)]
struct TileAxis {
    window: WindowAxis,
    /// The outputs of one tile, and the number of tiles.
    outputs: usize,
    tiles: usize,
    /// From one position to the next: values of the input, and pixels of the output.
    input_pitch: usize,
    output_pitch: usize,
}

/// The tensors of one run, as tiles.
pub(super) struct ImageTiles<'a> {
    pub level: Level,
    pub count: usize,
    /// Whether the pieces are the four phases of a stride of two, and one vector holds the channels of them all.
    is_stem: bool,
    tiling: &'a Tiling,
    planes: WindowAxis,
    sides: [TileAxis; 2],
    input: Matrix<'a>,
    out: Destination<'a>,
    /// The values in a plane of the input, and the pixels in one of the output.
    plane_lens: [usize; 2],
}

/// Tiles that follow each other along the second side.
#[derive(Clone, Copy)]
struct TileRow {
    /// Counted over the whole batch.
    plane: usize,
    /// The first output along the first side.
    top: usize,
    lefts: Firsts,
}

/// The first output of each of some tiles along one side.
#[derive(Clone, Copy)]
struct Firsts {
    next: usize,
    /// Which of the interleaved tiles is next.
    phase: usize,
    remaining: usize,
    dilation: usize,
    outputs: usize,
}

impl TileAxis {
    fn firsts(&self, tiles: Range<usize>) -> Firsts {
        let (dilation, outputs) = (self.window.dilation, self.outputs);
        let phase = tiles.start % dilation;
        Firsts { next: (tiles.start - phase) * outputs + phase, phase, remaining: tiles.len(), dilation, outputs }
    }
}

impl Iterator for Firsts {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        self.remaining = self.remaining.checked_sub(1)?;
        let first = self.next;
        (self.next, self.phase) = if self.phase + 1 < self.dilation {
            (first + 1, self.phase + 1)
        } else {
            (first - self.phase + self.dilation * self.outputs, 0)
        };
        Some(first)
    }
}

/// Where transformed tiles lie: a row for each tile, in a slot for each point.
#[derive(Clone, Copy)]
pub(super) struct Slots {
    pub start: *mut f32,
    pub row_stride: usize,
    pub slot_len: usize,
}

impl Slots {
    #[inline(always)]
    fn skip_rows(self, rows: usize) -> Self {
        Self { start: self.start.wrapping_add(rows * self.row_stride), ..self }
    }
}

/// Calls a method with the sizes of the variant as constants: points and outputs across the lines, then along them.
macro_rules! with_sizes {
    ($tiles:ident.$method:ident($($argument:expr),*)) => {
        match $tiles.tiling.variant {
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

impl<'a> ImageTiles<'a> {
    /// Panics unless the sizes agree.
    pub fn new(tiling: &'a Tiling, axes: &[WindowAxis; 3], input: Matrix<'a>, out: &'a mut Destination<'_>) -> Self {
        let ([planes, height, width], [rows, columns]) = (*axes, out.float_size());
        let ([pixels, inputs], pitch) = (input.size(), input.pitch());
        let plane_lens = [height.input * width.input * pitch, height.output * width.output];
        let batch = rows / (planes.output * plane_lens[1]);
        assert_eq!(pixels, batch * planes.input * height.input * width.input);
        let sides = [0, 1].map(|index| {
            let (axis, algorithm) = (tiling.axes[index], tiling.variant.axes()[index]);
            let (input_pitch, output_pitch) = if axis == 1 { (width.input * pitch, width.output) } else { (pitch, 1) };
            let (window, outputs) = (axes[axis], algorithm.outputs);
            TileAxis {
                window,
                outputs,
                tiles: algorithm.tiles(window.output, window.dilation),
                input_pitch,
                output_pitch,
            }
        });
        let count = batch * planes.output * sides[0].tiles * sides[1].tiles;
        let level = simd::level();
        let is_stem = tiling.is_stem(inputs)
            && pitch == inputs
            && planes == WindowAxis::UNIT
            && [height.stride, width.stride] == [2, 2];
        Self { level, is_stem, count, tiling, planes, sides, input, out: out.part(0..rows, 0..columns), plane_lens }
    }

    /// Writes `channels` of each piece of the inputs of `tiles`.
    ///
    /// # Safety
    /// The tiles and channels must exist, and each row have room for the last piece in whole vectors.
    pub unsafe fn evaluate(&self, tiles: Range<usize>, channels: Range<usize>, slots: Slots) {
        for (row, line) in self.lines(tiles) {
            // SAFETY: the line is some of the tiles, with their rows of the slots.
            unsafe {
                if self.is_stem {
                    self.evaluate_stem(line, &channels, slots.skip_rows(row));
                } else {
                    self.evaluate_pieces(line, &channels, slots.skip_rows(row));
                }
            }
        }
    }

    unsafe fn evaluate_pieces(&self, line: TileRow, channels: &Range<usize>, mut slots: Slots) {
        for &piece in &self.tiling.pieces {
            // SAFETY: each row has room for all pieces, and what one spills is overwritten by the next.
            unsafe { with_sizes!(self.evaluate_piece(line, piece, channels, slots)) };
            slots.start = slots.start.wrapping_add(channels.len());
        }
    }

    unsafe fn evaluate_stem(&self, line: TileRow, channels: &Range<usize>, slots: Slots) {
        for (row, left) in line.lefts.enumerate() {
            let tile = TileRow { lefts: Firsts { next: left, remaining: 1, ..line.lefts }, ..line };
            // SAFETY: this is one of the line's tiles, with its row of the slots.
            unsafe {
                if !with_sizes!(self.evaluate_phases(tile, slots.skip_rows(row))) {
                    self.evaluate_pieces(tile, channels, slots.skip_rows(row));
                }
            }
        }
    }

    /// Writes `channels` of the outputs of `tiles` from their products.
    ///
    /// # Safety
    /// As for `evaluate`, and nothing else may touch these outputs.
    pub unsafe fn interpolate(&self, tiles: Range<usize>, channels: Range<usize>, slots: Slots) {
        for (row, line) in self.lines(tiles) {
            // SAFETY: the line is some of the tiles, with their rows of the slots.
            unsafe { with_sizes!(self.interpolate_line(line, &channels, slots.skip_rows(row))) }
        }
    }

    /// Cuts `tiles` into lines, each with the number of tiles before it.
    fn lines(&self, tiles: Range<usize>) -> impl Iterator<Item = (usize, TileRow)> {
        let [across, along] = &self.sides;
        (tiles.start / along.tiles..tiles.end.div_ceil(along.tiles)).map(move |index| {
            let (start, y) = (index * along.tiles, index % across.tiles);
            let within = tiles.start.saturating_sub(start)..along.tiles.min(tiles.end - start);
            let line =
                TileRow { plane: index / across.tiles, top: across.firsts(y..y + 1).next, lefts: along.firsts(within) };
            (start.saturating_sub(tiles.start), line)
        })
    }

    #[inline(always)]
    unsafe fn evaluate_piece<I: Isa, const PY: usize, const OY: usize, const PX: usize, const OX: usize>(
        &self,
        isa: I,
        line: TileRow,
        piece: [usize; 3],
        channels: &Range<usize>,
        mut slots: Slots,
    ) {
        let [across, along] = self.sides;
        let top = across.window.origin(line.top) + (piece[1] * across.window.dilation) as isize;
        let (mut plane, mut rows) = (line.plane, existing::<PY>(&across.window, top));
        if self.planes != WindowAxis::UNIT {
            let WindowAxis { input, output, dilation, .. } = self.planes;
            let position = (self.planes.origin(plane % output) + (piece[0] * dilation) as isize) as usize;
            (plane, rows) = if position < input { (plane / output * input + position, rows) } else { (0, [false; PY]) };
        }
        let start = self.input.at(0, channels.start).wrapping_add(plane * self.plane_lens[0]);
        let start = start.wrapping_offset(top.wrapping_mul(across.input_pitch as isize));
        let steps = self.sides.map(|side| (side.window.stride * side.window.dilation).wrapping_mul(side.input_pitch));
        let span = (PX - 1) * along.window.stride * along.window.dilation;
        let reach = (PY - 1) * steps[0] + (PX - 1) * steps[1] + channels.len().next_multiple_of(I::LANES);
        // A last vector may reach into the next pixel, but not into a gap, which another thread may be writing.
        let (is_whole, dense) = (channels.len().is_multiple_of(I::LANES), self.input.as_slice().unwrap_or(&[]));
        let may_read = |corner: *const f32| {
            is_whole || !dense.is_empty() && corner.wrapping_add(reach) <= dense.as_ptr_range().end
        };

        for left in line.lefts {
            let left = along.window.origin(left) + (piece[2] * along.window.dilation) as isize;
            let corner = start.wrapping_offset(left.wrapping_mul(along.input_pitch as isize));
            let is_inside = rows[0] && rows[PY - 1] && left >= 0 && left as usize + span < along.window.input;
            let at_vectors = (0..channels.len().div_ceil(I::LANES)).map(|vector| vector * I::LANES);
            // SAFETY: only values inside the input are read, and the caller vouches for the slots.
            unsafe {
                // Lanes past the channels are never used, so they may hold anything.
                if is_inside && may_read(corner) {
                    for at in at_vectors {
                        transform::<I, PY, PX>(
                            isa,
                            corner.add(at),
                            steps,
                            slots.start.add(at),
                            slots.slot_len,
                            #[inline(always)]
                            |_, _, from| isa.read(from),
                        );
                    }
                } else {
                    let columns = existing::<PX>(&along.window, left);
                    for at in at_vectors {
                        let count = I::LANES.min(channels.len() - at);
                        transform::<I, PY, PX>(
                            isa,
                            corner.wrapping_add(at),
                            steps,
                            slots.start.add(at),
                            slots.slot_len,
                            #[inline(always)]
                            |y, x, from| {
                                if rows[y] && columns[x] { isa.read_partial(from, count) } else { isa.zero() }
                            },
                        );
                    }
                }
            }
            slots = slots.skip_rows(1);
        }
    }

    /// Evaluates all pieces of one tile of a stem at once, and returns true, unless it is near a border.
    #[inline(always)]
    unsafe fn evaluate_phases<I: Isa, const PY: usize, const OY: usize, const PX: usize, const OX: usize>(
        &self,
        isa: I,
        tile: TileRow,
        slots: Slots,
    ) -> bool {
        let [across, along] = &self.sides;
        let (top, left) = (across.window.origin(tile.top), along.window.origin(tile.lefts.next));
        let is_inside =
            |first: isize, len: usize, side: &TileAxis| first >= 0 && first as usize + len <= side.window.input;
        if const { PY < 6 } || !is_inside(top, 2 * PY, across) || !is_inside(left, 2 * PX, along) {
            return false;
        }
        // A vector takes two pixels from one line and, in the lanes after them, two from the next.
        let corner =
            tile.plane * self.plane_lens[0] + top as usize * across.input_pitch + left as usize * along.input_pitch;
        let steps = [2 * across.input_pitch, 2 * along.input_pitch];
        let (upper, to_lower) = (isa.first_lanes(steps[1]), across.input_pitch - steps[1]);
        if corner + (PY - 1) * steps[0] + (PX - 1) * steps[1] + to_lower + I::LANES
            > self.input.as_slice().map_or(0, <[f32]>::len)
        {
            return false;
        }
        // SAFETY: the last read has been checked, and the caller vouches for the slots.
        unsafe {
            transform::<I, PY, PX>(
                isa,
                self.input.at(0, 0).add(corner),
                steps,
                slots.start,
                slots.slot_len,
                #[inline(always)]
                |_, _, from| isa.select(upper, isa.read(from), isa.read(from.add(to_lower))),
            );
        }
        true
    }

    #[inline(always)]
    unsafe fn interpolate_line<I: Isa, const PY: usize, const OY: usize, const PX: usize, const OX: usize>(
        &self,
        isa: I,
        line: TileRow,
        channels: &Range<usize>,
        mut slots: Slots,
    ) {
        let [across, along] = self.sides;
        let steps = self.sides.map(|side| side.window.dilation * side.output_pitch);
        let pitches = self.out.pitches().map(|pitch| steps.map(|step| step * pitch));
        let start = line.plane * self.plane_lens[1] + line.top * across.output_pitch;
        let present = |most: usize, first: usize, window: &WindowAxis| {
            if first + (most - 1) * window.dilation < window.output {
                most
            } else {
                (window.output - first).div_ceil(window.dilation)
            }
        };
        let rows = present(OY, line.top, &across.window);
        let ((low, high), bias) = (self.out.limits(), self.out.bias(channels.start));

        for left in line.lefts {
            let (corner, columns) = (start + left * along.output_pitch, present(OX, left, &along.window));
            let (out, addend) = (self.out.at::<f32>(corner, channels.start), self.out.addend(corner, channels.start));
            for at in (0..channels.len().div_ceil(I::LANES)).map(|vector| vector * I::LANES) {
                let count = I::LANES.min(channels.len() - at);
                // As in `transform`.
                let ([pitch, addend_pitch], slot_len) = black_box((pitches, slots.slot_len));
                // SAFETY: the caller vouches for the slots.
                let mut tile = unsafe { interpolate::<I, PY, OY, PX, OX>(isa, slots.start.add(at), slot_len) };
                // SAFETY: `new` checked the lengths, and only pixels inside the image are touched.
                unsafe {
                    let bias = if bias.is_null() { isa.zero() } else { isa.read_partial(bias.add(at), count) };
                    macro_rules! finish {
                        ($rows:expr, $columns:expr, $count:expr) => {
                            if !addend.is_null() {
                                finish!(@each $rows, $columns, addend_pitch, |value, offset| {
                                    *value = isa.add(*value, lanes::read(isa, addend.add(offset), $count))
                                });
                            }
                            finish!(@each $rows, $columns, pitch, |value, offset| {
                                let value = math::clamp(isa, isa.add(*value, bias), low, high);
                                lanes::write(isa, out.add(offset), $count, value)
                            });
                        };
                        (@each $rows:expr, $columns:expr, $pitch:ident, |$value:ident, $offset:ident| $body:expr) => {
                            for x in 0..OX {
                                for y in 0..OY {
                                    if y < $rows && x < $columns {
                                        let ($value, $offset) = (&mut tile[x][y], y * $pitch[0] + x * $pitch[1] + at);
                                        $body;
                                    }
                                }
                            }
                        };
                    }
                    if rows == OY && columns == OX && count == I::LANES {
                        finish!(OY, OX, I::LANES);
                    } else {
                        finish!(rows, columns, count);
                    }
                }
            }
            for y in (0..rows).filter(|_| columns > 0) {
                let first = corner + y * steps[0];
                // SAFETY: these are the pixels just written.
                unsafe {
                    self.out.finish(self.level, first..first + (columns - 1) * steps[1] + 1, steps[1], channels.clone())
                };
            }
            slots = slots.skip_rows(1);
        }
    }
}

/// Which inputs of a tile that starts at `first` lie inside the image.
#[inline(always)]
fn existing<const POINTS: usize>(window: &WindowAxis, first: isize) -> [bool; POINTS] {
    std::array::from_fn(|point| ((first + (point * window.stride * window.dilation) as isize) as usize) < window.input)
}

/// The outputs of one tile, column by column.
#[inline(always)]
unsafe fn interpolate<I: Isa, const PY: usize, const OY: usize, const PX: usize, const OX: usize>(
    isa: I,
    from: *const f32,
    slot_len: usize,
) -> [[I::F32; OY]; OX] {
    let mut half = [[isa.zero(); OX]; PY];
    for y in 0..PY {
        let mut row = [isa.zero(); PX];
        for x in 0..PX {
            // SAFETY: the caller vouches for the slots.
            row[x] = unsafe { isa.read(from.add((y * PX + x) * slot_len)) };
        }
        half[y] = points::interpolate(isa, row);
    }
    let mut tile = [[isa.zero(); OY]; OX];
    for x in 0..OX {
        let mut column = [isa.zero(); PY];
        for y in 0..PY {
            column[y] = half[y][x];
        }
        tile[x] = points::interpolate(isa, column);
    }
    tile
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
