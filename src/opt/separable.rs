//! Fuses pointwise convolutions with their neighbours: a depthwise convolution before or after one, and the gates or
//! the batch norm before one.

use super::pattern::{either_order, is_line, is_nonempty_weight, operand_of};
use super::{Rewriter, Rule};
use crate::ir::ops::{Binary, Product, ProductForm, Prologue, SeparableConv, Unary, WeightFormat};
use crate::ir::{Node, ValueId};
use crate::tensor::Dim;

pub(super) const RULES: &[Rule] = &[absorb_expansion, absorb_projection, absorb_gates, absorb_preactivation];

/// The convolution of an image with constant weights that has made `value`, and its inputs.
fn convolution(g: &Rewriter, value: ValueId) -> Option<(Product, Vec<ValueId>)> {
    let node = g.producer(value)?;
    let op = Product::of(&*node.op).filter(|op| op.format == WeightFormat::Plain && op.prologue.is_none())?;
    let fits = matches!(op.form, ProductForm::Conv(_)) && g.rank(value) == 4 && is_nonempty_weight(g, node.inputs[1]);
    fits.then(|| (op, node.inputs.clone()))
}

fn pointwise(g: &Rewriter, value: ValueId) -> Option<(Product, Vec<ValueId>)> {
    convolution(g, value).filter(|(op, _)| op.form.is_pointwise())
}

fn depthwise(g: &Rewriter, value: ValueId) -> Option<(Product, Vec<ValueId>)> {
    let (op, inputs) = convolution(g, value)?;
    let (weights, (_, groups)) = (g.dims(inputs[1]), op.form.window()?);
    (groups > 1 && weights[0].as_usize() == Some(groups) && weights[1].is_one()).then_some((op, inputs))
}

fn absorb_expansion(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
    let (depthwise, _) = depthwise(g, node.output()).filter(|_| g.has_one_use(node.inputs[0]))?;
    let (expand, inputs) = pointwise(g, node.inputs[0]).filter(|(op, _)| !op.epilogue.has_addend())?;
    let block = SeparableConv { expand: Some(expand), depthwise, project: None };
    g.apply(block, &[&inputs, &node.inputs[1..]].concat()).ok()
}

fn absorb_projection(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
    let (project, _) = pointwise(g, node.output()).filter(|_| g.has_one_use(node.inputs[0]))?;
    let alone = |(depthwise, inputs)| (SeparableConv { expand: None, depthwise, project: None }, inputs);
    let (block, inputs) =
        g.solely_made_by::<SeparableConv>(node.inputs[0]).or_else(|| depthwise(g, node.inputs[0]).map(alone))?;
    let is_open = block.project.is_none() && !block.depthwise.epilogue.has_addend();
    is_open.then(|| {
        g.apply(SeparableConv { project: Some(project), ..block }, &[&inputs, &node.inputs[1..]].concat()).ok()
    })?
}

fn absorb_gates(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
    let (product, _) = pointwise(g, node.output())?;
    g.solely_made_by::<Binary>(node.inputs[0])?;
    let dims = g.dims(node.inputs[0]);
    let per_channel = [dims[0].clone(), Dim::ONE, Dim::ONE, dims[3].clone()];
    let mut orders = either_order(g, node.inputs[0], Binary::Mul);
    let (x, gates) =
        orders.find(|&(x, gates)| g.dims(x) == dims && g.dims(gates) == per_channel && g.dtype(x).is_float())?;
    g.apply(
        Product { prologue: Some(Prologue::Gates), ..product },
        &[&[x, node.inputs[1], gates], &node.inputs[2..]].concat(),
    )
    .ok()
}

fn absorb_preactivation(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
    let (product, _) = pointwise(g, node.output()).filter(|_| g.has_one_use(node.inputs[0]))?;
    let dims = g.dims(node.inputs[0]).to_vec();
    let by_channel = |value, function| {
        let fits = |&(x, line): &(ValueId, ValueId)| {
            g.dims(x) == dims && is_line(g.dims(line), &dims[3]) && g.dims(line).last() == Some(&dims[3])
        };
        either_order(g, value, function).find(fits).filter(|_| g.has_one_use(value))
    };
    let (scaled, shifts) = by_channel(operand_of(g, node.inputs[0], Unary::Relu)?, Binary::Add)?;
    let (x, scales) = by_channel(scaled, Binary::Mul)?;
    let [scales, shifts] = [scales, shifts].map(|line| g.reshape(line, &dims[3..]).ok());
    let inputs = [&[x, node.inputs[1], scales?, shifts?], &node.inputs[2..]].concat();
    g.apply(Product { prologue: Some(Prologue::Preactivation), ..product }, &inputs).ok()
}
