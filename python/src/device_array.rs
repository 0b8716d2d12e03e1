//! Results that stay on a GPU.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use onnxifi::backend::gpu::driver::{self, Allocation, Driver};
use onnxifi::options::DeviceKind;
use onnxifi::tensor::{DType, DeviceMemory, DeviceTensor, Shape, TensorView, element_count};
use onnxifi::{Error, Options, check, error};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arrays::{NewArray, conversions};
use crate::dlpack;
use crate::errors::Result;
use crate::values::{Held, has_same_bytes};

/// Freeing device memory waits for the whole device, so a session keeps this many blocks of results that have gone.
const SPARE_BLOCKS: usize = 16;

/// The GPU on which a session's results are allocated.
pub struct Placement {
    spare: Mutex<Vec<(usize, Box<dyn Allocation>)>>,
    driver: Arc<dyn Driver>,
    kind: DeviceKind,
    ordinal: usize,
}

/// Goes back to its placement when the array and all who took it through DLPack have let go.
struct Block {
    bytes: usize,
    allocation: Option<Box<dyn Allocation>>,
    home: Weak<Placement>,
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some((home, allocation)) = self.home.upgrade().zip(self.allocation.take()) {
            let mut spare = home.spare();
            if spare.len() == SPARE_BLOCKS {
                spare.remove(0);
            }
            spare.push((self.bytes, allocation));
        }
    }
}

impl Placement {
    /// `None` for a kind of device that computes on the host.
    pub fn of(options: &Options) -> Result<Option<Arc<Self>>> {
        if options.backend.is_host() {
            return Ok(None);
        }
        let (driver, kind, ordinal) = (driver::open_first(options)?, options.backend, options.device_id);
        Ok(Some(Arc::new(Self { spare: Mutex::default(), driver, kind, ordinal })))
    }

    fn spare(&self) -> std::sync::MutexGuard<'_, Vec<(usize, Box<dyn Allocation>)>> {
        self.spare.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// An array whose elements are still to be written.
    pub fn allocate(self: &Arc<Self>, dtype: DType, shape: &[usize]) -> Result<DeviceArray> {
        let bytes = element_count(shape)?.saturating_mul(dtype.size());
        let mut spare = self.spare();
        let allocation = match spare.iter().position(|(size, _)| *size == bytes) {
            Some(index) => spare.remove(index).1,
            None => self.driver.allocate(bytes).or_else(|_| {
                spare.clear();
                self.driver.allocate(bytes)
            })?,
        };
        let base = allocation.start().base;
        Ok(DeviceArray {
            dtype,
            shape: shape.into(),
            memory: if self.kind == DeviceKind::Cuda { DeviceMemory::Cuda(base) } else { DeviceMemory::OpenCl(base) },
            device: (dlpack::device_type(self.kind), self.ordinal as i32),
            block: Arc::new(Block { bytes, allocation: Some(allocation), home: Arc::downgrade(self) }),
            driver: Arc::clone(&self.driver),
        })
    }

    pub fn upload(self: &Arc<Self>, view: TensorView<'_>) -> Result<DeviceArray> {
        let array = self.allocate(view.dtype(), view.shape())?;
        self.driver.write(array.memory, view.bytes())?;
        Ok(array)
    }
}

/// A tensor in a GPU's memory. `torch.from_dlpack` and its like take it without a copy.
#[pyclass(frozen, module = "glow_onnxifi")]
pub struct DeviceArray {
    dtype: DType,
    shape: Shape,
    memory: DeviceMemory,
    /// As DLPack names it.
    device: (i32, i32),
    block: Arc<Block>,
    driver: Arc<dyn Driver>,
}

impl DeviceArray {
    pub fn tensor(&self) -> DeviceTensor<'_> {
        DeviceTensor { dtype: self.dtype, shape: &self.shape, memory: self.memory }
    }
}

#[pymethods]
impl DeviceArray {
    /// Copies a NumPy array to a GPU.
    #[new]
    #[pyo3(signature = (array, backend = "CUDA", device_id = 0))]
    fn new(array: &Bound<'_, PyAny>, backend: &str, device_id: usize) -> Result<Self> {
        let options = Options { device_id, ..Options::from_env_and(&[("backend", backend)]).map_err(Error::from)? };
        let placement = Placement::of(&options)?.ok_or_else(|| error!(InvalidOption, "{backend} is no GPU"))?;
        let name: String = array.getattr("dtype")?.getattr("name")?.extract()?;
        let dtype = DType::ALL.iter().copied().find(|&dtype| dtype.name() == name && has_same_bytes(dtype));
        let dtype = dtype.ok_or_else(|| error!(UnsupportedDataType, "a GPU holds no {name}"))?;
        let held = Held::tensor(array, dtype)?;
        check!(!held.is_on_device(), InvalidData, "expected an array in host memory")?;
        placement.upload(held.input()?.view()?)
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        conversions(py)?.call_method1("dtype_named", (self.dtype.name(),))
    }

    /// Returns a copy in host memory.
    fn numpy<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        let mut array = NewArray::new(py, self.dtype, &self.shape)?;
        let mut view = array.view_mut()?;
        py.detach(|| self.driver.read(self.memory, view.bytes_mut()))?;
        Ok(array.finish())
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        self.device
    }

    /// The elements are final before the array exists, so the consumer's `stream` has nothing to wait for.
    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Bound<'py, PyAny>>,
        max_version: Option<Bound<'py, PyAny>>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> Result<Bound<'py, PyAny>> {
        let _ = (stream, max_version);
        if copy == Some(true) || dl_device.is_some_and(|device| device != self.device) {
            return Err(PyBufferError::new_err("a DeviceArray is shared as it is; numpy() gives a copy").into());
        }
        dlpack::export(py, self.tensor(), self.device, self.block.clone())
    }

    fn __repr__(&self) -> String {
        format!("DeviceArray({}{:?})", self.dtype, &self.shape[..])
    }
}
