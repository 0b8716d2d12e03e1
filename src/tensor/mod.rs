//! Element types, symbolic sizes and the data that flows through a graph.
//!
//! Tensors are dense and row-major. Elements narrower than a byte take one byte each; only loaders and interfaces
//! see them packed.

mod buffer;
mod dense;
mod dim;
mod dtype;
mod element;
mod exchange;
mod family;
mod file;
mod map;
mod mapping;
mod minifloat;
mod output;
mod pages;
mod polynomial;

pub(crate) use pages::{Purpose, join_pages_after};
mod recycler;
mod safetensors;
mod stored;
mod symbol;
mod value;
mod view;
mod weight_storage;

pub use buffer::Buffer;
pub use dense::{Tensor, Text};
pub use dim::Dim;
pub use dtype::DType;
pub(crate) use element::Numbers;
pub use element::{Element, Number};
pub use exchange::{DeviceMemory, DeviceTensor, Input};
#[doc(hidden)]
pub use family::Family;
pub(crate) use file::{FileRange, MAPPED_FROM};
pub use map::Map;
pub(crate) use mapping::map_file;
pub(crate) use minifloat::Overflow;
pub use output::{Output, OutputAllocator};
pub(crate) use recycler::Recycler;
pub(crate) use symbol::Bindings;
pub use symbol::Symbol;
pub use value::{Dims, TensorType, Type, Value};
pub use view::{TensorView, TensorViewMut};
pub(crate) use weight_storage::{Tenure, WeightStorage};

use crate::error;
use crate::error::Result;
use crate::limits::memory;

/// The sizes of a tensor's axes.
pub type Shape = smallvec::SmallVec<[usize; 6]>;

/// The number of elements in a tensor of this shape, or an error if no machine could hold them.
#[inline]
pub fn element_count(shape: &[usize]) -> Result<usize> {
    // Zeros are passed over, so that the strides of an empty tensor cannot overflow either.
    let span = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
    match span {
        Some(span) if span <= Symbol::MAX_SIZE as usize => Ok(if shape.contains(&0) { 0 } else { span }),
        _ => Err(error!(NoSystemMemory, "a tensor of shape {shape:?} is too large to address")),
    }
}

/// The distance in elements between neighbours along each axis of a dense tensor.
pub fn strides(shape: &[usize]) -> Shape {
    let mut strides = Shape::from_elem(1, shape.len());
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis];
    }
    strides
}

/// Collects as many items as a tensor has elements, which may be more than there is memory for.
pub(crate) fn try_collect<T>(items: impl Iterator<Item = Result<T>>) -> Result<Vec<T>> {
    let mut all = try_with_capacity(items.size_hint().0)?;
    for item in items {
        if all.len() == all.capacity() {
            memory::check_room(all.len() * 2, size_of::<T>())?;
            all.try_reserve(1).map_err(|_| refused_list())?;
        }
        all.push(item?);
    }
    Ok(all)
}

/// An empty list with room for `count` items, if memory allows.
pub(crate) fn try_with_capacity<T>(count: usize) -> Result<Vec<T>> {
    let mut list = Vec::new();
    memory::check_room(count, size_of::<T>())?;
    list.try_reserve(count).map_err(|_| refused_list()).map(|()| list)
}

fn refused_list() -> crate::error::Error {
    error!(NoSystemMemory, "cannot allocate a list of that many elements")
}
