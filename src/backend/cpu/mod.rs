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
use crate::ir::Graph;
use crate::opt;

/// The `CPU` device.
pub struct Cpu;

impl Backend for Cpu {
    fn compile(&self, graph: Graph) -> Result<Box<dyn Executable>> {
        let has_kernel = |graph: &Graph, node: &_| bind::find(graph, node).is_some();
        // Lowered before optimizing, so that the pieces fuse, and after, for fusions that have no kernel here.
        let graph = opt::lower(opt::widen_half_floats(graph)?, &has_kernel)?;
        let graph = opt::lower(opt::optimize(opt::widen_half_floats(graph)?)?, &has_kernel)?;
        Ok(Box::new(Program::compile(&graph, &kernel::Packings::default())?))
    }
}
