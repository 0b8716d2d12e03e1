//! From raw scores `[rows, classes]` to probabilities and labels.

use std::f64::consts::{FRAC_2_SQRT_PI, PI, SQRT_2};

use crate::check;
use crate::error::Result;
use crate::ir::ops::{ArgReduce, Binary, Unary};
use crate::ir::{Builder, ValueId};
use crate::loader::onnx::ops::{Node, Outputs};
use crate::tensor::{DType, Tensor};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Transform {
    None,
    Softmax,
    Logistic,
    /// A softmax among the scores that are not zero.
    SoftmaxZero,
    Probit,
}

impl Transform {
    /// In the order of their numbers.
    pub const ALL: [(&'static str, Self); 5] = [
        ("NONE", Self::None),
        ("SOFTMAX", Self::Softmax),
        ("LOGISTIC", Self::Logistic),
        ("SOFTMAX_ZERO", Self::SoftmaxZero),
        ("PROBIT", Self::Probit),
    ];

    pub fn of(n: &Node<'_>) -> Result<Self> {
        n.choice("post_transform", &Self::ALL)
    }

    pub fn apply(self, b: &mut Builder, scores: ValueId) -> Result<ValueId> {
        match self {
            Self::None => Ok(scores),
            Self::Softmax => b.softmax(scores, 1),
            Self::Logistic => b.unary(Unary::Sigmoid, scores),
            Self::SoftmaxZero => {
                let (is_zero, absent) =
                    (b.with_scalar(Binary::Equal, scores, 0.0)?, b.scalar_like(scores, f64::NEG_INFINITY)?);
                let competing = b.select(is_zero, absent, scores)?;
                let shares = b.softmax(competing, 1)?;
                b.select(is_zero, scores, shares)
            }
            Self::Probit => {
                let wide = b.cast(scores, DType::F64)?;
                let doubled = b.with_scalar(Binary::Mul, wide, 2.0)?;
                let centered = b.with_scalar(Binary::Sub, doubled, 1.0)?;
                let root = inverse_erf(b, centered)?;
                let quantile = b.with_scalar(Binary::Mul, root, SQRT_2)?;
                b.cast(quantile, b.dtype(scores))
            }
        }
    }
}

/// Winitzki's closed form, which is good to 2e-3, and two steps of Newton's method.
fn inverse_erf(b: &mut Builder, y: ValueId) -> Result<ValueId> {
    const A: f64 = 0.147;
    let negated_square = |b: &mut Builder, x| b.mul(x, x).and_then(|square| b.unary(Unary::Neg, square));
    let drop = negated_square(b, y)?;
    let log = b.unary(Unary::Log1p, drop)?;
    let (half_log, spread) = (b.with_scalar(Binary::Mul, log, 0.5)?, b.with_scalar(Binary::Div, log, A)?);
    let shift = b.with_scalar(Binary::Add, half_log, 2.0 / (PI * A))?;
    let square = b.mul(shift, shift)?;
    let inner = b.sub(square, spread).and_then(|radicand| b.unary(Unary::Sqrt, radicand))?;
    let magnitude = b.sub(inner, shift).and_then(|radicand| b.unary(Unary::Sqrt, radicand))?;
    let estimate = b.unary(Unary::Sign, y).and_then(|sign| b.mul(sign, magnitude))?;
    let mut x = estimate;
    for _ in 0..2 {
        let error = b.unary(Unary::Erf, x).and_then(|reached| b.sub(reached, y))?;
        let bell = negated_square(b, x).and_then(|exponent| b.unary(Unary::Exp, exponent))?;
        let step = b.with_scalar(Binary::Mul, bell, FRAC_2_SQRT_PI).and_then(|slope| b.div(error, slope))?;
        x = b.sub(x, step)?;
    }
    // An infinite estimate is exact, and has no slope to follow.
    let is_lost = b.unary(Unary::IsNan, x)?;
    b.select(is_lost, estimate, x)
}

/// The column of both classes' scores, from that of the second. The two add up to `total`.
pub(super) fn both_classes(b: &mut Builder, second: ValueId, total: f64) -> Result<ValueId> {
    let total = b.scalar_like(second, total)?;
    let first = b.sub(total, second)?;
    b.concat(&[first, second], 1)
}

/// The label of each row's first greatest score.
pub(super) fn best_labels(b: &mut Builder, scores: ValueId, labels: Tensor) -> Result<ValueId> {
    let (found, classes) = (labels.len(), &b.dims(scores)[1]);
    check!(classes.as_usize() == Some(found), InvalidModel, "expected {classes} labels, found {found}")?;
    let best = b.apply(ArgReduce { axis: 1, greatest: true, last: false }, &[scores])?;
    let (best, labels) = (b.squeeze(best, &[1])?, b.constant(labels));
    b.gather(labels, best, 0)
}

/// A classifier's two outputs.
pub(super) fn classified(n: &Node<'_>, b: &mut Builder, scores: ValueId, labels: Tensor) -> Result<Outputs> {
    let shown = Transform::of(n)?.apply(b, scores)?;
    Ok(vec![best_labels(b, scores, labels)?, b.cast(shown, DType::F32)?])
}
