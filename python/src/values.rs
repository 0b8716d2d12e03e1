//! Python values as inputs, and results as Python values.

use numpy::{PyArray1, PyArrayDyn, PyArrayMethods, PyUntypedArray, PyUntypedArrayMethods};
use onnxifi::error;
use onnxifi::tensor::{DType, Input, Map, Tensor, Text, Type, Value};
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBytes, PyDict, PyList, PyString, PyTuple};

use crate::arrays::{Array, NewArray, conversions};
use crate::dlpack::ImportedTensor;
use crate::errors::{CallError, Result};

/// An input whose memory is kept alive while a run reads it.
pub enum PinnedInput<'py> {
    Array(Array<'py>),
    Copied(Value),
    OnDevice(Box<ImportedTensor>),
}

/// Whether the library and NumPy hold this type's elements in the same bytes. Integers narrower than a byte differ
/// in the unused bits.
pub fn has_same_bytes(dtype: DType) -> bool {
    dtype != DType::String && !(dtype.is_integer() && dtype.bits() < 8)
}

impl<'py> PinnedInput<'py> {
    pub fn new(value: &Bound<'py, PyAny>, declared: &Type) -> Result<Self> {
        match declared {
            Type::Optional(_) if value.is_none() => Ok(Self::Copied(Value::None)),
            Type::Optional(inner) => Self::new(value, inner),
            Type::Tensor(tensor) => Self::tensor(value, tensor.dtype),
            Type::Map { key, dtype } => {
                let Ok(entries) = value.cast::<PyDict>() else {
                    let found = value.get_type().name()?;
                    return Err(error!(MismatchingDataType, "expected a dict, found {found}").into());
                };
                let (keys, values) = (Self::copied(&entries.keys(), *key)?, Self::copied(&entries.values(), *dtype)?);
                Ok(Self::Copied(Map::new(keys, values)?.into()))
            }
            Type::Sequence { dtype, .. } => {
                if !value.is_instance_of::<PyList>() && !value.is_instance_of::<PyTuple>() {
                    let found = value.get_type().name()?;
                    return Err(error!(MismatchingDataType, "expected a list of arrays, found {found}").into());
                }
                let tensor = |item: PyResult<Bound<'py, PyAny>>| Self::copied(&item?, *dtype);
                Ok(Self::Copied(Value::Sequence(value.try_iter()?.map(tensor).collect::<Result<_>>()?)))
            }
        }
    }

    fn copied(value: &Bound<'py, PyAny>, dtype: DType) -> Result<Tensor> {
        Ok(Self::tensor(value, dtype)?.input()?.to_value()?.tensor()?.clone())
    }

    pub fn tensor(value: &Bound<'py, PyAny>, dtype: DType) -> Result<Self> {
        if dtype == DType::String {
            return Ok(Self::Copied(strings_of(value)?.into()));
        }
        let array = match Array::of(value, dtype)? {
            Some(array) => array,
            None => {
                if let Some(imported) = ImportedTensor::of(value, dtype)? {
                    return Ok(Self::OnDevice(Box::new(imported)));
                }
                let dense = convert("dense", value, dtype)?;
                let Some(array) = Array::of(&dense, dtype)? else {
                    let found = dense.cast::<PyUntypedArray>().map_err(PyErr::from)?.dtype();
                    return Err(error!(MismatchingDataType, "expected {dtype}, found {found}").into());
                };
                array
            }
        };
        if has_same_bytes(dtype) {
            return Ok(Self::Array(array));
        }
        let view = array.view()?;
        let widened: Vec<i64> = view.bytes().iter().map(|&byte| byte.into()).collect();
        Ok(Self::Copied(Tensor::from_ints(dtype, view.shape(), &widened)?.into()))
    }

    pub fn is_on_device(&self) -> bool {
        matches!(self, Self::OnDevice(_))
    }

    pub fn input(&self) -> Result<Input<'_>> {
        Ok(match self {
            Self::Array(array) => Input::Borrowed(array.view()?),
            Self::Copied(value) => Input::Owned(value.clone()),
            Self::OnDevice(imported) => Input::Device(imported.tensor()),
        })
    }
}

fn strings_of(value: &Bound<'_, PyAny>) -> Result<Tensor> {
    let text = |item: &Bound<'_, PyAny>| match (item.cast::<PyString>(), item.cast::<PyBytes>()) {
        // A lone surrogate has no UTF-8 form.
        (Ok(text), _) => text.to_str().map(Text::new).map_err(|cause| cause.value(item.py()).to_string()),
        (_, Ok(bytes)) => str::from_utf8(bytes.as_bytes()).map(Text::new).map_err(|cause| cause.to_string()),
        _ => Err(format!("found {}, which is no string", item.get_type().name().map_err(|cause| cause.to_string())?)),
    };
    let array = convert("objects", value, DType::String)?.cast_into::<PyArrayDyn<Py<PyAny>>>().map_err(PyErr::from)?;
    let items = array.try_readonly().map_err(PyErr::from)?;
    let items = items.as_slice().map_err(PyErr::from)?;
    let mut strings = Vec::with_capacity(items.len());
    for item in items {
        let refusal = |cause: String| error!(MismatchingDataType, "expected a tensor of string: {cause}");
        strings.push(text(item.bind(value.py())).map_err(refusal)?);
    }
    Ok(Tensor::from_texts(array.shape(), strings)?)
}

/// Calls a function of `glow_onnxifi._arrays`, and turns its refusal of `value` into the library's error.
#[cold]
fn convert<'py>(function: &str, value: &Bound<'py, PyAny>, dtype: DType) -> Result<Bound<'py, PyAny>> {
    let py = value.py();
    conversions(py)?.call_method1(function, (value, dtype.name())).map_err(|cause| {
        let is_complaint = cause.is_instance_of::<PyTypeError>(py)
            || cause.is_instance_of::<PyValueError>(py)
            || cause.is_instance_of::<PyOverflowError>(py);
        if is_complaint {
            error!(MismatchingDataType, "expected a tensor of {dtype}: {}", cause.value(py)).into()
        } else {
            CallError::Python(cause)
        }
    })
}

/// A large result that owns its memory hands it to NumPy. Any other is copied, since it may share its elements with a
/// weight or with another result.
pub fn to_python<'py>(py: Python<'py>, value: Value) -> Result<Bound<'py, PyAny>> {
    const ADOPTED_FROM_BYTES: usize = 1 << 14;
    match value {
        Value::None => Ok(py.None().into_bound(py)),
        Value::Tensor(tensor) if tensor.bytes().len() >= ADOPTED_FROM_BYTES && has_same_bytes(tensor.dtype()) => {
            let (dtype, shape) = (tensor.dtype(), tensor.shape().to_vec());
            match tensor.into_buffer() {
                Ok(buffer) => Ok(NewArray::adopting(py, dtype, &shape, buffer)?.finish()),
                Err(shared) => to_array(py, &shared),
            }
        }
        Value::Tensor(tensor) => to_array(py, &tensor),
        Value::Map(map) => {
            let [keys, values] = [map.keys(), map.values()].map(|list| -> Result<Vec<Bound<'py, PyAny>>> {
                Ok(to_array(py, list)?.call_method0("tolist")?.extract()?)
            });
            Ok(keys?.into_iter().zip(values?).into_py_dict(py)?.into_any())
        }
        Value::Sequence(tensors) => {
            let arrays = tensors.iter().map(|tensor| to_array(py, tensor)).collect::<Result<Vec<_>>>()?;
            Ok(PyList::new(py, arrays)?.into_any())
        }
    }
}

/// One dictionary for each row of an array.
pub fn to_maps<'py>(keys: &Tensor, rows: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>> {
    let py = rows.py();
    let labels = match keys.strings() {
        Ok(texts) => PyList::new(py, texts.iter().map(Text::as_str))?,
        Err(_) => PyList::new(py, keys.ints()?)?,
    };
    let (labels, maps): (Vec<_>, _) = (labels.iter().collect(), PyList::empty(py));
    let values = PinnedInput::tensor(rows, DType::F32)?;
    for row in values.input()?.view()?.as_slice::<f32>().chunks(labels.len()) {
        maps.append(labels.iter().zip(row).into_py_dict(py)?)?;
    }
    Ok(maps.into_any())
}

fn to_array<'py>(py: Python<'py>, tensor: &Tensor) -> Result<Bound<'py, PyAny>> {
    let dtype = tensor.dtype();
    if dtype == DType::String {
        let list = PyArray1::from_vec(py, to_objects(py, tensor.strings()?));
        return Ok(list.call_method1("reshape", (tensor.shape(),))?);
    }
    let mut array = NewArray::new(py, dtype, tensor.shape())?;
    let mut view = array.view_mut()?;
    view.bytes_mut().copy_from_slice(tensor.bytes());
    if !has_same_bytes(dtype) {
        view.bytes_mut().iter_mut().for_each(|byte| *byte &= (1 << dtype.bits()) - 1);
    }
    Ok(array.finish())
}

/// Labels repeat, so equal strings share one object until too many different ones have come.
fn to_objects(py: Python<'_>, strings: &[Text]) -> Vec<Py<PyAny>> {
    const MOST_SHARED: usize = 256;
    let mut known = foldhash::HashMap::<&str, Py<PyAny>>::default();
    let objects = strings.iter().map(|text| {
        let new = || PyString::new(py, text).into_any().unbind();
        if known.len() < MOST_SHARED { known.entry(text).or_insert_with(new).clone_ref(py) } else { new() }
    });
    objects.collect()
}
