//! Elementwise mathematics, comparisons and logic.

use super::signal::arctangent;
use super::{Node, Outputs, Rule};
use crate::error::Result;
use crate::ir::ops::{Binary, Unary};
use crate::ir::{Builder, ValueId};
use crate::loader::layers::{self, along_axis, widened};

pub(super) const RULES: &[Rule] = &[
    Rule::new("Abs", 1, |n, b| unary(n, b, Unary::Abs)),
    Rule::new("Acos", 7, |n, b| unary(n, b, Unary::Acos)),
    Rule::new("Acosh", 9, |n, b| unary(n, b, Unary::Acosh)),
    Rule::new("Add", 1, |n, b| binary(n, b, Binary::Add)),
    Rule::new("And", 1, |n, b| binary(n, b, Binary::And)),
    Rule::new("Asin", 7, |n, b| unary(n, b, Unary::Asin)),
    Rule::new("Asinh", 9, |n, b| unary(n, b, Unary::Asinh)),
    Rule::new("Atan", 7, arctangent),
    Rule::new("Atanh", 9, |n, b| unary(n, b, Unary::Atanh)),
    Rule::new("BitShift", 11, bit_shift),
    Rule::new("BitwiseAnd", 18, |n, b| binary(n, b, Binary::And)),
    Rule::new("BitwiseNot", 18, |n, b| unary(n, b, Unary::Not)),
    Rule::new("BitwiseOr", 18, |n, b| binary(n, b, Binary::Or)),
    Rule::new("BitwiseXor", 18, |n, b| binary(n, b, Binary::Xor)),
    Rule::new("Ceil", 1, |n, b| unary(n, b, Unary::Ceil)),
    Rule::new("Cos", 7, |n, b| unary(n, b, Unary::Cos)),
    Rule::new("Cosh", 9, |n, b| unary(n, b, Unary::Cosh)),
    Rule::new("Div", 1, |n, b| binary(n, b, Binary::Div)),
    Rule::new("Equal", 1, |n, b| binary(n, b, Binary::Equal)),
    Rule::new("Erf", 9, |n, b| Ok(vec![widened(b, n.input(0)?, |b, x| b.unary(Unary::Erf, x))?])),
    Rule::new("Exp", 1, |n, b| unary(n, b, Unary::Exp)),
    Rule::new("Expm1", 29, |n, b| Ok(vec![exp_minus_one(b, n.input(0)?)?])),
    Rule::new("Floor", 1, |n, b| unary(n, b, Unary::Floor)),
    Rule::new("Greater", 1, |n, b| mirrored(n, b, Binary::Less)),
    Rule::new("GreaterOrEqual", 12, |n, b| mirrored(n, b, Binary::LessOrEqual)),
    Rule::new("IsInf", 10, is_inf),
    Rule::new("IsNaN", 9, |n, b| unary(n, b, Unary::IsNan)),
    Rule::new("Less", 1, |n, b| binary(n, b, Binary::Less)),
    Rule::new("LessOrEqual", 12, |n, b| binary(n, b, Binary::LessOrEqual)),
    Rule::new("Log", 1, |n, b| unary(n, b, Unary::Log)),
    Rule::new("Log1p", 29, |n, b| unary(n, b, Unary::Log1p)),
    Rule::new("Max", 1, |n, b| Ok(vec![over_all(n, b, Binary::Max)?])),
    Rule::new("Mean", 1, mean),
    Rule::new("Min", 1, |n, b| Ok(vec![over_all(n, b, Binary::Min)?])),
    Rule::new("Mod", 10, |n, b| binary(n, b, if n.attr_or("fmod", false)? { Binary::Rem } else { Binary::Mod })),
    Rule::new("Mul", 1, |n, b| binary(n, b, Binary::Mul)),
    Rule::new("Neg", 1, |n, b| unary(n, b, Unary::Neg)),
    Rule::new("Not", 1, |n, b| unary(n, b, Unary::Not)),
    Rule::new("Or", 1, |n, b| binary(n, b, Binary::Or)),
    Rule::new("Pow", 1, |n, b| binary(n, b, Binary::Pow)),
    Rule::new("Reciprocal", 1, |n, b| unary(n, b, Unary::Reciprocal)),
    Rule::new("Round", 11, |n, b| unary(n, b, Unary::Round)),
    Rule::new("Sign", 9, |n, b| unary(n, b, Unary::Sign)),
    Rule::new("Sin", 7, |n, b| unary(n, b, Unary::Sin)),
    Rule::new("Sinh", 9, |n, b| unary(n, b, Unary::Sinh)),
    Rule::new("Sqrt", 1, |n, b| unary(n, b, Unary::Sqrt)),
    Rule::new("Sub", 1, |n, b| binary(n, b, Binary::Sub)),
    Rule::new("Sum", 1, |n, b| Ok(vec![over_all(n, b, Binary::Add)?])),
    Rule::new("Tan", 7, |n, b| unary(n, b, Unary::Tan)),
    Rule::new("Where", 9, |n, b| Ok(vec![b.select(n.input(0)?, n.input(1)?, n.input(2)?)?])),
    Rule::new("Xor", 1, |n, b| binary(n, b, Binary::Xor)),
];

pub(super) fn unary(n: &Node<'_>, b: &mut Builder, function: Unary) -> Result<Outputs> {
    Ok(vec![b.unary(function, n.input(0)?)?])
}

fn binary(n: &Node<'_>, b: &mut Builder, function: Binary) -> Result<Outputs> {
    let [left, right] = operands(n, b)?;
    Ok(vec![b.binary(function, left, right)?])
}

fn mirrored(n: &Node<'_>, b: &mut Builder, function: Binary) -> Result<Outputs> {
    let [left, right] = operands(n, b)?;
    Ok(vec![b.binary(function, right, left)?])
}

/// Before opset 7, an attribute may tell where the second operand's axes line up with the first one's.
fn operands(n: &Node<'_>, b: &mut Builder) -> Result<[ValueId; 2]> {
    let [left, mut right] = n.inputs()?;
    if n.opset() < 7
        && let (true, Some(axis)) = (n.attr_or("broadcast", false)?, n.attr("axis")?)
    {
        right = along_axis(b, right, left, layers::axis(axis, b.rank(left))?)?;
    }
    Ok([left, right])
}

fn over_all(n: &Node<'_>, b: &mut Builder, function: Binary) -> Result<ValueId> {
    n.inputs_from(1)?.into_iter().try_fold(n.input(0)?, |total, next| b.binary(function, total, next))
}

fn mean(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    let sum = over_all(n, b, Binary::Add)?;
    Ok(vec![b.with_scalar(Binary::Div, sum, n.input_count() as f64)?])
}

fn bit_shift(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    n.required::<String>("direction")?;
    binary(n, b, n.choice("direction", &[("LEFT", Binary::ShiftLeft), ("RIGHT", Binary::ShiftRight)])?)
}

fn is_inf(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    // Some 8-bit floats have no infinity to compare with.
    let x = b.cast(n.input(0)?, b.dtype(n.input(0)?).computing_type())?;
    let (x, sought) = match (n.attr_or("detect_negative", true)?, n.attr_or("detect_positive", true)?) {
        (true, true) => (b.unary(Unary::Abs, x)?, f64::INFINITY),
        (true, false) => (x, f64::NEG_INFINITY),
        (false, true) => (x, f64::INFINITY),
        (false, false) => (x, f64::NAN),
    };
    Ok(vec![b.with_scalar(Binary::Equal, x, sought)?])
}

/// `exp(x) - 1` as `tanh(x / 2) * (exp(x) + 1)`, which does not cancel near zero.
pub(super) fn exp_minus_one(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    widened(b, x, |b, x| {
        let (half, exponential) = (b.with_scalar(Binary::Mul, x, 0.5)?, b.unary(Unary::Exp, x)?);
        let (ratio, sum) = (b.unary(Unary::Tanh, half)?, b.with_scalar(Binary::Add, exponential, 1.0)?);
        b.mul(ratio, sum)
    })
}
