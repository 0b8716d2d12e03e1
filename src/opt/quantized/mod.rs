//! Puts quantized models on integer arithmetic, for a backend with kernels for it.
//!
//! [`match_quantized_products`] runs before anything is lowered, while weights are still bytes. It leaves products
//! with float or int32 results. The main pipeline then settles the layout and names the activations, and
//! [`FINISH_RULES`] move what follows each product into it, up to the next `Quantize`.

mod finish;
mod products;
mod stored;

pub(super) use finish::RULES as FINISH_RULES;

use super::{Rewriter, rewrite};
use crate::error::Result;
use crate::ir::ops::{Dequantize, MatMul, RoundedMatMul, SubtractZeroPoint};
use crate::ir::{Graph, Node, ValueId};
use crate::tensor::DType;

pub fn match_quantized_products(graph: Graph) -> Result<Graph> {
    if !graph.any_node(&|_, node| node.op::<Dequantize>().is_some() || node.op::<SubtractZeroPoint>().is_some()) {
        return Ok(graph);
    }
    rewrite(&rewrite(&graph, stored::RULES)?, products::RULES)
}

/// Lets float32 products with constant weights round their operands to 16 bits. It comes after optimizing.
pub fn allow_rounded_products(graph: &Graph) -> Result<Graph> {
    fn allow(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
        let product = *node.op::<MatMul>()?;
        g.as_constant(node.inputs[1]).filter(|weights| weights.dtype() == DType::F32)?;
        g.apply(RoundedMatMul(product), &node.inputs).ok()
    }
    rewrite(graph, &[allow])
}
