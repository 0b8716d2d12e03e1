//! `glow_onnxifi._native`: the part of a call that must be quick. Everything else is Python.

mod arrays;
mod errors;
mod ports;
mod session;
mod values;

use onnxifi::options::{DeviceKind, Options};
use onnxifi::runtime::Device;
use pyo3::prelude::*;

/// Whether this machine has a device of the kind.
#[pyfunction]
fn has_device(kind: &str) -> bool {
    let found = DeviceKind::ALL.into_iter().find(|known| known.name() == kind);
    found.is_some_and(|backend| Device::discover(&Options { backend, ..Options::default() }).is_ok())
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<session::NativeSession>()?;
    module.add_function(wrap_pyfunction!(has_device, module)?)
}
