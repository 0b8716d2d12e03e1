//! The discrete Fourier transform.

use num_complex::Complex64;
use rustfft::{FftDirection, FftPlannerScalar};

use crate::error::Result;
use crate::ir::{Evaluation, Inference, Operator, Relation};
use crate::tensor::{DType, Dim, Tensor, Type, Value};
use crate::{check, pool};

/// Transforms each line of a float64 tensor `[..., length, 2]`, whose last axis holds real and imaginary parts.
/// Neither direction divides by the length.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fourier {
    pub inverse: bool,
}

impl Fourier {
    /// The planner's tables are allocated infallibly, and several times the size of a line.
    const MAX_LENGTH: usize = 1 << 25;
    const POINTS_PER_TASK: usize = 1 << 12;
}

impl Operator for Fourier {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let x = cx.typed(0, DType::F64)?;
        check!(x.rank() >= 2, InvalidModel, "expected lines of complex numbers, found {x}")?;
        cx.unify("the size of the last axis", &x.dims[x.rank() - 1], &2.into())?;
        cx.require("the transform's length", &x.dims[x.rank() - 2], Relation::AtMost, &Self::MAX_LENGTH.into())?;
        Ok(vec![x.clone().into()])
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let x = cx.tensor(0)?;
        if x.is_empty() {
            return Ok(vec![x.clone().into()]);
        }
        let (length, input) = (x.shape()[x.shape().len() - 2], x.as_slice::<f64>()?);
        let direction = if self.inverse { FftDirection::Inverse } else { FftDirection::Forward };
        let plan = FftPlannerScalar::<f64>::new().plan_fft(length, direction);
        let result = Tensor::build(DType::F64, x.shape(), |mut view| {
            let grain = Self::POINTS_PER_TASK.div_ceil(length);
            pool::for_each_rows(view.as_mut_slice::<Complex64>(), length, grain, |lines, part| {
                part.copy_from_slice(bytemuck::cast_slice(&input[lines.start * length * 2..lines.end * length * 2]));
                plan.process(part);
            });
            Ok(())
        })?;
        Ok(vec![result.into()])
    }

    fn work(&self, inputs: &[&Type], _: &[&Type]) -> Dim {
        inputs[0].dims().iter().product::<Dim>() * 128
    }
}
