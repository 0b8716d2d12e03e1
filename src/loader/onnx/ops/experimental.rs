//! Operators that the first releases of ONNX called experimental and later ones removed. Models of that time have them.

use super::{Node, Outputs, Rule};
use crate::error::Result;
use crate::ir::Builder;
use crate::ir::ops::{Binary, Unary};
use crate::loader::layers::along_axis;
use crate::tensor::{Dim, Tensor};
use crate::{check, error};

pub(super) const RULES: &[Rule] = &[
    Rule::new("Affine", 1, affine),
    Rule::new("Crop", 1, crop),
    Rule::new("DynamicSlice", 1, |n, b| super::movement::slice(n, b, 1)),
    Rule::new("ImageScaler", 1, image_scaler),
    Rule::new("ParametricSoftplus", 1, |n, b| stretched(n, b, Unary::Softplus)),
    Rule::new("Scale", 1, |n, b| Ok(vec![b.with_scalar(Binary::Mul, n.input(0)?, n.attr_or("scale", 1.0)?)?])),
    Rule::new("ScaledTanh", 1, |n, b| stretched(n, b, Unary::Tanh)),
];

fn affine(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    let scaled = b.with_scalar(Binary::Mul, n.input(0)?, n.attr_or("alpha", 1.0)?)?;
    Ok(vec![b.with_scalar(Binary::Add, scaled, n.attr_or("beta", 0.0)?)?])
}

/// `alpha * function(beta * x)`.
fn stretched(n: &Node<'_>, b: &mut Builder, function: Unary) -> Result<Outputs> {
    let x = b.with_scalar(Binary::Mul, n.input(0)?, n.required("beta")?)?;
    let y = b.unary(function, x)?;
    Ok(vec![b.with_scalar(Binary::Mul, y, n.required("alpha")?)?])
}

fn image_scaler(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    let y = b.with_scalar(Binary::Mul, n.input(0)?, n.attr_or("scale", 1.0)?)?;
    let bias: &[f32] = n.attr_or("bias", &[0.0][..])?;
    let bias = b.constant(Tensor::from_slice(&[bias.len()], bias)?);
    let bias = b.cast(bias, b.dtype(y)).and_then(|bias| along_axis(b, bias, y, 1))?;
    Ok(vec![b.add(y, bias)?])
}

fn crop(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    let (mut x, border, sizes) =
        (n.input(0)?, n.required::<Vec<usize>>("border")?, n.attr_or::<Vec<usize>>("scale", Vec::new())?);
    let [left, top, right, bottom] = border[..] else {
        return Err(error!(InvalidModel, "expected a border of four sides, found {border:?}"));
    };
    check!(b.rank(x) == 4, InvalidModel, "expected rank 4, found {}", b.ty(x))?;
    check!(matches!(sizes.len(), 0 | 2), InvalidModel, "expected a height and a width, found {sizes:?}")?;
    for (axis, before, after) in [(2, top, bottom), (3, left, right)] {
        let len = sizes.get(axis - 2).map_or(&b.dims(x)[axis] - before - after, |&size| Dim::from(size));
        x = b.narrow(x, axis, before, len)?;
    }
    Ok(vec![x])
}
