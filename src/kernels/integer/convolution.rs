//! Convolution of channels-last bytes. A matrix product is the case without spatial axes.
//!
//! Microkernels multiply stored values, and the zero points come in afterwards:
//! `Σ (x - x₀)(w - w₀) = Σ x w - x₀ Σ (w - w₀) - w₀ Σ x`. An image is copied only to pad it, which is done with its
//! zero point, or to give it the type that the microkernel wants.

use std::ops::Range;

use smallvec::SmallVec;

use super::block::{self, ByteRows, Centering};
use super::depthwise::IntegerDepthwise;
use super::panels::{Extents, IntegerPanels};
use super::tile::STEP_BYTES;
use super::winograd::IntegerWinograd;
use super::{Codes, sign_flip, value_of};
use crate::error::Result;
use crate::kernels::product::{Destination, LeftType, Microkernel};
use crate::kernels::window::WindowAxis;
use crate::machine::{self, Algorithms, Cycles, OutputSize};
use crate::tensor::{Tensor, Tenure};
use crate::{pool, simd};

/// Lines of the image that are shorter make poor tiles by themselves, so their padding is multiplied like the rest.
const LEAST_SKIPPING_WIDTH: usize = if cfg!(test) { 2 } else { 5 };

/// Weights, and the attributes that do not depend on the input's size.
#[derive(Clone, Copy, Debug)]
pub struct IntegerFilters<'a> {
    /// The weight for an output, a channel of its group and a tap is at `output * strides[0] + channel * strides[1] + tap`.
    pub bytes: &'a [u8],
    pub strides: [usize; 2],
    pub signed: bool,
    /// One for each output, of the weights' type.
    pub zero_points: &'a [u8],
    /// The input channels of one group.
    pub depth: usize,
    pub groups: usize,
    pub kernel: [usize; 3],
    pub dilations: [usize; 3],
}

impl IntegerFilters<'_> {
    pub(super) fn taps(&self) -> usize {
        self.kernel.iter().product()
    }
}

/// The ways to convolve with lasting weights. The choice is whether to use Winograd's algorithm.
pub struct IntegerAlgorithms {
    /// Without the bytes of its weights and zero points, which the tensors hold.
    pub filters: IntegerFilters<'static>,
    pub tensors: [Tensor; 2],
    /// Whether the window slides over an image, one pixel at a time.
    pub is_unstrided_image: bool,
}

impl IntegerAlgorithms {
    fn filters(&self) -> IntegerFilters<'_> {
        IntegerFilters { bytes: self.tensors[0].bytes(), zero_points: self.tensors[1].bytes(), ..self.filters }
    }
}

impl Algorithms for IntegerAlgorithms {
    type Choice = bool;
    type Packed = IntegerConvolution;

    fn costs(&self, size: OutputSize) -> Vec<(Cycles, bool)> {
        let (filters, pixels) = (self.filters(), size.iter().map(|&size| size as f32).product::<f32>());
        let direct = Microkernel::fastest(1).row_cycles(filters.depth * filters.taps(), filters.zero_points.len());
        let winograd = IntegerWinograd::cost(&filters, size).filter(|_| self.is_unstrided_image);
        [(pixels * direct, false)].into_iter().chain(winograd.map(|cost| (cost, true))).collect()
    }

    fn pack(&self, is_winograd: bool, _: Option<OutputSize>) -> Result<Option<IntegerConvolution>> {
        if !is_winograd {
            return IntegerConvolution::new(Microkernel::fastest(1), &self.filters(), Tenure::Lasting).map(Some);
        }
        let winograd = IntegerWinograd::new(Microkernel::fastest(2), &self.filters())?;
        Ok(winograd.map(|winograd| IntegerConvolution(PackedCodes::Winograd(winograd.into()))))
    }

    fn detach(&mut self) -> Result<()> {
        self.tensors.iter_mut().try_for_each(|tensor| tensor.detached().map(|own| *tensor = own))
    }
}

/// Packed weights.
pub struct IntegerConvolution(PackedCodes);

enum PackedCodes {
    Tiled(Box<Tiled>),
    Depthwise(IntegerDepthwise),
    Winograd(Box<IntegerWinograd>),
}

impl IntegerConvolution {
    /// A direct algorithm. `kernel` is one for bytes.
    pub fn new(kernel: &'static Microkernel, filters: &IntegerFilters<'_>, tenure: Tenure) -> Result<Self> {
        Ok(Self(match IntegerDepthwise::new(filters) {
            Some(depthwise) => PackedCodes::Depthwise(depthwise),
            None => PackedCodes::Tiled(Tiled::new(kernel, filters, tenure)?.into()),
        }))
    }

    /// Fills `out`, whose rows give the batch size. The sums of each output start from its `offsets`.
    pub fn run(&self, axes: &[WindowAxis; 3], input: Codes<'_>, offsets: &[i32], out: Destination<'_>) {
        if out.size().contains(&0) {
            return;
        }
        let batch = out.size()[0] / axes.iter().map(|along| along.output).product::<usize>();
        match &self.0 {
            PackedCodes::Tiled(tiled) => tiled.run(batch, axes, input, offsets, out),
            PackedCodes::Depthwise(depthwise) => depthwise.run(batch, axes, input, offsets, out),
            PackedCodes::Winograd(winograd) => winograd.run(batch, axes, input, offsets, out),
        }
    }

    /// For traces.
    pub fn algorithm(&self) -> &'static str {
        match &self.0 {
            PackedCodes::Tiled(tiled) => tiled.panels.kernel.name,
            PackedCodes::Depthwise(_) => "depthwise",
            PackedCodes::Winograd(_) => "Winograd",
        }
    }
}

struct Tiled {
    panels: IntegerPanels,
    channels: usize,
    /// How many taps along the last axis lie side by side in the image, and so make one run.
    taps_per_run: usize,
    /// `Σ (w - w₀)` for each output.
    weight_sums: Vec<i32>,
    /// A column of ones and each output's `w₀`, unless those are all zero.
    asymmetry: Option<(IntegerPanels, Vec<i32>)>,
}

impl Tiled {
    fn new(kernel: &'static Microkernel, filters: &IntegerFilters<'_>, tenure: Tenure) -> Result<Self> {
        let &IntegerFilters { bytes, strides, depth, groups, .. } = filters;
        let (taps, outputs) = (filters.taps(), filters.zero_points.len());
        // Microkernels take signed weights.
        let signed = |byte: u8| i16::from((byte ^ sign_flip(!filters.signed)) as i8);
        // Groups narrower than a vector are joined into one whose weights between them stand for zero.
        let group_outputs = (outputs / groups).max(1);
        let joined = (1..=kernel.lanes / group_outputs).rfind(|&count| groups.is_multiple_of(count)).unwrap_or(1);
        let taps_per_run = if joined == groups && filters.dilations[2] == 1 { filters.kernel[2] } else { 1 };
        let extents = Extents {
            groups: groups / joined,
            columns: outputs / groups * joined,
            runs: taps / taps_per_run,
            run_len: taps_per_run * joined * depth,
        };
        let zero_points: Vec<i32> = filters.zero_points.iter().map(|&byte| signed(byte).into()).collect();
        let fill_column = |output: usize, column: &mut [i16], pitch: usize| {
            let (zero_point, own) = (signed(filters.zero_points[output]), output / group_outputs % joined * depth);
            for (run, values) in column.chunks_exact_mut(pitch).enumerate() {
                for (tap, values) in values[..extents.run_len].chunks_exact_mut(joined * depth).enumerate() {
                    if joined > 1 {
                        values.fill(zero_point);
                    }
                    let (values, from) =
                        (&mut values[own..][..depth], &bytes[output * strides[0] + run * taps_per_run + tap..]);
                    match strides[1] {
                        1 => values.iter_mut().zip(from).for_each(|(value, &byte)| *value = signed(byte)),
                        stride => (0..depth).for_each(|channel| values[channel] = signed(from[channel * stride])),
                    }
                }
            }
            column.iter().fold(0i32, |sum, &value| sum.wrapping_add(value.into()))
        };
        let (panels, mut weight_sums) =
            if groups * taps == 1 && strides == [1, outputs] && kernel.step_len() == STEP_BYTES {
                IntegerPanels::of_rows(kernel, extents, tenure, bytes, sign_flip(!filters.signed))
            } else {
                IntegerPanels::new(kernel, extents, tenure, &fill_column)
            }?;
        let count = (extents.runs * extents.run_len) as i32;
        for (sum, zero_point) in weight_sums.iter_mut().zip(&zero_points) {
            *sum = sum.wrapping_sub(count.wrapping_mul(*zero_point));
        }
        let ones = || {
            IntegerPanels::new(kernel, Extents { groups: 1, columns: 1, ..extents }, tenure, &|_, column, pitch| {
                column.chunks_exact_mut(pitch).for_each(|run| run[..extents.run_len].fill(1));
            })
        };
        let ones = zero_points.iter().any(|&zero_point| zero_point != 0).then(ones).transpose()?;
        Ok(Self {
            panels,
            channels: groups * depth,
            taps_per_run,
            weight_sums,
            asymmetry: ones.map(|(ones, _)| (ones, zero_points)),
        })
    }

    fn run(&self, batch: usize, axes: &[WindowAxis; 3], input: Codes<'_>, offsets: &[i32], out: Destination<'_>) {
        let (operand, Extents { groups, run_len, .. }) = (self.panels.kernel.operand, self.panels.extents);
        let sizes = axes.map(|along| along.padded());
        let pixel = self.channels * operand.bytes();
        let pitches = [pixel * sizes[2] * sizes[1], pixel * sizes[2], pixel];
        let image = pitches[0].saturating_mul(sizes[0]);
        let tap_starts = |axis: usize, every: usize| {
            (0..axes[axis].kernel).step_by(every).map(move |tap| tap * axes[axis].dilation * pitches[axis])
        };
        let lines = tap_starts(0, 1).flat_map(|plane| tap_starts(1, 1).map(move |line| plane + line));
        let runs: SmallVec<[usize; 64]> =
            lines.flat_map(|line| tap_starts(2, self.taps_per_run).map(move |tap| line + tap)).collect();
        let axis = |axis: usize| (axes[axis].output, axes[axis].stride * pitches[axis]);
        let grid = [(batch, image), axis(0), axis(1), axis(2)];

        let is_flipped = operand == if input.signed { LeftType::U8 } else { LeftType::I8 };
        let zero_point = match operand {
            LeftType::I16 => 0,
            _ if is_flipped => value_of(input.zero_point as u8 ^ 0x80, !input.signed),
            _ => input.zero_point,
        };
        let initial = |columns: Range<usize>, initial: &mut [i32]| {
            let terms = offsets[columns.clone()].iter().zip(&self.weight_sums[columns]);
            for (initial, (offset, sum)) in initial.iter_mut().zip(terms) {
                *initial = offset.wrapping_sub(sum.wrapping_mul(zero_point));
            }
        };
        let asymmetry = self.asymmetry.as_ref().map(|(ones, zero_points)| (ones, &zero_points[..]));
        let skips = zero_point == 0 && axes[0].kernel == 1 && axes[2].output >= LEAST_SKIPPING_WIDTH;
        let zero_padded = skips.then_some(axes[1]);
        let multiply = |bytes: &[u8]| {
            let left = ByteRows { bytes, grid, runs: &runs, group_stride: pixel / groups, zero_padded };
            block::multiply(&left, &self.panels, Centering { initial: &initial, asymmetry }, out);
        };

        let is_padded = axes.iter().any(|along| along.padded() > along.input);
        if !is_padded && !is_flipped && operand != LeftType::I16 && run_len.is_multiple_of(STEP_BYTES) {
            return multiply(input.bytes);
        }
        // The last step of a run may reach past the image, where its weights are zero.
        let len = image.saturating_mul(batch);
        pool::with_scratch(len.saturating_add(STEP_BYTES), |staged| {
            stage(operand, axes, input, self.channels, zero_point as u8, &mut staged[..len]);
            multiply(staged);
        });
    }
}

/// Copies an image with its padding, in a microkernel's type. 16-bit values are centered, and bytes have `zero_point`.
fn stage(operand: LeftType, axes: &[WindowAxis; 3], input: Codes<'_>, channels: usize, zero_point: u8, out: &mut [u8]) {
    let sizes = axes.map(|along| along.padded());
    let (pixel, line_len, level) = (channels * operand.bytes(), axes[2].input * channels, simd::level());
    let (staged_len, flip) = (sizes[2] * pixel, zero_point ^ input.zero_point as u8);
    let inside = |axis: usize, at: usize| WindowAxis { stride: 1, ..axes[axis] }.input_at(at, 0);
    pool::for_each_rows(out, staged_len, machine::grain_of_bytes(2 * staged_len), |lines, out| {
        for (line, out) in lines.zip(out.chunks_exact_mut(staged_len)) {
            let plane = line / sizes[1];
            let (Some(z), Some(y)) = (inside(0, plane % sizes[0]), inside(1, line % sizes[1])) else {
                out.fill(zero_point);
                continue;
            };
            let line = (plane / sizes[0] * axes[0].input + z) * axes[1].input + y;
            let (before, rest) = out.split_at_mut(axes[2].pad_before as usize * pixel);
            let (out, after) = rest.split_at_mut(axes[2].input * pixel);
            before.fill(zero_point);
            after.fill(zero_point);
            let bytes = &input.bytes[line * line_len..][..line_len];
            simd::dispatch!(level, |_isa| if operand == LeftType::I16 {
                for (out, &byte) in out.as_chunks_mut().0.iter_mut().zip(bytes) {
                    *out = ((value_of(byte, input.signed) - input.zero_point) as i16).to_ne_bytes();
                }
            } else if flip == 0 {
                out.copy_from_slice(bytes);
            } else {
                for (out, &byte) in out.iter_mut().zip(bytes) {
                    *out = byte ^ flip;
                }
            });
        }
    });
}
