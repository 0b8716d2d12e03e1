//! Convolution of channels-last signals, images and volumes.
//!
//! Activations are `[batch, depth, height, width, channels]`; a tensor of lower rank has [`WindowAxis::UNIT`] for its
//! leading axes. Weights come as ONNX lays them out and are packed for the algorithm that `choice` expects to be
//! fastest. Depthwise convolution has [a kernel of its own](super::depthwise).

mod choice;
mod direct;
mod narrow;
mod prologue;
mod tapwise;
#[cfg(test)]
mod tests;
mod transposed;
mod windows;
mod winograd;

pub use choice::{FloatAlgorithms, Pin};
pub use prologue::{ChangedPixels, PixelChange};
pub use transposed::TransposedConvolution;

use super::product::{Destination, Matrix};
use super::window::WindowAxis;
use crate::error::Result;
use direct::Direct;
use narrow::Narrow;
use tapwise::Tapwise;
use winograd::Winograd;

/// The attributes that do not depend on the input's size. Weights are native `f32` values at any alignment:
/// `[outputs, inputs / groups, kernel...]`, or `[inputs, outputs / groups, kernel...]` for a transposed convolution.
#[derive(Clone, Copy, Debug)]
pub struct Filters {
    /// Channels, of all groups together.
    pub inputs: usize,
    pub outputs: usize,
    pub groups: usize,
    pub kernel: [usize; 3],
    pub strides: [usize; 3],
    pub dilations: [usize; 3],
    /// Before and after each axis, in a typical run. They only steer the choice of algorithm.
    pub pads: [[usize; 2]; 3],
}

impl Filters {
    fn taps(&self) -> usize {
        self.kernel.iter().product()
    }

    /// The input positions from the first tap to the last.
    fn span(&self, axis: usize) -> usize {
        (self.kernel[axis] - 1).saturating_mul(self.dilations[axis]).saturating_add(1)
    }
}

/// Packed weights, and the algorithm that they were packed for.
pub struct Convolution(Filters, PackedFilters);

enum PackedFilters {
    Direct(Direct),
    Narrow(Narrow),
    Tapwise(Tapwise),
    Winograd(Box<Winograd>),
}

impl Convolution {
    /// Both sides have a row for each pixel. It fails only for lack of memory.
    pub fn run(&self, axes: &[WindowAxis; 3], input: Matrix<'_>, out: Destination<'_>) -> Result<()> {
        let (Self(filters, algorithm), [rows, columns]) = (self, out.float_size());
        if rows == 0 || columns == 0 {
            return Ok(());
        }
        let is_own = |(axis, along): (usize, &WindowAxis)| {
            [along.kernel, along.stride, along.dilation]
                == [filters.kernel[axis], filters.strides[axis], filters.dilations[axis]]
        };
        assert!(
            axes.iter().all(WindowAxis::is_sound) && axes.iter().enumerate().all(is_own),
            "the window does not fit"
        );
        let times = |count, size: fn(&WindowAxis) -> usize| axes.iter().map(size).fold(count, usize::saturating_mul);
        let batch = rows / times(1, |along| along.output);
        let sizes = [
            [times(batch, |along| along.input), filters.inputs],
            [times(batch, |along| along.output), filters.outputs],
        ];
        assert!([input.size(), [rows, columns]] == sizes, "the tensors do not fit the window");
        match algorithm {
            PackedFilters::Direct(direct) => direct.run(axes, input, out),
            PackedFilters::Narrow(narrow) => narrow.run(axes, input, out),
            PackedFilters::Tapwise(tapwise) => tapwise.run(axes, input, out),
            PackedFilters::Winograd(winograd) => winograd.run(axes, input, out)?,
        }
        Ok(())
    }

    /// The algorithm's name, for traces.
    pub fn algorithm(&self) -> &'static str {
        match &self.1 {
            PackedFilters::Direct(_) => "direct",
            PackedFilters::Narrow(_) => "direct, narrow",
            PackedFilters::Tapwise(_) => "direct, by taps",
            PackedFilters::Winograd(_) => "Winograd",
        }
    }
}
