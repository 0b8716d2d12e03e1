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
        let graph = opt::for_device(graph, &|graph, node| bind::find(graph, node).is_some())?;
        Ok(Box::new(Program::compile(graph, &kernel::Packings::default())?))
    }
}
