//! Convolution as one product for each tap, over only those outputs at which the tap falls on the input.
//!
//! Where windows are wide for their image, as dilated ones often are, most taps fall on padding most of the time.

use std::ops::Range;

use super::Filters;
use super::windows::{Axis, Windows};
use crate::error::Result;
use crate::kernels::GRAIN_BYTES;
use crate::kernels::gemm::{self, Addend, Epilogue, PackedMatrices, Packing, Unpacked, Usage};
use crate::kernels::slide::Slide;
use crate::{pool, simd};

/// One matrix for each tap. There is one group.
#[derive(Debug)]
pub(super) struct Tapwise(PackedMatrices);

/// For each tap in turn, its position in the kernel and the outputs at which it falls on the input.
pub(super) fn coverage(slides: &[Slide; 3]) -> impl Iterator<Item = [(usize, Range<usize>); 3]> {
    let [planes, lines, pixels] = slides.map(|slide| slide.kernel);
    (0..planes * lines * pixels).map(move |tap| {
        let tap = [tap / pixels / lines, tap / pixels % lines, tap % pixels];
        [0, 1, 2].map(|axis| (tap[axis], slides[axis].outputs_at(tap[axis])))
    })
}

impl Tapwise {
    pub fn new(filters: &Filters<'_>, usage: Usage) -> Result<Self> {
        let (Filters { inputs, outputs, .. }, taps, level) = (*filters, filters.taps(), simd::level());
        let all = Unpacked::filters(filters.bytes, outputs, inputs, taps);
        // In these panels, the rows of each tap lie together.
        let mut by_tap = gemm::Storage::transient(taps * inputs * outputs.next_multiple_of(level.lanes()))?;
        gemm::fill_panels(all, by_tap.values_mut());
        let packing = Packing { matrices: taps, depth: inputs, columns: outputs, usage };
        let copy = |tap: usize, columns: Range<usize>, panel: &mut [f32]| {
            panel.copy_from_slice(&by_tap.values()[columns.start * taps * inputs + tap * panel.len()..][..panel.len()]);
        };
        PackedMatrices::filled_by(packing, &copy).map(Self)
    }

    pub fn run(&self, slides: &[Slide; 3], input: &[f32], out: &mut [f32], epilogue: &Epilogue<'_>) {
        let (level, channels, outputs) = (simd::level(), self.0.depth(), self.0.columns());
        let [planes, lines, pixels] = slides.map(|slide| slide.output);
        let (batch, line_len) = (out.len() / (planes * lines * pixels * outputs), pixels * outputs);
        let grain = |len: usize| GRAIN_BYTES.div_ceil(len * size_of::<f32>());
        let add = |to: &mut [f32], from: &[f32]| {
            simd::dispatch!(level, |_isa| to.iter_mut().zip(from).for_each(|(to, from)| *to += from));
        };

        pool::for_each_rows(out, outputs, grain(outputs), |range, out| {
            match epilogue.addend {
                Addend::Values(values) => out.copy_from_slice(&values[range.start * outputs..][..out.len()]),
                _ => out.fill(0.0),
            }
            epilogue.bias.inspect(|bias| out.chunks_mut(outputs).for_each(|pixel| add(pixel, bias)));
        });
        for (index, tap) in coverage(slides).enumerate().filter(|(_, tap)| tap.iter().all(|axis| !axis.1.is_empty())) {
            let axes = [0, 1, 2].map(|axis| {
                let (slide, (tap, covered)) = (slides[axis], &tap[axis]);
                let origin = slide.origin(covered.start) + (tap * slide.dilation) as isize;
                Axis { output: covered.len(), kernel: 1, dilation: 1, origin, ..slide.into() }
            });
            let [(_, deep), (_, down), (_, across)] = tap;
            let (rows, run_len) = (batch * deep.len() * down.len() * across.len(), across.len() * outputs);
            pool::with_scratch(rows * outputs, |products: &mut [f32]| {
                let windows = Windows { level, axes, input, channels, taken: 0..channels, first_pixel: 0 };
                gemm::multiply_gathered(&windows, rows, self.0.panels(index), products, outputs, &Epilogue::default());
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
        pool::for_each_rows(out, outputs, grain(outputs), |_, out| epilogue.activation.apply(level, out));
    }
}
