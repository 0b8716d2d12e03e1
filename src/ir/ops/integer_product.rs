//! Quantized arithmetic in the forms that integer kernels run. Only the optimizer makes these operators, from nodes
//! whose types have been checked, and each decomposes into what it stands for.

use serde::{Deserialize, Serialize};

use super::{Binary, Conv, Epilogue, Granularity, MatMul, SubtractZeroPoint, Unary, Window};
use crate::check;
use crate::error::Result;
use crate::ir::{Builder, Inference, Operator, Placement, ValueId};
use crate::tensor::{DType, Dim, TensorType, Type};

/// The float32 numbers that one byte stands for. The scale is positive, and it and its reciprocal are normal.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ByteGrid {
    pub scale: f32,
    pub zero_point: i32,
    pub signed: bool,
}

impl ByteGrid {
    pub fn dtype(self) -> DType {
        if self.signed { DType::I8 } else { DType::U8 }
    }

    fn parameters(self, b: &mut Builder, scale: f32) -> Result<[ValueId; 2]> {
        Ok([b.scalar(DType::F32, scale.into())?, b.scalar(self.dtype(), self.zero_point.into())?])
    }

    /// Multiplies by the reciprocal, since dividing would take longer than a short product.
    fn quantize(self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let (steps, [one, zero_point]) =
            (b.with_scalar(Binary::Mul, x, self.scale.recip().into())?, self.parameters(b, 1.0)?);
        b.quantize(steps, one, zero_point, Granularity::Tensor)
    }

    fn dequantize(self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let [scale, zero_point] = self.parameters(b, self.scale)?;
        b.dequantize(x, scale, zero_point, Granularity::Tensor)
    }
}

/// One float32 operation on the way from integers to a result.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum FinishStep {
    /// Multiplies by an input that has a value for each position along the last axis.
    Scale,
    /// Adds such an input.
    Shift,
    /// Adds an input with as many elements as the result, in the same order.
    Add,
    /// Like `Add`, for an input of bytes.
    AddStored(ByteGrid),
    /// Quantizes and dequantizes.
    Round(ByteGrid),
    Activate(Unary),
}

impl FinishStep {
    pub fn has_input(self) -> bool {
        !matches!(self, Self::Round(_) | Self::Activate(_))
    }
}

/// Steps on float32 values, and the grid that the result is quantized to, if it is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Finish {
    pub steps: Vec<FinishStep>,
    pub stored: Option<ByteGrid>,
}

impl Finish {
    /// Checks the inputs from `first` on, for a result with this many channels.
    fn check_stored(&self, cx: &mut Inference<'_>, first: usize, channels: &Dim) -> Result<()> {
        for (input, step) in (first..).zip(self.steps.iter().filter(|step| step.has_input())) {
            let found =
                cx.typed(input, if let FinishStep::AddStored(grid) = step { grid.dtype() } else { DType::F32 })?;
            if matches!(step, FinishStep::Scale | FinishStep::Shift) {
                cx.unify("the length of a step's input", &found.count(), channels)?;
            }
        }
        Ok(())
    }

    fn dtype(&self) -> DType {
        self.stored.map_or(DType::F32, ByteGrid::dtype)
    }

    fn build(&self, b: &mut Builder, mut x: ValueId, mut inputs: &[ValueId]) -> Result<ValueId> {
        let dims = b.dims(x).to_vec();
        for &step in &self.steps {
            let input = if step.has_input() { inputs.split_off_first().copied().unwrap_or(x) } else { x };
            x = match step {
                FinishStep::Scale => b.mul(x, input),
                FinishStep::Shift => b.add(x, input),
                FinishStep::Add => b.reshape(input, &dims).and_then(|addend| b.add(x, addend)),
                FinishStep::AddStored(grid) => {
                    let stored = b.reshape(input, &dims)?;
                    grid.dequantize(b, stored).and_then(|addend| b.add(x, addend))
                }
                FinishStep::Round(grid) => grid.quantize(b, x).and_then(|stored| grid.dequantize(b, stored)),
                FinishStep::Activate(function) => b.unary(function, x),
            }?;
        }
        self.stored.map_or(Ok(x), |grid| grid.quantize(b, x))
    }
}

/// Which sums an [`IntegerProduct`] takes, with the operands of [`MatMul`] or [`Conv`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ProductForm {
    MatMul { transpose_b: bool },
    Conv { window: Window, groups: usize },
}

/// The exact int32 product or convolution of bytes less their zero points.
///
/// Inputs: the data, its one zero point, the weights, a list with their zero point for each output channel, a list of
/// int32 offsets for the sums, and then the inputs of the steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IntegerProduct {
    pub form: ProductForm,
    /// Without one, the result is the sums.
    pub finish: Option<Finish>,
}

impl IntegerProduct {
    pub const DATA_ZERO_POINT: usize = 1;
    pub const WEIGHTS: usize = 2;
    pub const WEIGHT_ZERO_POINTS: usize = 3;
    pub const OFFSETS: usize = 4;
    pub const FIRST_STEP_INPUT: usize = 5;
}

impl Operator for IntegerProduct {
    fn name(&self) -> String {
        if matches!(self.form, ProductForm::Conv { .. }) { "IntegerConv" } else { "IntegerMatMul" }.to_owned()
    }

    fn check_stored(&self, cx: &mut Inference<'_>) -> Result<()> {
        let (x, weights) = (cx.integer(0)?, cx.integer(Self::WEIGHTS)?);
        let is_bytes = |operand: &TensorType| operand.dtype.bits() == 8 && operand.rank() >= 2;
        let has_kernel = !matches!(&self.form, ProductForm::Conv { window, .. } if window.rank() > 3);
        check!(is_bytes(x) && is_bytes(weights) && has_kernel, InvalidModel, "cannot multiply {x} and {weights}")?;
        let (zero_points, channels) = (cx.tensor(Self::WEIGHT_ZERO_POINTS)?, cx.tensor(Self::OFFSETS)?.count());
        cx.same_shape("the shape of the weights' zero points", &zero_points.dims, std::slice::from_ref(&channels))?;
        cx.unify("the data's count of zero points", &cx.tensor(Self::DATA_ZERO_POINT)?.count(), &Dim::ONE)?;
        self.finish.iter().try_for_each(|finish| finish.check_stored(cx, Self::FIRST_STEP_INPUT, &channels))
    }

    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let (x, weights) = (cx.integer(0)?, cx.integer(Self::WEIGHTS)?);
        let mut dims = x.dims[..x.rank() - 1].to_vec();
        match &self.form {
            ProductForm::MatMul { .. } => {
                dims = cx.broadcast(&x.dims[..x.rank() - 2], &weights.dims[..weights.rank() - 2])?;
                dims.push(x.dims[x.rank() - 2].clone());
            }
            ProductForm::Conv { window, .. } => {
                for (axis, size) in window.spatial_dims(x)?.iter().enumerate() {
                    dims[axis + 1] = window.travel(axis, size).floor_div(window.strides[axis]) + 1;
                }
            }
        }
        dims.push(cx.typed(Self::OFFSETS, DType::I32)?.count());
        cx.one(self.finish.as_ref().map_or(DType::I32, Finish::dtype), dims)
    }

    fn placement(&self) -> Placement {
        Placement::Composite
    }

    fn decompose(&self, b: &mut Builder, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        let later_axes = match &self.form {
            ProductForm::MatMul { transpose_b } => usize::from(*transpose_b),
            ProductForm::Conv { window, .. } => window.rank() + 1,
        };
        let zero_points = b.unsqueeze(inputs[Self::WEIGHT_ZERO_POINTS], &(1..=later_axes).collect::<Vec<_>>())?;
        let operands = [
            b.apply(SubtractZeroPoint, &[inputs[0], inputs[Self::DATA_ZERO_POINT]])?,
            b.apply(SubtractZeroPoint, &[inputs[Self::WEIGHTS], zero_points])?,
            inputs[Self::OFFSETS],
        ];
        let epilogue = Epilogue { bias: true, ..Epilogue::default() };
        let sums = match self.form.clone() {
            ProductForm::MatMul { transpose_b } => b.apply(MatMul { transpose_b, epilogue }, &operands),
            ProductForm::Conv { window, groups } => b.apply(Conv { window, groups, epilogue }, &operands),
        }?;
        let Some(finish) = &self.finish else { return Ok(vec![sums]) };
        let real = b.cast(sums, DType::F32)?;
        Ok(vec![finish.build(b, real, &inputs[Self::FIRST_STEP_INPUT..])?])
    }

    fn work(&self, inputs: &[&Type], outputs: &[&Type]) -> Dim {
        let depth = match self.form {
            ProductForm::MatMul { .. } => &inputs[0].dims()[inputs[0].dims().len() - 1..],
            ProductForm::Conv { .. } => &inputs[Self::WEIGHTS].dims()[1..],
        };
        outputs[0].dims().iter().chain(depth).product::<Dim>() * 2
    }
}

/// Dequantizes bytes and finishes them, in one pass. No step is a `Scale` or a `Shift`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Requantize {
    pub from: ByteGrid,
    pub finish: Finish,
}

impl Operator for Requantize {
    fn check_stored(&self, cx: &mut Inference<'_>) -> Result<()> {
        self.finish.check_stored(cx, 1, cx.tensor(0)?.dims.last().unwrap_or(&Dim::ONE))
    }

    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        cx.one(self.finish.dtype(), cx.typed(0, self.from.dtype())?.dims.clone())
    }

    fn placement(&self) -> Placement {
        Placement::Composite
    }

    fn decompose(&self, b: &mut Builder, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        let real = self.from.dequantize(b, inputs[0])?;
        Ok(vec![self.finish.build(b, real, &inputs[1..])?])
    }
}
