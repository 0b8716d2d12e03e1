//! How the generated kernels want a graph's values laid out, and which of them are stored in 16 bits.

use super::Target;
use crate::backend::gpu::device::ALIGNMENT;
use crate::ir::ops::{
    Attention, BoundedAttention, Chain, Concat, EmbeddingBag, FusedStep, LayerNorm, Placeholder, Pool, Product, Reduce,
    Rotate, Softmax, UpdateCache, view_through,
};
use crate::ir::{Graph, Node, NodeId, Source, ValueId, View, any_of};
use crate::plan::{Access, Kernels, Side, is_alias};
use crate::tensor::DType;

pub struct Layouts<'a> {
    graph: &'a Graph,
    is_decision: fn(&Node) -> bool,
    /// By value. Empty unless the options allow 16 bits.
    halves: Vec<Option<DType>>,
}

impl<'a> Layouts<'a> {
    /// A node that `is_decision` has no kernels, and brings the memory of its results with it.
    pub fn new(graph: &'a Graph, target: &Target, is_decision: fn(&Node) -> bool) -> Self {
        let halves = |half| rounded_values(graph).into_iter().map(|is_rounded| is_rounded.then_some(half)).collect();
        Self { graph, is_decision, halves: target.precision.half().map(halves).unwrap_or_default() }
    }
}

impl Kernels for Layouts<'_> {
    fn fills_memory(&self, node: NodeId) -> bool {
        let node = &self.graph.nodes()[node];
        !(self.is_decision)(node) && node.op::<Placeholder>().is_none()
    }

    fn access(&self, node: NodeId, side: Side) -> Access {
        let node = &self.graph.nodes()[node];
        match side {
            Side::Input(..Attention::MASK) if is_attention(node) => Access::Lines,
            Side::Input(0) if node.op::<Rotate>().is_some() => Access::Lines,
            Side::Input(1) if node.op::<UpdateCache>().is_some() => Access::Lines,
            Side::Output if node.op::<EmbeddingBag>().is_some() => {
                Access::Rows(self.graph.dims(node.output())[1].clone())
            }
            _ => Access::Dense,
        }
    }

    fn alignment(&self) -> usize {
        ALIGNMENT
    }

    fn stored_as(&self, value: ValueId) -> Option<DType> {
        *self.halves.get(value.index())?
    }
}

fn is_attention(node: &Node) -> bool {
    node.op::<Attention>().is_some() || node.op::<BoundedAttention>().is_some()
}

/// Whether a product may round its operands where the options allow that. One that is too shallow for the tensor cores
/// would gain nothing, and is often one of positions with frequencies, which 16 bits cannot hold.
pub fn may_round(graph: &Graph, node: &Node) -> bool {
    const LEAST_DEPTH: usize = 16;
    let Some(product) = Product::of(&*node.op) else { return false };
    let depth = match product.form.window() {
        Some((window, groups)) => graph.dims(node.inputs[0]).last().map(|all| all.floor_div(groups) * window.taps()),
        None => graph.dims(node.inputs[0]).last().cloned(),
    };
    depth.and_then(|depth| depth.as_usize()).is_none_or(|depth| depth >= LEAST_DEPTH)
}

/// How many of a node's first inputs the tensor cores may round.
fn rounded_operands(graph: &Graph, node: &Node) -> usize {
    // The optimizer moves factors of Q and K into the scale. Without a tiny one they may not fit in 16 bits.
    const LEAST_SCALE: f32 = 1.0 / 32.0;
    let scale = node.op::<Attention>().map(|op| op.scale).or(node.op::<BoundedAttention>().map(|op| op.scale));
    match scale {
        Some(scale) if (LEAST_SCALE..=1.0).contains(&scale.abs()) => Attention::MASK,
        _ => 2 * usize::from(may_round(graph, node)),
    }
}

/// The inputs that a node takes in 16 bits if another node has them rounded: a residual, or what it pools.
fn tolerant_inputs(node: &Node) -> Vec<usize> {
    let Some(product) = node.op::<Product>() else { return Vec::from_iter(node.op::<Pool>().map(|_| 0)) };
    let steps = product.epilogue.with_inputs(product.first_step_input());
    steps.filter_map(|(step, input)| input.filter(|_| step == FusedStep::Add)).collect()
}

/// Whether the node's kernels store their result as a float of any width.
fn converts(graph: &Graph, node: &Node) -> bool {
    let op = &*node.op;
    let is_chain = || Chain::of(&*node.op, node.inputs.len(), graph.dtype(node.output())).is_some();
    is_attention(node)
        || Product::of(&*node.op).is_some()
        || any_of!(op: Pool, Reduce, Softmax, LayerNorm, Rotate)
        || node.outputs.len() == 1 && is_chain()
}

/// Whether the node's inputs and its output must be stored alike.
fn only_moves(graph: &Graph, node: &Node) -> bool {
    let is_view = |&[input]: &[ValueId; 1]| view_through(&*node.op, View::dense(graph.dims(input))).is_some();
    is_alias(node) || node.op::<Concat>().is_some() || node.inputs.as_array().is_some_and(is_view)
}

/// By value: whether it is an intermediate float32 that a product or attention would round anyway, and whose other
/// readers tolerate that. The rest, such as masks, positions and the inputs of norms, may not fit in 16 bits.
fn rounded_values(graph: &Graph) -> Vec<bool> {
    // Values that only moves lie between form a group, which has one type in memory.
    let mut leaders = Vec::from_iter(0..graph.value_count());
    fn leader(leaders: &mut [usize], mut value: usize) -> usize {
        while leaders[value] != value {
            (leaders[value], value) = (leaders[leaders[value]], leaders[value]);
        }
        value
    }
    let is_fixed = |value| graph.dtype(value) != DType::F32 || !matches!(graph.source(value), Source::Node(_));
    let (mut wide, mut rounded) =
        (Vec::from_iter(graph.values().filter(|&value| is_fixed(value))), Vec::<ValueId>::new());
    wide.extend(graph.outputs());
    for node in graph.nodes() {
        if only_moves(graph, node) {
            for input in &node.inputs {
                let own = leader(&mut leaders, input.index());
                leaders[own] = leader(&mut leaders, node.output().index());
            }
            continue;
        }
        let (operands, tolerant) = (rounded_operands(graph, node), tolerant_inputs(node));
        rounded.extend(&node.inputs[..operands]);
        wide.extend((operands..node.inputs.len()).filter(|at| !tolerant.contains(at)).map(|at| node.inputs[at]));
        wide.extend(node.outputs.iter().filter(|_| !converts(graph, node)));
    }
    let mut is_rounded = vec![false; leaders.len()];
    for (values, flag) in [(rounded, true), (wide, false)] {
        values.into_iter().for_each(|value| is_rounded[leader(&mut leaders, value.index())] = flag);
    }
    (0..leaders.len()).map(|value| is_rounded[leader(&mut leaders, value)]).collect()
}
