//! What lists of sparse features need beside lookups: walking bags, finding buckets and checking indices.

use serde::{Deserialize, Serialize};

use super::Bags;
use crate::error::Result;
use crate::ir::{Builder, Evaluation, Inference, Operator, ValueId};
use crate::tensor::{DType, Dim, Number, Symbol, Tensor, Type, Value};
use crate::{check, error};

/// What [`BagMembers`] tells of each member.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Membership {
    /// The number of its bag.
    Bag,
    /// Its position in its bag.
    Position,
}

/// From a list of bag lengths, an int32 list with one entry for each member of each bag.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BagMembers {
    pub membership: Membership,
    /// What the lengths must add up to.
    pub count: Dim,
    /// The symbol that `count` is, if this node binds it.
    pub counted: Option<Symbol>,
}

impl Operator for BagMembers {
    fn check_stored(&self, _: &mut Inference<'_>) -> Result<()> {
        let fits = self.counted.is_none_or(|symbol| self.count == symbol.into());
        check!(fits, InvalidModel, "the count {} is not the one that is found", self.count)
    }

    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let lengths = cx.integer(0)?;
        check!(lengths.rank() == 1, InvalidModel, "expected a list of lengths, found {lengths}")?;
        cx.one(DType::I32, vec![self.count.clone()])
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let lengths = cx.tensor(0)?;
        let sum = lengths.ints()?.into_iter().fold(0, |sum: usize, length| sum.saturating_add(length.max(0) as usize));
        let count = if self.counted.is_some() { sum } else { cx.bindings.size(&self.count)? };
        check!(i32::try_from(count).is_ok(), InvalidData, "the lengths add up to {count}, which int32 cannot count")?;
        let bags = Bags::Lengths.ranges(Some(lengths), &[count])?;
        let members = Tensor::build(DType::I32, &[count], |mut view| {
            for (bag, range) in bags.into_iter().enumerate() {
                for (position, member) in view.as_mut_slice::<i32>()[range].iter_mut().enumerate() {
                    *member = if self.membership == Membership::Bag { bag } else { position } as i32;
                }
            }
            Ok(())
        })?;
        Ok(vec![members.into()])
    }

    fn binds(&self) -> &[Symbol] {
        self.counted.as_slice()
    }
}

/// Inputs: numbers, and an ascending list of the same type. Gives for each number, as int32, how many entries of the
/// list are less than it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SearchSorted;

impl Operator for SearchSorted {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let x = cx.numeric(0)?;
        cx.typed(1, x.dtype)?;
        cx.one(DType::I32, x.dims.clone())
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let (x, sorted) = (cx.tensor(0)?.numbers()?, cx.tensor(1)?);
        let (floats, ints) = (sorted.floats()?, sorted.ints()?);
        cx.compute(|index| {
            let below = match x.get(index) {
                Number::Float(value) => floats.partition_point(|&entry| entry < value),
                Number::Int(value) => ints.partition_point(|&entry| i128::from(entry) < value),
            };
            Ok(Number::Int(below as i128))
        })
    }
}

/// Its input, unless an element is negative, which fails the run. For indices that must not count from the end.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct NonNegative;

impl Operator for NonNegative {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        Ok(vec![cx.integer(0)?.clone().into()])
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        match cx.tensor(0)?.numbers()?.iter().map(Number::to_i128).find(|&index| index < 0) {
            Some(index) => Err(error!(InvalidData, "expected an index of 0 or more, found {index}")),
            None => Ok(cx.inputs.to_vec()),
        }
    }
}

impl Builder {
    /// Without a `count`, the length of the result is a new symbol.
    pub fn bag_members(&mut self, membership: Membership, lengths: ValueId, count: Option<Dim>) -> Result<ValueId> {
        let (count, counted) = match count {
            Some(count) => (count, None),
            None => {
                let symbol = self.new_size();
                (symbol.into(), Some(symbol))
            }
        };
        self.apply(BagMembers { membership, count, counted }, &[lengths])
    }

    pub fn non_negative(&mut self, indices: ValueId) -> Result<ValueId> {
        self.apply(NonNegative, &[indices])
    }
}
