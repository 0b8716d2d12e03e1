//! A matrix product or a convolution as backends run it: with a format for its weights, and the steps fused into it.
//!
//! Only the optimizer makes this operator, from nodes whose types have been checked. No file holds it.

use std::fmt;

use super::{
    Binary, Chain, CodeBlocks, Conv, ConvTranspose, Epilogue, Function, FusedStep, MatMul, Step, SubtractZeroPoint,
    Unary, Window,
};
use crate::error::Result;
use crate::ir::{Builder, Evaluation, Inference, Operator, Placement, Rows, ValueId};
use crate::tensor::{DType, Dim, Number, Type, Value};

/// Which sums a product takes.
#[derive(Clone, Debug, PartialEq)]
pub enum ProductForm {
    MatMul(MatMul),
    Conv(Conv),
    ConvTranspose(ConvTranspose),
}

/// What the weights are made of, and the inputs that follow them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightFormat {
    /// The type of the data.
    Plain,
    /// Float32, but both operands may be rounded to 16 bits.
    Rounded,
    /// Both operands are bytes, and the sums are exact int32. It is followed by the data's one zero point, the
    /// weights' zero point for each output channel, and an int32 offset for each.
    Int8,
    /// 16-bit floats, for float32 data.
    Half,
    /// For float32 data, and with `transpose_b`.
    Blocks(CodeBlocks),
}

/// What a pointwise convolution does to each pixel's channels before it multiplies them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prologue {
    /// Multiplies by gates `[N, 1, 1, C]`, as in squeeze-and-excite.
    Gates,
    /// A batch norm's scales `[C]` and shifts `[C]`, and then a Relu.
    Preactivation,
}

impl Prologue {
    fn input_count(self) -> usize {
        if self == Self::Gates { 1 } else { 2 }
    }

    fn build(self, b: &mut Builder, x: ValueId, inputs: &[ValueId]) -> Result<ValueId> {
        if self == Self::Gates {
            return b.mul(x, inputs[0]);
        }
        // A chain, since no pass that would make one follows.
        let step = |function, operands: &[usize]| Step { function, operands: operands.to_vec(), dtype: b.dtype(x) };
        let steps = vec![
            step(Function::Binary(Binary::Mul), &[0, 1]),
            step(Function::Binary(Binary::Add), &[3, 2]),
            step(Function::Unary(Unary::Relu), &[4]),
        ];
        b.apply(Chain { steps }, &[x, inputs[0], inputs[1]])
    }
}

/// Inputs: the data, the weights, and then those of their format, of the prologue and of the epilogue.
#[derive(Clone, PartialEq)]
pub struct Product {
    pub form: ProductForm,
    pub format: WeightFormat,
    pub prologue: Option<Prologue>,
    pub epilogue: Epilogue,
}

impl ProductForm {
    fn plain(&self) -> &dyn Operator {
        match self {
            Self::MatMul(op) => op,
            Self::Conv(op) => op,
            Self::ConvTranspose(op) => op,
        }
    }

    /// The window and the groups of either convolution.
    pub fn window(&self) -> Option<(&Window, usize)> {
        match self {
            Self::MatMul(_) => None,
            Self::Conv(Conv { window, groups }) | Self::ConvTranspose(ConvTranspose { window, groups }) => {
                Some((window, *groups))
            }
        }
    }

    /// Whether it is a convolution that takes each pixel through one matrix.
    pub fn is_pointwise(&self) -> bool {
        matches!(self, Self::Conv(Conv { window, groups: 1 }) if *window == Window::plain(&vec![1; window.rank()]))
    }

    /// The axis along which weights of this rank have one entry for each output channel, if there is one.
    pub fn channel_axis(&self, rank: usize) -> Option<usize> {
        match self {
            Self::MatMul(op) => Some(rank - 1 - usize::from(op.transpose_b)),
            Self::Conv(_) => Some(0),
            Self::ConvTranspose(_) => None,
        }
    }
}

impl Product {
    pub const WEIGHTS: usize = 1;
    /// For [`WeightFormat::Int8`].
    pub const DATA_ZERO_POINT: usize = 2;
    pub const WEIGHT_ZERO_POINTS: usize = 3;
    pub const OFFSETS: usize = 4;

    /// A product or one of the plain operators, so that rules and backends need to know only this one.
    pub fn of(op: &dyn Operator) -> Option<Self> {
        let form = (op.downcast().copied().map(ProductForm::MatMul))
            .or_else(|| op.downcast().cloned().map(ProductForm::Conv))
            .or_else(|| op.downcast().cloned().map(ProductForm::ConvTranspose));
        form.map(|form| Self::new(form, WeightFormat::Plain, Epilogue::default())).or_else(|| op.downcast().cloned())
    }

    pub fn new(form: ProductForm, format: WeightFormat, epilogue: Epilogue) -> Self {
        Self { form, format, prologue: None, epilogue }
    }

    /// The position of the prologue's first input.
    pub fn prologue_input(&self) -> usize {
        match self.format {
            WeightFormat::Plain | WeightFormat::Rounded | WeightFormat::Half => 2,
            WeightFormat::Blocks(_) => 4,
            WeightFormat::Int8 => 5,
        }
    }

    pub fn first_step_input(&self) -> usize {
        self.prologue_input() + self.prologue.map_or(0, Prologue::input_count)
    }

    pub fn input_count(&self) -> usize {
        self.first_step_input() + self.epilogue.with_inputs(0).filter(|(_, input)| input.is_some()).count()
    }

    /// The inputs that differ from sample to sample: the data, the gates and the addends. The node has the data first
    /// and the weights at `weights`.
    pub(super) fn batched_inputs(&self, weights: usize) -> impl Iterator<Item = usize> {
        let shift = weights - Self::WEIGHTS;
        let steps = self.epilogue.with_inputs(shift + self.first_step_input());
        let addends = steps.filter(|(step, _)| *step == FusedStep::Add).filter_map(|(_, input)| input);
        let gates = (self.prologue == Some(Prologue::Gates)).then(|| shift + self.prologue_input());
        [0].into_iter().chain(gates).chain(addends)
    }

    fn plain_sums(&self, b: &mut Builder, operands: &[ValueId]) -> Result<ValueId> {
        match self.form.clone() {
            ProductForm::MatMul(op) => b.apply(op, operands),
            ProductForm::Conv(op) => b.apply(op, operands),
            ProductForm::ConvTranspose(op) => b.apply(op, operands),
        }
    }
}

/// A graph's text shows the name that traces have.
impl fmt::Debug for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = f.debug_struct(&self.name());
        match &self.form {
            ProductForm::MatMul(op) => text.field("transpose_b", &op.transpose_b),
            ProductForm::Conv(Conv { window, groups })
            | ProductForm::ConvTranspose(ConvTranspose { window, groups }) => {
                text.field("window", window).field("groups", groups)
            }
        };
        text.field("format", &self.format).field("epilogue", &self.epilogue.0).finish()
    }
}

impl Operator for Product {
    fn name(&self) -> String {
        let prefix = match self.format {
            _ if self.prologue == Some(Prologue::Gates) => "Gated",
            _ if self.prologue == Some(Prologue::Preactivation) => "Preactivated",
            WeightFormat::Plain => "",
            WeightFormat::Rounded => "Rounded",
            WeightFormat::Int8 => "Integer",
            WeightFormat::Half => "Half",
            WeightFormat::Blocks(_) => "Block",
        };
        prefix.to_owned() + &self.form.plain().name()
    }

    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let dims = match (self.format, &self.form) {
            (WeightFormat::Blocks(blocks), _) => blocks.result_dims(cx),
            (_, ProductForm::MatMul(op)) => op.result_dims(cx),
            (_, ProductForm::Conv(op)) => op.result_dims(cx),
            (_, ProductForm::ConvTranspose(op)) => op.result_dims(cx),
        }?;
        let sums = if self.format == WeightFormat::Int8 { DType::I32 } else { cx.tensor(0)?.dtype };
        cx.one(self.epilogue.dtype(sums), dims)
    }

    fn placement(&self) -> Placement {
        Placement::Composite
    }

    /// The prologue and the format come off first, so that a backend without them keeps the epilogue fused.
    fn decompose(&self, b: &mut Builder, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        let ([mut x, mut weights], step_inputs) = ([inputs[0], inputs[1]], &inputs[self.first_step_input()..]);
        let channel_axis = self.form.channel_axis(b.rank(weights)).unwrap_or(0);
        if let Some(prologue) = self.prologue {
            x = prologue.build(b, x, &inputs[self.prologue_input()..])?;
        }
        let sums = match self.format {
            WeightFormat::Plain if self.prologue.is_none() => self.plain_sums(b, &[x, weights])?,
            WeightFormat::Int8 => {
                let later_axes = Vec::from_iter(1..b.rank(weights) - channel_axis);
                let zero_points = b.unsqueeze(inputs[Self::WEIGHT_ZERO_POINTS], &later_axes)?;
                x = b.apply(SubtractZeroPoint, &[x, inputs[Self::DATA_ZERO_POINT]])?;
                weights = b.apply(SubtractZeroPoint, &[weights, zero_points])?;
                self.plain_sums(b, &[x, weights]).and_then(|sums| b.add(sums, inputs[Self::OFFSETS]))?
            }
            format => {
                if let WeightFormat::Blocks(blocks) = format {
                    let scales = b.cast(inputs[2], DType::F32)?;
                    weights = blocks.dequantize(b, [weights, scales, inputs[3]])?;
                }
                weights = b.cast(weights, b.dtype(x))?;
                let plain = Self::new(self.form.clone(), WeightFormat::Plain, self.epilogue.clone());
                return Ok(vec![b.apply(plain, &[&[x, weights], step_inputs].concat())?]);
            }
        };
        Ok(vec![self.epilogue.build(b, sums, step_inputs)?])
    }

    fn work(&self, inputs: &[&Type], outputs: &[&Type]) -> Dim {
        self.form.plain().work(inputs, outputs)
    }

    fn keeps_rows_apart(&self, rows: &Rows<'_>) -> bool {
        let batched = Vec::from_iter(self.batched_inputs(Self::WEIGHTS));
        matches!(self.format, WeightFormat::Plain | WeightFormat::Half)
            && match self.form {
                ProductForm::MatMul(_) => MatMul::keeps_rows_apart_with(rows, &batched),
                ProductForm::Conv(_) | ProductForm::ConvTranspose(_) => rows.come_only_from(&batched),
            }
    }
}

/// The definition of the plain operators: each element is the sum of the products that `terms` visits for it, as flat
/// indices into the operands.
pub(super) fn sum_products(
    cx: &Evaluation<'_>,
    mut terms: impl FnMut(usize, &mut dyn FnMut(usize, usize)),
) -> Result<Vec<Value>> {
    let (a, b, is_float) = (cx.tensor(0)?.numbers()?, cx.tensor(1)?.numbers()?, cx.output_dtype(0).is_float());
    cx.compute(|index| {
        let (mut float, mut integer) = (0.0, 0i128);
        if is_float {
            terms(index, &mut |i, j| float += a.float(i) * b.float(j));
        } else {
            terms(index, &mut |i, j| integer = integer.wrapping_add(a.int(i).wrapping_mul(b.int(j))));
        }
        Ok(if is_float { Number::Float(float) } else { Number::Int(integer) })
    })
}
