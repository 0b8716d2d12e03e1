//! The `CPU` device: the optimized graph on vectorized, threaded kernels.
//!
//! A node runs on the first kernel in [`bind`] that accepts it. Without one, a composite is decomposed and any other
//! operator falls back on its reference evaluation, so every graph runs.

mod bind;
pub mod kernel;
mod program;
mod run;
mod workspace;

use program::Program;

use super::{Backend, Executable};
use crate::error::Result;
use crate::ir::{Graph, Node};
use crate::opt;

/// The `CPU` device.
pub struct Cpu {
    /// Whether products with weights may round their operands to 16 bits.
    pub rounds_products: bool,
}

impl Backend for Cpu {
    fn compile(&self, graph: Graph) -> Result<Box<dyn Executable>> {
        let has_kernel = |graph: &Graph, node: &Node| bind::find(graph, node).is_some();
        let mut graph = opt::for_device(opt::match_quantized_products(graph)?, &has_kernel)?;
        if self.rounds_products {
            graph = opt::lower(opt::allow_rounded_products(&graph)?, &has_kernel)?;
        }
        Ok(Box::new(Program::compile(graph, &kernel::Packings::default())?))
    }
}
