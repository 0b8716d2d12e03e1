//! The safetensors format.

use bytes::Bytes;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use crate::error;
use crate::error::{Error, Result};
use crate::tensor::{DType, Tensor};

const TYPES: &[(Dtype, DType)] = &[
    (Dtype::BOOL, DType::Bool),
    (Dtype::U8, DType::U8),
    (Dtype::I8, DType::I8),
    (Dtype::U16, DType::U16),
    (Dtype::I16, DType::I16),
    (Dtype::U32, DType::U32),
    (Dtype::I32, DType::I32),
    (Dtype::U64, DType::U64),
    (Dtype::I64, DType::I64),
    (Dtype::F8_E4M3, DType::F8E4M3Fn),
    (Dtype::F8_E4M3FNUZ, DType::F8E4M3Fnuz),
    (Dtype::F8_E5M2, DType::F8E5M2),
    (Dtype::F8_E5M2FNUZ, DType::F8E5M2Fnuz),
    (Dtype::F8_E8M0, DType::F8E8M0),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
    (Dtype::C64, DType::Complex64),
];

fn invalid(cause: SafeTensorError) -> Error {
    error!(InvalidData, "it is not a safetensors file: {cause}")
}

pub fn decode(bytes: &Bytes) -> Result<Vec<(String, Tensor)>> {
    let tensor = |(name, view): (String, TensorView<'_>)| {
        let found = TYPES.iter().find(|(theirs, _)| *theirs == view.dtype());
        let (_, dtype) = found.ok_or_else(|| error!(UnsupportedDataType, "{name:?} has the type {}", view.dtype()))?;
        Ok((name, Tensor::from_bytes(*dtype, view.shape(), bytes.slice_ref(view.data()))?))
    };
    SafeTensors::deserialize(bytes).map_err(invalid)?.tensors().into_iter().map(tensor).collect()
}

pub fn encode(tensors: &[(String, Tensor)]) -> Result<Vec<u8>> {
    let mut views = Vec::new();
    for (name, tensor) in tensors {
        let lacking = || error!(UnsupportedDataType, "safetensors has no {}; write .pb files", tensor.dtype());
        let (dtype, _) = TYPES.iter().find(|(_, ours)| *ours == tensor.dtype()).ok_or_else(lacking)?;
        views.push((name, TensorView::new(*dtype, tensor.shape().to_vec(), tensor.bytes()).map_err(invalid)?));
    }
    safetensors::serialize(views, None).map_err(invalid)
}
