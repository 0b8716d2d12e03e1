//! Lists of tensors.
//!
//! The builder's methods look through [`MakeSequence`], so a sequence whose length is known at load time leaves only
//! its tensors in the graph. The other operators run on the host, and the sizes of what they give are new symbols.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Sizes, wrap_index};
use crate::error::Result;
use crate::ir::{Builder, Evaluation, Graph, Inference, Operator, Relation, ValueId};
use crate::limits::memory;
use crate::tensor::{DType, Dim, Dims, Number, Shape, Symbol, Tensor, Type, Value};
use crate::{check, error};

/// Longer sequences are left to the run, since each change at load time copies the whole list.
const MAX_UNROLLED: usize = 1024;

/// The element type and, if known, the common rank.
fn sequence_type(ty: &Type) -> Result<(DType, Option<usize>)> {
    match *ty {
        Type::Sequence { dtype, rank } => Ok((dtype, rank)),
        _ => Err(error!(InvalidModel, "expected a sequence, found {ty}")),
    }
}

fn check_position(cx: &mut Inference<'_>, input: usize) -> Result<()> {
    cx.require("the position's element count", &cx.integer(input)?.count(), Relation::Equal, &Dim::ONE)
}

/// Where an element can be inserted: at any other, or after the last.
fn gap(position: i64, len: usize) -> Result<usize> {
    if position == len as i64 { Ok(len) } else { wrap_index(position, len) }
}

/// The sequence of the node's inputs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct MakeSequence {
    pub dtype: DType,
}

impl Operator for MakeSequence {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let ranks = (0..cx.input_count()).map(|input| Ok(cx.typed(input, self.dtype)?.rank()));
        let ranks = ranks.collect::<Result<Vec<_>>>()?;
        let rank = ranks.first().copied().filter(|first| ranks.iter().all(|rank| rank == first));
        Ok(vec![Type::Sequence { dtype: self.dtype, rank }])
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        Ok(vec![Value::Sequence(cx.inputs.iter().map(|input| input.tensor().cloned()).collect::<Result<_>>()?)])
    }

    fn folds(&self) -> bool {
        false
    }
}

/// Inputs: a sequence, a tensor, and optionally the position before which it goes instead of the end.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SequenceInsert;

impl Operator for SequenceInsert {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let (dtype, rank) = sequence_type(cx.ty(0)?)?;
        let added = cx.typed(1, dtype)?.rank();
        if cx.input_count() > 2 {
            check_position(cx, 2)?;
        }
        Ok(vec![Type::Sequence { dtype, rank: rank.filter(|&rank| rank == added) }])
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let tensors = cx.inputs[0].sequence()?;
        let at = if cx.inputs.len() > 2 { gap(cx.tensor(2)?.ints()?[0], tensors.len())? } else { tensors.len() };
        let (before, after) = tensors.split_at(at);
        Ok(vec![Value::Sequence(before.iter().chain([cx.tensor(1)?]).chain(after).cloned().collect())])
    }
}

/// Inputs: a sequence and the position to drop.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SequenceErase;

impl Operator for SequenceErase {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let (dtype, rank) = sequence_type(cx.ty(0)?)?;
        check_position(cx, 1)?;
        Ok(vec![Type::Sequence { dtype, rank }])
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let tensors = cx.inputs[0].sequence()?;
        let at = wrap_index(cx.tensor(1)?.ints()?[0], tensors.len())?;
        Ok(vec![Value::Sequence(tensors[..at].iter().chain(&tensors[at + 1..]).cloned().collect())])
    }
}

/// Inputs: a sequence and the position to read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SequenceAt {
    sizes: Vec<Symbol>,
}

impl Operator for SequenceAt {
    fn check_stored(&self, cx: &mut Inference<'_>) -> Result<()> {
        sequence_type(cx.ty(0)?).map(drop)
    }

    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        check_position(cx, 1)?;
        cx.one(cx.ty(0)?.dtype(), self.sizes.iter().map(|&size| size.into()).collect())
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let tensors = cx.inputs[0].sequence()?;
        Ok(vec![tensors[wrap_index(cx.tensor(1)?.ints()?[0], tensors.len())?].clone().into()])
    }

    fn binds(&self) -> &[Symbol] {
        &self.sizes
    }
}

/// The number of tensors, as an int64.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SequenceLength;

impl Operator for SequenceLength {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        sequence_type(cx.ty(0)?)?;
        cx.one(DType::I64, Vec::new())
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        cx.compute(|_| Ok(Number::Int(cx.inputs[0].sequence()?.len() as i128)))
    }
}

/// Joins a sequence's tensors along an axis, which may be a new one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SequenceConcat {
    axis: usize,
    new_axis: bool,
    sizes: Vec<Symbol>,
}

impl Operator for SequenceConcat {
    fn check_stored(&self, cx: &mut Inference<'_>) -> Result<()> {
        check!(self.axis < self.sizes.len(), InvalidModel, "the result has no axis {}", self.axis)?;
        sequence_type(cx.ty(0)?).map(drop)
    }

    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        cx.one(cx.ty(0)?.dtype(), self.sizes.iter().map(|&size| size.into()).collect())
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let part = |tensor: &Tensor| {
            let mut shape = Shape::from(tensor.shape());
            let fits = shape.len() + usize::from(self.new_axis) == self.sizes.len();
            check!(fits, MismatchingShape, "a tensor of shape {shape:?} has the wrong rank for its sequence")?;
            shape.insert_many(self.axis, self.new_axis.then_some(1));
            tensor.reshaped(&shape)
        };
        let mut parts = cx.inputs[0].sequence()?.iter().map(part).collect::<Result<Vec<_>>>()?;
        // As in Concat, an empty part may have any other sizes.
        if parts.iter().any(|part| part.shape()[self.axis] > 0) {
            parts.retain(|part| part.shape()[self.axis] > 0);
        }
        Ok(vec![join_tensors(&parts, self.axis)?.into()])
    }

    fn binds(&self) -> &[Symbol] {
        &self.sizes
    }
}

/// Concatenates tensors of one type and rank, after checking their sizes.
pub(super) fn join_tensors(parts: &[Tensor], axis: usize) -> Result<Tensor> {
    let first = parts.first().ok_or_else(|| error!(InvalidData, "there are no tensors to join"))?;
    let beside = |tensor: &'_ Tensor| [&tensor.shape()[..axis], &tensor.shape()[axis + 1..]].concat();
    if let Some(odd) = parts.iter().find(|part| beside(part) != beside(first)) {
        return Err(error!(MismatchingShape, "cannot join shapes {:?} and {:?}", first.shape(), odd.shape()));
    }
    let mut shape = Shape::from(first.shape());
    shape[axis] = parts.iter().fold(0, |total: usize, part| total.saturating_add(part.shape()[axis]));
    if shape.contains(&0) {
        return Tensor::zeros(first.dtype(), &shape);
    }
    let outer: usize = shape[..axis].iter().product();
    let runs = (0..outer).flat_map(|row| parts.iter().map(move |part| (part, row, part.len() / outer)));
    if first.dtype() == DType::String {
        let mut strings =
            runs.flat_map(|(part, row, len)| part.strings().map(|all| &all[row * len..][..len])).flatten();
        return Tensor::from_string_fn(&shape, |_| Ok(strings.next().cloned().unwrap_or_default()));
    }
    Tensor::build(first.dtype(), &shape, |mut view| {
        let mut rest = view.bytes_mut();
        for (part, row, len) in runs {
            let bytes = len * first.dtype().size();
            let (run, later) = rest.split_at_mut(bytes);
            run.copy_from_slice(&part.bytes()[row * bytes..][..bytes]);
            rest = later;
        }
        Ok(())
    })
}

/// Cuts a tensor along an axis. The second input is the length of each piece, or a list of the pieces' lengths.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SequenceSplit {
    pub axis: usize,
    /// For pieces of length 1: they lose the axis.
    pub drops_axis: bool,
}

impl SequenceSplit {
    /// The length of each piece of an axis of `size`, unless there are more than `limit`.
    fn lengths(split: &Tensor, size: usize, limit: usize) -> Result<Vec<usize>> {
        let given = split.ints()?;
        if let ([], &[step]) = (split.shape(), given.as_slice()) {
            check!(step > 0, InvalidData, "expected a positive length, found {step}")?;
            let step = step as usize;
            check!(size.div_ceil(step) <= limit, UnsupportedShape, "a sequence holds at most {limit} tensors")?;
            return Ok((0..size).step_by(step).map(|start| step.min(size - start)).collect());
        }
        let adds_up =
            given.iter().all(|&len| len >= 0) && given.iter().map(|&len| len as u128).sum::<u128>() == size as u128;
        check!(adds_up, InvalidData, "expected lengths that add up to {size}, found {split:?}")?;
        check!(given.len() <= limit, UnsupportedShape, "a sequence holds at most {limit} tensors")?;
        Ok(given.into_iter().map(|len| len as usize).collect())
    }
}

impl Operator for SequenceSplit {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let (x, split) = (cx.tensor(0)?, cx.integer(1)?);
        cx.axis(x, self.axis)?;
        check!(split.rank() <= 1, InvalidModel, "expected a length or a list of lengths, found {split}")?;
        Ok(vec![Type::Sequence { dtype: x.dtype, rank: Some(x.rank() - usize::from(self.drops_axis)) }])
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        const MAX_PIECES: usize = 1 << 24;
        let x = cx.tensor(0)?;
        let (size, inner) = (x.shape()[self.axis], x.shape()[self.axis + 1..].iter().product::<usize>());
        let (lengths, mut pieces, mut start) = (Self::lengths(cx.tensor(1)?, size, MAX_PIECES)?, Vec::new(), 0);
        memory::check_room(lengths.len(), 4 * size_of::<Tensor>())?;
        for len in lengths {
            let mut shape = Shape::from(x.shape());
            shape[self.axis] = len;
            if self.drops_axis {
                check!(shape.remove(self.axis) == 1, InvalidData, "a piece of length {len} cannot lose its axis")?;
            }
            let locate = &mut |index| Ok((0, (index / (len * inner) * size + start) * inner + index % (len * inner)));
            pieces.push(Tensor::assemble(x.dtype(), &shape, &[x], locate)?);
            start += len;
        }
        Ok(vec![Value::Sequence(pieces.into())])
    }
}

impl Graph {
    /// The tensors of a sequence whose length is known at load time.
    pub(crate) fn elements(&self, sequence: ValueId) -> Option<&[ValueId]> {
        self.made_by::<MakeSequence>(sequence).map(|(_, elements)| elements)
    }
}

impl Builder {
    pub fn sequence(&mut self, dtype: DType, elements: &[ValueId]) -> Result<ValueId> {
        self.apply(MakeSequence { dtype }, elements)
    }

    /// The elements of a short known sequence, with a constant position in it that `resolve` accepts.
    fn known_position(
        &self,
        sequence: ValueId,
        position: Option<ValueId>,
        resolve: fn(i64, usize) -> Result<usize>,
    ) -> Option<(Vec<ValueId>, usize)> {
        let elements = self.elements(sequence).filter(|elements| elements.len() <= MAX_UNROLLED)?;
        let position = position.map_or(Some(elements.len() as f64), |position| self.as_scalar(position))?;
        Some((elements.to_vec(), resolve(position as i64, elements.len()).ok()?))
    }

    /// The rank of a sequence's tensors, which must be known and the same for all.
    pub fn element_rank(&self, sequence: ValueId) -> Result<usize> {
        let unknown = || error!(UnsupportedShape, "the rank of the sequence's tensors is not known before the run");
        sequence_type(self.ty(sequence))?.1.ok_or_else(unknown)
    }

    /// Inserts before `position`, or at the end.
    pub fn sequence_insert(
        &mut self,
        sequence: ValueId,
        tensor: ValueId,
        position: Option<ValueId>,
    ) -> Result<ValueId> {
        let Some((mut elements, at)) = self.known_position(sequence, position, gap) else {
            return self.apply(SequenceInsert, &[sequence, tensor].into_iter().chain(position).collect::<Vec<_>>());
        };
        elements.insert(at, tensor);
        self.sequence(self.dtype(sequence), &elements)
    }

    pub fn sequence_erase(&mut self, sequence: ValueId, position: ValueId) -> Result<ValueId> {
        let Some((mut elements, at)) = self.known_position(sequence, Some(position), wrap_index) else {
            return self.apply(SequenceErase, &[sequence, position]);
        };
        elements.remove(at);
        self.sequence(self.dtype(sequence), &elements)
    }

    pub fn sequence_at(&mut self, sequence: ValueId, position: ValueId) -> Result<ValueId> {
        if let Some((elements, at)) = self.known_position(sequence, Some(position), wrap_index) {
            return Ok(elements[at]);
        }
        let sizes = (0..self.element_rank(sequence)?).map(|_| self.new_size()).collect();
        let element = self.apply(SequenceAt { sizes }, &[sequence, position])?;
        // The sizes that all candidates share stay known.
        let mut dims = self.dims(element).to_vec();
        if let Some([first, others @ ..]) = self.elements(sequence) {
            for (axis, size) in self.dims(*first).iter().enumerate() {
                if others.iter().all(|&other| self.dims(other)[axis] == *size) {
                    dims[axis] = size.clone();
                }
            }
        }
        self.reshape(element, &dims)
    }

    /// The same sequence as one of known length, given the rank of each of its tensors.
    pub fn sequence_of_ranks(&mut self, sequence: ValueId, ranks: &[usize]) -> Result<ValueId> {
        let mut elements = Vec::new();
        for (position, &rank) in ranks.iter().enumerate() {
            let (sizes, position) =
                ((0..rank).map(|_| self.new_size()).collect(), self.scalar(DType::I64, position as f64)?);
            elements.push(self.apply(SequenceAt { sizes }, &[sequence, position])?);
        }
        self.sequence(self.dtype(sequence), &elements)
    }

    pub fn sequence_length(&mut self, sequence: ValueId) -> Result<ValueId> {
        match self.elements(sequence) {
            Some(elements) => self.sizes(Sizes::scalar(DType::I64, elements.len().into())),
            None => self.apply(SequenceLength, &[sequence]),
        }
    }

    pub fn sequence_concat(&mut self, sequence: ValueId, axis: usize, new_axis: bool) -> Result<ValueId> {
        let rank = self.element_rank(sequence)? + usize::from(new_axis);
        check!(axis < rank, InvalidModel, "a result of rank {rank} has no axis {axis}")?;
        if let Some(elements) = self.elements(sequence).map(<[_]>::to_vec) {
            let added: &[usize] = if new_axis { &[axis] } else { &[] };
            let parts = elements.into_iter().map(|part| self.unsqueeze(part, added)).collect::<Result<Vec<_>>>()?;
            return self.concat(&parts, axis);
        }
        let sizes = (0..rank).map(|_| self.new_size()).collect();
        Ok(self.add_node(Arc::new(SequenceConcat { axis, new_axis, sizes }), &[sequence])?[0])
    }

    pub fn sequence_split(&mut self, x: ValueId, split: ValueId, op: SequenceSplit) -> Result<ValueId> {
        self.infer(&[x, split], |cx| op.infer(cx))?;
        let size = self.dims(x)[op.axis].clone();
        let lengths: Dims = if self.dims(split).first().and_then(Dim::as_usize).is_some_and(|len| len <= MAX_UNROLLED) {
            let lengths = self.read_sizes(split)?;
            self.require("the sum of the lengths", &lengths.iter().sum(), Relation::Equal, &size)?;
            lengths
        } else if let Some((split, size)) = self.as_constant(split).zip(size.as_usize())
            && let Ok(lengths) = SequenceSplit::lengths(split, size, MAX_UNROLLED)
        {
            lengths.into_iter().map(Dim::from).collect()
        } else {
            return self.apply(op, &[x, split]);
        };
        let (mut pieces, mut start) = (Vec::new(), Dim::ZERO);
        for len in lengths {
            let piece = self.narrow(x, op.axis, &start, &len)?;
            pieces.push(if op.drops_axis { self.squeeze(piece, &[op.axis])? } else { piece });
            start = start + len;
        }
        self.sequence(self.dtype(x), &pieces)
    }
}
