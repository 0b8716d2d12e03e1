//! Recognizes the products and convolutions whose operands are quantized.

use super::stored::{RealBytes, grid_of, is_byte};
use crate::ir::ops::{
    Epilogue, FusedStep, MatMul, Product, ProductForm, Quantize, SubtractZeroPoint, Transpose, WeightFormat,
};
use crate::ir::{Node, ValueId};
use crate::opt::{Rewriter, Rule};
use crate::plan::nominal;
use crate::tensor::{DType, Dim};

pub(super) const RULES: &[Rule] = &[of_centered_bytes, of_dequantized_bytes, of_two_activations, skip_round_trip];

/// This many products of centered bytes cannot overflow 32 bits.
const SAFE_DEPTH: usize = i32::MAX as usize / (255 * 255);

/// With fewer multiplications in each matrix of a stack, packing it costs more than integers save.
const LEAST_VARYING_PRODUCT: usize = 1 << 17;

/// The form of a plain product, and the axis of its weights that output channels run along.
fn form_of(g: &Rewriter, node: &Node) -> Option<(ProductForm, usize)> {
    let form = Product::of(&*node.op).filter(|_| node.op::<Product>().is_none())?.form;
    let axis = form.channel_axis(g.rank(node.inputs[1]))?;
    form.window().is_none_or(|(window, _)| window.rank() <= 3).then_some((form, axis))
}

/// A single value or a list, as a list with an entry for each of the node's output channels.
fn per_channel(g: &mut Rewriter, node: &Node, values: ValueId) -> Option<ValueId> {
    let (channels, len) = (g.dims(node.output()).last()?.clone(), g.tensor_type(values).ok()?.count());
    let list = g.reshape(values, &[len]).ok()?;
    g.broadcast(list, &[channels]).ok()
}

/// `operands` are the data, the weights and their zero points. A `scale` makes the result real.
fn build(
    g: &mut Rewriter,
    node: &Node,
    form: ProductForm,
    operands: [ValueId; 4],
    scale: Option<ValueId>,
) -> Option<ValueId> {
    let ([x, x_zero_point, weights, zero_points], zero) = (operands, g.scalar(DType::I32, 0.0).ok()?);
    let mut inputs = vec![x, weights, g.reshape(x_zero_point, &[]).ok()?];
    for values in [zero_points, zero].into_iter().chain(scale) {
        inputs.push(per_channel(g, node, values)?);
    }
    let steps = if scale.is_some() { vec![FusedStep::ToFloat, FusedStep::Scale] } else { Vec::new() };
    g.apply(Product::new(form, WeightFormat::Int8, Epilogue(steps)), &inputs).ok()
}

/// The bytes and the zero point behind an int32 operand, and the axes along which that zero point varies.
fn centered(g: &mut Rewriter, value: ValueId) -> Option<(ValueId, ValueId, Vec<usize>)> {
    // A convolution's importer puts the channels last afterwards.
    let transposed = g.made_by::<Transpose>(value).map(|(op, inputs)| (op.clone(), inputs[0]));
    let source = transposed.as_ref().map_or(value, |&(_, source)| source);
    let (_, &[bytes, zero_point]) = g.made_by::<SubtractZeroPoint>(source)? else { return None };
    let (dims, skipped) = (g.dims(zero_point), g.rank(bytes) - g.rank(zero_point));
    let axes: Vec<usize> = (0..dims.len()).filter(|&axis| !dims[axis].is_one()).map(|axis| axis + skipped).collect();
    match transposed {
        _ if !is_byte(g.dtype(bytes)) => None,
        Some((transpose, _)) if axes.is_empty() => Some((g.apply(transpose, &[bytes]).ok()?, zero_point, axes)),
        Some(_) => None,
        None => Some((bytes, zero_point, axes)),
    }
}

/// The QLinear and Integer operators, and dynamic quantization.
fn of_centered_bytes(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
    let (form, channel_axis) = form_of(g, node)?;
    let (x, x_zero_point, _) = centered(g, node.inputs[0]).filter(|(.., axes)| axes.is_empty())?;
    let (weights, zero_points, _) =
        centered(g, node.inputs[1]).filter(|(.., axes)| axes.iter().all(|&axis| axis == channel_axis))?;
    build(g, node, form, [x, x_zero_point, weights, zero_points], None)
}

/// QDQ graphs, and Caffe2's operators.
fn of_dequantized_bytes(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
    on_bytes(g, node, false)
}

/// A large product of two activations takes integers if its result is quantized. Otherwise attention may take it in floats.
fn of_two_activations(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
    let (quantize, sums) = (node.op::<Quantize>()?, node.inputs[0]);
    let product = g.producer(sums).filter(|product| product.op::<MatMul>().is_some() && g.has_one_use(sums))?.clone();
    let (left, result) = (g.dims(product.inputs[0]), g.dims(sums));
    let multiplications = result.iter().rev().take(2).chain(left.last()).map(nominal).fold(1, usize::saturating_mul);
    (multiplications >= LEAST_VARYING_PRODUCT).then_some(())?;
    g.set_origin(product.origin.clone());
    let sums = on_bytes(g, &product, true);
    g.set_origin(node.origin.clone());
    g.apply(*quantize, &[&[sums?], &node.inputs[1..]].concat()).ok()
}

fn on_bytes(g: &mut Rewriter, node: &Node, may_vary: bool) -> Option<ValueId> {
    let (form, channel_axis) = form_of(g, node)?;
    let weights =
        RealBytes::behind(g, node.inputs[1]).filter(|weights| weights.axis.is_none_or(|axis| axis == channel_axis))?;
    let dims = Some(g.dims(weights.bytes)).filter(|_| may_vary || g.as_constant(weights.bytes).is_some())?;
    let depth = match form {
        ProductForm::MatMul(MatMul { transpose_b }) => dims[dims.len() - 2 + usize::from(transpose_b)].as_usize(),
        _ => dims[1..].iter().product::<Dim>().as_usize(),
    }?;
    // The float product that the model asks for does not wrap around.
    let x = RealBytes::behind(g, node.inputs[0]).filter(|x| x.axis.is_none() && depth <= SAFE_DEPTH)?;
    let scale = g.mul(x.scale, weights.scale).ok()?;
    build(g, node, form, [x.bytes, x.zero_point, weights.bytes, weights.zero_point], Some(scale))
}

/// Quantizing to the grid that the values came from gives their bytes back.
fn skip_round_trip(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
    let grid = node.op::<Quantize>().and_then(|_| grid_of(g, node.inputs[1], node.inputs[2]))?;
    let stored = RealBytes::behind(g, node.inputs[0])?;
    (grid_of(g, stored.scale, stored.zero_point)? == grid).then_some(stored.bytes)
}
