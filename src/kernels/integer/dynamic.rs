//! Products of a few rows of floats, quantized over their range, with weights of bytes.

use super::{Codes, IntegerConvolution, IntegerFilters, quantize_by_range};
use crate::error::Result;
use crate::kernels::product::{Destination, Microkernel, OutType, PostOp};
use crate::kernels::window::WindowAxis;
use crate::pool;
use crate::tensor::Tenure;

pub struct DynamicWeights {
    codes: IntegerConvolution,
    scales: Vec<f32>,
    /// All zero.
    offsets: Vec<i32>,
}

impl DynamicWeights {
    /// `bytes` has a row for each of the depth, with a code for each of `scales`.
    pub fn new(bytes: &[u8], signed: bool, scales: Vec<f32>, zero_points: &[u8]) -> Result<Self> {
        let (depth, strides, unit) = (bytes.len() / scales.len(), [1, scales.len()], [1; 3]);
        let filters =
            IntegerFilters { bytes, strides, signed, zero_points, depth, groups: 1, kernel: unit, dilations: unit };
        let codes = IntegerConvolution::new(Microkernel::fastest(1), &filters, Tenure::Lasting)?;
        Ok(Self { codes, offsets: vec![0; scales.len()], scales })
    }

    /// Both `left` and `out` are whole rows.
    pub fn multiply(&self, left: &[f32], out: &mut [f32]) {
        let columns = self.scales.len();
        pool::with_scratch(columns + left.len().div_ceil(size_of::<f32>()), |scratch: &mut [f32]| {
            let (scales, bytes) = scratch.split_at_mut(columns);
            let bytes = &mut bytemuck::cast_slice_mut(bytes)[..left.len()];
            let (scale, zero_point) = quantize_by_range(left, bytes);
            scales.iter_mut().zip(&self.scales).for_each(|(both, own)| *both = scale * own);
            let (steps, size) = ([PostOp::Scale(scales)], [out.len() / columns, columns]);
            let (left, out) = (
                Codes { bytes, signed: false, zero_point: zero_point.into() },
                Destination::new(out, size, columns, &steps, OutType::Real),
            );
            self.codes.run(&[WindowAxis::UNIT; 3], left, &self.offsets, out);
        });
    }
}
