//! Finding labels, words and runs of words in fixed lists.

use std::collections::HashMap;

use foldhash::HashMap as QuickMap;
use serde::{Deserialize, Serialize};

use super::table::Table;
use crate::check;
use crate::error::Result;
use crate::ir::{Builder, Evaluation, Inference, Operator, ValueId};
use crate::tensor::{DType, Number, Tensor, Text, Type, Value};

#[derive(Serialize, Deserialize)]
enum Keys {
    Words(QuickMap<Text, usize>),
    Numbers(QuickMap<i128, usize>),
}

/// Equal numbers of one type get equal keys, and so do all NaNs.
pub(super) fn key(number: Number) -> i128 {
    match number {
        Number::Int(value) => value,
        Number::Float(value) if value.is_nan() => -1,
        Number::Float(value) => (value + 0.0).to_bits().into(),
    }
}

/// The int64 position of each element in a list: the last if it is there twice, the list's length if it is missing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Locate {
    keys: Table<Keys>,
    dtype: DType,
    len: usize,
    /// A missing element fails the run instead.
    strict: bool,
}

impl Locate {
    pub fn new(list: &Tensor, strict: bool) -> Result<Self> {
        let keys = match list.strings() {
            Ok(words) => Keys::Words(words.iter().cloned().zip(0..).collect()),
            Err(_) => Keys::Numbers(list.numbers()?.iter().map(key).zip(0..).collect()),
        };
        Ok(Self { keys: keys.into(), dtype: list.dtype(), len: list.len(), strict })
    }

    pub fn positions(&self, x: &Tensor) -> Result<Tensor> {
        match (&*self.keys, x.as_slice::<i64>()) {
            (Keys::Words(words), _) => self.list(x, x.strings()?.iter().map(|word| words.get(word))),
            (Keys::Numbers(numbers), Ok(whole)) => {
                // Categories are mostly counted from zero, and a long input repays a table of the first ones.
                let first = Vec::from_iter((0..self.len.min(whole.len() / 4) as i128).map(|own| numbers.get(&own)));
                let find =
                    |&own: &i64| first.get(own as usize).map_or_else(|| numbers.get(&own.into()), |&found| found);
                self.list(x, whole.iter().map(find))
            }
            (Keys::Numbers(numbers), _) => self.list(x, x.numbers()?.iter().map(|own| numbers.get(&key(own)))),
        }
    }

    fn list<'a>(&self, x: &Tensor, found: impl Iterator<Item = Option<&'a usize>>) -> Result<Tensor> {
        Tensor::build(DType::I64, x.shape(), |mut positions| {
            for (index, (position, found)) in positions.as_mut_slice::<i64>().iter_mut().zip(found).enumerate() {
                check!(
                    found.is_some() || !self.strict,
                    InvalidData,
                    "element {index} is none of the known categories"
                )?;
                *position = *found.unwrap_or(&self.len) as i64;
            }
            Ok(())
        })
    }
}

impl Operator for Locate {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        cx.one(DType::I64, cx.typed(0, self.dtype)?.dims.clone())
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        Ok(vec![self.positions(cx.tensor(0)?)?.into()])
    }
}

/// Counts known runs of tokens along the last axis of an int64 tensor, as float32.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CountNgrams {
    /// The column of the result in which each run is counted.
    #[serde(with = "as_pairs")]
    columns: Table<HashMap<Vec<i64>, usize>>,
    /// The distinct lengths of the runs.
    lengths: Vec<usize>,
    width: usize,
    /// A run may also pass over up to this many tokens between each two of its own, the same number each time.
    max_skip: usize,
}

/// Stores a map as a list of pairs, since the key of a stored map must be a name or a number.
mod as_pairs {
    use serde::{Deserialize, Deserializer, Serializer};

    type Columns = super::Table<super::HashMap<Vec<i64>, usize>>;

    pub fn serialize<S: Serializer>(columns: &Columns, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(columns.iter())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Columns, D::Error> {
        Ok(Vec::deserialize(deserializer)?.into_iter().collect::<super::HashMap<_, _>>().into())
    }
}

impl CountNgrams {
    /// Every run must have a token, and a column below `width`.
    pub fn new(columns: HashMap<Vec<i64>, usize>, width: usize, max_skip: usize) -> Self {
        let mut lengths: Vec<usize> = columns.keys().map(Vec::len).collect();
        lengths.sort_unstable();
        lengths.dedup();
        Self { columns: columns.into(), lengths, width, max_skip }
    }

    fn count(&self, tokens: &[i64], counts: &mut [f32]) {
        let mut run = Vec::new();
        for &length in &self.lengths {
            let longest_step = if length == 1 { 1 } else { tokens.len().min(self.max_skip.saturating_add(1)) };
            for step in 1..=longest_step {
                for window in tokens.windows((length - 1) * step + 1) {
                    run.clear();
                    run.extend(window.iter().step_by(step));
                    self.columns.get(&run).into_iter().for_each(|&column| counts[column] += 1.0);
                }
            }
        }
    }
}

impl Operator for CountNgrams {
    fn check_stored(&self, _: &mut Inference<'_>) -> Result<()> {
        let fits = self.lengths.iter().all(|length| (1..1 << 16).contains(length))
            && self.columns.values().all(|&column| column < self.width);
        check!(fits, InvalidModel, "an n-gram has no length or no column")
    }

    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let x = cx.typed(0, DType::I64)?;
        check!(x.rank() > 0, InvalidModel, "expected a list of tokens, found {x}")?;
        cx.one(DType::F32, [&x.dims[..x.rank() - 1], &[self.width.into()]].concat())
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let x = cx.tensor(0)?;
        let rows = x.as_slice::<i64>()?.chunks(x.shape()[x.shape().len() - 1].max(1));
        let counts = Tensor::build(DType::F32, &cx.output_shape(0)?, |mut view| {
            rows.zip(view.as_mut_slice().chunks_mut(self.width.max(1)))
                .for_each(|(row, counts)| self.count(row, counts));
            Ok(())
        })?;
        Ok(vec![counts.into()])
    }
}

impl Builder {
    /// Replaces each element of `x` that is among `keys` by the one of `values` at that position, and any other by
    /// the one element of `default`.
    pub fn translate(&mut self, x: ValueId, keys: &Tensor, values: Tensor, default: Tensor) -> Result<ValueId> {
        let (expected, found) = (keys.len(), values.len());
        check!(expected == found, InvalidModel, "expected {expected} values for as many keys, found {found}")?;
        check!(default.len() == 1, InvalidModel, "expected one default, found {default:?}")?;
        let parts = [self.constant(values.reshaped(&[found])?), self.constant(default.reshaped(&[1])?)];
        let (table, positions) = (self.concat(&parts, 0)?, self.apply(Locate::new(keys, false)?, &[x])?);
        self.gather(table, positions, 0)
    }
}
