//! Running totals.

use serde::{Deserialize, Serialize};

use super::Reduction;
use crate::error::Result;
use crate::ir::{Evaluation, Inference, Operator};
use crate::tensor::{DType, Number, Type, Value, try_collect};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Accumulation {
    Sum,
    Product,
    /// The logarithm of the sum of exponentials, for floats.
    LogSumExp,
}

impl Accumulation {
    fn start(self, dtype: DType) -> Number {
        match self {
            Self::Sum => Reduction::Sum.identity(dtype),
            Self::Product => Reduction::Product.identity(dtype),
            Self::LogSumExp => Number::Float(f64::NEG_INFINITY),
        }
    }

    fn step(self, total: Number, next: Number) -> Result<Number> {
        let (a, b) = (total.to_f64(), next.to_f64());
        match self {
            Self::Sum => Reduction::Sum.combiner().on_numbers(total, next),
            Self::Product => Reduction::Product.combiner().on_numbers(total, next),
            // Equal infinities have no difference.
            Self::LogSumExp if a == b => Ok(Number::Float(a + std::f64::consts::LN_2)),
            Self::LogSumExp => Ok(Number::Float(a.max(b) + (-(a - b).abs()).exp().ln_1p())),
        }
    }
}

/// Each element becomes the total of its line along `axis` up to its own position.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cumulative {
    pub accumulation: Accumulation,
    pub axis: usize,
    /// The element itself is left out of its total.
    pub exclusive: bool,
    /// Totals run from the end of the line.
    pub reverse: bool,
}

impl Operator for Cumulative {
    fn name(&self) -> String {
        format!("Cumulative{:?}", self.accumulation)
    }

    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let x = if self.accumulation == Accumulation::LogSumExp { cx.float(0)? } else { cx.numeric(0)? };
        cx.axis(x, self.axis)?;
        Ok(vec![x.clone().into()])
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let x = cx.tensor(0)?;
        let (size, inner) = (x.shape()[self.axis], x.shape()[self.axis + 1..].iter().product::<usize>());
        let mut elements = try_collect(x.numbers()?.iter().map(Ok))?;
        for block in elements.chunks_mut((size * inner).max(1)) {
            for first in 0..inner {
                let mut total = self.accumulation.start(x.dtype());
                for step in 0..size {
                    let element = &mut block[first + inner * if self.reverse { size - 1 - step } else { step }];
                    let including = self.accumulation.step(total, *element)?;
                    *element = if self.exclusive { total } else { including };
                    total = including;
                }
            }
        }
        cx.compute(|index| Ok(elements[index]))
    }
}
