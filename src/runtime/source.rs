//! A model in memory that is only borrowed for the time of loading.
//!
//! The loaders share a model's bytes instead of copying them, and compiling normally leaves nothing that points
//! into them. So they get the caller's own memory, and a count of references shows whether that was so. If not,
//! the result is dropped and made again from a copy.

#![allow(unsafe_code, reason = "lends borrowed memory to the loaders")]

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

use super::{DeferredWeights, WeightSource};
use crate::error;
use crate::error::{Context, Result};
use crate::ir::{Quantization, Signature};
use crate::loader::{Dialect, Hints, LoadOptions, ONNXIFIModelLoader, Weight};
use crate::options::Options;
use crate::tensor::{Buffer, DType, Tensor, map_file};

/// A serialized model and what goes with it.
#[derive(Clone, Debug, Default)]
pub struct ModelSource<'a> {
    pub bytes: &'a [u8],
    pub weights: Vec<BorrowedWeight<'a>>,
    pub options: LoadOptions,
    /// Where the weights come from that are offline, or that a compiled file leaves out.
    pub deferred: Option<DeferredWeights>,
    /// The user's own partitions and per-node options, which override the model's.
    pub hints: Hints,
}

/// The value of the graph input or initializer of this name.
#[derive(Clone, Debug)]
pub struct BorrowedWeight<'a> {
    pub name: &'a str,
    pub dtype: DType,
    pub shape: &'a [usize],
    /// Little-endian elements, at any alignment; `None` for an offline weight.
    pub bytes: Option<&'a [u8]>,
    pub quantization: Vec<Quantization>,
}

impl<'a> ModelSource<'a> {
    /// The model's ports, if it would load. Needs no weights.
    pub fn check(&self) -> Result<Signature> {
        self.lend(&|share| ONNXIFIModelLoader::check(share(self.bytes)?, &self.options))
    }

    /// The same source, with the loaders' options that `options` turn on.
    pub(super) fn with_options(&self, options: &Options) -> Result<Self> {
        let mut source = self.clone();
        source.options.allow_compiled |= options.allow_compiled;
        source.options.precision.add_options(options).map(|()| source)
    }

    /// Passes the model and its weights to `compile`, which must keep what it is given only in its result.
    pub(crate) fn load<T>(&self, compile: &dyn Fn(Bytes, Vec<Weight>) -> Result<T>) -> Result<T> {
        self.lend(&|share| {
            let weight = |weight: &BorrowedWeight<'a>| {
                let tensor = match weight.bytes {
                    Some(bytes) => Tensor::from_bytes(weight.dtype, weight.shape, share(bytes)?),
                    None => Tensor::pending(weight.name, weight.dtype, weight.shape),
                };
                let tensor = tensor.within(|| format!("weight {:?}", weight.name))?;
                Ok(Weight { name: weight.name.to_owned(), tensor, quantization: weight.quantization.clone() })
            };
            let weights = self.weights.iter().map(weight).collect::<Result<_>>()?;
            compile(share(self.bytes)?, weights)
        })
    }

    fn lend<T>(&self, build: &dyn Fn(Share<'a, '_>) -> Result<T>) -> Result<T> {
        let from_copy = || build(&|bytes| Ok(Bytes::from_owner(Copied(Buffer::copy_of(bytes)?))));
        // A loader may not be able to start again.
        let has_offline_weights = self.weights.iter().any(|weight| weight.bytes.is_none());
        if self.deferred.as_ref().is_some_and(|own| has_offline_weights || own.source != WeightSource::Reader(0)) {
            return from_copy();
        }
        let loans = Arc::new(());
        let built = build(&|bytes| {
            // SAFETY: every `Bytes` that refers to this memory holds `loans`, and is kept nowhere but in `built`,
            // which leaves this function only if there is none.
            let bytes = unsafe { std::slice::from_raw_parts(bytes.as_ptr(), bytes.len()) };
            Ok(Bytes::from_owner(Loan { bytes, _count: Arc::clone(&loans) }))
        })?;
        if Arc::strong_count(&loans) == 1 {
            return Ok(built);
        }
        drop(built);
        log::debug!("the loaded model keeps parts of its source, so it is loaded again from a copy");
        from_copy()
    }
}

type Share<'a, 'f> = &'f dyn Fn(&'a [u8]) -> Result<Bytes>;

struct Loan {
    bytes: &'static [u8],
    _count: Arc<()>,
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        self.bytes
    }
}

struct Copied(Buffer);

impl AsRef<[u8]> for Copied {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

/// The contents of a model's file.
pub struct ModelFile {
    contents: Bytes,
    options: LoadOptions,
}

impl ModelFile {
    /// Opens an ONNX file, or a folder with a Caffe2 model as `predict_net` and `init_net`, each `.pb` or `.pbtxt`.
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            let find = |stem: &str| {
                let mut names = ["pb", "pbtxt"].into_iter().map(|extension| path.join(stem).with_extension(extension));
                names.find(|name| name.exists())
            };
            let missing = || error!(Io, "cannot read {}: it is a folder without a predict_net.pb", path.display());
            return Self::open_caffe2(&find("predict_net").ok_or_else(missing)?, find("init_net").as_deref());
        }
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let options =
            LoadOptions { folder: Some(folder.to_owned()), file: Some(path.to_owned()), ..LoadOptions::default() };
        Ok(Self { contents: read(path)?, options })
    }

    /// Opens a Caffe2 model, each net in binary or text form.
    pub fn open_caffe2(predict_net: &Path, init_net: Option<&Path>) -> Result<Self> {
        // A copy, since weights may point into it for longer than the file stays unchanged.
        let init_net = init_net.map(|path| Buffer::copy_of(&read(path)?)).transpose()?;
        let init_net = init_net.map(|copy| Bytes::from_owner(Copied(copy)));
        let options = LoadOptions { dialect: Dialect::Caffe2, init_net, ..LoadOptions::default() };
        Ok(Self { contents: read(predict_net)?, options })
    }

    /// The model, with external data in the file's folder.
    pub fn source(&self) -> ModelSource<'_> {
        ModelSource { bytes: &self.contents, options: self.options.clone(), ..ModelSource::default() }
    }

    /// The model's own weights whose names are `wanted`.
    pub(super) fn weights(&self, wanted: &dyn Fn(&str) -> bool) -> Result<Vec<Weight>> {
        ONNXIFIModelLoader::weights(self.contents.clone(), &self.options, wanted)
    }
}

/// Maps a regular file and reads any other kind, such as a pipe.
pub(super) fn read(path: &Path) -> Result<Bytes> {
    let read = || -> std::io::Result<Bytes> {
        let mut file = File::open(path)?;
        if file.metadata()?.is_file() {
            return map_file(&file);
        }
        let mut contents = Vec::new();
        file.read_to_end(&mut contents)?;
        Ok(contents.into())
    };
    read().map_err(|cause| error!(Io, "cannot read {}: {cause}", path.display()))
}
