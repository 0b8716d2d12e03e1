//! Convolution as one product for each tap, over only those outputs at which the tap falls on the input.
//!
//! Where windows are wide for their image, as dilated ones often are, most taps fall on padding most of the time.

#![allow(unsafe_code, reason = "tasks write different pixels of one output")]

use std::ops::Range;

use super::direct::Direct;
use super::windows::Windows;
use crate::error::Result;
use crate::kernels::gemm::{self, Extent, PackedMatrices, Usage};
use crate::kernels::product::{Destination, Matrix};
use crate::kernels::window::WindowAxis;
use crate::{machine, pool, simd};

/// One matrix for each tap. There is one group.
#[derive(Debug)]
pub(super) struct Tapwise(PackedMatrices);

/// For each tap in turn, its position in the kernel and the outputs at which it falls on the input.
pub(super) fn coverage(axes: &[WindowAxis; 3]) -> impl Iterator<Item = [(usize, Range<usize>); 3]> {
    let [planes, lines, pixels] = axes.map(|along| along.kernel);
    (0..planes * lines * pixels).map(move |tap| {
        let tap = [tap / pixels / lines, tap / pixels % lines, tap % pixels];
        [0, 1, 2].map(|axis| (tap[axis], axes[axis].outputs_at(tap[axis])))
    })
}

impl Tapwise {
    pub fn new(plain: &Direct, usage: Usage) -> Result<Self> {
        let filters = &plain.filters;
        let packing = Extent { matrices: filters.taps(), depth: filters.inputs, columns: filters.outputs, usage };
        let copy = |tap: usize, columns: Range<usize>, panel: &mut [f32]| {
            panel.copy_from_slice(&plain.panel(0, columns.start).0[tap * panel.len()..][..panel.len()]);
        };
        PackedMatrices::filled_by(packing, &copy).map(Self)
    }

    pub fn run(&self, axes: &[WindowAxis; 3], input: Matrix<'_>, out: Destination<'_>) {
        let (level, [rows, outputs]) = (simd::level(), out.size());
        pool::with_scratch(rows * outputs, |sums: &mut [f32]| {
            self.sum(axes, input, sums);
            pool::for_each_rows(sums, outputs, grain(outputs), |pixels, sums| {
                // SAFETY: tasks have different pixels.
                unsafe { out.store(level, (pixels, 1), 0..outputs, (sums, outputs)) };
            });
        });
    }

    fn sum(&self, axes: &[WindowAxis; 3], input: Matrix<'_>, out: &mut [f32]) {
        let (level, channels, outputs) = (simd::level(), self.0.depth(), self.0.columns());
        let [planes, lines, pixels] = axes.map(|along| along.output);
        let (batch, line_len) = (out.len() / (planes * lines * pixels * outputs), pixels * outputs);
        let add = |to: &mut [f32], from: &[f32]| {
            simd::dispatch!(level, |_isa| to.iter_mut().zip(from).for_each(|(to, from)| *to += from));
        };
        pool::for_each_rows(out, outputs, grain(outputs), |_, out| out.fill(0.0));
        for (index, tap) in coverage(axes).enumerate().filter(|(_, tap)| tap.iter().all(|axis| !axis.1.is_empty())) {
            let axes = [0, 1, 2].map(|axis| {
                let (along, (tap, covered)) = (axes[axis], &tap[axis]);
                let pad_before = -along.origin(covered.start) - (tap * along.dilation) as isize;
                WindowAxis { output: covered.len(), kernel: 1, pad_before, ..along }
            });
            let [(_, deep), (_, down), (_, across)] = tap;
            let (rows, run_len) = (batch * deep.len() * down.len() * across.len(), across.len() * outputs);
            pool::with_scratch(rows * outputs, |products: &mut [f32]| {
                let windows = Windows { level, axes, input, taken: 0..channels, first_pixel: 0 };
                gemm::multiply_gathered(&windows, self.0.panels(index), Destination::plain(products, outputs));
                pool::for_each_rows(out, line_len, grain(run_len), |range, out| {
                    for (line, out) in range.zip(out.chunks_mut(line_len)) {
                        let (image, z, y) = (line / lines / planes, line / lines % planes, line % lines);
                        if deep.contains(&z) && down.contains(&y) {
                            let run = (image * deep.len() + z - deep.start) * down.len() + y - down.start;
                            add(&mut out[across.start * outputs..], &products[run * run_len..][..run_len]);
                        }
                    }
                });
            });
        }
    }
}

fn grain(row_len: usize) -> usize {
    machine::grain_of_bytes(row_len * size_of::<f32>())
}
