//! Computes 16-bit floats in float32, for devices without half arithmetic.
//!
//! An operator gets float32 operands, and its result a cast that only restores the type. The next operator looks
//! through that cast, so it remains, and rounds, only where a result leaves the graph or enters a region, a sequence
//! or bits. The model's own casts to 16 bits round too.

use super::Rewriter;
use super::rewriter::{rebuild, rewrite};
use crate::error::Result;
use crate::ir::ops::{
    ArgMaxPool, ArgReduce, BoundedAttention, Cast, Concat, MatMul, NonZero, Product, Resize, ScatterElements,
    ScatterND, Select, TopK, Unique, WeightFormat,
};
use crate::ir::{Graph, Node, Operator, ValueId, any_of};
use crate::tensor::{DType, Dim};

/// Operators that move, pick or convert elements. Stored 16-bit floats can pass through them as they are.
fn passes_elements(op: &dyn Operator) -> bool {
    op.moved_inputs() > 0 || any_of!(op: Cast, Select, Resize, ScatterElements, ScatterND, NonZero, Unique)
}

/// The float32 result that `value` only restores the type of.
fn unrounded(g: &Graph, value: ValueId) -> Option<ValueId> {
    g.made_by::<Cast>(value).filter(|(cast, _)| cast.only_restores_type()).map(|(_, inputs)| inputs[0])
}

fn is_widened(g: &Rewriter, op: &dyn Operator, inputs: &[ValueId]) -> bool {
    let halves = || inputs.iter().copied().filter(|&input| g.dtype(input).is_half());
    if op.computes_on_floats() || any_of!(op: ArgReduce, ArgMaxPool, TopK) {
        return halves().next().is_some();
    }
    // A cache that grows is an output, and so is rounded anyway. Widening would convert all of it twice.
    let is_stored = |input: ValueId| unrounded(g, input).is_none() && !g.is_weight(input);
    let grows_cache = g.makes_output && op.downcast::<Concat>().is_some() && halves().any(is_stored);
    passes_elements(op) && !grows_cache && halves().any(|input| unrounded(g, input).is_some())
}

pub fn widen_half_floats(graph: Graph) -> Result<Graph> {
    widen_for(graph, &|_, _| false)
}

/// Leaves attention over a cache as it is where `has_kernel` allows, since each step would widen the whole cache.
pub(super) fn widen_for(graph: Graph, has_kernel: &dyn Fn(&Graph, &Node) -> bool) -> Result<Graph> {
    if !graph.any_node(&|graph, node| node.inputs.iter().any(|&input| graph.dtype(input).is_half())) {
        return Ok(graph);
    }
    rebuild(&graph, &mut |g, op, inputs| {
        if !is_widened(g, &*op, inputs) {
            return g.add_node(op, inputs);
        }
        if op.downcast::<BoundedAttention>().is_some() {
            let narrow = g.add_node(op.clone(), inputs)?;
            if g.producer(narrow[0]).is_some_and(|node| has_kernel(g, node)) {
                return Ok(narrow);
            }
        }
        let (declared, mut wide) = (g.infer(inputs, |cx| op.infer(cx))?, Vec::new());
        for &input in inputs {
            wide.push(match unrounded(g, input) {
                Some(source) => source,
                None if g.dtype(input).is_half() => g.cast(input, DType::F32)?,
                None => input,
            });
        }
        let is_idle = op.downcast::<Cast>().is_some_and(|cast| cast.to == DType::F32);
        let results = if is_idle { wide } else { g.add_node(op, &wide)? };
        results.into_iter().zip(declared).map(|(result, ty)| g.cast_back(result, ty.dtype())).collect()
    })
}

/// Whether a node multiplies by a large matrix of 16-bit weights.
pub fn has_half_weights(g: &Graph, node: &Node) -> bool {
    const LEAST_SIZE: usize = 64;
    let is_large = |size: &Dim| size.as_usize() >= Some(LEAST_SIZE);
    let weights = node.op::<MatMul>().map(|_| node.inputs[1]).filter(|&own| g.is_weight(own));
    weights.is_some_and(|own| g.dtype(own).is_half() && g.rank(own) == 2 && g.dims(own).iter().all(is_large))
}

/// Spares such weights the widening, for a backend whose kernels read them as they are.
pub fn keep_half_weights(graph: Graph) -> Result<Graph> {
    fn keep(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
        let product = Product::of(&*node.op).filter(|_| has_half_weights(g, node))?;
        let (dtype, x) = (g.dtype(node.output()), g.cast(node.inputs[0], DType::F32).ok()?);
        let y = g.apply(Product { format: WeightFormat::Half, ..product }, &[x, node.inputs[1]]).ok()?;
        g.cast_back(y, dtype).ok()
    }
    if graph.any_node(&has_half_weights) { rewrite(&graph, &[keep]) } else { Ok(graph) }
}

/// Stores in `half` the float32 weights of the products that `may_round`. It comes before optimizing, which would move
/// scales into the weights and so out of that type's range.
pub fn round_weights(graph: &Graph, half: DType, may_round: fn(&Graph, &Node) -> bool) -> Result<Graph> {
    rebuild(graph, &mut |g, op, inputs| {
        let has_wide_weights = |product: &Product| {
            product.format == WeightFormat::Plain && g.is_weight(inputs[1]) && g.dtype(inputs[1]) == DType::F32
        };
        let (product, outputs) = (Product::of(&*op).filter(has_wide_weights), g.add_node(op, inputs)?);
        let is_rounded =
            |_: &Product| g.producer(outputs[0]).is_some_and(|node| !g.is_pending(outputs[0]) && may_round(g, node));
        let Some(product) = product.filter(is_rounded) else { return Ok(outputs) };
        let mut inputs = inputs.to_vec();
        inputs[Product::WEIGHTS] = g.cast(inputs[Product::WEIGHTS], half)?;
        Ok(vec![g.apply(Product { format: WeightFormat::Half, ..product }, &inputs)?])
    })
}
