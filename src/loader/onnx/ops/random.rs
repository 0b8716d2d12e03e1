//! Operators that draw random numbers.

use super::{Node, Outputs, Rule};
use crate::check;
use crate::error::Result;
use crate::ir::ops::{ArgReduce, Binary, Distribution, Random, Unary};
use crate::ir::{Builder, ValueId};
use crate::tensor::{DType, Dim, Dims, TensorType};

pub(super) const RULES: &[Rule] = &[
    Rule::new("RandomNormal", 1, |n, b| normal(n, b, declared(n)?)),
    Rule::new("RandomNormalLike", 1, |n, b| normal(n, b, like_input(n, b)?)),
    Rule::new("RandomUniform", 1, |n, b| uniform(n, b, declared(n)?)),
    Rule::new("RandomUniformLike", 1, |n, b| uniform(n, b, like_input(n, b)?)),
    Rule::new("Bernoulli", 15, bernoulli),
    Rule::new("Multinomial", 7, multinomial),
];

fn declared(n: &Node<'_>) -> Result<TensorType> {
    Ok(TensorType::new(n.attr_or("dtype", DType::F32)?, n.required::<Vec<usize>>("shape")?))
}

fn like_input(n: &Node<'_>, b: &Builder) -> Result<TensorType> {
    let like = b.tensor_type(n.input(0)?)?;
    Ok(like.with_dtype(n.attr_or("dtype", like.dtype)?))
}

/// Draws as float32, or as float64 where `dtype` is that.
fn draw(n: &Node<'_>, b: &mut Builder, distribution: Distribution, dtype: DType, dims: Dims) -> Result<ValueId> {
    let seed = n.attr::<f32>("seed")?.map(|seed| seed.to_bits().into());
    b.apply(Random::new(distribution, dtype.computing_type(), dims, seed), &[])
}

fn scaled(
    n: &Node<'_>,
    b: &mut Builder,
    from: Distribution,
    ty: TensorType,
    scale: f64,
    shift: f64,
) -> Result<Outputs> {
    check!(ty.dtype.is_float(), InvalidModel, "expected a float type to draw, found {}", ty.dtype)?;
    let mut draws = draw(n, b, from, ty.dtype, ty.dims)?;
    if (scale, shift) != (1.0, 0.0) {
        draws = b.with_scalar(Binary::Mul, draws, scale)?;
        draws = b.with_scalar(Binary::Add, draws, shift)?;
    }
    Ok(vec![b.cast(draws, ty.dtype)?])
}

fn normal(n: &Node<'_>, b: &mut Builder, ty: TensorType) -> Result<Outputs> {
    scaled(n, b, Distribution::Normal, ty, n.attr_or("scale", 1.0)?, n.attr_or("mean", 0.0)?)
}

fn uniform(n: &Node<'_>, b: &mut Builder, ty: TensorType) -> Result<Outputs> {
    let (low, high) = (n.attr_or("low", 0.0)?, n.attr_or("high", 1.0)?);
    scaled(n, b, Distribution::Uniform, ty, high - low, low)
}

fn bernoulli(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    let (chances, ty) = (n.input(0)?, like_input(n, b)?);
    let draws = draw(n, b, Distribution::Uniform, b.dtype(chances), ty.dims)?;
    let chances = b.cast(chances, b.dtype(draws))?;
    let hits = b.binary(Binary::Less, draws, chances)?;
    Ok(vec![b.cast(hits, ty.dtype)?])
}

/// Adding Gumbel noise to log-probabilities makes each class the greatest with exactly its probability.
fn multinomial(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    let (logits, samples) = (n.input(0)?, Dim::from(n.attr_or::<usize>("sample_size", 1)?));
    check!(b.rank(logits) == 2, InvalidModel, "expected [batch, classes], found {}", b.ty(logits))?;
    let dims = vec![b.dims(logits)[0].clone(), samples, b.dims(logits)[1].clone()];
    let draws = draw(n, b, Distribution::Uniform, b.dtype(logits), dims)?;
    let draws = b.with_scalar(Binary::Max, draws, f32::MIN_POSITIVE.into())?;
    let noise = [Unary::Log, Unary::Neg, Unary::Log].into_iter().try_fold(draws, |x, step| b.unary(step, x))?;
    let logits = b.cast(logits, b.dtype(noise))?;
    let logits = b.unsqueeze(logits, &[1])?;
    let scores = b.sub(logits, noise)?;
    let classes = b.apply(ArgReduce { axis: 2, greatest: true, last: false }, &[scores])?;
    let classes = b.squeeze(classes, &[2])?;
    Ok(vec![b.cast(classes, n.attr_or("dtype", DType::I32)?)?])
}
