//! What a product or convolution does to its sums before it stores them.

use serde::{Deserialize, Serialize};

use super::{Binary, Unary};
use crate::check;
use crate::error::Result;
use crate::ir::{Evaluation, Inference};
use crate::tensor::{DType, Dim, Number, Value};

/// `activation(sum + bias + residual)`. The bias and the residual follow the node's two operands, in that order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Epilogue {
    /// A list with one element for each position along the last axis.
    pub bias: bool,
    /// A tensor with as many elements as the result, in the same order.
    pub residual: bool,
    /// For floats only, and one that keeps their type.
    pub activation: Option<Unary>,
}

impl Epilogue {
    /// The position of the bias among the node's inputs.
    pub fn bias_input(&self) -> Option<usize> {
        self.bias.then_some(2)
    }

    /// The position of the residual among the node's inputs.
    pub fn residual_input(&self) -> Option<usize> {
        self.residual.then_some(2 + usize::from(self.bias))
    }

    pub(super) fn infer(&self, cx: &mut Inference<'_>, dtype: DType, dims: &[Dim]) -> Result<()> {
        if let Some(activation) = self.activation {
            let fits = dtype.is_float() && activation.result_dtype(dtype)? == dtype;
            check!(fits, InvalidModel, "{activation:?} is no activation for {dtype}")?;
        }
        if let Some(bias) = self.bias_input() {
            cx.same_shape("the shape of the bias", &cx.typed(bias, dtype)?.dims, &dims[dims.len() - 1..])?;
        }
        if let Some(residual) = self.residual_input() {
            cx.unify("the element count of the residual", &cx.typed(residual, dtype)?.count(), &dims.iter().product())?;
        }
        Ok(())
    }

    /// Computes the output from the products that `terms` visits for each element, as flat indices into the operands.
    pub(super) fn evaluate(
        &self,
        cx: &Evaluation<'_>,
        mut terms: impl FnMut(usize, &mut dyn FnMut(usize, usize)),
    ) -> Result<Vec<Value>> {
        let (a, b, is_float) = (cx.tensor(0)?.numbers()?, cx.tensor(1)?.numbers()?, cx.output_dtype(0).is_float());
        let addends = (self.bias_input().into_iter().chain(self.residual_input()))
            .map(|input| Ok((cx.tensor(input)?.numbers()?, cx.tensor(input)?.len())))
            .collect::<Result<Vec<_>>>()?;
        cx.compute(|index| {
            let (mut float, mut integer) = (0.0, 0i128);
            if is_float {
                terms(index, &mut |i, j| float += a.float(i) * b.float(j));
            } else {
                terms(index, &mut |i, j| integer = integer.wrapping_add(a.int(i).wrapping_mul(b.int(j))));
            }
            let mut sum = if is_float { Number::Float(float) } else { Number::Int(integer) };
            for (addend, len) in &addends {
                sum = Binary::Add.on_numbers(sum, addend.get(index % len))?;
            }
            Ok(self.activation.map_or(sum, |activation| Number::Float(activation.on_float(sum.to_f64()))))
        })
    }
}
