//! Replaces the composites that a backend has no kernel for.

use super::rewriter::rebuild;
use crate::error::Result;
use crate::ir::{Graph, Node, Placement};

/// Decomposes composites, and those that they decompose into, until `keeps` accepts all that remain.
pub fn lower(mut graph: Graph, keeps: &dyn Fn(&Graph, &Node) -> bool) -> Result<Graph> {
    let must_go = |graph: &Graph, node: &Node| node.op.placement() == Placement::Composite && !keeps(graph, node);
    while graph.any_node(&must_go) {
        graph = rebuild(&graph, &mut |b, op, inputs| {
            let outputs = b.add_node(op.clone(), inputs)?;
            let node = outputs.first().and_then(|&output| b.producer(output));
            if node.is_some_and(|node| must_go(b, node)) { op.decompose(b, inputs) } else { Ok(outputs) }
        })?;
    }
    Ok(graph)
}
