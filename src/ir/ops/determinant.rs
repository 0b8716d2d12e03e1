//! The determinant.

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::ir::{Evaluation, Inference, Operator};
use crate::tensor::{DType, Dim, Overflow, Tensor, Type, Value};
use crate::{check, pool};

/// The steps of elimination that are worth handing to another thread.
const STEPS_PER_TASK: usize = 4096;

/// `[..., M, M]` gives `[...]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Determinant;

/// Gaussian elimination with partial pivoting, in place.
fn eliminate(matrix: &mut [f64], size: usize) -> f64 {
    let mut product = 1.0;
    for step in 0..size {
        let magnitude = |row: &usize| matrix[row * size + step].abs();
        let best = (step..size).max_by(|a, b| magnitude(a).total_cmp(&magnitude(b))).unwrap_or(step);
        (step..size).for_each(|column| matrix.swap(step * size + column, best * size + column));
        let (done, below) = matrix.split_at_mut((step + 1) * size);
        let pivot_row = &done[step * size + step..];
        if pivot_row[0] == 0.0 {
            return 0.0;
        }
        product *= if best == step { pivot_row[0] } else { -pivot_row[0] };
        for row in below.chunks_exact_mut(size) {
            let factor = row[step] / pivot_row[0];
            row[step..].iter_mut().zip(pivot_row).for_each(|(element, above)| *element -= factor * above);
        }
    }
    product
}

impl Operator for Determinant {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let x = cx.float(0)?;
        check!(x.rank() >= 2, InvalidModel, "expected matrices, found {x}")?;
        let (batch, matrix) = x.dims.split_at(x.rank() - 2);
        cx.unify("the column count of a square matrix", &matrix[1], &matrix[0])?;
        cx.one(x.dtype, batch.to_vec())
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let (x, shape) = (cx.tensor(0)?, cx.output_shape(0)?);
        let (numbers, size) = (x.numbers()?, x.shape()[shape.len()]);
        let determinants = Tensor::build(DType::F64, &shape, |mut view| {
            let grain = STEPS_PER_TASK.div_ceil(size.saturating_pow(3).max(1));
            pool::for_each_rows(view.as_mut_slice::<f64>(), 1, grain, |matrices, out| {
                pool::with_scratch(size * size, |matrix: &mut [f64]| {
                    for (index, out) in matrices.zip(out) {
                        matrix.iter_mut().zip(index * size * size..).for_each(|(own, at)| *own = numbers.float(at));
                        *out = eliminate(matrix, size);
                    }
                });
            });
            Ok(())
        })?;
        Ok(vec![determinants.cast(x.dtype(), Overflow::Saturate)?.into()])
    }

    fn work(&self, inputs: &[&Type], _: &[&Type]) -> Dim {
        inputs[0].dims().iter().chain(inputs[0].dims().last()).product()
    }
}
