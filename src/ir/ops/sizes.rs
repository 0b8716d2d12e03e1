//! The two ways between symbolic sizes and tensors, and counting.

use crate::error::Result;
use crate::ir::{Builder, Evaluation, Inference, Operator, ValueId, ravel, unravel};
use crate::tensor::{Bindings, DType, Dim, Dims, Number, Shape, Symbol, Tensor, Type, Value};
use crate::{check, error};

/// A small tensor whose elements are symbolic sizes. The builder computes on these at load time, so chains of Shape,
/// Gather, Concat and Reshape leave no work for a run.
#[derive(Clone, Debug, PartialEq)]
pub struct Sizes {
    pub dtype: DType,
    pub shape: Shape,
    pub values: Dims,
}

impl Sizes {
    pub const MAX_LEN: usize = 64;

    /// A list of int64.
    pub fn list(values: &[Dim]) -> Self {
        Self { dtype: DType::I64, shape: Shape::from_elem(values.len(), 1), values: values.to_vec() }
    }

    /// One value of rank 0.
    pub fn scalar(dtype: DType, value: Dim) -> Self {
        Self { dtype, shape: Shape::new(), values: vec![value] }
    }

    /// Whether the type is wide enough that arithmetic on sizes is exact in it.
    pub fn holds(dtype: DType) -> bool {
        matches!(dtype, DType::I64 | DType::I32 | DType::F32 | DType::F64 | DType::Bool)
    }

    pub fn to_tensor(&self, bindings: &Bindings) -> Result<Tensor> {
        Tensor::from_fn(self.dtype, &self.shape, |index| Ok(Number::Int(bindings.integer(&self.values[index])?.into())))
    }

    /// The elements when broadcast to `shape`.
    pub(super) fn stretched(&self, shape: &[usize]) -> impl Iterator<Item = &Dim> {
        (0..shape.iter().product()).map(|index| &self.values[ravel(&unravel(index, shape), &self.shape)])
    }
}

impl Operator for Sizes {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        cx.one(self.dtype, self.shape.iter().map(|&size| size.into()).collect())
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        Ok(vec![self.to_tensor(cx.bindings)?.into()])
    }
}

/// Binds one symbol to each element of a small integer tensor, so that later shapes can depend on data.
#[derive(Clone, Debug, PartialEq)]
pub struct ReadSizes {
    pub symbols: Vec<Symbol>,
}

impl Operator for ReadSizes {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        cx.numeric(0).map(|_| Vec::new())
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        for (&symbol, value) in self.symbols.iter().zip(cx.tensor(0)?.ints()?) {
            cx.bindings.bind(symbol, value);
        }
        Ok(Vec::new())
    }

    fn binds(&self) -> &[Symbol] {
        &self.symbols
    }

    fn folds(&self) -> bool {
        false
    }
}

/// The list 0, 1, 2, ... of `len` elements.
#[derive(Clone, Debug, PartialEq)]
pub struct Iota {
    pub dtype: DType,
    pub len: Dim,
}

impl Operator for Iota {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        check!(self.dtype.is_numeric(), InvalidModel, "cannot count in {}", self.dtype)?;
        cx.one(self.dtype, vec![self.len.clone()])
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        cx.compute(|index| Ok(Number::Int(index as i128)))
    }
}

impl Builder {
    /// A tensor of sizes: a constant if all are fixed.
    pub fn sizes(&mut self, sizes: Sizes) -> Result<ValueId> {
        if sizes.values.iter().all(|value| value.as_fixed().is_some()) {
            return Ok(self.constant(sizes.to_tensor(&Bindings::default())?));
        }
        self.apply(sizes, &[])
    }

    /// The elements of a small tensor of whole numbers, if they are known at load time, at least symbolically.
    pub fn as_sizes(&self, value: ValueId) -> Option<Sizes> {
        if let Some((sizes, _)) = self.made_by::<Sizes>(value) {
            return Some(sizes.clone());
        }
        let tensor = self.as_constant(value).filter(|tensor| tensor.len() <= Sizes::MAX_LEN)?;
        let whole = |number| match number {
            Number::Int(value) => i64::try_from(value).ok().map(Dim::from),
            Number::Float(value) => (value.fract() == 0.0 && value.abs() < 1e15).then(|| (value as i64).into()),
        };
        let values = tensor.numbers().ok()?.iter().map(whole).collect::<Option<_>>()?;
        Some(Sizes { dtype: tensor.dtype(), shape: tensor.shape().into(), values })
    }

    /// The elements of an integer tensor of fixed length as symbolic values. Those that depend on data become new
    /// symbols of either sign.
    pub fn read_sizes(&mut self, value: ValueId) -> Result<Dims> {
        const MAX_SYMBOLS: usize = 1 << 12;
        if let Some(tensor) = self.as_constant(value) {
            return Ok(tensor.ints()?.into_iter().map(Dim::from).collect());
        }
        if let Some(sizes) = self.as_sizes(value) {
            return Ok(sizes.values);
        }
        let ty = self.tensor_type(value)?;
        let count = ty.count().as_usize().filter(|&count| count <= MAX_SYMBOLS);
        let count =
            count.ok_or_else(|| error!(UnsupportedShape, "expected a short list of fixed length, found {ty}"))?;
        let symbols: Vec<Symbol> = (0..count).map(|_| self.new_integer()).collect();
        self.add_node(std::sync::Arc::new(ReadSizes { symbols: symbols.clone() }), &[value])?;
        Ok(symbols.into_iter().map(Dim::from).collect())
    }

    /// Like [`Self::read_sizes`], for a tensor of one element.
    pub fn read_size(&mut self, value: ValueId, subject: &str) -> Result<Dim> {
        let sizes = self.read_sizes(value)?;
        check!(sizes.len() == 1, InvalidModel, "{subject}: expected one integer, found {}", self.ty(value))?;
        Ok(sizes[0].clone())
    }

    pub fn iota(&mut self, dtype: DType, len: Dim) -> Result<ValueId> {
        self.apply(Iota { dtype, len }, &[])
    }
}
