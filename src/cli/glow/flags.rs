//! The flags that all of Glow's programs share.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;

use crate::check;
use crate::cli::bench::samples;
use crate::cli::console;
use crate::cli::graphs::{self, Stage};
use crate::error::Result;
use crate::executor::{ModelFlags, ModelSpec, files};
use crate::session::Session;

#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct LoaderFlags {
    /// Print the time for each item
    #[arg(long)]
    pub time: bool,
    /// Write a trace of all runs
    #[arg(long, value_name = "FILE")]
    trace_path: Option<String>,
    /// Print the optimized graph
    #[arg(long)]
    dump_graph: bool,
    /// Write the optimized graph for Graphviz
    #[arg(long = "dump-graph-DAG", value_name = "FILE")]
    dump_graph_dag: Option<PathBuf>,
    /// Write the loaded graph for Graphviz
    #[arg(long = "dump-graph-DAG-before-compile", value_name = "FILE")]
    dump_graph_dag_before_compile: Option<PathBuf>,
    /// Print the partitions
    #[arg(long)]
    log_partition: bool,
    /// Write the partitions to DAG.dot
    #[arg(long)]
    dump_partition: bool,
    /// The value of an open size, for -iterations. Other runs take sizes from their inputs
    #[arg(long, value_name = "NAME,SIZE", value_parser = samples::parse_dim)]
    pub onnx_define_symbol: Vec<(String, u32)>,
    #[arg(long, hide = true)]
    emit_bundle: Option<PathBuf>,
    #[command(flatten)]
    needless: Needless,
    #[command(flatten)]
    pub model: ModelFlags,
}

/// Flags that change nothing here: traces always show operators, a model's interface keeps its types, and weights
/// and biases are quantized in one way.
#[derive(Args)]
#[command(about = None, long_about = None)]
struct Needless {
    #[arg(long, hide = true)]
    trace_level: Option<u32>,
    #[arg(long, hide = true)]
    auto_instrument: bool,
    #[arg(long, hide = true)]
    convert_inout_to_fp16: bool,
    #[arg(long, hide = true)]
    convert_placeholders: bool,
    #[arg(long, hide = true)]
    network_name: Option<String>,
    #[arg(long, hide = true)]
    main_entry_name: Option<String>,
    #[arg(long, hide = true)]
    quantization_precision_bias: Option<String>,
    #[arg(long, hide = true)]
    do_not_lower_nodes_for_profiling: Option<String>,
    #[arg(long, hide = true)]
    calibrate_constants: bool,
    #[arg(long, hide = true)]
    verbose: bool,
}

impl LoaderFlags {
    pub fn spec(&self) -> Result<ModelSpec> {
        check!(
            self.emit_bundle.is_none(),
            InvalidOption,
            "native bundles are not supported; `glow-onnxifi compile -o FILE` writes a compiled model that libonnxifi loads"
        )?;
        let mut model = self.model.spec()?;
        if let Some(path) = &self.trace_path {
            model.options.trace_file.clone_from(path);
        }
        Ok(model)
    }

    pub fn print_time(&self, time: Duration, items: usize) -> Result<()> {
        let seconds = time.as_secs_f64() / items as f64;
        if self.time { console::print_line(format_args!("Wall time per item (s): {seconds:.4}")) } else { Ok(()) }
    }

    pub fn dump_graphs(&self, model: &ModelSpec, session: &Session) -> Result<()> {
        for (wanted, stage) in [(self.dump_graph, Stage::Optimized), (self.log_partition, Stage::Partitioned)] {
            if wanted {
                console::print(&graphs::text(stage, model, session)?)?;
            }
        }
        let drawings = [
            (self.dump_graph_dag_before_compile.as_deref(), Stage::Loaded),
            (self.dump_graph_dag.as_deref(), Stage::Optimized),
            (self.dump_partition.then_some(Path::new("DAG.dot")), Stage::Partitioned),
        ];
        for (path, stage) in drawings {
            if let Some(path) = path {
                files::write(path, graphs::dot(stage, model, session)?.as_bytes())?;
            }
        }
        Ok(())
    }
}
