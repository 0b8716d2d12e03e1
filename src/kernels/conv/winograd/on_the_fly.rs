//! 3 x 3 filters that are transformed in registers, on every run.
//!
//! A small image has few tiles, so each transformed weight is used only a few times and fetching it would take longer
//! than the products. Here the weights stay at their own size. One pass holds the sums of [`TILES`] tiles at a row of
//! 6 points for one vector of outputs, in 24 registers, and spends 12 more multiply-adds per channel on the filter.

#![allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]

use std::ops::Range;

use super::points::{self, FAR, NEAR};
use super::tiles::{ImageTiles, Slots};
use crate::error::Result;
use crate::kernels::accuracy::LONGEST_SUM;
use crate::kernels::conv::{Direct, Filters};
use crate::kernels::product::Workload;
use crate::machine::Cycles;
use crate::pool::{self, SharedOutput};
use crate::simd::{self, CACHE_LINE, Isa, Level, MAX_LANES};
use crate::tensor::WeightStorage;

/// The tiles that share a transformed filter.
pub(super) const TILES: usize = 4;
/// The cycles for that many tiles, one input channel and one vector of outputs.
pub(super) const CYCLES: Cycles = 115.0;
const SIDE: usize = 6;
const TAPS: usize = 9;
/// The input channels that are transformed together, and the room for one point's.
const CHANNELS: usize = MAX_LANES;
const TILE_LEN: usize = SIDE * SIDE * CHANNELS;
/// The chunks whose weights stay in the first-level cache for all six rows of points.
const PASS_CHUNKS: usize = 2;
/// Stands for no single row of the filter.
const ALL_ROWS: usize = 3;

/// The registers that a pass needs.
pub(super) const REGISTERS: usize = 32;

/// Up to this many pixels cost less to convolve [`Directly`] than to fetch the weights for a second time.
pub(super) const FEW_PIXELS: usize = 12;

/// A few windows to convolve directly as well, while each vector of filters is in the cache.
pub(super) struct Directly<'a> {
    /// For each window, its values and the places of their weights in a filter. Windows at risk are mostly zeros,
    /// which are left out: the weights are finite.
    windows: Vec<Vec<(f32, usize)>>,
    results: SharedOutput<'a, f32>,
}

impl<'a> Directly<'a> {
    /// Each window holds the channels of one tap after another. `results` has a row of outputs for each.
    pub fn new<'w>(windows: impl Iterator<Item = &'w [f32]>, results: &'a mut [f32]) -> Self {
        let terms = |window: &[f32]| {
            let mut terms = Vec::new();
            for (tap, values) in window.chunks(window.len() / TAPS).enumerate() {
                terms.extend(values.iter().copied().zip((tap..).step_by(TAPS)).filter(|term| term.0 != 0.0));
            }
            terms
        };
        Self { windows: windows.map(terms).collect(), results: SharedOutput::new(results) }
    }
}

#[derive(Debug)]
pub(super) struct OnTheFly {
    level: Level,
    /// `[outputs / lanes, inputs, taps, lanes]`.
    storage: WeightStorage,
    inputs: usize,
    outputs: usize,
    /// What the sums at each point are multiplied by, which the filter transform leaves out.
    factors: [f32; SIDE * SIDE],
}

impl OnTheFly {
    pub fn new(plain: &Direct) -> Result<Self> {
        let (level, Filters { inputs, outputs, .. }) = (simd::level(), plain.filters);
        let (lanes, depth) = (level.lanes(), inputs * TAPS);
        let mut storage = WeightStorage::zeroed(plain.derived_tenure(), depth * outputs.next_multiple_of(lanes))?;
        pool::for_each_chunk(storage.values_mut(), depth * lanes, |index, to| plain.copy_kernels(0, index * lanes, to));
        let algorithm = points::LineAlgorithm { points: SIDE, outputs: 4 };
        let factor = |point: usize| if point + 1 == SIDE { 1.0 } else { algorithm.filter_row(point)[0] };
        let factors = std::array::from_fn(|point| (factor(point / SIDE) * factor(point % SIDE)) as f32);
        Ok(Self { level, storage, inputs, outputs, factors })
    }

    /// The length of a running sum that rounds as much as the passes over so many channels do.
    pub fn steps(inputs: usize) -> usize {
        inputs.min(PASS_CHUNKS * CHANNELS) + inputs.div_ceil(PASS_CHUNKS * CHANNELS)
    }

    pub fn to_direct(&self, filters: &Filters) -> Result<Direct> {
        let (lanes, depth) = (self.level.lanes(), self.inputs * TAPS);
        Direct::filled_by(filters, Direct::PLAIN, &|_, columns, panel| {
            for (row, to) in panel.chunks_exact_mut(panel.len() / depth).enumerate() {
                let first = columns.start * depth + (row % self.inputs * TAPS + row / self.inputs) * lanes;
                let vectors = self.storage.values()[first..].chunks(depth * lanes);
                to.chunks_exact_mut(lanes).zip(vectors).for_each(|(to, from)| to.copy_from_slice(&from[..lanes]));
            }
        })
    }

    pub fn run(&self, tiles: &ImageTiles<'_>, directly: Option<&Directly<'_>>) {
        let panels = self.outputs.div_ceil(self.level.lanes());
        // A row is one pass. Reading the weights outweighs transforming the inputs once more.
        let workload = Workload {
            rows: tiles.count.div_ceil(TILES),
            panels,
            tile_rows: 1,
            row_cycles: (self.inputs * panels) as f32 * CYCLES,
            preparing: 0.0,
            row_bytes: 0,
            weight_bytes: size_of_val(self.storage.values()),
            block_tiles: 1..=1,
            block_panels: panels,
        };
        workload.run(|block| {
            let own = block.rows.start * TILES..tiles.count.min(block.rows.end * TILES);
            self.run_block(tiles, own, block.panels.clone(), directly.filter(|_| block.rows.start == 0));
        });
    }

    fn run_block(
        &self,
        tiles: &ImageTiles<'_>,
        range: Range<usize>,
        vectors: Range<usize>,
        directly: Option<&Directly<'_>>,
    ) {
        let (lanes, chunks) = (self.level.lanes(), self.inputs.div_ceil(CHANNELS));
        let slots = |values: &mut [f32]| Slots { start: values.as_mut_ptr(), row_stride: TILE_LEN, slot_len: CHANNELS };
        // The inputs are `[chunks, tiles, points, channels]`, so that a pass finds them at constant distances.
        pool::with_scratch((chunks + 1) * TILES * TILE_LEN, |scratch: &mut [f32]| {
            let (inputs, sums) = scratch.split_at_mut(chunks * TILES * TILE_LEN);
            for (chunk, to) in inputs.chunks_exact_mut(TILES * TILE_LEN).enumerate() {
                let channels = chunk * CHANNELS..self.inputs.min((chunk + 1) * CHANNELS);
                // SAFETY: the tiles and channels exist, and each point has room for a chunk in whole vectors.
                unsafe { tiles.evaluate(range.clone(), channels, slots(to)) };
                to[range.len() * TILE_LEN..].fill(0.0);
            }
            for vector in vectors {
                let weights =
                    &self.storage.values()[vector * self.inputs * TAPS * lanes..][..self.inputs * TAPS * lanes];
                simd::dispatch!(self.level, |isa| self.multiply(isa, inputs, weights, sums));
                let channels = vector * lanes..self.outputs.min((vector + 1) * lanes);
                if let Some(Directly { windows, results }) = directly {
                    for (pixel, terms) in windows.iter().enumerate() {
                        // SAFETY: only the first block's task for these channels writes them.
                        let to = unsafe { results.slice(pixel * self.outputs + channels.start, channels.len()) };
                        simd::dispatch!(self.level, |isa| isa.store_partial(to, convolve(isa, terms, weights)));
                    }
                }
                // SAFETY: these channels of these tiles belong to this task alone.
                unsafe { tiles.interpolate(range.clone(), channels, slots(sums)) };
            }
        });
    }

    #[inline(always)]
    fn multiply<I: Isa>(&self, isa: I, inputs: &[f32], weights: &[f32], sums: &mut [f32]) {
        if const { I::REGISTERS < REGISTERS } {
            unreachable!("the tiling asks for more registers");
        }
        let sums = &mut sums[..TILES * TILE_LEN];
        sums.fill(0.0);
        let (inputs, weights) =
            (inputs.chunks(PASS_CHUNKS * TILES * TILE_LEN), weights.chunks(PASS_CHUNKS * CHANNELS * TAPS * I::LANES));
        for (inputs, weights) in inputs.zip(weights) {
            let ahead = weights.as_ptr().wrapping_add(weights.len());
            for (row, point) in [0.0, NEAR, -NEAR, FAR, -FAR, f32::INFINITY].into_iter().enumerate() {
                let at = row * SIDE * CHANNELS;
                let (inputs, sums) = (inputs[at..].as_ptr(), sums[at..].as_mut_ptr());
                let ahead = ahead.wrapping_add(row * weights.len() / SIDE);
                // SAFETY: the inputs have a chunk for every 16 channels of the weights.
                unsafe {
                    match row {
                        0 => add_row::<I, 0>(isa, inputs, weights, point, sums, ahead),
                        5 => add_row::<I, 2>(isa, inputs, weights, point, sums, ahead),
                        _ => add_row::<I, ALL_ROWS>(isa, inputs, weights, point, sums, ahead),
                    }
                }
            }
        }
        for tile in sums.chunks_exact_mut(TILE_LEN) {
            for (sum, &factor) in tile.chunks_exact_mut(CHANNELS).zip(&self.factors) {
                let scaled = isa.mul(isa.load(sum), isa.splat(factor));
                isa.store(sum, scaled);
            }
        }
    }
}

/// One window times a vector of filters.
#[inline(always)]
fn convolve<I: Isa>(isa: I, terms: &[(f32, usize)], weights: &[f32]) -> I::F32 {
    const CHAINS: usize = 4;
    let mut total = isa.zero();
    for terms in terms.chunks(CHAINS * LONGEST_SUM) {
        let (mut sums, (whole, rest)) = ([isa.zero(); CHAINS], terms.as_chunks::<CHAINS>());
        for some in whole {
            for (sum, &(x, at)) in sums.iter_mut().zip(some) {
                *sum = isa.mul_add(isa.splat(x), isa.load(&weights[at * I::LANES..]), *sum);
            }
        }
        for &(x, at) in rest {
            total = isa.mul_add(isa.splat(x), isa.load(&weights[at * I::LANES..]), total);
        }
        total = isa.add(total, isa.add(isa.add(sums[0], sums[1]), isa.add(sums[2], sums[3])));
    }
    total
}

/// Adds to the sums at one row of points. Zero and infinity take only the filter's first or last row, `FILTER_ROW`.
#[inline(always)]
unsafe fn add_row<I: Isa, const FILTER_ROW: usize>(
    isa: I,
    mut inputs: *const f32,
    weights: &[f32],
    point: f32,
    sums: *mut f32,
    mut ahead: *const f32,
) {
    let (point, near, far) = (isa.splat(point), isa.splat(NEAR), isa.splat(FAR));
    let mut held = [[isa.zero(); TILES]; SIDE];
    // SAFETY: the caller vouches for the inputs and the sums.
    unsafe {
        for chunk in weights.chunks(CHANNELS * TAPS * I::LANES) {
            for (channel, filter) in chunk.chunks_exact(TAPS * I::LANES).enumerate() {
                // Each of the six rows fetches a sixth of a filter.
                let share = TAPS * I::LANES / SIDE;
                for line in (0..share).step_by(CACHE_LINE / size_of::<f32>()) {
                    simd::prefetch_l2(ahead.wrapping_add(line));
                }
                ahead = ahead.wrapping_add(share);
                let mut taps = [isa.zero(); 3];
                for x in 0..3 {
                    let tap = filter.as_ptr().add(x * I::LANES);
                    taps[x] = if FILTER_ROW == ALL_ROWS {
                        let inner =
                            isa.mul_add(point, isa.read(tap.add(6 * I::LANES)), isa.read(tap.add(3 * I::LANES)));
                        isa.mul_add(point, inner, isa.read(tap))
                    } else {
                        isa.read(tap.add(3 * FILTER_ROW * I::LANES))
                    };
                }
                for column in 0..SIDE {
                    let point = if column < 3 { near } else { far };
                    let weight = match column {
                        0 => taps[0],
                        1 | 3 => isa.mul_add(point, isa.mul_add(point, taps[2], taps[1]), taps[0]),
                        2 | 4 => isa.neg_mul_add(point, isa.neg_mul_add(point, taps[2], taps[1]), taps[0]),
                        _ => taps[2],
                    };
                    for tile in 0..TILES {
                        let input = isa.splat(*inputs.add(tile * TILE_LEN + column * CHANNELS + channel));
                        held[column][tile] = isa.mul_add(input, weight, held[column][tile]);
                    }
                }
            }
            inputs = inputs.wrapping_add(TILES * TILE_LEN);
        }
        for column in 0..SIDE {
            for tile in 0..TILES {
                // Starting each pass from zero keeps the running sums short, and so their errors small.
                let sum = sums.add(tile * TILE_LEN + column * CHANNELS);
                isa.write(sum, isa.add(isa.read(sum), held[column][tile]));
            }
        }
    }
}
