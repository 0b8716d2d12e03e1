//! Rotary position embeddings.

use super::heads::{self, dims_of};
use crate::error::Result;
use crate::ir::ops::{Binary, GatherElements, Rotate};
use crate::ir::{Builder, Relation, ValueId};
use crate::loader::onnx::ops::{Node, Outputs};
use crate::tensor::{DType, Dim, Number, Tensor};
use crate::{check, error};

/// Turns the leading pairs of each head of `[batch, positions, heads, width]`. `angles` are the cosines and sines,
/// `[batch, positions, pairs]`. A pair is two neighbours if `interleaved`, else one element from each half.
pub(super) fn rotate(b: &mut Builder, x: ValueId, angles: [ValueId; 2], interleaved: bool) -> Result<ValueId> {
    rotate_heads(b, x, 2, angles, interleaved)
}

/// [`rotate`] with the heads along axis 1 or 2.
fn rotate_heads(
    b: &mut Builder,
    x: ValueId,
    head_axis: usize,
    angles: [ValueId; 2],
    interleaved: bool,
) -> Result<ValueId> {
    let ([batch, positions, pairs], dtype) = (dims_of(b, angles[0], "the cosines")?, b.dtype(x));
    let (mut dims, member_axis) = (vec![batch, positions, pairs * 2], 3 + usize::from(interleaved));
    dims.insert(head_axis, Dim::ONE);
    let [cos, sin] = angles.map(|table| {
        let table =
            b.cast(table, dtype.computing_type()).and_then(|table| b.unsqueeze(table, &[head_axis, member_axis]))?;
        b.concat(&[table, table], member_axis).and_then(|table| b.reshape(table, &dims))
    });
    let x = b.cast(x, dtype.computing_type())?;
    let y = b.apply(Rotate { interleaved }, &[x, cos?, sin?])?;
    b.cast_back(y, dtype)
}

/// The rows of the cosine and sine tables for `positions`.
pub(super) fn angles_at(b: &mut Builder, [cos, sin]: [ValueId; 2], positions: ValueId) -> Result<[ValueId; 2]> {
    Ok([b.gather(cos, positions, 0)?, b.gather(sin, positions, 0)?])
}

/// Rotates the node's first input, which is `[batch, heads, positions, width]` or has `heads` heads packed.
fn rotate_input(n: &Node<'_>, b: &mut Builder, heads: Dim, mut angles: [ValueId; 2]) -> Result<Outputs> {
    let (x, interleaved) = (n.input(0)?, n.attr_or("interleaved", false)?);
    let is_packed = b.rank(x) == 3;
    check!(
        !is_packed || heads != Dim::ZERO,
        InvalidModel,
        "expected the attribute \"num_heads\" for an input of rank 3"
    )?;
    let x = if is_packed { heads::unpack_heads(b, x, heads)? } else { x };
    dims_of::<4>(b, x, "the input")?;
    let turned = n.attr::<usize>("rotary_embedding_dim")?.filter(|&turned| turned > 0);
    let pairs = turned.map_or_else(|| b.dims(x)[3].clone(), Dim::from).floor_div(2);
    for table in &mut angles {
        *table = b.narrow(*table, 2, 0, &pairs)?;
    }
    let y = rotate_heads(b, x, if is_packed { 2 } else { 1 }, angles, interleaved)?;
    Ok(vec![if is_packed { heads::pack_heads(b, y)? } else { y }])
}

pub(super) fn standard(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    let tables = [n.input(1)?, n.input(2)?];
    let angles = n.optional(3).map_or(Ok(tables), |positions| angles_at(b, tables, positions))?;
    rotate_input(n, b, n.attr_or::<usize>("num_heads", 0)?.into(), angles)
}

pub(super) fn microsoft(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    // ONNX Runtime's CPU kernel gives the same whatever these are.
    ["is_packed_batching", "scale"].into_iter().for_each(|name| n.ignore(name));
    let [x, positions, cos, sin] = n.inputs()?;
    check!(matches!(b.rank(x), 3 | 4), InvalidModel, "expected rank 3 or 4, found {}", b.ty(x))?;
    let (dims, mut positions) = (b.dims(x).to_vec(), b.cast(positions, DType::I64)?);
    if b.rank(positions) < 2 {
        positions = b.positions_from(positions, &dims[dims.len() - 2])?;
    }
    let heads = match n.attr_or::<usize>("num_heads", 0)? {
        0 => dims[2].floor_div(&dims_of::<2>(b, cos, "the cosines")?[1] * 2),
        heads => heads.into(),
    };
    let angles = angles_at(b, [cos, sin], positions)?;
    rotate_input(n, b, heads, angles)
}

/// Qwen-VL's form: each pair turns by a token's time, row or column.
pub(super) fn multimodal(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    n.ignore("is_packed_batching");
    let ([_, positions, cos, sin], sections) = (n.inputs()?, n.required::<Vec<usize>>("mrope_section")?);
    let ([streams, ..], [_, stored]) = (dims_of::<3>(b, positions, "the positions")?, dims_of(b, cos, "the cosines")?);
    b.require("the number of position streams", &streams, Relation::Equal, &3.into())?;
    let &[times, rows, columns] = &sections[..] else {
        return Err(error!(InvalidModel, "attribute \"mrope_section\": expected three sizes, found {sections:?}"));
    };
    let (pairs, stored) =
        (times.saturating_add(rows).saturating_add(columns), n.fixed(b, &stored, "the number of angles")?);
    check!(pairs <= stored, InvalidModel, "expected sections of at most {stored} pairs in all, found {sections:?}")?;
    let takes_turns = n.attr_or("mrope_layout", false)?;
    let stream = |pair: usize| match takes_turns {
        true if pair / 3 < sections[pair % 3] => pair % 3,
        true => 0,
        false => usize::from(pair >= times) + usize::from(pair >= times + rows),
    };
    let streams = b.constant(Tensor::from_fn(DType::I64, &[pairs], |pair| Ok(Number::Int(stream(pair) as i128)))?);
    let own = b.gather(positions, streams, 0).and_then(|own| b.move_axis(own, 0, 2))?;
    let dims @ [batch, length, _] = &dims_of(b, own, "the positions")?;
    let own = b.reshape(own, &[batch * length, pairs.into()]).and_then(|own| b.non_negative(own))?;
    let [cos, sin] = [cos, sin].map(|table| {
        let angles = b.apply(GatherElements { axis: 0 }, &[table, own]).and_then(|angles| b.reshape(angles, dims))?;
        b.with_scalar(Binary::Mul, angles, n.attr_or("scale", 1.0)?)
    });
    rotate_input(n, b, n.attr_or::<usize>("num_heads", 0)?.into(), [cos?, sin?])
}
