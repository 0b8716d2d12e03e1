//! The flags that name a model.

use std::path::PathBuf;

use clap::Args;

use super::{ModelSpec, OptionFlags};
use crate::error;
use crate::error::Result;
use crate::ir::Quantization;
use crate::loader::InputType;
use crate::tensor::DType;

#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
pub struct ModelFlags {
    /// An ONNX file, a compiled model or a Caffe2 folder; or twice, a Caffe2 predict net and its init net
    #[arg(short, long = "model", value_name = "PATH", required = true)]
    pub models: Vec<PathBuf>,
    /// Declares an input of a Caffe2 model, as in data,float,[1,3,224,224]
    #[arg(long = "model-input", alias = "model-input-name", value_name = "NAME,TYPE,[SIZES]", value_parser = parse_input)]
    #[arg(hide_short_help = true)]
    pub model_inputs: Vec<InputType>,
    /// Safetensors or an ONNX file with the weights that a compiled model leaves out
    #[arg(long, value_name = "PATH", hide_short_help = true)]
    pub deferred_weights: Option<PathBuf>,
    #[command(flatten)]
    pub options: OptionFlags,
}

impl ModelFlags {
    pub fn spec(&self) -> Result<ModelSpec> {
        Ok(ModelSpec {
            paths: self.models.clone(),
            deferred_weights: self.deferred_weights.clone(),
            inputs: self.model_inputs.clone(),
            options: self.options.options()?,
        })
    }
}

/// `name`, `name,type,[sizes]` or `name,type,scale,offset,[sizes]`, with Glow's or NumPy's names for types.
fn parse_input(text: &str) -> Result<InputType> {
    let invalid = || error!(InvalidOption, "expected NAME, NAME,TYPE,[SIZES] or NAME,TYPE,SCALE,OFFSET,[SIZES]");
    let (fields, sizes) = text.split_once(",[").map_or((text, None), |(fields, sizes)| (fields, Some(sizes)));
    let size =
        |size: &str| if size.trim() == "?" { Ok(None) } else { size.trim().parse().map(Some).map_err(|_| invalid()) };
    let shape = |sizes: &str| sizes.strip_suffix(']').ok_or_else(invalid)?.split_terminator(',').map(size).collect();
    let (name, dtype, quantization) = match fields.split(',').map(str::trim).collect::<Vec<_>>()[..] {
        [name] => (name, "float", None),
        [name, dtype] => (name, dtype, None),
        [name, dtype, scale, offset] => {
            let (scale, zero_point) = scale.parse().ok().zip(offset.parse().ok()).ok_or_else(invalid)?;
            (name, dtype, Some(Quantization { scale, zero_point }))
        }
        _ => return Err(invalid()),
    };
    let plain = if dtype == "float" { "float32" } else { dtype.strip_suffix('q').unwrap_or(dtype) };
    let found = DType::ALL.iter().find(|known| known.name() == plain);
    let dtype =
        *found.ok_or_else(|| error!(InvalidOption, "expected a type such as float or int64, found {dtype:?}"))?;
    Ok(InputType { shape: sizes.map(shape).transpose()?, quantization, ..InputType::new(name, dtype) })
}
