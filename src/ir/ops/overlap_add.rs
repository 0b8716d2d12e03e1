//! Adds overlapping pieces into one signal or image, as Col2Im and an inverse short-time Fourier transform do.

use serde::{Deserialize, Serialize};

use super::{Binary, ScatterND};
use crate::check;
use crate::error::Result;
use crate::ir::{Builder, Inference, Operator, Placement, Relation, ValueId};
use crate::tensor::{DType, Dim, Type};

/// `[planes, axes...]` gives `[planes, len]`. Each element is added, in storage order, at the sum of its coordinates
/// times the `steps`. Places that nothing reaches are 0.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OverlapAdd {
    pub len: Dim,
    /// One for each axis after the first.
    pub steps: Vec<Dim>,
}

impl Operator for OverlapAdd {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let (x, axes) = (cx.tensor(0)?, self.steps.len());
        check!(axes > 0 && x.rank() == axes + 1, InvalidModel, "{axes} steps do not fit {x}")?;
        let mut reach = Dim::ONE;
        for (size, step) in x.dims[1..].iter().zip(&self.steps) {
            cx.require("the distance between pieces", step, Relation::AtLeast, &Dim::ZERO)?;
            reach = reach + (size - 1) * step;
        }
        cx.require("the reach of the pieces", &reach, Relation::AtMost, &self.len)?;
        cx.one(x.dtype, vec![x.dims[0].clone(), self.len.clone()])
    }

    fn placement(&self) -> Placement {
        Placement::Composite
    }

    fn decompose(&self, b: &mut Builder, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        let (x, dims) = (inputs[0], b.dims(inputs[0]).to_vec());
        let mut places = b.scalar(DType::I64, 0.0)?;
        for (axis, step) in self.steps.iter().enumerate() {
            places = b.ramp(DType::I64, &dims[1..], axis, step.clone()).and_then(|offsets| b.add(places, offsets))?;
        }
        let places = b.unsqueeze(places, &[self.steps.len()])?;
        // With the planes last, each place takes one whole row.
        let rows = b.move_axis(x, 0, dims.len() - 1)?;
        let zeros = b.full(b.dtype(x), &[self.len.clone(), dims[0].clone()], 0.0)?;
        let sums = b.apply(ScatterND { combine: Some(Binary::Add) }, &[zeros, places, rows])?;
        Ok(vec![b.transpose(sums, &[1, 0])?])
    }

    fn work(&self, inputs: &[&Type], _: &[&Type]) -> Dim {
        inputs[0].dims().iter().product()
    }
}
