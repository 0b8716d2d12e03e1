//! Winograd's minimal filtering on integers: 4 x 4 outputs of a 3 x 3 filter for 36 multiplications in place of 144.
//!
//! The points are 0, ±1, ±2 and infinity. Filters are scaled by 24 along each axis, which makes all three transforms
//! whole numbers, and both sides fit 16 bits. Sums wrap around, and come out as 576 = 9 x 64 times the true ones modulo
//! 2³². Nine has an inverse there, so results of up to 26 bits are exact, and other filters are not taken.

#![allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]

use std::ops::Range;

use super::panels::{Extents, IntegerPanels};
use super::tile::TILE_COLUMNS;
use super::{Codes, IntegerFilters, sign_flip, value_of};
use crate::error::Result;
use crate::kernels::product::{Destination, IntegerDestination, Microkernel, Workload};
use crate::kernels::window::WindowAxis;
use crate::machine::{Cycles, Machine, OutputSize};
use crate::pool;
use crate::simd::{self, CACHE_LINE, Isa, Level};
use crate::tensor::Tenure;

const POINTS: usize = 6;
const SQUARE: usize = POINTS * POINTS;
const OUTPUTS: usize = 4;
/// What each tap contributes to each point. The last lacks a factor of 4, which `interpolate` supplies.
const FILTER_ROWS: [[i32; 3]; POINTS] = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]];
const INVERSE_OF_NINE: i32 = 954_437_177;
/// The channels that are transformed at once, which fill a cache line.
const WORDS: usize = 32;
/// The most tiles of a block.
const BLOCK_TILES: usize = if cfg!(test) { 7 } else { 30 };
/// How many times longer than one plain read the threads wait for the weights, which each of them reads.
const WAITING: f32 = 4.0;

pub(super) struct IntegerWinograd {
    /// One group for each chunk of the outputs and each point.
    panels: IntegerPanels,
    channels: usize,
}

impl IntegerWinograd {
    /// The cycles for a result of this size, if the filters have the right shape.
    pub fn cost(filters: &IntegerFilters<'_>, [batch, _, height, width]: OutputSize) -> Option<Cycles> {
        let (kernel, outputs, depth) = (Microkernel::fastest(2), filters.zero_points.len(), filters.depth);
        let is_square = filters.groups == 1 && filters.kernel == [1, 3, 3] && filters.dilations == [1; 3];
        (is_square && depth > 0 && depth.is_multiple_of(WORDS) && outputs > 0 && filters.strides[1] == 9).then(|| {
            let tiles = batch as f32 * height.div_ceil(OUTPUTS) as f32 * width.div_ceil(OUTPUTS) as f32;
            let columns = outputs.next_multiple_of(chunk_len(outputs));
            let products = tiles * SQUARE as f32 * kernel.row_cycles(depth, columns);
            let transforms = products * (12.0 / outputs as f32 + 24.0 / depth as f32);
            // The weights take eight times the memory, so with few tiles the wait for them sets the pace.
            let reading = Machine { threads: 1, ..Machine::current() }.streaming((SQUARE * depth * columns * 2) as f32);
            products.max(WAITING * reading) + transforms
        })
    }

    /// `None` for filters that it cannot serve exactly. They must have a cost, and `kernel` is one for 16 bits.
    pub fn new(kernel: &'static Microkernel, filters: &IntegerFilters<'_>) -> Result<Option<Self>> {
        let &IntegerFilters { bytes, strides, signed, zero_points, depth, .. } = filters;
        let centered = |output: usize| {
            let zero_point = value_of(zero_points[output], signed);
            bytes[output * strides[0]..][..9 * depth].iter().map(move |&byte| value_of(byte, signed) - zero_point)
        };
        let is_exact = |output| {
            let (largest, sum) =
                centered(output).fold((0, 0), |(largest, sum), x| (x.abs().max(largest), sum + i64::from(x.abs())));
            largest * 12 * 12 <= i16::MAX.into() && sum * 255 < 1 << 25
        };
        if !(0..zero_points.len()).all(is_exact) {
            return Ok(None);
        }
        let columns = chunk_len(zero_points.len());
        let extents =
            Extents { groups: zero_points.len().div_ceil(columns) * SQUARE, columns, runs: 1, run_len: depth };
        let (panels, _) = IntegerPanels::new(kernel, extents, Tenure::Lasting, &|column, values, _| {
            let (point, output) = (column / columns % SQUARE, column / columns / SQUARE * columns + column % columns);
            let Some(&zero_point) = zero_points.get(output) else { return values.fill(0) };
            let factors: [i32; 9] =
                std::array::from_fn(|tap| FILTER_ROWS[point / POINTS][tap / 3] * FILTER_ROWS[point % POINTS][tap % 3]);
            let shift = factors.iter().sum::<i32>() * value_of(zero_point, signed);
            for (value, taps) in values.iter_mut().zip(bytes[output * strides[0]..].as_chunks::<9>().0) {
                *value = ((0..9).map(|tap| value_of(taps[tap], signed) * factors[tap]).sum::<i32>() - shift) as i16;
            }
        })?;
        Ok(Some(Self { panels, channels: depth }))
    }

    /// The slides have no stride, and the first is a unit.
    pub fn run(&self, batch: usize, axes: &[WindowAxis; 3], input: Codes<'_>, offsets: &[i32], out: Destination<'_>) {
        let &[planes, down, across] = axes;
        assert!(planes == WindowAxis::UNIT && [down.stride, across.stride] == [1, 1]);
        assert_eq!(input.bytes.len(), batch * down.input * across.input * self.channels);
        let tiles = [down, across].map(|window| window.output.div_ceil(OUTPUTS));
        let count = batch * tiles[0] * tiles[1];
        let (kernel, extents) = (self.panels.kernel, self.panels.extents);
        let point = Workload::of(kernel, count, self.channels, extents.groups / SQUARE * extents.columns);
        let workload = Workload {
            panels: 1,
            block_tiles: BLOCK_TILES / kernel.rows..=BLOCK_TILES / kernel.rows,
            ..point.times(SQUARE)
        };
        let out = IntegerDestination::new(out);
        let job = TileMaps { layer: self, level: simd::level(), axes: [down, across], tiles, input, offsets, out };
        workload.run(|block| job.run_block(block.rows.clone()));
    }
}

/// The outputs that go through all points together.
fn chunk_len(outputs: usize) -> usize {
    outputs.div_ceil(outputs.div_ceil(TILE_COLUMNS)).next_multiple_of(simd::MAX_LANES)
}

struct TileMaps<'a> {
    layer: &'a IntegerWinograd,
    level: Level,
    axes: [WindowAxis; 2],
    /// Down and across one image.
    tiles: [usize; 2],
    input: Codes<'a>,
    offsets: &'a [i32],
    out: IntegerDestination<'a>,
}

impl TileMaps<'_> {
    fn run_block(&self, tiles: Range<usize>) {
        let IntegerWinograd { panels, channels } = self.layer;
        // A slot holds all tiles at one point. An odd number of lines spreads the slots over the cache's sets.
        let operand_slot = (tiles.len() * channels / WORDS) | 1;
        let sum_slot = tiles.len() * TILE_COLUMNS + CACHE_LINE / size_of::<i32>();
        let image_len = OUTPUTS * OUTPUTS * tiles.len().min(self.tiles[1]) * TILE_COLUMNS;
        let rows: [usize; BLOCK_TILES] = std::array::from_fn(|row| row * channels * size_of::<i16>());
        let rows = &rows[..tiles.len()];
        pool::with_scratch(SQUARE * operand_slot, |operands: &mut [[i16; WORDS]]| {
            simd::dispatch!(self.level, |_isa| self.evaluate_tiles(tiles.clone(), operands, operand_slot));
            pool::with_scratch(SQUARE * sum_slot + image_len, |sums: &mut [i32]| {
                let (sums, image) = sums.split_at_mut(SQUARE * sum_slot);
                let (columns, per_point) = (panels.extents.columns, panels.list.len() / panels.extents.groups);
                for (chunk, list) in panels.list.chunks(SQUARE * per_point).enumerate() {
                    for panel in list {
                        let (point, first) = (panel.group % SQUARE, panel.columns.start % columns);
                        let left = bytemuck::cast_slice(&operands[point * operand_slot..][..operand_slot]);
                        let mut products = panels.tiles(panel, (left, &[0]), &[0; _], rows.len());
                        // SAFETY: each slot has a row for each tile, and a chunk is no wider than a row of sums.
                        unsafe {
                            products.sum_rows(panels.kernel, rows, sums[point * sum_slot + first..].as_mut_ptr())
                        };
                    }
                    let columns = chunk * columns..self.offsets.len().min((chunk + 1) * columns);
                    self.write_tiles(tiles.clone(), columns, sums, sum_slot, image);
                }
            });
        });
    }

    #[inline(always)]
    fn evaluate_tiles(&self, tiles: Range<usize>, operands: &mut [[i16; WORDS]], slot_len: usize) {
        let ([down, across], parts) = (self.axes, self.layer.channels / WORDS);
        let (pixels, flip) = (self.input.bytes.as_chunks::<WORDS>().0, sign_flip(self.input.signed));
        let zero = self.input.zero_point as u8;
        let (padding, zero_point) = ([zero; WORDS], i16::from(zero ^ flip));
        assert!(tiles.len() * parts <= slot_len && SQUARE * slot_len <= operands.len());
        for (row, tile) in tiles.enumerate() {
            let (line, left) = (tile / self.tiles[1], across.origin(tile % self.tiles[1] * OUTPUTS));
            let (image, top) = (line / self.tiles[0], down.origin(line % self.tiles[0] * OUTPUTS));
            let has_line: [bool; POINTS] = std::array::from_fn(|y| ((top + y as isize) as usize) < down.input);
            let has_pixel: [bool; POINTS] = std::array::from_fn(|x| ((left + x as isize) as usize) < across.input);
            let corner = ((image * down.input) as isize + top) * across.input as isize + left;
            for part in 0..parts {
                // Or else the compiler works out every address before the loops, and spills them all.
                let (width, parts, slot_len) = std::hint::black_box((across.input, parts, slot_len));
                let corner = pixels.as_ptr().wrapping_offset(corner * parts as isize + part as isize);
                let mut half = [[[0; WORDS]; POINTS]; POINTS];
                for x in 0..POINTS {
                    let mut column = [[0; WORDS]; POINTS];
                    for y in 0..POINTS {
                        let from = if has_line[y] && has_pixel[x] {
                            corner.wrapping_add((y * width + x) * parts)
                        } else {
                            &padding
                        };
                        // SAFETY: it is the padding or a pixel of the input, whose length `run` has checked.
                        let bytes = unsafe { from.read() };
                        for lane in 0..WORDS {
                            column[y][lane] = i16::from(bytes[lane] ^ flip).wrapping_sub(zero_point);
                        }
                    }
                    let column = evaluate(&column);
                    for y in 0..POINTS {
                        half[y][x] = column[y];
                    }
                }
                for y in 0..POINTS {
                    let line = evaluate(&half[y]);
                    for x in 0..POINTS {
                        // SAFETY: by the assertion.
                        *unsafe { operands.get_unchecked_mut((y * POINTS + x) * slot_len + row * parts + part) } =
                            line[x];
                    }
                }
            }
        }
    }

    /// Turns the sums of `tiles` into outputs, a run of neighbours at a time through `image`.
    fn write_tiles(
        &self,
        tiles: Range<usize>,
        columns: Range<usize>,
        sums: &[i32],
        slot_len: usize,
        image: &mut [i32],
    ) {
        let ([down, across], mut offsets) = (self.axes, [0; TILE_COLUMNS]);
        offsets[..columns.len()].copy_from_slice(&self.offsets[columns.clone()]);
        for (line, run, done) in crate::kernels::walk::pieces(tiles, self.tiles[1]) {
            let (top, line_len) = (line % self.tiles[0] * OUTPUTS, run.len() * OUTPUTS * TILE_COLUMNS);
            let first = (line / self.tiles[0] * down.output + top) * across.output;
            let pixels = run.start * OUTPUTS..across.output.min(run.end * OUTPUTS);
            let rows = |y: usize| first + y * across.output + pixels.start..first + y * across.output + pixels.end;
            let lines = 0..OUTPUTS.min(down.output - top);
            for y in lines.clone() {
                let mut results = self.out.lines(rows(y).start, columns.start);
                pixels.clone().for_each(|_| results.fetch_row());
            }
            assert!(
                (SQUARE - 1) * slot_len + (done + run.len()) * TILE_COLUMNS <= sums.len()
                    && OUTPUTS * line_len <= image.len()
            );
            simd::dispatch!(self.level, |isa| for tile in 0..run.len() {
                let (from, to) = (&sums[(done + tile) * TILE_COLUMNS..], &mut image[tile * OUTPUTS * TILE_COLUMNS..]);
                // SAFETY: by the assertion.
                unsafe { interpolate_tile(isa, from, slot_len, &offsets, columns.len(), to, line_len) };
            });
            for y in lines {
                // SAFETY: tasks have different tiles.
                unsafe {
                    self.out.store(self.level, rows(y), columns.clone(), &mut image[y * line_len..], TILE_COLUMNS)
                };
            }
        }
    }
}

/// Transforms inputs along one axis. Along both, they grow a hundredfold at most.
#[inline(always)]
fn evaluate(inputs: &[[i16; WORDS]; POINTS]) -> [[i16; WORDS]; POINTS] {
    let mut points = [[0; WORDS]; POINTS];
    for lane in 0..WORDS {
        let d = |at: usize| inputs[at][lane];
        let (near_even, near_odd) = (d(4) - 4 * d(2), d(3) - 4 * d(1));
        let (far_even, far_odd) = (d(4) - d(2), d(3) - d(1));
        points[0][lane] = far_even + 4 * (d(0) - d(2));
        (points[1][lane], points[2][lane]) = (near_even + near_odd, near_even - near_odd);
        (points[3][lane], points[4][lane]) = (far_even + 2 * far_odd, far_even - 2 * far_odd);
        points[5][lane] = d(5) - d(3) - 4 * far_odd;
    }
    points
}

/// Transforms products along one axis.
#[inline(always)]
fn interpolate<I: Isa>(isa: I, m: [I::I32; POINTS]) -> [I::I32; OUTPUTS] {
    let (near_even, near_odd) = (isa.add_i32(m[1], m[2]), isa.sub_i32(m[1], m[2]));
    let (far_even, far_odd) = (isa.add_i32(m[3], m[4]), isa.shift_left(isa.sub_i32(m[3], m[4]), 1));
    [
        isa.add_i32(isa.add_i32(m[0], near_even), far_even),
        isa.add_i32(near_odd, far_odd),
        isa.add_i32(near_even, isa.shift_left(far_even, 2)),
        isa.add_i32(near_odd, isa.shift_left(isa.add_i32(far_odd, m[5]), 2)),
    ]
}

/// Writes the true sums of one tile's pixels, which are [`TILE_COLUMNS`] apart in lines of `line_len`.
///
/// # Safety
/// `sums` must have a row in every slot, and `image` room for the tile.
#[inline(always)]
unsafe fn interpolate_tile<I: Isa>(
    isa: I,
    sums: &[i32],
    slot_len: usize,
    offsets: &[i32; TILE_COLUMNS],
    columns: usize,
    image: &mut [i32],
    line_len: usize,
) {
    for at in (0..columns.div_ceil(I::LANES)).map(|vector| vector * I::LANES) {
        // As in `evaluate_tiles`.
        let (slot_len, line_len) = std::hint::black_box((slot_len, line_len));
        let offset = isa.load_i32(&offsets[at..]);
        let mut half = [[offset; POINTS]; OUTPUTS];
        for x in 0..POINTS {
            let mut column = [offset; POINTS];
            for y in 0..POINTS {
                // SAFETY: this is a vector of the tile's row in one of the slots.
                column[y] =
                    isa.to_bits(unsafe { isa.read(sums.as_ptr().add((y * POINTS + x) * slot_len + at).cast()) });
            }
            let column = interpolate(isa, column);
            for y in 0..OUTPUTS {
                half[y][x] = column[y];
            }
        }
        for y in 0..OUTPUTS {
            let line = interpolate(isa, half[y]);
            for x in 0..OUTPUTS {
                let sum = isa.add_i32(isa.shift_right(isa.mul_i32(line[x], isa.splat_i32(INVERSE_OF_NINE)), 6), offset);
                // SAFETY: this is a vector of one of the tile's pixels.
                unsafe {
                    isa.write(image.as_mut_ptr().add(y * line_len + x * TILE_COLUMNS + at).cast(), isa.with_bits(sum))
                };
            }
        }
    }
}
