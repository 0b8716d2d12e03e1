//! What the targets share. Any refusal is fine; a panic, an abort or an internal error is a finding.

pub mod protobuf;

use onnxifi::loader::{Dialect, LoadOptions};
use onnxifi::options::DeviceKind;
use onnxifi::runtime::ModelSource;
use onnxifi::tensor::{Input, Number, Shape, Tensor, element_count};
use onnxifi::{ErrorKind, Options, Result, Session};

/// Larger inputs only cost time.
const MAX_ELEMENTS: usize = 1 << 12;
const MAX_MEMORY_KIB: u64 = 16 << 10;

/// Limits that keep each attempt short.
pub fn options() -> Options {
    Options {
        num_threads: 1,
        max_memory: MAX_MEMORY_KIB,
        max_run_milliseconds: 200,
        max_loop_iterations: 50,
        ..Options::default()
    }
}

/// Loads the model on both host devices and runs it on small numbers.
pub fn load_and_run(bytes: &[u8], dialect: Dialect, options: &Options) {
    for backend in [DeviceKind::Cpu, DeviceKind::Interpreter] {
        if load_and_run_on(bytes, dialect, &Options { backend, ..options.clone() }).is_none() {
            return;
        }
    }
}

/// The same on the device that `options` name. `None` if it did not come to a run.
pub fn load_and_run_on(bytes: &[u8], dialect: Dialect, options: &Options) -> Option<()> {
    let source =
        ModelSource { bytes, options: LoadOptions { dialect, ..LoadOptions::default() }, ..ModelSource::default() };
    let session = refusable(Session::from_source(&source, options))?;
    refusable(session.run_values(&inputs(&session, bytes.len())?));
    Some(())
}

/// Lends `work` the path of a file that holds `bytes`.
pub fn with_file(bytes: &[u8], work: impl FnOnce(String)) {
    let path = std::env::temp_dir().join(format!("glow-onnxifi-fuzz-{}.yaml", std::process::id()));
    std::fs::write(&path, bytes).unwrap();
    work(path.display().to_string());
    std::fs::remove_file(&path).unwrap();
}

pub fn refusable<T>(result: Result<T>) -> Option<T> {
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
