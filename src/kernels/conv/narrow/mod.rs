//! Convolution whose groups have few outputs: the first layers of image networks, and grouped layers.
//!
//! Writing out the windows would cost such a layer more than multiplying them. So a task copies a block of the input
//! once, with its padding and only the channels of one *slab*, and tiles read their windows from that copy. A slab is
//! one group, or as many groups as share a vector, whose lanes then each pick the inputs of their own group.

#![allow(unsafe_code, reason = "tiles address strided memory whose bounds are checked once per run")]

mod tile;

use std::ops::Range;

use tile::{NarrowStrip, TILE_ROWS, tile_vectors};

use super::Filters;
use super::direct::Direct;
use crate::error::Result;
use crate::kernels::lanes;
use crate::kernels::product::{Destination, Matrix, Workload};
use crate::kernels::window::WindowAxis;
use crate::simd::{self, Isa, Level, MAX_LANES};
use crate::tensor::WeightStorage;
use crate::{machine, pool};

/// The most values of the input that one window may span, gaps included.
const MAX_WINDOW_LEN: usize = 1 << 14;
/// The most pixels of a block.
const BLOCK_PIXELS: usize = if cfg!(test) { 30 } else { 256 };

/// How the groups of some filters are cut into slabs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slabs {
    pub count: usize,
    /// In one slab, as are the channels.
    pub groups: usize,
    pub inputs: usize,
    pub outputs: usize,
}

impl Slabs {
    /// `None` for filters that this algorithm does not serve.
    pub fn of(filters: &Filters) -> Option<Self> {
        let (lanes, span) = (simd::level().lanes(), |axis| filters.span(axis).max(filters.strides[axis]));
        let (inputs, outputs) = (filters.inputs / filters.groups, filters.outputs / filters.groups);
        let window_len = span(1).saturating_mul(span(2)).saturating_mul(inputs.max(lanes));
        if inputs == 0 || outputs == 0 || filters.kernel[0] > 1 || window_len > MAX_WINDOW_LEN {
            return None;
        }
        let groups =
            (1..=lanes / inputs.max(outputs)).rfind(|&count| filters.groups.is_multiple_of(count)).unwrap_or(1);
        Some(Self { count: filters.groups / groups, groups, inputs: groups * inputs, outputs: groups * outputs })
    }
}

#[derive(Debug)]
pub(super) struct Narrow {
    level: Level,
    slabs: Slabs,
    /// The multiply-adds of one output.
    depth: usize,
    /// The outputs of a slab that each tile covers.
    strips: Vec<Range<usize>>,
    /// By slab, strip, input channel of a group and tap: the strip's weights, in whole vectors.
    weights: WeightStorage,
    /// Where groups share a vector: for each input channel of a group, the lane that each output reads.
    picks: Vec<[i32; MAX_LANES]>,
}

impl Narrow {
    pub fn new(plain: &Direct) -> Result<Self> {
        let (filters, slabs) = (&plain.filters, Slabs::of(&plain.filters).expect("only filters with slabs come here"));
        let (level, channels) = (simd::level(), slabs.inputs / slabs.groups);
        let (lanes, depth) = (level.lanes(), channels * filters.taps());
        let vectors = slabs.outputs.div_ceil(lanes);
        let count = vectors.div_ceil(tile_vectors(level.registers()));
        let strip = |index| pool::split(vectors, count, index);
        let strips: Vec<_> =
            (0..count).map(strip).map(|at| at.start * lanes..slabs.outputs.min(at.end * lanes)).collect();

        let (slab_len, per_group, taps) = (depth * vectors * lanes, filters.outputs / filters.groups, filters.taps());
        let mut weights = WeightStorage::zeroed(plain.derived_tenure(), slabs.count * slab_len)?;
        pool::for_each_rows(weights.values_mut(), slab_len, machine::grain(slab_len as f32), |range, packed| {
            for (slab, packed) in range.zip(packed.chunks_exact_mut(slab_len)) {
                for (strip, output) in strips.iter().flat_map(|strip| strip.clone().map(move |output| (strip, output)))
                {
                    let places = packed[strip.start * depth + output - strip.start..].iter_mut();
                    let (filter, pitch) = plain.panel(slab * slabs.groups + output / per_group, output % per_group);
                    let filter =
                        (0..channels).flat_map(|at| filter[at * pitch..].iter().step_by(channels * pitch).take(taps));
                    places
                        .step_by(strip.len().next_multiple_of(lanes))
                        .zip(filter)
                        .for_each(|(to, weight)| *to = *weight);
                }
            }
        });
        let group_of = |lane: usize| (lane / (slabs.outputs / slabs.groups)).min(slabs.groups - 1);
        let pick = |channel| std::array::from_fn(|lane| (group_of(lane) * channels + channel) as i32);
        let picks = if slabs.groups > 1 { (0..channels).map(pick).collect() } else { Vec::new() };
        Ok(Self { level, slabs, depth, strips, weights, picks })
    }

    pub fn run(&self, axes: &[WindowAxis; 3], input: Matrix<'_>, out: Destination<'_>) {
        let (count, &[_, lines, pixels], [rows, columns]) = (self.slabs.count, axes, out.size());
        let sizes = [rows / lines.output / pixels.output, lines.output, pixels.output];
        let (work, weight_bytes) =
            (machine::multiplying((rows * columns).saturating_mul(self.depth)), size_of_val(self.weights.values()));
        let input_bytes = input.size().iter().product::<usize>() * size_of::<f32>();
        // Threads share whichever is smaller, the weights or the input.
        let threads = machine::threads_for(work / 2.0);
        let cuts = self.cuts(sizes, axes, if count >= threads && weight_bytes > input_bytes { 1 } else { threads });
        let (boxes, largest) = (cuts.iter().product(), [0, 1, 2].map(|axis| sizes[axis].div_ceil(cuts[axis])));
        let workload = Workload {
            rows: boxes,
            panels: count,
            tile_rows: 1,
            row_cycles: work / boxes as f32,
            preparing: machine::prefetching(input_bytes as f32 / boxes as f32),
            row_bytes: 0,
            weight_bytes,
            block_tiles: 1..=boxes,
            block_panels: count,
        };
        let job = NarrowRun { layer: self, axes, input, out, largest };
        workload.run(|block| {
            job.with_room(|room| {
                for index in block.rows.clone() {
                    let at = [index / cuts[2] / cuts[1], index / cuts[2] % cuts[1], index % cuts[2]];
                    let ranges = [0, 1, 2].map(|axis| pool::split(sizes[axis], cuts[axis], at[axis]));
                    job.locate(&ranges, room);
                    block.panels.clone().for_each(|slab| job.run_block(&ranges, slab, room));
                }
            });
        });
    }

    /// Into how many parts to cut the planes, lines and pixels, for at least `least` blocks if there is room for them.
    fn cuts(&self, sizes: [usize; 3], [_, lines, pixels]: &[WindowAxis; 3], least: usize) -> [usize; 3] {
        let read_by_one = self.slabs.inputs * lines.stride * pixels.stride * size_of::<f32>();
        let most = (simd::caches().l1 / 2 / read_by_one).clamp(BLOCK_PIXELS / 4, BLOCK_PIXELS);
        let mut left = sizes.iter().product::<usize>().div_ceil(least).min(most);
        let mut cuts = [1; 3];
        for axis in (0..3).rev() {
            // Lines are cut early if windows are tall, or else blocks would copy mostly what their neighbours do.
            let longest = if axis == 2 && lines.kernel > 1 { left.div_ceil(2) } else { left };
            cuts[axis] = sizes[axis].div_ceil(longest);
            left = (left / sizes[axis].div_ceil(cuts[axis])).max(1);
        }
        cuts
    }
}

/// One run, whose lengths have been checked.
struct NarrowRun<'a> {
    layer: &'a Narrow,
    axes: &'a [WindowAxis; 3],
    input: Matrix<'a>,
    out: Destination<'a>,
    /// The planes, lines and pixels of the largest block.
    largest: [usize; 3],
}

/// The working memory of a task.
struct Room<'a> {
    /// The copy of a block, with a vector to spare.
    staged: &'a mut [f32],
    /// From one plane, line and pixel of it to the next.
    pitches: [usize; 3],
    /// Where each step of the depth reads within a window.
    steps: &'a [usize],
    /// For each pixel, where its window starts and its row of the output. The last one fills up its tile.
    places: &'a mut [[usize; 2]],
}

impl NarrowRun<'_> {
    fn with_room(&self, work: impl FnOnce(&mut Room<'_>)) {
        let ([_, lines, pixels], Narrow { slabs, depth, picks, .. }) = (self.axes, self.layer);
        let line_pitch = pixels.reach(self.largest[2]) * slabs.inputs;
        let pitches = [lines.reach(self.largest[1]) * line_pitch, line_pitch, slabs.inputs];
        let places = self.largest.iter().product::<usize>() + TILE_ROWS;
        pool::with_scratch(depth + 2 * places, |indices: &mut [usize]| {
            let (steps, places) = indices.split_at_mut(*depth);
            let taps = lines.kernel * pixels.kernel;
            for (tap, step) in steps[..taps].iter_mut().enumerate() {
                let (y, x) = (tap / pixels.kernel, tap % pixels.kernel);
                *step = y * lines.dilation * pitches[1] + x * pixels.dilation * pitches[2];
            }
            (taps..*depth).for_each(|step| steps[step] = steps[step - taps] + 1);
            let (steps, places) = (&steps[..if picks.is_empty() { *depth } else { taps }], places.as_chunks_mut().0);
            pool::with_scratch(self.largest[0] * pitches[0] + MAX_LANES, |staged| {
                work(&mut Room { staged, pitches, steps, places });
            });
        });
    }

    fn locate(&self, [planes, lines, pixels]: &[Range<usize>; 3], room: &mut Room<'_>) {
        let [_, down, across] = self.axes;
        let (mut done, pitches) = (0, room.pitches);
        for (z, plane) in planes.clone().enumerate() {
            for (y, line) in lines.clone().enumerate() {
                let window = z * pitches[0] + y * down.stride * pitches[1];
                let first = (plane * down.output + line) * across.output + pixels.start;
                for (x, place) in room.places[done..][..pixels.len()].iter_mut().enumerate() {
                    *place = [window + x * across.stride * pitches[2], first + x];
                }
                done += pixels.len();
            }
        }
        let last = room.places[done - 1];
        room.places[done..][..TILE_ROWS].fill(last);
    }

    fn run_block(&self, block: &[Range<usize>; 3], slab: usize, room: &mut Room<'_>) {
        let Narrow { level, slabs, depth, strips, weights, picks } = self.layer;
        simd::dispatch!(*level, |isa| self.stage(isa, block, slab, room));
        let pixels = block.iter().map(Range::len).product();
        for columns in strips {
            let (first, vectors) = (slab * slabs.outputs + columns.start, columns.len().div_ceil(level.lanes()));
            let start = (slab * slabs.outputs.next_multiple_of(level.lanes()) + columns.start) * depth;
            let strip = NarrowStrip {
                room,
                pixels,
                picks,
                weights: &weights.values()[start..][..depth * vectors * level.lanes()],
                columns: first..first + columns.len(),
                out: &self.out,
            };
            // SAFETY: `locate` keeps windows within the copy, and these outputs belong to this task alone.
            simd::visit!(*level, |isa| unsafe { strip.run(isa, vectors) });
        }
        for line in room.places[..pixels].chunks(block[2].len()) {
            let columns = slab * slabs.outputs..(slab + 1) * slabs.outputs;
            // SAFETY: these are the outputs just written.
            unsafe { self.out.finish(*level, line[0][1]..line[0][1] + line.len(), 1, columns) };
        }
    }

    /// Copies what a block reads of one slab, with zeros for padding.
    #[inline(always)]
    fn stage<I: Isa>(&self, isa: I, [planes, lines, pixels]: &[Range<usize>; 3], slab: usize, room: &mut Room<'_>) {
        let ([deep, down, across], Slabs { inputs, .. }) = (self.axes, self.layer.slabs);
        let (left, width) = (across.origin(pixels.start), across.reach(pixels.len()));
        let [start, end] = [0, across.input as isize].map(|edge| (edge - left).clamp(0, width as isize) as usize);
        for (z, plane) in planes.clone().enumerate() {
            let (image, plane) = (plane / deep.output, deep.origin(plane % deep.output) as usize);
            for y in 0..down.reach(lines.len()) {
                let line = (down.origin(lines.start) + y as isize) as usize;
                let to = &mut room.staged[z * room.pitches[0] + y * room.pitches[1]..][..width * inputs];
                if plane >= deep.input || line >= down.input || start == end {
                    to.fill(0.0);
                    continue;
                }
                let first = ((image * deep.input + plane) * down.input + line) * across.input;
                let first = first + (left + start as isize) as usize;
                let from = self.input.part(first..first + end - start, slab * inputs..(slab + 1) * inputs);
                let (before, to) = to.split_at_mut(start * inputs);
                let (to, after) = to.split_at_mut((end - start) * inputs);
                for border in [before, after].into_iter().flat_map(|border| border.chunks_mut(I::LANES)) {
                    isa.store_partial(border, isa.zero());
                }
                if let Some(values) = from.as_slice() {
                    to.copy_from_slice(values);
                    continue;
                }
                lanes::for_vectors!(I, inputs, |at, len| {
                    for pixel in 0..end - start {
                        let from = from.at(pixel, at);
                        // The next slab's channels follow.
                        simd::prefetch_l2(from.wrapping_add(inputs.max(MAX_LANES)));
                        // SAFETY: `part` has checked the source, and the slicing the target.
                        unsafe {
                            lanes::write(
                                isa,
                                to.as_mut_ptr().add(pixel * inputs + at),
                                len,
                                lanes::read(isa, from, len),
                            )
                        };
                    }
                });
            }
        }
    }
}
