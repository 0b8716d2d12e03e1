//! Decodes tensors. Raw and external data are shared with the model's bytes, not copied.

use bytes::Bytes;

use super::external::{ExternalData, is_external};
use super::proto::{SparseTensorProto, TensorProto};
use super::types::element_type;
use crate::error::{Context, Result};
use crate::limits::MAX_RANK;
use crate::tensor::{Buffer, DType, Purpose, Shape, Tensor, Text, element_count, try_collect};
use crate::{check, error};

pub fn dense(proto: &TensorProto, external: &ExternalData) -> Result<Tensor> {
    let (dtype, shape) = (element_type(proto.data_type().into())?, shape(&proto.dims)?);
    check!(proto.segment.is_none(), UnsupportedAttribute, "tensors in segments are not supported")?;
    if dtype == DType::String {
        let (expected, found) = (element_count(&shape)?, proto.string_data.len());
        check!(expected == found, InvalidModel, "expected {expected} strings for shape {shape:?}, found {found}")?;
        return Tensor::from_strings(&shape, proto.string_data.iter().map(|bytes| text(bytes)).collect::<Result<_>>()?);
    }

    let expected = stored_len(dtype, &shape)?;
    let check_size = |found: usize| {
        check!(found == expected, InvalidModel, "expected {expected} bytes for {dtype}{shape:?}, found {found}")
    };
    if is_external(proto) {
        let range = external.locate(&proto.external_data, expected)?;
        check_size(range.len())?;
        let is_packed = dtype.bits() < 8;
        return if is_packed {
            unpack(dtype, &shape, range.read(Purpose::Lasting)?.bytes())
        } else {
            Tensor::from_file(dtype, &shape, range)
        };
    }
    let raw = proto.raw_data.clone().filter(|raw| !raw.is_empty());
    let bytes = raw.map_or_else(|| listed_bytes(proto, dtype).map(Bytes::from_owner), Ok)?;
    check_size(bytes.len())?;
    if dtype.bits() < 8 { unpack(dtype, &shape, &bytes) } else { Tensor::from_bytes(dtype, &shape, bytes) }
}

/// Moves a tensor's external data, if it has any, into the tensor.
pub fn embed(proto: &mut TensorProto, external: &ExternalData) -> Result<()> {
    if is_external(proto) {
        let read = || {
            let expected = stored_len(element_type(proto.data_type().into())?, &shape(&proto.dims)?)?;
            external.locate(&proto.external_data, expected)?.read(Purpose::Lasting)
        };
        proto.raw_data = Some(Bytes::from_owner(read().within(|| format!("tensor {:?}", proto.name()))?));
        (proto.data_location, proto.external_data) = (None, Vec::new());
    }
    Ok(())
}

fn stored_len(dtype: DType, shape: &[usize]) -> Result<usize> {
    Ok((element_count(shape)? * dtype.bits()).div_ceil(8))
}

/// The dense form of a sparse tensor.
pub fn sparse(proto: &SparseTensorProto, external: &ExternalData) -> Result<Tensor> {
    let part = |part: &Option<TensorProto>| {
        dense(part.as_ref().ok_or_else(|| error!(InvalidModel, "a sparse tensor needs values and indices"))?, external)
    };
    let (values, shape) = (part(&proto.values)?, shape(&proto.dims)?);
    if values.is_empty() {
        return Tensor::zeros(values.dtype(), &shape);
    }
    let indices = part(&proto.indices)?;
    let sizes =
        if indices.shape() == [values.len()] { Shape::from_elem(element_count(&shape)?, 1) } else { shape.clone() };
    let (expected, found) = (values.len() * sizes.len(), indices.len());
    check!(expected == found && found > 0, InvalidModel, "expected {expected} sparse indices, found {found}")?;
    let flat = |position: &[i64]| {
        position.iter().zip(&sizes).try_fold(0, |index, (&at, &size)| {
            check!((0..size as i64).contains(&at), InvalidModel, "sparse index {position:?} is outside {shape:?}")?;
            Ok(index * size + at as usize)
        })
    };
    let places = indices.ints()?.chunks(sizes.len()).map(flat).collect::<Result<Vec<_>>>()?;

    if let Ok(strings) = values.strings() {
        let mut all = try_collect((0..element_count(&shape)?).map(|_| Ok(Text::default())))?;
        places.into_iter().zip(strings).for_each(|(place, string)| all[place].clone_from(string));
        return Tensor::from_texts(&shape, all);
    }
    let size = values.dtype().size();
    Tensor::build(values.dtype(), &shape, |mut all| {
        for (place, element) in places.into_iter().zip(values.bytes().chunks_exact(size)) {
            all.bytes_mut()[place * size..][..size].copy_from_slice(element);
        }
        Ok(())
    })
}

pub fn text(bytes: &[u8]) -> Result<String> {
    Ok(str::from_utf8(bytes).map_err(|cause| error!(InvalidModel, "expected UTF-8 text: {cause}"))?.to_owned())
}

fn shape(dims: &[i64]) -> Result<Shape> {
    check!(dims.len() <= MAX_RANK, UnsupportedShape, "expected at most {MAX_RANK} axes, found {}", dims.len())?;
    let shape: Option<Shape> = dims.iter().map(|&size| usize::try_from(size).ok()).collect();
    let shape = shape.filter(|shape| element_count(shape).is_ok());
    shape.ok_or_else(|| error!(InvalidModel, "no tensor can have the shape {dims:?}"))
}

/// What `raw_data` would hold, made from the list that the standard assigns to the type.
fn listed_bytes(proto: &TensorProto, dtype: DType) -> Result<Buffer> {
    fn low_bytes<T: bytemuck::Pod>(list: &[T], width: usize) -> Result<Buffer> {
        let bytes: &[u8] = bytemuck::cast_slice(list);
        if width >= size_of::<T>() {
            return Buffer::copy_of(bytes);
        }
        let mut buffer = Buffer::zeroed(list.len() * width)?;
        let low = bytes.chunks_exact(size_of::<T>()).flat_map(|entry| &entry[..width]);
        buffer.bytes_mut().iter_mut().zip(low).for_each(|(place, &byte)| *place = byte);
        Ok(buffer)
    }
    match dtype {
        DType::F32 | DType::Complex64 => low_bytes(&proto.float_data, 4),
        DType::F64 | DType::Complex128 => low_bytes(&proto.double_data, 8),
        DType::I64 => low_bytes(&proto.int64_data, 8),
        DType::U32 | DType::U64 => low_bytes(&proto.uint64_data, dtype.size()),
        _ => low_bytes(&proto.int32_data, dtype.size()),
    }
}

/// Spreads elements that share a byte, lowest bits first, to a byte each.
fn unpack(dtype: DType, shape: &[usize], packed: &[u8]) -> Result<Tensor> {
    let (bits, signed) = (dtype.bits(), dtype.is_signed_integer());
    Tensor::build(dtype, shape, |mut view| {
        for (elements, &byte) in view.bytes_mut().chunks_mut(8 / bits).zip(packed) {
            for (position, element) in elements.iter_mut().enumerate() {
                let on_top = byte << (8 - bits * (position + 1));
                *element = if signed { (on_top as i8 >> (8 - bits)) as u8 } else { on_top >> (8 - bits) };
            }
        }
        Ok(())
    })
}
