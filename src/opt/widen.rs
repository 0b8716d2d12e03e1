//! Computes 16-bit floats in float32, for devices without half arithmetic.

use super::rewriter::rebuild;
use crate::error::Result;
use crate::ir::ops::{Attention, Binary, Cast, Conv, ConvTranspose, LayerNorm, MatMul, Pool, Reduce, Softmax, Unary};
use crate::ir::{Graph, Operator};
use crate::tensor::DType;

fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

/// Operators whose result has the type of their first input, or is boolean.
fn is_arithmetic(op: &dyn Operator) -> bool {
    macro_rules! any_of {
        ($($operator:ty),+) => { $(op.downcast::<$operator>().is_some())||+ };
    }
    any_of!(Unary, Binary, MatMul, Conv, ConvTranspose, Pool, Reduce, Softmax, LayerNorm, Attention)
}

/// Wraps arithmetic in casts. Results pass from one such operator to the next unrounded; the model's own casts stay.
pub fn widen_half_floats(graph: Graph) -> Result<Graph> {
    if !graph.any_node(&|graph, node| node.inputs.iter().any(|&input| is_half(graph.dtype(input)))) {
        return Ok(graph);
    }
    rebuild(&graph, &mut |g, op, inputs| {
        let Some(half) = inputs.first().map(|&x| g.dtype(x)).filter(|&dtype| is_half(dtype) && is_arithmetic(&*op))
        else {
            return g.add_node(op, inputs);
        };
        let mut wide = Vec::new();
        for &input in inputs {
            wide.push(match g.made_by::<Cast>(input) {
                Some((_, source)) if g.marked.contains(&input) => source[0],
                _ if is_half(g.dtype(input)) => g.cast(input, DType::F32)?,
                _ => input,
            });
        }
        let result = g.add_node(op, &wide)?[0];
        let result = if g.dtype(result) == DType::F32 { g.cast(result, half)? } else { result };
        g.marked.insert(result);
        Ok(vec![result])
    })
}
