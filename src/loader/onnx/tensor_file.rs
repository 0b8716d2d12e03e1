//! A tensor on its own, as ONNX's test data has it in `.pb` files.

use bytes::Bytes;
use prost::Message;

use super::external::ExternalData;
use super::proto::TensorProto;
use super::tensors;
use crate::error::Result;
use crate::loader::wire::MessageFormat;
use crate::tensor::{DType, Tensor};

/// The tensor and its name, which may be empty.
pub fn decode_onnx_tensor(bytes: Bytes) -> Result<(String, Tensor)> {
    let proto: TensorProto =
        MessageFormat { title: "an ONNX tensor", message: "onnx.TensorProto", sizes: &[] }.decode(bytes)?;
    Ok((proto.name().to_owned(), tensors::dense(&proto, &ExternalData::default())?))
}

pub fn encode_onnx_tensor(name: &str, tensor: &Tensor) -> Vec<u8> {
    let bits = tensor.dtype().bits();
    let pack =
        |elements: &[u8]| elements.iter().rev().fold(0, |byte, element| byte << bits | element & ((1 << bits) - 1));
    let raw_data = match tensor.dtype() {
        DType::String => None,
        _ if bits < 8 => Some(tensor.bytes().chunks(8 / bits).map(pack).collect()),
        _ => Some(Bytes::copy_from_slice(tensor.bytes())),
    };
    let proto = TensorProto {
        name: Some(name.to_owned()),
        data_type: Some(tensor.dtype().code()),
        dims: tensor.shape().iter().map(|&size| size as i64).collect(),
        string_data: tensor.strings().unwrap_or_default().iter().map(|text| Bytes::from(text.to_string())).collect(),
        raw_data,
        ..TensorProto::default()
    };
    proto.encode_to_vec()
}
