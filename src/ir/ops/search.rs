//! Operators that find elements: the best, the non-zero and the distinct ones.

use std::cmp::Ordering;
use std::hash::Hash;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::vocabulary::key;
use crate::error::Result;
use crate::ir::{Builder, Evaluation, Inference, Operator, Relation, ValueId};
use crate::limits::memory;
use crate::tensor::{
    DType, Dim, Number, Symbol, Tensor, TensorType, TensorViewMut, Type, Value, strides, try_collect, try_with_capacity,
};

/// The order of numbers, with every NaN after all others.
fn compare(a: Number, b: Number) -> Ordering {
    match (a, b) {
        (Number::Int(a), Number::Int(b)) => a.cmp(&b),
        _ => {
            let (a, b) = (a.to_f64(), b.to_f64());
            a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
        }
    }
}

fn positions(shape: &[usize], position: impl Fn(usize) -> usize) -> Result<Value> {
    let fill = |mut view: TensorViewMut<'_>| {
        view.as_mut_slice::<i64>().iter_mut().enumerate().for_each(|(index, own)| *own = position(index) as i64);
        Ok(())
    };
    Ok(Tensor::build(DType::I64, shape, fill)?.into())
}

/// The `k` greatest or least elements along `axis`, best first, and their int64 positions. Among equals the earlier
/// one comes first, and a NaN is greater than every number.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TopK {
    pub axis: usize,
    pub k: Dim,
    pub greatest: bool,
}

impl Operator for TopK {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let mut y = cx.numeric(0)?.clone();
        cx.require("k", &self.k, Relation::AtMost, cx.axis(&y, self.axis)?)?;
        y.dims[self.axis] = self.k.clone();
        Ok(vec![y.clone().into(), y.with_dtype(DType::I64).into()])
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let (x, shape) = (cx.tensor(0)?, cx.output_shape(0)?);
        let (numbers, size, k) = (x.numbers()?, x.shape()[self.axis], shape[self.axis]);
        let inner = shape[self.axis + 1..].iter().product::<usize>();
        let place = |line: usize, position: usize| (line / inner * size + position) * inner + line % inner;
        let mut best = try_collect((0..shape.iter().product()).map(|_| Ok(0)))?;
        for (line, best) in best.chunks_mut(k.max(1)).enumerate() {
            let mut order = try_collect((0..size).map(|position| Ok((numbers.get(place(line, position)), position))))?;
            order.sort_by(|a, b| if self.greatest { compare(b.0, a.0) } else { compare(a.0, b.0) });
            best.iter_mut().zip(order).for_each(|(best, (_, position))| *best = position);
        }
        let line = |index: usize| index / (k * inner) * inner + index % inner;
        let position = |index: usize| best[line(index) * k + index / inner % k];
        let values =
            Tensor::assemble(x.dtype(), &shape, &[x], &mut |index| Ok((0, place(line(index), position(index)))))?;
        Ok(vec![values.into(), positions(&shape, position)?])
    }

    fn work(&self, inputs: &[&Type], _: &[&Type]) -> Dim {
        inputs[0].dims().iter().product::<Dim>() * 4
    }
}

/// The coordinates of the elements that are not zero, in storage order, as int64 `[rank, count]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct NonZero {
    pub count: Symbol,
}

/// Takes no branch on the data, which would be mispredicted on a mixed mask.
fn places_where<T>(elements: &[T], test: impl Fn(&T) -> bool) -> Result<Vec<usize>> {
    let count = elements.iter().filter(|element| test(element)).count();
    let (mut places, mut next) = (try_with_capacity(count + 1)?, 0);
    places.resize(count + 1, 0);
    for (place, element) in elements.iter().enumerate() {
        places[next] = place;
        next += usize::from(test(element));
    }
    places.truncate(count);
    Ok(places)
}

impl Operator for NonZero {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        cx.one(DType::I64, vec![cx.tensor(0)?.rank().into(), self.count.into()])
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let x = cx.tensor(0)?;
        let found = match x.dtype() {
            DType::String => places_where(x.strings()?, |text| !text.is_empty()),
            DType::Bool | DType::U8 | DType::I8 => places_where(x.bytes(), |&byte| byte != 0),
            DType::F32 => places_where(x.as_slice::<f32>()?, |&value| value != 0.0),
            DType::I64 => places_where(x.as_slice::<i64>()?, |&value| value != 0),
            DType::I32 => places_where(x.as_slice::<i32>()?, |&value| value != 0),
            _ => places_where(&x.floats()?, |&value| value != 0.0),
        };
        let mut rest = found?;
        let coordinates = Tensor::build(DType::I64, &[x.shape().len(), rest.len()], |mut view| {
            let rows = view.as_mut_slice::<i64>().chunks_mut(rest.len().max(1));
            for (row, stride) in rows.zip(strides(x.shape())) {
                // Neighbours mostly share a coordinate, which spares a division.
                let mut shared = 0;
                for (coordinate, rest) in row.iter_mut().zip(&mut rest) {
                    if stride == 1 {
                        shared = *rest;
                    } else if rest.wrapping_sub(shared * stride) >= stride {
                        shared = *rest / stride;
                    }
                    (*coordinate, *rest) = (shared as i64, *rest - shared * stride);
                }
            }
            Ok(())
        })?;
        Ok(vec![coordinates.into()])
    }

    fn binds(&self) -> &[Symbol] {
        std::slice::from_ref(&self.count)
    }

    fn work(&self, inputs: &[&Type], _: &[&Type]) -> Dim {
        inputs[0].dims().iter().product()
    }
}

/// Groups equal slices along the first axis. Gives three int64 lists: where each group first occurs, the group of
/// each slice, and the size of each group.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unique {
    /// Groups are in ascending order, or else in that of their first occurrence.
    pub sorted: bool,
    pub count: Symbol,
}

/// The groups of equal slices, numbered by their first occurrence.
#[derive(Default)]
struct Groups {
    firsts: Vec<usize>,
    /// The group of each slice.
    members: Vec<usize>,
    sizes: Vec<usize>,
}

impl Groups {
    fn of_slices<T: Hash + Eq>(elements: &[T], slices: usize) -> Result<Self> {
        match elements.len() / slices.max(1) {
            1 => Self::of(elements.iter()),
            len => Self::of((0..slices).map(|slice| &elements[slice * len..][..len])),
        }
    }

    fn of(slices: impl ExactSizeIterator<Item: Hash + Eq>) -> Result<Self> {
        // The map and the lists, each of which doubles as it grows.
        memory::check_room(slices.len(), 128)?;
        let members = Vec::with_capacity(slices.len());
        let (mut groups, mut numbers) = (Self { members, ..Self::default() }, foldhash::HashMap::default());
        for (slice, content) in slices.enumerate() {
            let group = *numbers.entry(content).or_insert_with(|| {
                groups.firsts.push(slice);
                groups.sizes.push(0);
                groups.firsts.len() - 1
            });
            groups.members.push(group);
            groups.sizes[group] += 1;
        }
        Ok(groups)
    }
}

impl Operator for Unique {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let (slices, groups) = (cx.axis(cx.tensor(0)?, 0)?.clone(), Dim::from(self.count));
        Ok([groups.clone(), slices, groups].map(|len| TensorType::new(DType::I64, [len]).into()).into())
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let x = cx.tensor(0)?;
        let (slices, len) = (x.shape()[0], x.shape()[1..].iter().product::<usize>());
        let elements: Box<dyn Fn(usize, usize) -> Ordering> = match x.strings() {
            Ok(strings) => Box::new(|a, b| strings[a].cmp(&strings[b])),
            Err(_) => {
                let numbers = x.numbers()?;
                Box::new(move |a, b| compare(numbers.get(a), numbers.get(b)))
            }
        };
        let order = |a: &usize, b: &usize| {
            (0..len)
                .map(|at| elements(a * len + at, b * len + at))
                .find(|order| order.is_ne())
                .unwrap_or(Ordering::Equal)
        };
        let Groups { firsts, members, sizes } = match x.dtype() {
            DType::String => Groups::of_slices(x.strings()?, slices)?,
            DType::I64 => Groups::of_slices(x.as_slice::<i64>()?, slices)?,
            _ => Groups::of_slices(&try_collect(x.numbers()?.iter().map(|number| Ok(key(number) as u64)))?, slices)?,
        };
        let mut ranked = Vec::from_iter(0..firsts.len());
        if self.sorted {
            ranked.sort_unstable_by(|&a, &b| order(&firsts[a], &firsts[b]));
        }
        let mut ranks = vec![0; ranked.len()];
        ranked.iter().enumerate().for_each(|(rank, &group)| ranks[group] = rank);
        Ok(vec![
            positions(&[ranked.len()], |rank| firsts[ranked[rank]])?,
            positions(&[slices], |slice| ranks[members[slice]])?,
            positions(&[ranked.len()], |rank| sizes[ranked[rank]])?,
        ])
    }

    fn binds(&self) -> &[Symbol] {
        std::slice::from_ref(&self.count)
    }

    fn work(&self, inputs: &[&Type], _: &[&Type]) -> Dim {
        inputs[0].dims().iter().product::<Dim>() * 16
    }
}

impl Builder {
    /// The values and their positions.
    pub fn top_k(&mut self, x: ValueId, axis: usize, k: Dim, greatest: bool) -> Result<[ValueId; 2]> {
        let outputs = self.add_node(Arc::new(TopK { axis, k, greatest }), &[x])?;
        Ok([outputs[0], outputs[1]])
    }

    pub fn non_zero(&mut self, x: ValueId) -> Result<ValueId> {
        // A second search would have a count of its own, which nothing could prove equal.
        if let Some(earlier) = self.earlier::<NonZero>(&[x]) {
            return Ok(earlier.output());
        }
        let count = self.new_size();
        self.apply(NonZero { count }, &[x])
    }
}
