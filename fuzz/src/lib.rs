//! What the targets for models share. Any refusal is fine; a panic, an abort or an internal error is a finding.

use onnxifi::loader::{Dialect, LoadOptions};
use onnxifi::runtime::ModelSource;
use onnxifi::tensor::{Input, Number, Shape, Tensor, element_count};
use onnxifi::{ErrorKind, Options, Result, Session};

/// Larger inputs only cost time.
const MAX_ELEMENTS: usize = 1 << 12;
const MAX_MEMORY_KIB: u64 = 16 << 10;

/// Loads the model on both host devices and runs it on small numbers.
pub fn load_and_run(bytes: &[u8], dialect: Dialect) {
    let options = LoadOptions { dialect, ..LoadOptions::default() };
    let source = ModelSource { bytes, options, ..ModelSource::default() };
    let options = Options { num_threads: 1, max_memory: MAX_MEMORY_KIB, ..Options::default() };
    for backend in ["CPU", "Interpreter"] {
        let options = options.clone().with("backend", backend).unwrap();
        let Some(session) = refusable(Session::from_source(&source, &options)) else { return };
        let Some(inputs) = inputs(&session, bytes.len()) else { return };
        refusable(session.run_values(&inputs));
    }
}

fn refusable<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(|error| assert!(error.kind() != ErrorKind::Internal, "{error}")).ok()
}

/// `seed` picks the open sizes, 0 among them, and the values.
fn inputs(session: &Session, seed: usize) -> Option<Vec<Input<'static>>> {
    let mut inputs = Vec::new();
    for port in session.inputs() {
        let shape: Shape = port.ty.dims().iter().map(|dim| dim.as_usize().unwrap_or(seed % 4)).collect();
        element_count(&shape).ok().filter(|&count| count <= MAX_ELEMENTS)?;
        let numbers = Tensor::from_fn(port.ty.dtype(), &shape, |index| Ok(Number::Int(((index + seed) % 3) as i128)));
        inputs.push(Input::Owned(numbers.or_else(|_| Tensor::zeros(port.ty.dtype(), &shape)).ok()?.into()));
    }
    Some(inputs)
}
