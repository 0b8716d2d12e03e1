//! The two ways between symbolic sizes and tensors, and counting.

use serde::{Deserialize, Serialize};

use super::Binary;
use crate::error::Result;
use crate::ir::{Builder, Evaluation, Inference, Node, Operator, ValueId, ravel, unravel};
use crate::tensor::{Bindings, DType, Dim, Dims, Number, Shape, Symbol, Tensor, Type, Value, element_count};
use crate::{check, error};

/// The longest list whose elements may become symbols.
const MAX_SYMBOLS: usize = 1 << 12;
/// How many nodes back a list that depends on data is searched for known sizes.
const MAX_TRACED_DEPTH: usize = 16;

/// A small tensor whose elements are symbolic sizes. The builder computes on these at load time, so chains of Shape,
/// Gather, Concat and Reshape leave no work for a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
    fn check_stored(&self, _: &mut Inference<'_>) -> Result<()> {
        let fits = Self::holds(self.dtype) && element_count(&self.shape)? == self.values.len();
        check!(fits, InvalidModel, "{:?} is no {} tensor of shape {:?}", self.values, self.dtype, self.shape)
    }

    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        cx.one(self.dtype, self.shape.iter().map(|&size| size.into()).collect())
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        Ok(vec![self.to_tensor(cx.bindings)?.into()])
    }
}

/// Binds one symbol to each element of a small integer tensor, so that later shapes can depend on data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReadSizes {
    pub symbols: Vec<Symbol>,
}

impl Operator for ReadSizes {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        cx.numeric(0).map(|_| Vec::new())
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        for (&symbol, value) in self.symbols.iter().zip(cx.tensor(0)?.ints()?) {
            let (least, greatest) = Dim::from(symbol).bounds();
            check!((least..=greatest).contains(&value), MismatchingShape, "these inputs give a size of {value}")?;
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
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
    /// symbols of either sign, once for each tensor.
    pub fn read_sizes(&mut self, value: ValueId) -> Result<Dims> {
        self.trace_sizes(value, MAX_TRACED_DEPTH)
    }

    /// Like [`Self::read_sizes`], for a tensor of one element.
    pub fn read_size(&mut self, value: ValueId, subject: &str) -> Result<Dim> {
        let sizes = self.read_sizes(value)?;
        check!(sizes.len() == 1, InvalidModel, "{subject}: expected one integer, found {}", self.ty(value))?;
        Ok(sizes[0].clone())
    }

    /// Plain symbols for sizes whose expressions would burden all that follows. A run fails if one is negative.
    pub fn name_sizes(&mut self, values: &[Dim]) -> Result<Dims> {
        let list = self.sizes(Sizes::list(values))?;
        self.bind_elements(list, values.len(), Self::new_size)
    }

    /// The same tensor, with a plain symbol for each size whose expression is longer than `complexity`.
    pub fn with_short_sizes(&mut self, x: ValueId, complexity: u32) -> Result<ValueId> {
        let Type::Tensor(ty) = self.ty(x).clone() else { return Ok(x) };
        let mut new = ty.dims.clone();
        new.retain(|dim| dim.complexity() > complexity && !self.names.contains_key(dim));
        new.dedup();
        let symbols = self.name_sizes(&new)?;
        self.names.extend(new.into_iter().zip(symbols));
        let dims: Dims = ty.dims.iter().map(|dim| self.names.get(dim).unwrap_or(dim).clone()).collect();
        if dims == ty.dims { Ok(x) } else { self.reshape(x, &dims) }
    }

    fn trace_sizes(&mut self, value: ValueId, depth: usize) -> Result<Dims> {
        if let Some(tensor) = self.as_constant(value) {
            check!(tensor.len() <= MAX_SYMBOLS, InvalidModel, "expected a short list, found {}", self.ty(value))?;
            return Ok(tensor.ints()?.into_iter().map(Dim::from).collect());
        }
        if let Some(known) = self.as_sizes(value).map(|sizes| sizes.values).or_else(|| self.read.get(&value).cloned()) {
            return Ok(known);
        }
        let ty = self.tensor_type(value)?;
        let count = ty.count().as_usize().filter(|&count| count <= MAX_SYMBOLS);
        let count =
            count.ok_or_else(|| error!(UnsupportedShape, "expected a short list of fixed length, found {ty}"))?;
        let sizes = match self.trace_producer(value, depth)? {
            Some(sizes) => sizes,
            None => self.bind_elements(value, count, Self::new_integer)?,
        };
        self.read.insert(value, sizes.clone());
        Ok(sizes)
    }

    /// Reads the operands of the node that makes `value` instead. In a list that mixes data with known sizes, the
    /// known ones then stay known, and two lists that are made from one number share its symbol.
    fn trace_producer(&mut self, value: ValueId, depth: usize) -> Result<Option<Dims>> {
        let is_short_list = |value: &ValueId| {
            let ty = self.tensor_type(*value).ok().filter(|ty| ty.dtype == DType::I64);
            ty.and_then(|ty| ty.count().as_usize()).is_some_and(|count| count <= Sizes::MAX_LEN)
        };
        let is_transparent = |node: &&Node| {
            let is_arithmetic = matches!(node.op::<Binary>(), Some(Binary::Add | Binary::Sub | Binary::Mul));
            let is_fixed_move = node.op.moved_inputs() > 0
                && node.inputs.iter().skip(node.op.moved_inputs()).all(|&index| self.as_constant(index).is_some());
            depth > 0 && (is_arithmetic || is_fixed_move) && node.inputs.iter().chain([&value]).all(is_short_list)
        };
        let Some(node) = self.producer(value).filter(is_transparent).cloned() else { return Ok(None) };
        let mut operands = Vec::new();
        for &input in &node.inputs {
            let shape = self.tensor_type(input)?.fixed_shape().unwrap_or_default();
            let values = self.trace_sizes(input, depth - 1)?;
            operands.push(self.sizes(Sizes { dtype: DType::I64, shape, values })?);
        }
        let folded = self.add_node(node.op, &operands)?[0];
        Ok(self.as_sizes(folded).map(|sizes| sizes.values))
    }

    fn bind_elements(&mut self, list: ValueId, count: usize, new_symbol: fn(&mut Self) -> Symbol) -> Result<Dims> {
        let symbols: Vec<Symbol> = (0..count).map(|_| new_symbol(self)).collect();
        if count > 0 {
            self.add_node(std::sync::Arc::new(ReadSizes { symbols: symbols.clone() }), &[list])?;
        }
        Ok(symbols.into_iter().map(Dim::from).collect())
    }

    pub fn iota(&mut self, dtype: DType, len: Dim) -> Result<ValueId> {
        self.apply(Iota { dtype, len }, &[])
    }

    /// `step * i` at position `i` along `axis` of `dims`. The other axes have size 1.
    pub fn ramp(&mut self, dtype: DType, dims: &[Dim], axis: usize, step: Dim) -> Result<ValueId> {
        let mut shape = vec![Dim::ONE; dims.len()];
        shape[axis] = dims[axis].clone();
        let (positions, step) = (self.iota(dtype, dims[axis].clone())?, self.sizes(Sizes::scalar(dtype, step))?);
        self.mul(positions, step).and_then(|positions| self.reshape(positions, &shape))
    }
}
