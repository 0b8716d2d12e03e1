//! Linear quantization, `real = scale * (stored - zero_point)`, in both directions.
//!
//! These operators stay whole until a backend lowers them, even on constants, so that it can match them around a
//! product and keep the weights narrow.

use serde::{Deserialize, Serialize};

use super::{Binary, Cast, Reduction, Unary};
use crate::error::Result;
use crate::ir::{Builder, Inference, Operator, Placement, ValueId};
use crate::tensor::{DType, Dim, Overflow, Tensor, Type};
use crate::{check, pool};

/// Which elements share a scale and a zero point, and so the shape of those two inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Granularity {
    /// One pair, of rank 0.
    Tensor,
    /// A list with one pair for each position along this axis.
    Axis(usize),
    /// One pair for each run of `size` neighbours along `axis`. The last run may be shorter.
    Blocks { axis: usize, size: usize },
}

impl Granularity {
    fn check(self, cx: &mut Inference<'_>) -> Result<()> {
        let x = cx.tensor(0)?;
        let expected = match self {
            Self::Tensor => Vec::new(),
            Self::Axis(axis) => vec![cx.axis(x, axis)?.clone()],
            Self::Blocks { axis, size } => {
                check!(size > 0, InvalidModel, "expected a positive block size")?;
                let (blocks, mut dims) = (cx.axis(x, axis)?.ceil_div(size), x.dims.clone());
                dims[axis] = blocks;
                dims
            }
        };
        cx.same_shape("the shape of the scale", &cx.tensor(1)?.dims, &expected)?;
        cx.same_shape("the shape of the zero point", &cx.tensor(2)?.dims, &expected)
    }

    /// Gives the data, the scale and the zero point shapes that broadcast against each other.
    fn align(self, b: &mut Builder, inputs: &[ValueId]) -> Result<[ValueId; 3]> {
        let (x, scale, zero_point) = (inputs[0], inputs[1], inputs[2]);
        Ok(match self {
            Self::Tensor => [x, scale, zero_point],
            Self::Axis(axis) => {
                let later: Vec<usize> = (1..b.rank(x) - axis).collect();
                [x, b.unsqueeze(scale, &later)?, b.unsqueeze(zero_point, &later)?]
            }
            Self::Blocks { axis, size } if &b.dims(scale)[axis] * size == b.dims(x)[axis] => {
                let mut dims = b.dims(scale).to_vec();
                dims.insert(axis + 1, size.into());
                [b.reshape(x, &dims)?, b.unsqueeze(scale, &[axis + 1])?, b.unsqueeze(zero_point, &[axis + 1])?]
            }
            Self::Blocks { axis, size } => {
                let positions = b.iota(DType::I64, b.dims(x)[axis].clone())?;
                let blocks = b.with_scalar(Binary::Div, positions, size as f64)?;
                [x, b.gather(scale, blocks, axis)?, b.gather(zero_point, blocks, axis)?]
            }
        })
    }
}

/// `saturate(round(x / scale) + zero_point)`, with halves going to the even neighbour. Inputs: the data, a scale of
/// the same type, and a zero point of the result's type. A float result is rounded only by its conversion.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quantize {
    pub granularity: Granularity,
    /// Matters only for 8-bit floats.
    pub overflow: Overflow,
}

impl Operator for Quantize {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let (x, stored) = (cx.float(0)?, cx.numeric(2)?.dtype);
        cx.typed(1, x.dtype)?;
        check!(stored != DType::Bool && stored.bits() <= 32, UnsupportedDataType, "cannot quantize to {stored}")?;
        self.granularity.check(cx)?;
        cx.one(stored, x.dims.clone())
    }

    fn placement(&self) -> Placement {
        Placement::Composite
    }

    fn decompose(&self, b: &mut Builder, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        let (dims, stored) = (b.dims(inputs[0]).to_vec(), b.dtype(inputs[2]));
        let [x, scale, zero_point] = self.granularity.align(b, inputs)?;
        // Wide enough to hold every stored value exactly.
        let exact = if stored.bits() > 16 || b.dtype(x) == DType::F64 { DType::F64 } else { DType::F32 };
        let steps = b.div(x, scale)?;
        let (mut steps, zero_point) = (b.cast(steps, exact)?, b.cast(zero_point, exact)?);
        if stored.is_integer() {
            steps = b.unary(Unary::Round, steps)?;
        }
        if !b.is_all_zero(zero_point) {
            steps = b.add(steps, zero_point)?;
        }
        if let Some((least, greatest)) = stored.integer_range() {
            steps = b.with_scalar(Binary::Max, steps, least as f64)?;
            steps = b.with_scalar(Binary::Min, steps, greatest as f64)?;
        }
        let result = b.apply(Cast { to: stored, overflow: self.overflow }, &[steps])?;
        Ok(vec![b.reshape(result, &dims)?])
    }

    fn folds(&self) -> bool {
        false
    }
}

/// Quantizes float32 to uint8 over the range of the data and zero. Outputs: the result, the scale and the zero point.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct QuantizeByRange;

impl Operator for QuantizeByRange {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let dims = cx.typed(0, DType::F32)?.dims.clone();
        Ok([cx.one(DType::U8, dims)?, cx.one(DType::F32, Vec::new())?, cx.one(DType::U8, Vec::new())?].concat())
    }

    fn placement(&self) -> Placement {
        Placement::Composite
    }

    fn decompose(&self, b: &mut Builder, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        let (x, axes) = (inputs[0], (0..b.rank(inputs[0])).collect::<Vec<_>>());
        let [low, high] = [Reduction::Min, Reduction::Max].map(|reduction| {
            let extreme = b.reduce(reduction, x, &axes)?;
            let extreme = b.reshape(extreme, &[])?;
            b.with_scalar(reduction.combiner(), extreme, 0.0)
        });
        let (low, high) = (low?, high?);
        let (range, one, zero) = (b.sub(high, low)?, b.scalar_like(x, 1.0)?, b.scalar(DType::U8, 0.0)?);
        let (is_flat, step) = (b.with_scalar(Binary::Equal, range, 0.0)?, b.with_scalar(Binary::Div, range, 255.0)?);
        let (scale, depth) = (b.select(is_flat, one, step)?, b.with_scalar(Binary::Mul, low, -1.0)?);
        let zero_point = b.quantize(depth, scale, zero, Granularity::Tensor)?;
        Ok(vec![b.quantize(x, scale, zero_point, Granularity::Tensor)?, scale, zero_point])
    }

    fn folds(&self) -> bool {
        false
    }
}

/// `(x - zero_point) * scale`. Inputs: the data, a scale of the result's type, and a zero point of the data's type.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dequantize {
    pub granularity: Granularity,
}

impl Dequantize {
    /// The float32 result for elements of one byte. Folding the decomposition would take minutes for a language model.
    fn expand_weights(self, x: &Tensor, scale: &Tensor, zero_point: &Tensor) -> Result<Tensor> {
        const ELEMENTS_PER_TASK: usize = 1 << 15;
        let codes = Tensor::from_bytes(x.dtype(), &[256], (0..=u8::MAX).collect())?;
        let levels: Vec<f32> = codes.cast(DType::F32, Overflow::Saturate)?.to_vec();
        let (scales, zero_points) = (scale.cast(DType::F32, Overflow::Saturate)?.to_vec::<f32>(), zero_point.bytes());
        let (axis, block) = match self.granularity {
            Granularity::Tensor => (None, 1),
            Granularity::Axis(axis) => (Some(axis), 1),
            Granularity::Blocks { axis, size } => (Some(axis), size),
        };
        let size = axis.map_or(1, |axis| x.shape()[axis]);
        let inner: usize = x.shape()[axis.map_or(0, |axis| axis + 1)..].iter().product();
        let is_blocked = matches!(self.granularity, Granularity::Blocks { .. });
        // The parameters of an element, and how many elements from it on share them.
        let run_at = |index: usize| {
            let (outer, along, within) = (index / inner / size, index / inner % size, index % inner);
            let pair = (outer * size.div_ceil(block) + along / block) * inner + within;
            match inner {
                _ if !is_blocked => (along, inner - within),
                1 => (pair, (block - along % block).min(size - along)),
                _ => (pair, 1),
            }
        };
        Tensor::build(DType::F32, x.shape(), |mut view| {
            pool::for_each_rows(view.as_mut_slice::<f32>(), 1, ELEMENTS_PER_TASK, |range, out| {
                let mut index = range.start;
                while index < range.end {
                    let (pair, len) = run_at(index);
                    let (scale, zero_point) = (scales[pair], levels[usize::from(zero_points[pair])]);
                    let run = out[index - range.start..].iter_mut().zip(&x.bytes()[index..index + len]);
                    run.for_each(|(out, &code)| *out = (levels[usize::from(code)] - zero_point) * scale);
                    index += len;
                }
            });
            Ok(())
        })
    }
}

impl Operator for Dequantize {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let (x, real) = (cx.numeric(0)?, cx.float(1)?.dtype);
        cx.typed(2, x.dtype)?;
        self.granularity.check(cx)?;
        cx.one(real, x.dims.clone())
    }

    fn placement(&self) -> Placement {
        Placement::Composite
    }

    fn decompose(&self, b: &mut Builder, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        let (dims, real) = (b.dims(inputs[0]).to_vec(), b.dtype(inputs[1]));
        if let [Some(x), Some(scale), Some(zero_point)] = [0, 1, 2].map(|input| b.as_constant(inputs[input]))
            && x.dtype().size() == 1
            && real != DType::F64
        {
            let weights = b.constant(self.expand_weights(x, scale, zero_point)?);
            return Ok(vec![b.cast(weights, real)?]);
        }
        let [mut x, scale, mut zero_point] = self.granularity.align(b, inputs)?;
        let wide = real.computing_type();
        if !b.is_all_zero(zero_point) {
            let exact = if b.dtype(x).bits() > 16 { DType::F64 } else { wide };
            (x, zero_point) = (b.cast(x, exact)?, b.cast(zero_point, exact)?);
            x = b.sub(x, zero_point)?;
        }
        let (steps, scale) = (b.cast(x, wide)?, b.cast(scale, wide)?);
        let result = b.mul(steps, scale)?;
        let result = b.cast(result, real)?;
        Ok(vec![b.reshape(result, &dims)?])
    }

    fn folds(&self) -> bool {
        false
    }
}

/// `x - zero_point` as int32, with broadcasting: the operand of an exact integer `MatMul` or `Conv`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SubtractZeroPoint;

impl Operator for SubtractZeroPoint {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let x = cx.integer(0)?;
        check!(x.dtype.bits() <= 16, InvalidModel, "expected integers of at most 16 bits, found {x}")?;
        cx.broadcasts_to(&cx.typed(1, x.dtype)?.dims, &x.dims)?;
        cx.one(DType::I32, x.dims.clone())
    }

    fn placement(&self) -> Placement {
        Placement::Composite
    }

    fn decompose(&self, b: &mut Builder, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        let (x, zero_point) = (b.cast(inputs[0], DType::I32)?, b.cast(inputs[1], DType::I32)?);
        Ok(vec![if b.is_all_zero(zero_point) { x } else { b.sub(x, zero_point)? }])
    }

    fn folds(&self) -> bool {
        false
    }
}

impl Builder {
    /// The result has the zero point's type, and saturates.
    pub fn quantize(&mut self, x: ValueId, scale: ValueId, zero_point: ValueId, by: Granularity) -> Result<ValueId> {
        self.apply(Quantize { granularity: by, overflow: Overflow::Saturate }, &[x, scale, zero_point])
    }

    /// The result has the scale's type.
    pub fn dequantize(&mut self, x: ValueId, scale: ValueId, zero_point: ValueId, by: Granularity) -> Result<ValueId> {
        self.apply(Dequantize { granularity: by }, &[x, scale, zero_point])
    }

    /// Whether `value` is a constant that holds only zeros.
    pub fn is_all_zero(&self, value: ValueId) -> bool {
        let numbers = self.as_constant(value).and_then(|tensor| tensor.numbers().ok());
        numbers.is_some_and(|numbers| numbers.iter().all(|number| number.to_f64() == 0.0))
    }

    /// A tensor that holds `value` everywhere.
    pub fn full(&mut self, dtype: DType, dims: &[Dim], value: f64) -> Result<ValueId> {
        let value = self.scalar(dtype, value)?;
        self.broadcast(value, dims)
    }
}
