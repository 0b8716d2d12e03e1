//! Finds the outputs for which Winograd's rounding could break the accuracy contract.
//!
//! An output's error follows all the inputs of its tile, whereas its bound follows only those of its own window. The
//! guard estimates both from two sums over the channels of each input pixel, weighted by the filters' [`Reliance`]:
//!
//! - The variance of the error is the sums of squares over the tile, each times how much the transforms
//!   [amplify](Algorithm::amplification) that position for this output.
//! - The size of the output's terms is the sums of sizes over the window, less as much as the filters' absent weights
//!   could hide, which by the Cauchy-Schwarz inequality is at most the root of their count times the window's norm.
//!
//! An output is at risk unless its bound is [`MARGIN`] times the error's scale. So it is near an outlier, at the edge
//! of a hole, where a few values hold the whole window, and wherever the tile has a value that is not finite.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::Tiling;
use super::maps::{Maps, PERIOD, REACH};
use super::on_the_fly::OnTheFly;
use super::points::LineAlgorithm;
use super::reliance::Reliance;
use crate::kernels::accuracy::{ROUNDING, TOLERANCE};
use crate::kernels::conv::Filters;
use crate::kernels::product::Matrix;
use crate::kernels::window::WindowAxis;
use crate::kernels::{gemm, lanes};
use crate::machine;
use crate::pool;
use crate::simd::{self, Isa, Level, MAX_LANES};

/// The largest errors are about 3 times the scale that the guard computes, or ten standard deviations, and an
/// output's terms are about half of the window's size.
const MARGIN: f32 = 6.0;
/// The transforms round as much as this many more steps of a product.
const TRANSFORM_STEPS: f32 = 16.0;
/// The running sums of a filter of one sign grow in proportion to their length. Past this many steps that outweighs
/// its having no small weights.
const BIASED_STEPS: f32 = 20.0;
/// The direct algorithm computes everything if more than one output in this many is at risk.
const MOST_AT_RISK: usize = 2;
/// The most outputs of a block, across its lines and along them. Both hold whole tiles of every variant.
const BLOCK: [usize; 2] = [36, 2 * PERIOD];

/// What the direct algorithm must compute.
pub(super) enum AtRisk {
    /// These pixels of these groups, in ascending order. Pixels are counted over the whole batch.
    Some(Vec<(usize, usize)>),
    All,
}

#[derive(Debug)]
pub(in crate::kernels::conv) struct Guard {
    groups: Vec<Reliance>,
    channels: usize,
    /// For each piece, its taps: their place in the piece across and along the lines, and their index in the kernel.
    taps: Vec<Vec<[usize; 3]>>,
    /// For each output of a tile across the lines, the amplification of each input. It includes all constant factors.
    across: Vec<Vec<f32>>,
    /// For each distance along the lines, from `-REACH[0]` on, the amplification for a period of outputs.
    along: Box<[[f32; PERIOD]; REACH[0] + 1 + REACH[1]]>,
}

impl Guard {
    pub fn new(filters: &Filters, tiling: &Tiling, groups: Vec<Reliance>) -> Self {
        let [across, along] = tiling.variant.axes();
        let channels = filters.inputs / filters.groups;
        let steps = if tiling.is_on_the_fly {
            OnTheFly::steps(channels)
        } else {
            gemm::longest_paired_sum(tiling.pieces.len() * channels)
        };
        let bias = groups.iter().map(|group| group.bias).fold(0.0, f32::max);
        let growth = (bias.powi(6) * (tiling.pieces.len() * channels) as f32 / BIASED_STEPS).max(1.0);
        let factor = (MARGIN * ROUNDING / TOLERANCE).powi(2) * (steps as f32 + TRANSFORM_STEPS) * growth;
        let scaled = |row: Vec<f32>| row.into_iter().map(|share| share * factor).collect();
        let by_output = along.amplification();
        let at_distance = |distance: usize| {
            std::array::from_fn(|at| {
                let input = (at % along.outputs + distance).checked_sub(REACH[0]);
                input.and_then(|input| by_output[at % along.outputs].get(input).copied()).unwrap_or(0.0)
            })
        };
        Self {
            groups,
            channels,
            taps: tiling.pieces.iter().map(|&piece| tiling.taps_of(filters, piece)).collect(),
            across: across.amplification().into_iter().map(scaled).collect(),
            along: Box::new(std::array::from_fn(at_distance)),
        }
    }

    /// Whether an even input passes with room to spare. If not, too much of a real one would be at risk.
    pub fn passes_even_input(&self) -> bool {
        const ROOM: f32 = 5.0;
        let across: f32 = self.across[0].iter().sum();
        let amplification = across * self.along.iter().map(|period| period[0]).sum::<f32>();
        self.groups.iter().all(|group| {
            let (size, squares) = group.of_ones();
            size >= ROOM * (amplification * squares * self.taps.len() as f32).sqrt()
        })
    }

    pub(super) fn inspect(&self, tiling: &Tiling, axes: &[WindowAxis; 3], input: Matrix<'_>, batch: usize) -> AtRisk {
        let (level, planes, groups) = (simd::level(), batch * axes[0].output, self.groups.len());
        let pixels = planes * axes[1].output * axes[2].output;
        let vectors = pixels * groups * tiling.pieces.len() * (self.channels.div_ceil(level.lanes()) + 2);
        let work = machine::copying(vectors * simd::CACHE_LINE);
        let threads = machine::threads_for(work);
        let side = |index: usize, least_blocks: usize| {
            let (axis, algorithm) = (tiling.axes[index], tiling.variant.axes()[index]);
            let (window, is_vertical) = (axes[axis], axis == 1);
            let tiles = window.output.div_ceil(window.dilation).div_ceil(algorithm.outputs);
            let phases = window.dilation.min(window.output);
            let blocks = tiles.div_ceil(BLOCK[index] / algorithm.outputs).max(least_blocks.div_ceil(phases)).min(tiles);
            let input_pitch = if is_vertical { axes[2].input } else { 1 };
            let output_pitch = if is_vertical { axes[2].output } else { 1 };
            GuardAxis { window, algorithm, tiles, phases, blocks, input_pitch, output_pitch }
        };
        let along = side(1, 1);
        let sides = [side(0, threads.div_ceil(planes * along.parts())), along];
        let run = Inspection {
            guard: self,
            tiling,
            level,
            axes,
            sides,
            input,
            found: Mutex::default(),
            most: pixels * groups / MOST_AT_RISK,
            is_hopeless: AtomicBool::new(false),
        };
        let blocks = planes * sides[0].parts() * sides[1].parts();
        pool::for_each_range(blocks, (blocks / threads).min(machine::grain(work / blocks as f32)), |blocks| {
            run.blocks(blocks)
        });
        if run.is_hopeless.into_inner() {
            return AtRisk::All;
        }
        let mut found = run.found.into_inner();
        found.sort_unstable();
        AtRisk::Some(found)
    }
}

/// One axis of the output. With dilation, each *phase* of it has tiles of its own and is inspected by itself.
#[derive(Clone, Copy)]
struct GuardAxis {
    window: WindowAxis,
    algorithm: LineAlgorithm,
    /// In the longest phase, as are the blocks.
    tiles: usize,
    phases: usize,
    blocks: usize,
    /// The pixels from one input to the next, and from one output to the next.
    input_pitch: usize,
    output_pitch: usize,
}

/// The outputs of a block along one axis, and the inputs that their tiles read in each piece.
#[derive(Clone, Copy)]
struct BlockSpan {
    first: usize,
    outputs: usize,
    inputs: usize,
}

impl GuardAxis {
    fn parts(&self) -> usize {
        self.phases * self.blocks
    }

    fn most_inputs(&self) -> usize {
        self.tiles.div_ceil(self.blocks) * self.algorithm.outputs + self.algorithm.kernel() - 1
    }

    fn span(&self, part: usize) -> BlockSpan {
        let (WindowAxis { output, dilation, .. }, per_tile) = (self.window, self.algorithm.outputs);
        let tiles = pool::split(self.tiles, self.blocks, part % self.blocks);
        let first = part / self.blocks + tiles.start * per_tile * dilation;
        let outputs = output.saturating_sub(first).div_ceil(dilation).min(tiles.len() * per_tile);
        BlockSpan { first, outputs, inputs: outputs.next_multiple_of(per_tile) + self.algorithm.kernel() - 1 }
    }

    /// Which inputs of `span` lie inside the image for the piece that starts at `tap`, the offset of the first of
    /// those, and the distance to the next.
    fn inside(&self, span: BlockSpan, tap: usize) -> (Range<usize>, usize, usize) {
        let step = self.window.stride * self.window.dilation;
        let origin = self.window.origin(span.first) + (tap * self.window.dilation) as isize;
        let before = |position: isize| ((position - origin).max(0) as usize).div_ceil(step).min(span.inputs);
        let range = before(0)..before(self.window.input as isize);
        let first = if range.is_empty() { 0 } else { (origin + (range.start * step) as isize) as usize };
        (range, first * self.input_pitch, step.wrapping_mul(self.input_pitch))
    }
}

struct Inspection<'a> {
    guard: &'a Guard,
    tiling: &'a Tiling,
    level: Level,
    axes: &'a [WindowAxis; 3],
    sides: [GuardAxis; 2],
    input: Matrix<'a>,
    found: Mutex<Vec<(usize, usize)>>,
    most: usize,
    is_hopeless: AtomicBool,
}

impl Inspection<'_> {
    fn blocks(&self, blocks: Range<usize>) {
        let [across, along] = &self.sides;
        let (room, mut found) = ([across.most_inputs(), along.most_inputs()], Vec::new());
        pool::with_scratch(Maps::len(room), |scratch: &mut [f32]| {
            let mut maps = Maps::new(scratch, room);
            for block in blocks {
                let (row, plane) = (block / along.parts(), block / along.parts() / across.parts());
                let spans = [across.span(row % across.parts()), along.span(block % along.parts())];
                for group in 0..self.guard.groups.len() {
                    if self.is_hopeless.load(Ordering::Relaxed) || spans.iter().any(|span| span.outputs == 0) {
                        break;
                    }
                    simd::dispatch!(self.level, |isa| self.block(isa, plane, spans, group, &mut maps, &mut found));
                }
                if !found.is_empty() {
                    let mut all = self.found.lock();
                    all.append(&mut found);
                    self.is_hopeless.fetch_or(all.len() > self.most, Ordering::Relaxed);
                }
            }
        });
    }

    #[inline(always)]
    fn block<I: Isa>(
        &self,
        isa: I,
        plane: usize,
        spans: [BlockSpan; 2],
        group: usize,
        maps: &mut Maps<'_>,
        found: &mut Vec<(usize, usize)>,
    ) {
        let ([planes, lines, pixels], reliance) = (*self.axes, &self.guard.groups[group]);
        let (plane_len, channels) =
            (lines.input * pixels.input, group * self.guard.channels..(group + 1) * self.guard.channels);
        let ([across, along], mut is_first) = (&self.sides, true);
        let (inputs, outputs) = (spans.map(|span| span.inputs), spans.map(|span| span.outputs));
        for (piece, taps) in self.tiling.pieces.iter().zip(&self.guard.taps) {
            let depth = (planes.origin(plane % planes.output) + (piece[0] * planes.dilation) as isize) as usize;
            if depth >= planes.input {
                continue;
            }
            let (rows, top, row_step) = across.inside(spans[0], piece[1]);
            let (columns, left, step) = along.inside(spans[1], piece[2]);
            let start = (plane / planes.output * planes.input + depth) * plane_len;
            for row in 0..inputs[0] {
                maps.clear_row(isa, row, inputs[1]);
                if rows.contains(&row) && !columns.is_empty() {
                    let first = start + top + left + (row - rows.start) * row_step;
                    let pixels =
                        self.input.part(first..first + (columns.len() - 1) * step + 1, channels.clone()).every(step);
                    maps.sum_channels(isa, row, columns.clone(), pixels, reliance);
                }
            }
            maps.add_piece(isa, inputs, outputs, taps, reliance, is_first);
            is_first = false;
        }
        let first_pixel = plane * lines.output * pixels.output + spans[1].first * along.output_pitch;
        for row in (0..outputs[0]).filter(|_| !is_first) {
            maps.amplify_across(isa, row, inputs[1], &self.guard.across);
            for at in (0..outputs[1]).step_by(I::LANES) {
                let (size, variance) =
                    (maps.sure_size(isa, row, at, reliance), maps.variance(isa, at, &self.guard.along));
                // Infinity on both sides gives NaN, and so is at risk too.
                let excess = isa.neg_mul_add(size, isa.abs(size), variance);
                let count = I::LANES.min(outputs[1] - at);
                let at_risk = isa.select(isa.le(excess, isa.zero()), isa.zero(), isa.splat(1.0));
                if isa.any(isa.lt(isa.zero(), lanes::fill_rest(isa, at_risk, count, 0.0))) {
                    let [mut flags, mut variances] = [[0.0; MAX_LANES]; 2];
                    isa.store(&mut flags, at_risk);
                    isa.store(&mut variances, variance);
                    let start = first_pixel + (spans[0].first + row * across.window.dilation) * across.output_pitch;
                    let pixel = |lane: usize| start + (at + lane) * along.window.dilation * along.output_pitch;
                    found.extend((0..count).filter(|&lane| flags[lane] > 0.0).map(|lane| (group, pixel(lane))));
                    // Groups that share a product weight each other's inputs with zeros, which infinity turns to NaN.
                    let shares_products = self.tiling.products < self.guard.groups.len();
                    if shares_products && !variances[..count].iter().all(|variance| variance.is_finite()) {
                        self.is_hopeless.store(true, Ordering::Relaxed);
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::conv::winograd::Variant;
    use crate::kernels::testing::Random;

    const CHANNELS: usize = 128;
    const SIDE: usize = 24;

    /// The outputs at risk in an image of uneven pixels, once `change` has had each weight of one filter.
    fn at_risk(change: impl Fn(usize, usize, f32) -> f32) -> usize {
        let mut random = Random::new(1);
        let (mut input, mut weights) = (random.normals(SIDE * SIDE * CHANNELS), random.normals(16 * CHANNELS * 9));
        for (pixel, exponent) in input.chunks_mut(CHANNELS).zip(random.normals(SIDE * SIDE)) {
            pixel.iter_mut().for_each(|x| *x *= 16f32.powf(exponent));
        }
        weights[..CHANNELS * 9].iter_mut().enumerate().for_each(|(at, w)| *w = change(at / 9, at % 9, *w));
        let (bytes, pads) = (bytemuck::cast_slice(&weights), [[0; 2], [1; 2], [1; 2]]);
        let (kernel, strides, dilations) = ([1, 3, 3], [1; 3], [1; 3]);
        let filters = Filters { inputs: CHANNELS, outputs: 16, groups: 1, kernel, strides, dilations, pads };
        let plain = crate::kernels::conv::Direct::new(&filters, bytes, crate::kernels::conv::Direct::PLAIN).unwrap();
        let window =
            WindowAxis { input: SIDE, output: SIDE, kernel: 3, pad_before: 1, pad_after: 1, ..WindowAxis::UNIT };
        let tiling = Tiling::new(&filters, Variant::Square4Of3).unwrap();
        match Guard::new(&filters, &tiling, Reliance::of(&plain).unwrap().unwrap()).inspect(
            &tiling,
            &[WindowAxis::UNIT, window, window],
            Matrix::new(&input, SIDE * SIDE, CHANNELS, CHANNELS),
            1,
        ) {
            AtRisk::Some(pixels) => pixels.len(),
            AtRisk::All => SIDE * SIDE,
        }
    }

    /// These raise the error only a few times, which a test of the outputs would seldom see.
    #[test]
    fn one_lopsided_filter_puts_more_outputs_at_risk() {
        let usual = at_risk(|_, _, w| w);
        assert!((1..SIDE * SIDE / 5).contains(&usual), "{usual}");
        let weak_taps = at_risk(|_, tap, w| if tap == 3 || tap == 5 { 0.002 * w.signum() } else { w.signum() * 1.1 });
        let outsized = at_risk(|channel, _, w| if channel % 32 == 0 { 60.0 * w } else { w });
        let one_sign = at_risk(|_, _, w| w.abs());
        for (name, count) in [("weak taps", weak_taps), ("outsized", outsized), ("one sign", one_sign)] {
            assert!(10 * count > 11 * usual, "{name}: {count} against {usual}");
        }
    }
}
