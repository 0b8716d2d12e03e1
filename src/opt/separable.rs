//! Fuses the blocks of mobile networks: a depthwise convolution with the pointwise ones before and after it, and the
//! gates of squeeze-and-excite with the pointwise convolution that follows.

use super::pattern::{either_order, is_nonempty_weight};
use super::{Rewriter, Rule};
use crate::ir::ops::{Binary, Conv, GatedConv, SeparableConv, Window};
use crate::ir::{Graph, Node, ValueId};
use crate::tensor::Dim;

pub(super) const RULES: &[Rule] = &[absorb_expansion, absorb_projection, absorb_gates];

fn has_constant_parameters(g: &Graph, conv: &Conv, inputs: &[ValueId]) -> bool {
    [1].into_iter().chain(conv.epilogue.bias_input()).all(|input| is_nonempty_weight(g, inputs[input]))
}

fn is_pointwise(g: &Graph, conv: &Conv, inputs: &[ValueId]) -> bool {
    conv.groups == 1 && conv.window == Window::plain(&[1, 1]) && has_constant_parameters(g, conv, inputs)
}

fn is_depthwise(g: &Graph, conv: &Conv, inputs: &[ValueId]) -> bool {
    let weights = g.dims(inputs[1]);
    let one_filter_each = conv.groups > 1 && weights[0].as_usize() == Some(conv.groups) && weights[1].is_one();
    one_filter_each && conv.window.rank() == 2 && !conv.epilogue.residual && has_constant_parameters(g, conv, inputs)
}

fn absorb_expansion(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
    let depthwise = node.op::<Conv>().filter(|conv| is_depthwise(g, conv, &node.inputs))?.clone();
    let (expand, inputs) = g.solely_made_by::<Conv>(node.inputs[0])?;
    if !is_pointwise(g, &expand, &inputs) || expand.epilogue.residual {
        return None;
    }
    g.apply(SeparableConv { expand: Some(expand), depthwise, project: None }, &[&inputs, &node.inputs[1..]].concat())
        .ok()
}

fn absorb_projection(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
    let project = Some(node.op::<Conv>().filter(|conv| is_pointwise(g, conv, &node.inputs))?.clone());
    let alone = || {
        let (depthwise, inputs) = g.solely_made_by::<Conv>(node.inputs[0])?;
        is_depthwise(g, &depthwise, &inputs)
            .then_some((SeparableConv { expand: None, depthwise, project: None }, inputs))
    };
    let expanded = g.solely_made_by::<SeparableConv>(node.inputs[0]).filter(|(block, _)| block.project.is_none());
    let (block, inputs) = expanded.or_else(alone)?;
    g.apply(SeparableConv { project, ..block }, &[&inputs, &node.inputs[1..]].concat()).ok()
}

fn absorb_gates(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
    let epilogue = node.op::<Conv>().filter(|conv| is_pointwise(g, conv, &node.inputs))?.epilogue;
    g.solely_made_by::<Binary>(node.inputs[0])?;
    let dims = g.dims(node.inputs[0]);
    let per_channel = [dims[0].clone(), Dim::ONE, Dim::ONE, dims[3].clone()];
    let mut orders = either_order(g, node.inputs[0], Binary::Mul);
    let (x, gates) =
        orders.find(|&(x, gates)| g.dims(x) == dims && g.dims(gates) == per_channel && g.dtype(x).is_float())?;
    g.apply(GatedConv { epilogue }, &[&[x], &node.inputs[1..], &[gates]].concat()).ok()
}
