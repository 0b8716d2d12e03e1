//! Operators that make tensors from their arguments.

use super::quantized::given_scaling;
use super::{Blob, Node, Rule};
use crate::error::Result;
use crate::ir::ops::{Distribution, Random};
use crate::ir::{Builder, ValueId};
use crate::loader::caffe2::declared::{self, element_type};
use crate::loader::caffe2::proto::Argument;
use crate::tensor::{DType, Dim, Dims, Overflow, Tensor};
use crate::{check, error};

pub(super) const RULES: &[Rule] = &[
    Rule::new("ConstantFill", constant),
    Rule::new("GaussianFill", gaussian),
    Rule::new("UniformFill", uniform),
    Rule::new("GivenTensorFill", |n, b| given(n, b, n.int("dtype")?.map_or(Ok(DType::F32), element_type)?)),
    Rule::new("GivenTensorBoolFill", |n, b| given(n, b, DType::Bool)),
    Rule::new("GivenTensorDoubleFill", |n, b| given(n, b, DType::F64)),
    Rule::new("GivenTensorFp16Fill", |n, b| given(n, b, DType::F16)),
    Rule::new("GivenTensorIntFill", |n, b| given(n, b, DType::I32)),
    Rule::new("GivenTensorInt64Fill", |n, b| given(n, b, DType::I64)),
    Rule::new("GivenTensorByteStringToUInt8Fill", |n, b| given(n, b, DType::U8)),
    Rule::quantized("Int8GivenTensorFill", |n, b| given_quantized(n, b, DType::U8)),
    Rule::quantized("Int8GivenIntTensorFill", |n, b| given_quantized(n, b, DType::I32)),
];

/// The argument `shape`, or what the first input is or holds followed by `extra_shape`.
fn filled_dims(n: &Node<'_>, b: &mut Builder) -> Result<Dims> {
    let listed = |name| Ok(declared::shape(n.ints(name))?.into_iter().map(Dim::from).collect::<Dims>());
    let Some(input) = n.optional(0)? else { return listed("shape") };
    let dims = if n.flag("input_as_shape")? { b.read_sizes(input)? } else { b.dims(input).to_vec() };
    Ok([dims, listed("extra_shape")?].concat())
}

fn constant(n: &Node<'_>, b: &mut Builder) -> Result<ValueId> {
    let whole = n.argument("value").and_then(|argument| argument.i);
    let implied = if whole.is_some() { DType::I64 } else { DType::F32 };
    let (dtype, dims) = (n.int("dtype")?.map_or(Ok(implied), element_type)?, filled_dims(n, b)?);
    let value = match (n.optional(1)?, whole) {
        (Some(value), _) => b.reshape(value, &[]).and_then(|value| b.cast(value, dtype))?,
        (None, Some(whole)) => b.constant(Tensor::from_ints(dtype, &[], &[whole])?),
        (None, None) => b.scalar(dtype, n.float_or("value", 0.0)?)?,
    };
    b.broadcast(value, &dims)
}

/// `offset + spread * draw`, with new draws in every run.
fn random(
    n: &Node<'_>,
    b: &mut Builder,
    distribution: Distribution,
    offset: ValueId,
    spread: ValueId,
) -> Result<ValueId> {
    let dims = filled_dims(n, b)?;
    let draws = b.apply(Random::new(distribution, DType::F32, dims, n.seed()), &[])?;
    let scaled = b.mul(draws, spread)?;
    b.add(scaled, offset)
}

fn gaussian(n: &Node<'_>, b: &mut Builder) -> Result<ValueId> {
    let (mean, deviation) = (n.float_or("mean", 0.0)?, n.float_or("std", 1.0)?);
    let (mean, deviation) = (b.scalar(DType::F32, mean)?, b.scalar(DType::F32, deviation)?);
    random(n, b, Distribution::Normal, mean, deviation)
}

fn uniform(n: &Node<'_>, b: &mut Builder) -> Result<ValueId> {
    let mut bound = |input: usize, name: &str, default: f32| match n.optional(input)? {
        Some(value) => b.reshape(value, &[]),
        None => b.scalar(DType::F32, n.float_or(name, default)?),
    };
    let (min, max) = (bound(1, "min", 0.0)?, bound(2, "max", 1.0)?);
    let spread = b.sub(max, min)?;
    random(n, b, Distribution::Uniform, min, spread)
}

/// The argument `values` as a list of `dtype`.
fn values(argument: &Argument, dtype: DType) -> Result<Tensor> {
    let Argument { floats, ints, strings, s, .. } = argument;
    let list = match (s, &strings[..]) {
        (Some(bytes), _) | (None, [bytes]) if dtype == DType::U8 => {
            Tensor::from_bytes(dtype, &[bytes.len()], bytes.clone())
        }
        (None, []) if ints.is_empty() => Tensor::from_slice(&[floats.len()], floats),
        (None, []) => Tensor::from_slice(&[ints.len()], ints),
        _ => Err(error!(InvalidModel, "expected numbers as the values of a {dtype} tensor, found text")),
    };
    list?.cast(dtype, Overflow::Saturate)
}

fn given(n: &Node<'_>, b: &mut Builder, dtype: DType) -> Result<ValueId> {
    let (dims, list) = (filled_dims(n, b)?, values(n.argument("values").unwrap_or(&Argument::default()), dtype)?);
    let (expected, found) = (dims.iter().product::<Dim>(), list.len());
    let fits = expected.as_usize().is_none_or(|expected| expected == found);
    check!(fits, InvalidModel, "expected {expected} values for the shape {dims:?}, found {found}")?;
    let list = b.constant(list);
    b.reshape(list, &dims)
}

fn given_quantized(n: &Node<'_>, b: &mut Builder, dtype: DType) -> Result<Blob> {
    Ok(Blob { value: given(n, b, dtype)?, scaling: Some(given_scaling(n, b, dtype)?) })
}
