//! Operators that work element by element.

use super::{Node, Rule, flat, shaped_like};
use crate::error::Result;
use crate::ir::ops::{Binary, Unary};
use crate::ir::{Builder, ValueId};
use crate::loader::caffe2::declared::element_type;
use crate::loader::caffe2::proto::tensor_proto::DataType;
use crate::loader::layers::along_axis;
use crate::tensor::{DType, Dim};
use crate::{check, error};

pub(super) const RULES: &[Rule] = &[
    Rule::new("Abs", |n, b| unary(n, b, Unary::Abs)),
    Rule::new("Ceil", |n, b| unary(n, b, Unary::Ceil)),
    Rule::new("Cos", |n, b| unary(n, b, Unary::Cos)),
    Rule::new("Erf", |n, b| unary(n, b, Unary::Erf)),
    Rule::new("Exp", |n, b| unary(n, b, Unary::Exp)),
    Rule::new("Floor", |n, b| unary(n, b, Unary::Floor)),
    Rule::new("Log", |n, b| unary(n, b, Unary::Log)),
    Rule::new("Log1p", |n, b| unary(n, b, Unary::Log1p)),
    Rule::new("Neg", |n, b| unary(n, b, Unary::Neg)),
    Rule::new("Negative", |n, b| unary(n, b, Unary::Neg)),
    Rule::new("Not", |n, b| unary(n, b, Unary::Not)),
    Rule::new("Reciprocal", |n, b| unary(n, b, Unary::Reciprocal)),
    Rule::new("Relu", |n, b| unary(n, b, Unary::Relu)),
    Rule::new("Sigmoid", |n, b| unary(n, b, Unary::Sigmoid)),
    Rule::new("Sign", |n, b| unary(n, b, Unary::Sign)),
    Rule::new("Sin", |n, b| unary(n, b, Unary::Sin)),
    Rule::new("Softplus", |n, b| unary(n, b, Unary::Softplus)),
    Rule::new("Sqrt", |n, b| unary(n, b, Unary::Sqrt)),
    Rule::new("Swish", |n, b| unary(n, b, Unary::Silu)),
    Rule::new("Tanh", |n, b| unary(n, b, Unary::Tanh)),
    Rule::new("Elu", |n, b| unary(n, b, Unary::Elu { alpha: n.float_or("alpha", 1.0)? as f32 })),
    Rule::new("LeakyRelu", |n, b| unary(n, b, Unary::LeakyRelu { alpha: n.float_or("alpha", 0.01)? as f32 })),
    Rule::new("Gelu", |n, b| unary(n, b, if n.flag("fast_gelu")? { Unary::GeluTanh } else { Unary::Gelu })),
    Rule::new("Clip", |n, b| clip(b, n.input(0)?, n.float_or("min", f32::MIN)?, n.float_or("max", f32::MAX)?)),
    Rule::new("Sqr", |n, b| b.mul(n.input(0)?, n.input(0)?)),
    Rule::new("Scale", |n, b| b.with_scalar(Binary::Mul, n.input(0)?, n.float_or("scale", 1.0)?)),
    Rule::new("Logit", logit),
    Rule::new("Mod", modulo).with_integers(&[(0, DType::I64)]),
    Rule::new("PRelu", prelu),
    Rule::new("ReplaceNaN", replace_nan),
    Rule::new("Cast", cast),
    Rule::new("FloatToHalf", float_to_half),
    Rule::new("HalfToFloat", |n, b| b.cast(n.input(0)?, DType::F32)),
    Rule::new("Add", |n, b| binary(n, b, Binary::Add)),
    Rule::new("Sub", |n, b| binary(n, b, Binary::Sub)),
    Rule::new("Mul", |n, b| binary(n, b, Binary::Mul)),
    Rule::new("Div", |n, b| binary(n, b, Binary::Div)),
    Rule::new("Pow", power),
    Rule::new("And", |n, b| binary(n, b, Binary::And)),
    Rule::new("Or", |n, b| binary(n, b, Binary::Or)),
    Rule::new("Xor", |n, b| binary(n, b, Binary::Xor)),
    Rule::new("EQ", |n, b| binary(n, b, Binary::Equal)),
    Rule::new("NE", |n, b| binary(n, b, Binary::Equal).and_then(|equal| b.unary(Unary::Not, equal))),
    Rule::new("LT", |n, b| binary(n, b, Binary::Less)),
    Rule::new("Less", |n, b| binary(n, b, Binary::Less)),
    Rule::new("LE", |n, b| binary(n, b, Binary::LessOrEqual)),
    Rule::new("GT", |n, b| operands(n, b).and_then(|(x, y)| b.binary(Binary::Less, y, x))),
    Rule::new("GE", |n, b| operands(n, b).and_then(|(x, y)| b.binary(Binary::LessOrEqual, y, x))),
    Rule::new("Sum", |n, b| combine(b, Binary::Add, &n.all_inputs()?)),
    Rule::new("Max", |n, b| combine(b, Binary::Max, &n.all_inputs()?)),
    Rule::new("Min", |n, b| combine(b, Binary::Min, &n.all_inputs()?)),
    Rule::new("Mean", mean),
];

fn unary(n: &Node<'_>, b: &mut Builder, function: Unary) -> Result<ValueId> {
    b.unary(function, n.input(0)?)
}

fn clip(b: &mut Builder, x: ValueId, min: f64, max: f64) -> Result<ValueId> {
    b.unary(Unary::Clip { min: min as f32, max: max as f32 }, x)
}

fn logit(n: &Node<'_>, b: &mut Builder) -> Result<ValueId> {
    let margin = n.float_or("eps", 1e-6)?;
    let p = clip(b, n.input(0)?, margin, 1.0 - margin)?;
    let one = b.scalar_like(p, 1.0)?;
    let complement = b.sub(one, p)?;
    let odds = b.div(p, complement)?;
    b.unary(Unary::Log, odds)
}

fn modulo(n: &Node<'_>, b: &mut Builder) -> Result<ValueId> {
    let (x, divisor) = (n.input(0)?, n.required_int("divisor")?);
    check!(divisor != 0, InvalidModel, "expected a divisor other than 0")?;
    let dtype = b.infer(&[x], |cx| Ok(cx.integer(0)?.dtype))?;
    // The divisor has 64 bits whatever the data has.
    let wide = b.cast(x, DType::I64)?;
    let divisor = b.constant(crate::tensor::Tensor::from_slice(&[], &[divisor])?);
    let remainder = b.binary(if n.flag("sign_follow_divisor")? { Binary::Mod } else { Binary::Rem }, wide, divisor)?;
    b.cast(remainder, dtype)
}

fn prelu(n: &Node<'_>, b: &mut Builder) -> Result<ValueId> {
    let [x, slopes] = n.inputs()?;
    let slopes = flat(b, slopes)?;
    let slopes = if b.dims(slopes)[0].is_one() {
        b.reshape(slopes, &[])?
    } else {
        along_axis(b, slopes, x, n.channel_axis(b, x)?)?
    };
    let (is_negative, scaled) = (b.with_scalar(Binary::Less, x, 0.0)?, b.mul(x, slopes)?);
    b.select(is_negative, scaled, x)
}

fn replace_nan(n: &Node<'_>, b: &mut Builder) -> Result<ValueId> {
    let x = n.input(0)?;
    let (is_nan, value) = (b.unary(Unary::IsNan, x)?, b.scalar_like(x, n.float_or("value", 0.0)?)?);
    b.select(is_nan, value, x)
}

fn cast(n: &Node<'_>, b: &mut Builder) -> Result<ValueId> {
    let code = match n.text("to") {
        Ok(Some(name)) => DataType::from_str_name(&name.to_ascii_uppercase())
            .ok_or_else(|| error!(InvalidModel, "{name:?} is not a Caffe2 data type"))?,
        _ => return b.cast(n.input(0)?, element_type(n.int_or("to", DataType::Float as i64)?)?),
    };
    b.cast(n.input(0)?, element_type(code as i64)?)
}

fn float_to_half(n: &Node<'_>, b: &mut Builder) -> Result<ValueId> {
    let (x, largest) = (n.input(0)?, half::f16::MAX.to_f64());
    let x = if n.flag("clip")? { clip(b, x, -largest, largest)? } else { x };
    b.cast(x, DType::F16)
}

/// The two inputs, ready for NumPy's broadcasting. With the argument `broadcast`, the second one instead lines up
/// with the first from `axis` on, and the result has the first one's shape.
fn operands(n: &Node<'_>, b: &mut Builder) -> Result<(ValueId, ValueId)> {
    let [x, y] = n.inputs()?;
    if !n.flag("broadcast")? {
        return Ok((x, y));
    }
    if b.dims(y).iter().all(Dim::is_one) {
        return Ok((x, b.reshape(y, &[])?));
    }
    let axis = match (n.int_or("axis", -1)?, n.text("axis_str")?) {
        (-1, None | Some("")) => b.rank(x).checked_sub(b.rank(y)),
        (-1, Some(letter)) => n.text("order")?.unwrap_or("NCHW").find(letter),
        (axis, _) => usize::try_from(axis).ok(),
    };
    let axis = axis.filter(|&axis| axis <= b.rank(x));
    let axis = axis.ok_or_else(|| error!(InvalidModel, "cannot line {} up with {}", b.ty(y), b.ty(x)))?;
    let y = along_axis(b, y, x, axis)?;
    // Stretching to the first input's own sizes keeps the result's sizes simple.
    let varies = |(own, size): (&Dim, &Dim)| if own.as_fixed().is_some() { own.clone() } else { size.clone() };
    let dims: Vec<Dim> = b.dims(y).iter().zip(&b.dims(x)[axis..]).map(varies).collect();
    Ok((x, b.broadcast(y, &dims)?))
}

fn binary(n: &Node<'_>, b: &mut Builder, function: Binary) -> Result<ValueId> {
    let (x, y) = operands(n, b)?;
    b.binary(function, x, y)
}

fn power(n: &Node<'_>, b: &mut Builder) -> Result<ValueId> {
    match n.float("exponent")? {
        Some(exponent) => b.with_scalar(Binary::Pow, n.input(0)?, exponent.into()),
        None => binary(n, b, Binary::Pow),
    }
}

/// Folds one or more tensors of one shape.
pub(super) fn combine(b: &mut Builder, function: Binary, operands: &[ValueId]) -> Result<ValueId> {
    operands[1..].iter().try_fold(operands[0], |total, &next| {
        let next = shaped_like(b, next, total)?;
        b.binary(function, total, next)
    })
}

fn mean(n: &Node<'_>, b: &mut Builder) -> Result<ValueId> {
    let sum = combine(b, Binary::Add, &n.all_inputs()?)?;
    b.with_scalar(Binary::Div, sum, n.input_count() as f64)
}
