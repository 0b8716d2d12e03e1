//! Transposed convolution, as one ordinary convolution per phase.
//!
//! Outputs whose positions leave the same remainder by the stride meet the same taps, and neighbours among them read
//! neighbouring inputs. So each phase is a convolution of stride one, and no multiplication is spent on the zeros
//! that the definition puts between inputs.

#![allow(unsafe_code, reason = "tasks scatter their pixels over one output")]

use std::ops::Range;

use smallvec::SmallVec;

use super::Filters;
use super::windows::Windows;
use crate::error::Result;
use crate::kernels::depthwise::Depthwise;
use crate::kernels::gemm::{Extent, PackedMatrices, Usage};
use crate::kernels::product::{Destination, Matrix};
use crate::kernels::walk::pieces;
use crate::kernels::window::WindowAxis;
use crate::{machine, pool, simd};

/// The values that one product writes before they are scattered.
const BLOCK_LEN: usize = 1 << 15;

/// Packed weights.
pub struct TransposedConvolution {
    /// Those that meet any tap.
    phases: Vec<Phase>,
    inputs: usize,
    outputs: usize,
    groups: usize,
}

struct Phase {
    taps: [PhaseTaps; 3],
    weights: PhaseWeights,
}

enum PhaseWeights {
    Groups(PackedMatrices),
    Depthwise(Depthwise),
}

/// The taps along one axis that share a phase: `count` of them, `step` apart, down from `last`.
#[derive(Clone, Copy, Debug)]
struct PhaseTaps {
    last: usize,
    step: usize,
    count: usize,
}

impl PhaseTaps {
    fn phases(kernel: usize, stride: usize, dilation: usize) -> Vec<Self> {
        let step = (1..kernel).find(|step| (step * dilation).is_multiple_of(stride)).unwrap_or(kernel);
        (kernel - step..kernel).map(|last| Self { last, step, count: last / step + 1 }).collect()
    }

    /// The first output of this phase, and the convolution that gives it and every `stride`th after it.
    fn axis(&self, whole: &WindowAxis) -> (usize, WindowAxis) {
        let WindowAxis { output, stride, dilation, pad_before, .. } = *whole;
        // Where the last tap puts the first input.
        let reach = (self.last * dilation) as isize - pad_before;
        let (first, pad_before) = (reach.rem_euclid(stride as isize) as usize, reach.div_euclid(stride as isize));
        let (output, dilation) =
            (output.saturating_sub(first).div_ceil(stride), (self.step * dilation / stride).max(1));
        (first, WindowAxis { output, kernel: self.count, stride: 1, dilation, pad_before, ..*whole })
    }
}

impl TransposedConvolution {
    pub fn new(filters: &Filters, weights: &[u8], usage: Usage) -> Result<Self> {
        let [planes, lines, pixels] = [0, 1, 2]
            .map(|axis| PhaseTaps::phases(filters.kernel[axis], filters.strides[axis], filters.dilations[axis]));
        let mut phases = Vec::new();
        for &plane in &planes {
            for &line in &lines {
                for &pixel in &pixels {
                    phases.push(Phase::new(filters, weights, [plane, line, pixel], usage)?);
                }
            }
        }
        Ok(Self { phases, inputs: filters.inputs, outputs: filters.outputs, groups: filters.groups })
    }

    /// Fills `out`, whose rows give the batch size. Here the padding is what is cut off the output.
    pub fn run(&self, axes: &[WindowAxis; 3], input: Matrix<'_>, mut out: Destination<'_>) {
        let (level, [rows, outputs]) = (simd::level(), out.size());
        if rows == 0 || outputs == 0 {
            return;
        }
        let batch = rows / axes.iter().map(|whole| whole.output).product::<usize>();
        if self.phases.len() < axes.iter().fold(1usize, |phases, whole| phases.saturating_mul(whole.stride)) {
            // Some outputs meet no tap.
            pool::with_scratch(outputs, |zeros: &mut [f32]| {
                for pixel in 0..rows {
                    zeros.fill(0.0);
                    out.part(pixel..pixel + 1, 0..outputs).store_all(level, zeros);
                }
            });
        }
        // Phases whose weights fit the cache together go in one job, which then writes whole lines of the output.
        let most_taps =
            self.phases.iter().map(|phase| phase.taps.iter().map(|own| own.count).product()).max().unwrap_or(0);
        let largest = most_taps * (self.inputs / self.groups) * outputs * size_of::<f32>();
        for phases in self.phases.chunks((simd::caches().l2 / 2 / largest.max(1)).max(1)) {
            let runs = SmallVec::<[_; 4]>::from_iter(phases.iter().map(|phase| {
                let placed = [0, 1, 2].map(|axis| phase.taps[axis].axis(&axes[axis]));
                let pixels = batch * placed.iter().map(|(_, axis)| axis.output).product::<usize>();
                (PhaseRun { whole: self, phase, level, axes, placed, input, out: &out }, pixels)
            }));
            let most = runs.iter().map(|&(_, pixels)| pixels).max().unwrap_or(0);
            let run = |rows: Range<usize>| {
                let begun = runs.iter().filter(|(_, pixels)| rows.start < *pixels);
                begun.for_each(|(run, pixels)| run.run(rows.start..rows.end.min(*pixels)));
            };
            let PhaseWeights::Groups(first) = &phases[0].weights else {
                let (grain, block) =
                    (machine::grain_of_bytes(4 * largest), (BLOCK_LEN / outputs / phases.len()).max(1));
                pool::for_each_range(most, grain, |all| {
                    all.clone().step_by(block).for_each(|start| run(start..all.end.min(start + block)));
                });
                continue;
            };
            let mut workload = first.workload(most).times(self.groups * phases.len());
            let tiles = (BLOCK_LEN / outputs / phases.len() / workload.tile_rows).max(6);
            (workload.panels, workload.block_tiles) = (1, tiles.div_ceil(3)..=tiles);
            // With few pixels, the product splits its weights among the threads instead.
            if most < 8 * workload.tile_rows { run(0..most) } else { workload.run(|block| run(block.rows.clone())) }
        }
    }
}

impl Phase {
    fn new(filters: &Filters, weights: &[u8], taps: [PhaseTaps; 3], usage: Usage) -> Result<Self> {
        let (channels, columns) = (filters.inputs / filters.groups, filters.outputs / filters.groups);
        let mut order = vec![0];
        for (taps, kernel) in taps.iter().zip(filters.kernel) {
            let along = |outer: usize| (0..taps.count).map(move |index| outer * kernel + taps.last - index * taps.step);
            order = order.into_iter().flat_map(along).collect();
        }
        let (values, all_taps) = (weights.as_chunks().0, filters.taps());
        if filters.groups > 1 && channels * columns == 1 {
            let picked =
                values.chunks_exact(all_taps).flat_map(|own| order.iter().map(|&tap| f32::from_ne_bytes(own[tap])));
            let filter = Depthwise::for_volumes(&Vec::from_iter(picked), taps.map(|own| own.count), 1);
            return Ok(Self { taps, weights: PhaseWeights::Depthwise(filter) });
        }
        let depth = order.len() * channels;
        let packing = Extent { matrices: filters.groups, depth, columns, usage };
        let weights = PackedMatrices::filled_by(packing, &|group, range, panel| {
            for (row, to) in panel.chunks_exact_mut(panel.len() / depth).enumerate() {
                let first = ((group * channels + row % channels) * columns + range.start) * all_taps;
                to.fill(0.0);
                for (to, value) in
                    to[..range.len()].iter_mut().zip(values[first + order[row / channels]..].iter().step_by(all_taps))
                {
                    *to = f32::from_ne_bytes(*value);
                }
            }
        })?;
        Ok(Self { taps, weights: PhaseWeights::Groups(weights) })
    }
}

struct PhaseRun<'a> {
    whole: &'a TransposedConvolution,
    phase: &'a Phase,
    level: simd::Level,
    axes: &'a [WindowAxis; 3],
    placed: [(usize, WindowAxis); 3],
    input: Matrix<'a>,
    out: &'a Destination<'a>,
}

impl PhaseRun<'_> {
    /// Computes some pixels, counted among those of the phase.
    fn run(&self, pixels: Range<usize>) {
        let (&TransposedConvolution { inputs, outputs, groups, .. }, &Self { level, input, .. }) = (self.whole, self);
        let (channels, columns, axes) = (inputs / groups, outputs / groups, self.placed.map(|(_, axis)| axis));
        let step = self.axes[2].stride;
        pool::with_scratch(pixels.len() * outputs, |sums: &mut [f32]| {
            // The stores below would each wait for their line.
            for (rows, _) in self.lines(pixels.clone()) {
                let starts = rows.step_by(step).map(|row| self.out.at::<f32>(row, 0));
                starts.for_each(|at| {
                    [0, outputs - 1].into_iter().for_each(|end| simd::prefetch_l2(at.wrapping_add(end)))
                });
            }
            let mut block = Destination::plain(sums, outputs);
            match &self.phase.weights {
                PhaseWeights::Depthwise(filter) => {
                    filter.run_pixels(level, &axes, input, pixels.start, block);
                }
                PhaseWeights::Groups(weights) => {
                    for group in 0..groups {
                        let taken = group * channels..(group + 1) * channels;
                        let windows = Windows { level, axes, input, taken, first_pixel: pixels.start };
                        let own = block.part(0..pixels.len(), group * columns..(group + 1) * columns);
                        windows.multiply(weights.panels(group), own);
                    }
                }
            }
            for (rows, done) in self.lines(pixels) {
                // SAFETY: each pixel of the output belongs to one phase, and there to one block.
                unsafe { self.out.store(level, (rows, step), 0..outputs, (&mut sums[done * outputs..], outputs)) };
            }
        });
    }

    /// For each line, the output from the first to the last of `pixels` in it, and how many came before.
    fn lines(&self, pixels: Range<usize>) -> impl Iterator<Item = (Range<usize>, usize)> {
        pieces(pixels.clone(), self.placed[2].1.output.max(1)).map(move |(_, line, done)| {
            let (mut pixel, mut first, mut pitch) = (pixels.start + done, 0, 1);
            for ((start, axis), whole) in self.placed.iter().zip(self.axes).rev() {
                first += (start + pixel % axis.output * whole.stride) * pitch;
                (pixel, pitch) = (pixel / axis.output, pitch * whole.output);
            }
            first += pixel * pitch;
            (first..first + (line.len() - 1) * self.axes[2].stride + 1, done)
        })
    }
}
