//! The per-node options that the CPU backend honours.

use crate::check;
use crate::error::Result;
use crate::ir::{Graph, Node};
use crate::kernels::conv::Pin;

const ALGORITHM: &str = "CPU_algorithm";

/// Refuses options that are meant for the CPU and that it does not know.
pub(super) fn check(graph: &Graph) -> Result<()> {
    for (node, options) in graph.node_options() {
        for (key, value) in options.iter().filter(|(key, _)| key.starts_with("CPU_")) {
            check!(key == ALGORITHM, InvalidOption, "node {node:?}: expected the option {ALGORITHM}, found {key:?}")?;
            check!(
                parse(value).is_some(),
                InvalidOption,
                "node {node:?}: expected direct or winograd, found {value:?}"
            )?;
        }
    }
    Ok(())
}

/// The algorithm that a convolution is pinned to.
pub(super) fn algorithm(graph: &Graph, node: &Node) -> Option<Pin> {
    parse(graph.options_of(node)?.get(ALGORITHM)?)
}

fn parse(value: &str) -> Option<Pin> {
    let known = [("direct", Pin::Direct), ("winograd", Pin::Winograd)];
    known.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(value.trim())).map(|(_, pin)| pin)
}
