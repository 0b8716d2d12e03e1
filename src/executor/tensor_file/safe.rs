//! The safetensors format.

use bytes::Bytes;
use safetensors::tensor::TensorView;
use safetensors::{SafeTensorError, SafeTensors};

use crate::error;
use crate::error::{Context, Error, Result};
use crate::tensor::{DType, Tensor};

fn invalid(cause: SafeTensorError) -> Error {
    error!(InvalidData, "it is not a safetensors file: {cause}")
}

pub fn decode(bytes: &Bytes) -> Result<Vec<(String, Tensor)>> {
    let tensor = |(name, view): (String, TensorView<'_>)| {
        let dtype = DType::from_safetensors(view.dtype()).within(|| format!("tensor {name:?}"))?;
        Ok((name, Tensor::from_bytes(dtype, view.shape(), bytes.slice_ref(view.data()))?))
    };
    SafeTensors::deserialize(bytes).map_err(invalid)?.tensors().into_iter().map(tensor).collect()
}

pub fn encode(tensors: &[(String, Tensor)]) -> Result<Vec<u8>> {
    let mut views = Vec::new();
    for (name, tensor) in tensors {
        let lacking = || error!(UnsupportedDataType, "safetensors has no {}; write .pb files", tensor.dtype());
        let dtype = tensor.dtype().to_safetensors().ok_or_else(lacking)?;
        views.push((name, TensorView::new(dtype, tensor.shape().to_vec(), tensor.bytes()).map_err(invalid)?));
    }
    safetensors::serialize(views, None).map_err(invalid)
}
