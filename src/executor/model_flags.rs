//! The flags that name a model and the library's options, and the model that they stand for.

use std::path::PathBuf;

use bytes::Bytes;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use super::files;
use crate::error::{Context, Result};
use crate::ir::Quantization;
use crate::loader::{InputType, Loaded, ONNXIFIModelLoader};
use crate::options::{self, Options};
use crate::runtime::{DeferredWeights, ModelFile, ModelSource};
use crate::session::Session;
use crate::tensor::DType;
use crate::{check, error};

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

/// A flag for each row of the options table.
#[derive(Clone, Debug, Default)]
pub struct OptionFlags(Vec<(&'static str, String)>);

impl OptionFlags {
    /// The flags over the environment over the defaults.
    pub fn options(&self) -> Result<Options> {
        Ok(Options::from_env_and(&self.0)?)
    }
}

fn flag_id(keyword: &str) -> String {
    format!("option {keyword}")
}

impl Args for OptionFlags {
    fn augment_args(command: Command) -> Command {
        command.args(options::TABLE.iter().map(|entry| {
            let default = entry.default_value();
            let help =
                format!("{} [{}; default: {default:?}]", entry.help.replace('`', ""), entry.accepts().replace('`', ""));
            let flag = Arg::new(flag_id(entry.keyword))
                .long(entry.keyword.replace('_', "-"))
                .aliases(entry.aliases.iter().map(|alias| alias.replace('_', "-")))
                .action(ArgAction::Set)
                .value_name("VALUE")
                .help(help)
                .help_heading("Library options")
                .hide_short_help(!matches!(entry.keyword, "backend" | "num_threads"));
            let is_switch = default.parse::<bool>().is_ok();
            if is_switch { flag.num_args(0..=1).require_equals(true).default_missing_value("true") } else { flag }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for OptionFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |keyword| Some((keyword, matches.get_one::<String>(&flag_id(keyword))?.clone()));
        Ok(Self(options::TABLE.iter().filter_map(|entry| given(entry.keyword)).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}

/// A model's files and how to load them.
#[derive(Clone, Debug)]
pub struct ModelSpec {
    /// One file or folder, or a Caffe2 predict net and its init net.
    pub paths: Vec<PathBuf>,
    /// What is known of a Caffe2 model's inputs.
    pub inputs: Vec<InputType>,
    /// The weights that a compiled model leaves out.
    pub deferred_weights: Option<PathBuf>,
    pub options: Options,
}

impl ModelSpec {
    /// Loads and compiles.
    pub fn open(&self) -> Result<Session> {
        self.with_source(|source| Session::from_source(source, &self.options))
    }

    /// The graph as the loader builds it.
    pub fn parse(&self) -> Result<Loaded> {
        self.with_source(|source| {
            ONNXIFIModelLoader::parse(Bytes::copy_from_slice(source.bytes), Vec::new(), &source.options)
        })
    }

    /// Opens the files for `load`, and adds the model's name to its error.
    pub fn with_source<T>(&self, load: impl FnOnce(&ModelSource<'_>) -> Result<T>) -> Result<T> {
        let file = match &self.paths[..] {
            [path] => {
                let advice = match files::extension(path).as_str() {
                    "tflite" => "TensorFlow Lite models are not supported; convert it to ONNX with tf2onnx",
                    "onnxtxt" => "ONNX in text form is not supported; save it in binary form with onnx.save",
                    "pt" | "pth" => "PyTorch's own files are not supported; export it with torch.onnx.export",
                    _ => "",
                };
                check!(advice.is_empty(), UnsupportedVersion, "{}: {advice}", path.display())?;
                ModelFile::open(path)?
            }
            [predict_net, init_net] => ModelFile::open_caffe2(predict_net, Some(init_net))?,
            paths => return Err(error!(InvalidOption, "expected one model or two Caffe2 nets, found {}", paths.len())),
        };
        let mut source = file.source();
        source.options.inputs.clone_from(&self.inputs);
        source.deferred = self.deferred_weights.as_ref().map(DeferredWeights::from_path);
        load(&source).within(|| self.paths[0].display())
    }

    /// The threads that the options allow.
    pub fn threads(&self) -> usize {
        match self.options.num_threads {
            0 => std::thread::available_parallelism().map_or(1, usize::from),
            threads => threads,
        }
    }
}
