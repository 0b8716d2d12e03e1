//! Weighted sums of neighbours: along one axis from a table, which resizes in one pass for each axis, or at
//! arbitrary points.

use smallvec::SmallVec;

use super::gather;
use super::lanes::{self, for_vectors};
use super::scalar::Scalar;
use crate::machine;
use crate::pool;
use crate::simd::{self, Isa, Level};

/// For each output position, at least one input position with its weight.
#[derive(Debug, Default)]
pub struct Taps {
    input_len: usize,
    /// Where each output's taps start, and at last where they all end.
    starts: Vec<usize>,
    positions: Vec<usize>,
    weights: Vec<f32>,
    exact_weights: Vec<f64>,
}

impl Taps {
    pub fn new(input_len: usize, outputs: impl Iterator<Item = Vec<(usize, f64)>>) -> Self {
        let mut taps = Self { input_len, starts: vec![0], ..Self::default() };
        for output in outputs {
            taps.positions.extend(output.iter().map(|tap| tap.0));
            taps.weights.extend(output.iter().map(|tap| tap.1 as f32));
            taps.exact_weights.extend(output.iter().map(|tap| tap.1));
            taps.starts.push(taps.positions.len());
        }
        taps
    }

    pub fn output_len(&self) -> usize {
        self.starts.len() - 1
    }

    /// Takes `[outer, input_len, slice_bytes]` to `[outer, output_len, slice_bytes]`. With one tap for each output
    /// the slices are copied and may hold anything; otherwise they are `f32`.
    pub fn apply(&self, slice_bytes: usize, input: &[u8], out: &mut [u8]) {
        if self.positions.len() == self.output_len() {
            return gather::gather(input, self.input_len, slice_bytes, &self.positions, out);
        }
        let (level, inner, len) = (simd::level(), slice_bytes / size_of::<f32>(), self.output_len());
        let (input, out): (&[f32], &mut [f32]) = (bytemuck::cast_slice(input), bytemuck::cast_slice_mut(out));
        pool::for_each_rows(out, inner, machine::grain_of_bytes(slice_bytes + 64), |slices, out| {
            for (outer, within, done) in super::walk::pieces(slices, len) {
                let input = &input[outer * self.input_len * inner..][..self.input_len * inner];
                let out = &mut out[done * inner..][..within.len() * inner];
                if inner == 1 {
                    self.blend_values(within.start, input, out);
                } else {
                    simd::dispatch!(level, |isa| self.blend_slices(isa, within.start, inner, input, out));
                }
            }
        });
    }

    /// [`Self::apply`] for slices of `inner` doubles.
    pub fn apply_to_doubles(&self, inner: usize, input: &[f64], out: &mut [f64]) {
        pool::for_each_rows(out, inner, machine::grain_of_bytes(16 * inner + 64), |slices, out| {
            for (outer, within, done) in super::walk::pieces(slices, self.output_len()) {
                let input = &input[outer * self.input_len * inner..];
                let ends = self.starts[within.start..=within.end].windows(2);
                simd::dispatch!(simd::level(), |isa| for (out, ends) in
                    out[done * inner..].chunks_exact_mut(inner).zip(ends)
                {
                    match (&self.positions[ends[0]..ends[1]], &self.exact_weights[ends[0]..ends[1]], out) {
                        (&[a, b], &[of_a, of_b], [only]) => *only = input[a] * of_a + input[b] * of_b,
                        (positions, weights, out) => f64::blend(isa, positions, weights, input, out),
                    }
                });
            }
        });
    }

    fn blend_values(&self, first: usize, input: &[f32], out: &mut [f32]) {
        for (out, ends) in out.iter_mut().zip(self.starts[first..].windows(2)) {
            *out = match (&self.positions[ends[0]..ends[1]], &self.weights[ends[0]..ends[1]]) {
                (&[a, b], &[of_a, of_b]) => input[a] * of_a + input[b] * of_b,
                (positions, weights) => positions.iter().zip(weights).map(|(&at, weight)| input[at] * weight).sum(),
            };
        }
    }

    #[inline(always)]
    fn blend_slices<I: Isa>(&self, isa: I, first: usize, inner: usize, input: &[f32], out: &mut [f32]) {
        for (out, ends) in out.chunks_exact_mut(inner).zip(self.starts[first..].windows(2)) {
            let (positions, weights) = (&self.positions[ends[0]..ends[1]], &self.weights[ends[0]..ends[1]]);
            f32::blend(isa, positions, weights, input, out);
        }
    }
}

/// The slices that make one point, with their weights.
#[derive(Default)]
pub struct Neighbours<T = f32> {
    pub positions: SmallVec<[usize; 16]>,
    pub weights: SmallVec<[T; 16]>,
}

impl Neighbours {
    /// Writes the sum of the weighted slices, or with a `floor` the largest among them and that.
    pub fn combine(&self, level: Level, floor: Option<f32>, input: &[f32], out: &mut [f32]) {
        if floor.is_none() {
            return self.add_up(level, input, out);
        }
        simd::dispatch!(level, |isa| blend_any(isa, &self.positions, &self.weights, floor, input, out));
    }
}

impl<T: Blended> Neighbours<T> {
    /// Writes the sum of the weighted slices.
    pub fn add_up(&self, level: Level, input: &[T], out: &mut [T]) {
        simd::dispatch!(level, |isa| T::blend(isa, &self.positions, &self.weights, input, out));
    }
}

/// Has `make` fill each slice of `out`, given its number and room for its neighbours.
pub fn sample<T: Default + Send>(
    slice_len: usize,
    out: &mut [T],
    make: impl Fn(usize, &mut Neighbours<T>, &mut [T]) + Sync,
) {
    pool::for_each_rows(out, slice_len, machine::grain_of_bytes(16 * slice_len + 1024), |points, out| {
        let mut neighbours = Neighbours::default();
        points.zip(out.chunks_exact_mut(slice_len)).for_each(|(point, out)| make(point, &mut neighbours, out));
    });
}

/// How a grid's numbers become positions along one axis of an image.
#[derive(Clone, Copy, Debug)]
pub struct GridAxis {
    pub len: usize,
    /// The position is `slope * number + middle`.
    pub slope: f64,
    pub middle: f64,
    /// Beyond the image lies its edge, rather than zeros.
    pub clamps: bool,
}

impl GridAxis {
    /// The two neighbours and their weights; `None` for one that lies beyond the image.
    #[inline(always)]
    fn taps<T: Scalar>(self, number: T) -> [Option<(usize, T)>; 2] {
        const FAR: f64 = 1e15;
        #[allow(clippy::manual_clamp, reason = "this order sends NaN to the low end")]
        let position = (number.to_f64() * self.slope + self.middle).max(-FAR).min(FAR);
        let (first, share) = (position.floor() as isize, position - position.floor());
        // Clamping the position instead would read the edge's neighbour, which may be infinite, with a weight of 0.
        let tap = |at: isize, weight| {
            let at = if self.clamps { at.clamp(0, self.len as isize - 1) } else { at } as usize;
            (at < self.len).then_some((at, T::nearest(weight)))
        };
        [tap(first, 1.0 - share), tap(first + 1, share)]
    }
}

/// [`sample`] for linear filtering of channels-last images. `axes` and each point of `grid` give x and then y.
pub fn bilinear<T: Blended>(axes: [GridAxis; 2], input: &[T], grid: &[T], points_per_image: usize, out: &mut [T]) {
    let (level, grid, [width, height]) = (simd::level(), grid.as_chunks::<2>().0, axes);
    let channels = out.len() / grid.len();
    pool::for_each_rows(out, channels, machine::grain_of_bytes(16 * channels + 256), |points, out| {
        simd::dispatch!(level, |isa| {
            for (point, out) in points.zip(out.chunks_exact_mut(channels)) {
                let (columns, first_row) = (width.taps(grid[point][0]), point / points_per_image * height.len);
                let (mut positions, mut weights, mut count) = ([0; 4], [T::default(); 4], 0);
                for row in height.taps(grid[point][1]) {
                    for column in columns {
                        if let (Some((y, of_row)), Some((x, of_column))) = (row, column) {
                            (positions[count], weights[count]) =
                                ((first_row + y) * width.len + x, of_row.times(of_column));
                            count += 1;
                        }
                    }
                }
                T::blend(isa, &positions[..count], &weights[..count], input, out);
            }
        });
    });
}

/// A type of which weighted sums are taken.
pub trait Blended: Scalar {
    /// Writes the weighted sum of some slices of `input`, each as long as `out`.
    fn blend<I: Isa>(isa: I, positions: &[usize], weights: &[Self], input: &[Self], out: &mut [Self]);
}

impl Blended for f32 {
    #[inline(always)]
    fn blend<I: Isa>(isa: I, positions: &[usize], weights: &[f32], input: &[f32], out: &mut [f32]) {
        // The usual counts are constants here, which unrolls the loop over the slices.
        match (positions, weights) {
            (&[a, b], &[p, q]) => blend_any(isa, &[a, b], &[p, q], None, input, out),
            (&[a, b, c, d], &[p, q, r, s]) => blend_any(isa, &[a, b, c, d], &[p, q, r, s], None, input, out),
            _ => blend_any(isa, positions, weights, None, input, out),
        }
    }
}

impl Blended for f64 {
    #[inline(always)]
    fn blend<I: Isa>(_: I, positions: &[usize], weights: &[f64], input: &[f64], out: &mut [f64]) {
        const RUN: usize = 8;
        let (len, (runs, rest)) = (out.len(), out.as_chunks_mut::<RUN>());
        for (first, run) in (0..).step_by(RUN).zip(runs) {
            let mut sums = [0.0; RUN];
            for (at, weight) in positions.iter().zip(weights) {
                sums.iter_mut().zip(&input[at * len + first..][..RUN]).for_each(|(sum, x)| *sum += x * weight);
            }
            *run = sums;
        }
        for (within, out) in (len - rest.len()..).zip(rest) {
            *out = positions.iter().zip(weights).fold(0.0, |sum, (at, weight)| sum + input[at * len + within] * weight);
        }
    }
}

#[inline(always)]
fn blend_any<I: Isa>(isa: I, positions: &[usize], weights: &[f32], floor: Option<f32>, input: &[f32], out: &mut [f32]) {
    let len = out.len();
    for_vectors!(I, len, |at, count| {
        let mut total = isa.splat(floor.unwrap_or(0.0));
        for (position, &weight) in positions.iter().zip(weights) {
            let (x, weight) = (lanes::load(isa, &input[position * len..][..len], at, count), isa.splat(weight));
            total = if floor.is_some() { isa.max(isa.mul(x, weight), total) } else { isa.mul_add(x, weight, total) };
        }
        lanes::store(isa, out, at, count, total);
    });
}
