//! The fusions that ONNX Runtime's optimizers write into models, taken apart again for our own optimizer.

use super::gated::swish;
use super::linear::{self, convolve};
use super::{Node, Outputs, Rule};
use crate::error::Result;
use crate::ir::ops::{Binary, LayerNorm, Reduction, Unary};
use crate::ir::{Builder, ValueId};
use crate::loader::layers;
use crate::tensor::DType;
use crate::{check, error};

pub(super) const MICROSOFT: &[Rule] = &[
    Rule::new("Gelu", 1, |n, b| Ok(vec![b.unary(Unary::Gelu, n.input(0)?)?])),
    Rule::new("BiasGelu", 1, |n, b| biased(n, b, Unary::Gelu)),
    Rule::new("FastGelu", 1, |n, b| biased(n, b, Unary::GeluTanh)),
    Rule::new("QuickGelu", 1, |n, b| Ok(vec![swish(b, n.input(0)?, n.attr_or("alpha", 1.702)?)?])),
    Rule::new("SkipLayerNormalization", 1, |n, b| skip_norm(n, b, true)),
    Rule::new("SkipSimplifiedLayerNormalization", 1, |n, b| skip_norm(n, b, false)),
    Rule::new("EmbedLayerNormalization", 1, embed_norm),
    Rule::new("FusedMatMul", 1, matmul),
    Rule::new("FusedGemm", 1, gemm),
    Rule::new("FusedConv", 1, conv),
];

const DEFAULT_EPSILON: f32 = 1e-12;

fn plus(b: &mut Builder, x: ValueId, addend: Option<ValueId>) -> Result<ValueId> {
    addend.map_or(Ok(x), |addend| b.add(x, addend))
}

fn biased(n: &Node<'_>, b: &mut Builder, function: Unary) -> Result<Outputs> {
    let sum = plus(b, n.input(0)?, n.optional(1))?;
    Ok(vec![b.unary(function, sum)?])
}

fn normalized(
    n: &Node<'_>,
    b: &mut Builder,
    x: ValueId,
    centered: bool,
    scale: ValueId,
    bias: Option<ValueId>,
) -> Result<ValueId> {
    let norm = LayerNorm { epsilon: n.attr_or("epsilon", DEFAULT_EPSILON)?, centered };
    let y = b.normalize(x, b.rank(x).saturating_sub(1), norm)?;
    let y = b.mul(y, scale)?;
    plus(b, y, bias)
}

fn skip_norm(n: &Node<'_>, b: &mut Builder, centered: bool) -> Result<Outputs> {
    check!(
        !n.wants(1) && !n.wants(2),
        UnsupportedAttribute,
        "the outputs \"mean\" and \"inv_std_var\" are not supported"
    )?;
    let [x, skip, scale] = n.inputs()?;
    let (shift, bias) = if centered { (n.optional(3), n.optional(4)) } else { (None, n.optional(3)) };
    let x = plus(b, x, bias)?;
    let sum = b.add(x, skip)?;
    let y = normalized(n, b, sum, centered, scale, shift)?;
    Ok(vec![y, y, y, sum])
}

fn embed_norm(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    n.ignore("mask_index_type");
    let tokens = n.input(0)?;
    let [batch, length] = &b.dims(tokens).to_vec()[..] else {
        return Err(error!(InvalidModel, "expected tokens [batch, length], found {}", b.ty(tokens)));
    };
    let words = b.gather(n.input(2)?, tokens, 0)?;
    let places = match n.optional(8) {
        Some(positions) => b.gather(n.input(3)?, positions, 0)?,
        None => b.narrow(n.input(3)?, 0, 0, length)?,
    };
    let segments = n.optional(1).map(|segments| b.gather(n.input(4)?, segments, 0)).transpose()?;
    let sum = b.add(words, places)?;
    let sum = plus(b, sum, segments)?;
    let lengths = match n.optional(7) {
        Some(mask) => {
            let counts = b.reduce(Reduction::Sum, mask, &[1])?;
            b.squeeze(counts, &[1])?
        }
        None => b.full(DType::I32, std::slice::from_ref(batch), 0.0)?,
    };
    Ok(vec![normalized(n, b, sum, true, n.input(5)?, Some(n.input(6)?))?, lengths, sum])
}

fn matmul(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    let mut operands = n.inputs::<2>()?;
    for (operand, side) in operands.iter_mut().zip(["A", "B"]) {
        let (moves_batch, transposes) =
            (n.attr_or(&format!("transBatch{side}"), false)?, n.attr_or(&format!("trans{side}"), false)?);
        let Some(rows) = b.rank(*operand).checked_sub(2) else { continue };
        if moves_batch {
            *operand = b.move_axis(*operand, 0, rows)?;
        }
        if transposes {
            *operand = b.move_axis(*operand, rows, rows + 1)?;
        }
    }
    let (y, alpha) = (b.matmul(operands[0], operands[1])?, n.attr_or("alpha", 1.0)?);
    Ok(vec![if alpha == 1.0 { y } else { b.with_scalar(Binary::Mul, y, alpha)? }])
}

/// Applies the node's attribute `activation`, which has up to two parameters.
fn activated(n: &Node<'_>, b: &mut Builder, x: ValueId, [first, second]: [Option<f32>; 2]) -> Result<ValueId> {
    let functions = [
        ("", None),
        ("Relu", Some(Unary::Relu)),
        ("Tanh", Some(Unary::Tanh)),
        ("Sigmoid", Some(Unary::Sigmoid)),
        ("Softplus", Some(Unary::Softplus)),
        ("HardSwish", Some(Unary::HardSwish)),
        ("Elu", Some(Unary::Elu { alpha: first.unwrap_or(1.0) })),
        ("LeakyRelu", Some(Unary::LeakyRelu { alpha: first.unwrap_or(0.01) })),
        ("HardSigmoid", Some(Unary::HardSigmoid { alpha: first.unwrap_or(0.2), beta: second.unwrap_or(0.5) })),
        ("Clip", Some(Unary::Clip { min: first.unwrap_or(f32::MIN), max: second.unwrap_or(f32::MAX) })),
    ];
    n.choice("activation", &functions)?.map_or(Ok(x), |function| b.unary(function, x))
}

fn gemm(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    let y = layers::gemm(b, n.input(0)?, n.input(1)?, n.optional(2), linear::gemm_attributes(n)?)?;
    Ok(vec![activated(n, b, y, [n.attr("activation_alpha")?, n.attr("activation_beta")?])?])
}

fn conv(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    let sums = convolve(n, b, n.input(0)?, n.input(1)?)?;
    let y = linear::finish_convolution(b, sums, n.optional(2))?[0];
    let (y, parameters) = (plus(b, y, n.optional(3))?, n.attr_or::<&[f32]>("activation_params", &[])?);
    Ok(vec![activated(n, b, y, [0, 1].map(|index| parameters.get(index).copied()))?])
}
