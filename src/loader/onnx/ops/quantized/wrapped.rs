//! ONNX Runtime's QLinear operators that are a float operator between a `Dequantize` and a `Quantize`.

use super::linear::{dequantize_with, quantize_with};
use crate::check;
use crate::error::Result;
use crate::ir::ops::{Binary, Granularity, PoolKind, Reduction, Unary};
use crate::ir::{Builder, ValueId};
use crate::loader::onnx::ops::pooling::pool_of;
use crate::loader::onnx::ops::{Node, Outputs};

/// The real values of input `first`, whose scale and zero point follow it.
fn operand(n: &Node<'_>, b: &mut Builder, first: usize) -> Result<ValueId> {
    dequantize_with(b, n.input(first)?, n.input(first + 1)?, n.optional(first + 2), Granularity::Tensor)
}

/// Quantizes to the type of input `like`, with the scale at `first` and the zero point after it.
fn result(n: &Node<'_>, b: &mut Builder, y: ValueId, first: usize, like: usize) -> Result<Outputs> {
    Ok(vec![quantize_with(b, y, n.input(first)?, n.optional(first + 1), b.dtype(n.input(like)?))?])
}

fn unary(n: &Node<'_>, b: &mut Builder, apply: &dyn Fn(&mut Builder, ValueId) -> Result<ValueId>) -> Result<Outputs> {
    let x = operand(n, b, 0)?;
    let y = apply(b, x)?;
    result(n, b, y, 3, 0)
}

fn binary(n: &Node<'_>, b: &mut Builder, function: Binary) -> Result<Outputs> {
    let (left, right) = (operand(n, b, 0)?, operand(n, b, 3)?);
    let y = b.binary(function, left, right)?;
    result(n, b, y, 6, 0)
}

pub(super) fn add(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    binary(n, b, Binary::Add)
}

pub(super) fn mul(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    binary(n, b, Binary::Mul)
}

pub(super) fn sigmoid(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    unary(n, b, &|b, x| b.unary(Unary::Sigmoid, x))
}

pub(super) fn leaky_relu(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    unary(n, b, &|b, x| b.unary(Unary::LeakyRelu { alpha: n.attr_or("alpha", 0.01)? }, x))
}

pub(super) fn softmax(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    unary(n, b, &|b, x| {
        let (axis, dims) = (n.axis(-1, b.rank(x))?, b.dims(x).to_vec());
        if n.required::<i64>("opset")? >= 13 {
            return b.softmax(x, axis);
        }
        let lines = crate::loader::layers::flatten(b, x, axis)?;
        let y = b.softmax(lines, 1)?;
        b.reshape(y, &dims)
    })
}

/// Calls `pool` with the data in both layouts: channels first, and channels last, which its result has too.
fn pooled(
    n: &Node<'_>,
    b: &mut Builder,
    pool: &dyn Fn(&mut Builder, ValueId, ValueId) -> Result<ValueId>,
) -> Result<Outputs> {
    let is_last = n.attr_or("channels_last", false)?;
    unary(n, b, &|b, x| {
        let (first, last) = if is_last { (b.channels_first(x)?, x) } else { (x, b.channels_last(x)?) };
        let y = pool(b, first, last)?;
        if is_last { Ok(y) } else { b.channels_first(y) }
    })
}

pub(super) fn average_pool(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    let kind = if n.attr_or("count_include_pad", false)? { PoolKind::AverageWithPads } else { PoolKind::Average };
    pooled(n, b, &|b, first, last| b.apply(pool_of(n, b, first, kind)?, &[last]))
}

pub(super) fn global_average_pool(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    pooled(n, b, &|b, _, last| b.reduce(Reduction::Mean, last, &(1..b.rank(last) - 1).collect::<Vec<_>>()))
}

pub(super) fn concat(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    let count = n.input_count();
    check!(count >= 5 && count % 3 == 2, InvalidModel, "expected 2 inputs and 3 for each part, found {count}")?;
    let parts = (2..count).step_by(3).map(|first| operand(n, b, first)).collect::<Result<Vec<_>>>()?;
    let y = b.concat(&parts, n.axis(0, b.rank(parts[0]))?)?;
    result(n, b, y, 0, 2)
}

pub(super) fn select(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    let (then, otherwise) = (operand(n, b, 1)?, operand(n, b, 4)?);
    let y = b.select(n.input(0)?, then, otherwise)?;
    result(n, b, y, 7, 1)
}
