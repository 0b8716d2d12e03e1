//! The three kinds of extension. An error from any of them ends the run.

use std::io::Write;
use std::ops::Range;

use super::{Batch, Item};
use crate::error::{Error, Result};
use crate::loader::Model;
use crate::tensor::Tensor;

/// Sees the model before it is compiled, and the two ends of each mini-batch.
pub trait LoaderExtension {
    /// Gives the model to compile. All threads share that, so only one instance gets this call.
    fn post_model_load(&mut self, model: Model) -> Result<Model> {
        Ok(model)
    }

    /// Called before the run, with the batch's positions among all inputs.
    fn begin_batch(&mut self, _positions: Range<usize>) -> Result<()> {
        Ok(())
    }

    /// Called after the post-processors.
    fn end_batch(&mut self, _positions: Range<usize>) -> Result<()> {
        Ok(())
    }
}

/// Changes a mini-batch between decoding and running. Threads call theirs at the same time.
pub trait PreProcessor {
    /// `inputs` has one tensor for each input of the model, with a row for each of `items` in the image inputs.
    fn process_inputs(&mut self, inputs: &mut [Tensor], items: &[Item]) -> Result<()>;
}

/// Takes the results. Calls come one at a time and in the order of the inputs, whichever thread makes them.
pub trait PostProcessor {
    /// Gives the number of faults that it found in the batch.
    fn process_outputs(&mut self, batch: &Batch<'_>) -> Result<usize>;

    /// Told of an input that could not be read, in place of its results. The error names the file.
    fn process_failure(&mut self, _item: &Item, error: &Error) -> Result<()> {
        report(error);
        Ok(())
    }
}

pub(super) fn report(error: &Error) {
    let _ = writeln!(std::io::stderr(), "error: {error}");
}

type Factory<'a, T> = Box<dyn Fn() -> Box<T> + Sync + 'a>;

#[derive(Default)]
pub(super) struct Factories<'a> {
    pub loaders: Vec<Factory<'a, dyn LoaderExtension + 'a>>,
    pub pre_processors: Vec<Factory<'a, dyn PreProcessor + 'a>>,
    pub post_processors: Vec<Factory<'a, dyn PostProcessor + 'a>>,
}

/// One thread's instances.
pub(super) struct Extensions<'a> {
    pub loaders: Vec<Box<dyn LoaderExtension + 'a>>,
    pub pre_processors: Vec<Box<dyn PreProcessor + 'a>>,
    pub post_processors: Vec<Box<dyn PostProcessor + 'a>>,
}

impl<'a> Factories<'a> {
    pub fn make(&self) -> Extensions<'a> {
        Extensions {
            loaders: self.loaders.iter().map(|make| make()).collect(),
            pre_processors: self.pre_processors.iter().map(|make| make()).collect(),
            post_processors: self.post_processors.iter().map(|make| make()).collect(),
        }
    }
}
