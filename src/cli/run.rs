//! `run`: any model, from tensor files to tensor files.

use std::path::PathBuf;

use clap::Args;

use super::console;
use super::file_names::{FileNames, file_safe};
use super::values;
use crate::check;
use crate::error::Result;
use crate::executor::tensor_file::{self, Format};
use crate::executor::{ModelFlags, files, find_port};
use crate::tensor::Tensor;

const EXAMPLES: &str = "\
Examples:
  glow-onnxifi run -m model.onnx image.npy
  glow-onnxifi run -m model.onnx ids=ids.npy mask=mask.npy -o outputs.npz
  glow-onnxifi run -m model.onnx test_data_set_0/input_*.pb -o results/ --format pb";

/// Runs any model on tensors from .npy, .npz, .safetensors or .pb files
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Run {
    /// Tensors go to inputs by name, or else in order
    #[arg(value_name = "[NAME=]FILE")]
    inputs: Vec<PathBuf>,
    /// A .npz, .safetensors, .npy or .pb file, or else a folder for a file per output
    #[arg(short, long, value_name = "PATH")]
    output: Option<PathBuf>,
    /// The format of the files in a folder
    #[arg(long, default_value = "npy", requires = "output")]
    format: Format,
    /// Keep only this output; may be repeated
    #[arg(long, value_name = "NAME")]
    output_name: Vec<String>,
    /// Print all values as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

impl Run {
    pub fn execute(self) -> Result<()> {
        let session = self.model.spec()?.open()?;
        let ports = session.outputs();
        self.output_name.iter().try_for_each(|name| find_port(ports, name, "output").map(drop))?;
        let outputs = session.run_values(&values::inputs(session.inputs(), &self.inputs)?)?;
        let wanted = ports
            .iter()
            .zip(&outputs)
            .filter(|(port, _)| self.output_name.is_empty() || self.output_name.contains(&port.name));
        let tensors: Vec<_> = wanted.flat_map(|(port, value)| values::named(port, value)).collect();
        self.write(&tensors)?;
        if self.json {
            let entries = tensors.iter().map(|(name, tensor)| Ok((name, values::to_json(tensor)?)));
            return console::print_line(entries.collect::<Result<serde_json::Value>>()?);
        }
        tensors
            .iter()
            .try_for_each(|(name, tensor)| console::print_line(format_args!("{}: {tensor:?}", console::plain(name))))
    }

    fn write(&self, tensors: &[(String, Tensor)]) -> Result<()> {
        let Some(path) = &self.output else { return Ok(()) };
        if let Some(format) = Format::of(path) {
            return tensor_file::write(path, format, tensors);
        }
        let is_folder =
            path.is_dir() || path.extension().is_none() || path.as_os_str().as_encoded_bytes().ends_with(b"/");
        check!(
            is_folder,
            InvalidOption,
            "expected a .npz, .safetensors, .npy or .pb file or a folder, found {}",
            path.display()
        )?;
        std::fs::create_dir_all(path).map_err(files::cannot_write(path))?;
        let mut names = FileNames::default();
        tensors.chunks(1).try_for_each(|one| {
            let name = format!("{}.{}", names.unique(&file_safe(&one[0].0)), self.format.extension());
            tensor_file::write(&path.join(name), self.format, one)
        })
    }
}
