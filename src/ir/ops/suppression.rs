//! Non-maximum suppression.

use std::cmp::Ordering;

use crate::check;
use crate::error::Result;
use crate::ir::{Evaluation, Inference, Operator};
use crate::tensor::{DType, Dim, Symbol, Tensor, Type, Value, try_collect};

/// Picks boxes by falling score, leaving out those that overlap a picked one too much.
///
/// Inputs: float32 boxes `[batch, boxes, 4]` and scores `[batch, classes, boxes]`, then one element each: the most
/// picks per class (int64), the largest intersection over union that is tolerated, and the score to exceed. The result
/// is int64 `[count, 3]`: the image, class and box of each pick.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NonMaxSuppression {
    /// A box is a centre and a size, instead of two opposite corners.
    pub centred: bool,
    pub count: Symbol,
}

/// A box as its low and high ends along two axes.
#[derive(Clone, Copy)]
struct Extent {
    low: [f32; 2],
    high: [f32; 2],
}

impl Extent {
    fn new(&[a, b, c, d]: &[f32; 4], centred: bool) -> Self {
        match centred {
            true => Self { low: [a - c / 2.0, b - d / 2.0], high: [a + c / 2.0, b + d / 2.0] },
            false => Self { low: [a.min(c), b.min(d)], high: [a.max(c), b.max(d)] },
        }
    }

    fn area(self) -> f32 {
        (self.high[0] - self.low[0]) * (self.high[1] - self.low[1])
    }

    /// The intersection over the union: 0 or NaN for boxes that are apart or empty.
    fn overlap(self, other: Self) -> f32 {
        let shared =
            |axis: usize| (self.high[axis].min(other.high[axis]) - self.low[axis].max(other.low[axis])).max(0.0);
        let intersection = shared(0) * shared(1);
        intersection / (self.area() + other.area() - intersection)
    }
}

impl Operator for NonMaxSuppression {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let (boxes, scores) = (cx.typed(0, DType::F32)?, cx.typed(1, DType::F32)?);
        check!(scores.rank() == 3, InvalidModel, "expected scores of rank 3, found {scores}")?;
        cx.same_shape(
            "the shape of the boxes",
            &boxes.dims,
            &[scores.dims[0].clone(), scores.dims[2].clone(), 4.into()],
        )?;
        for (input, dtype) in [(2, DType::I64), (3, DType::F32), (4, DType::F32)] {
            cx.unify("the element count of a limit", &cx.typed(input, dtype)?.count(), &Dim::ONE)?;
        }
        cx.one(DType::I64, vec![self.count.into(), 3.into()])
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let (boxes, scores) = (cx.tensor(0)?.as_slice::<f32>()?.as_chunks::<4>().0, cx.tensor(1)?);
        let (classes, count) = (scores.shape()[1], scores.shape()[2]);
        let limit = usize::try_from(cx.tensor(2)?.ints()?[0]).unwrap_or(0);
        let (tolerance, threshold) = (cx.tensor(3)?.as_slice::<f32>()?[0], cx.tensor(4)?.as_slice::<f32>()?[0]);
        let mut picks: Vec<i64> = Vec::new();
        for (line, scores) in scores.as_slice::<f32>()?.chunks(count.max(1)).enumerate() {
            let (image, class) = (line / classes, line % classes);
            let mut candidates = try_collect((0..count).filter(|&at| scores[at] > threshold).map(Ok))?;
            candidates.sort_by(|&a, &b| scores[b].partial_cmp(&scores[a]).unwrap_or(Ordering::Equal));
            let mut picked: Vec<Extent> = Vec::new();
            for at in candidates {
                let extent = Extent::new(&boxes[image * count + at], self.centred);
                if picked.len() < limit && !picked.iter().any(|&other| extent.overlap(other) > tolerance) {
                    picked.push(extent);
                    picks.extend([image, class, at].map(|index| index as i64));
                }
            }
        }
        Ok(vec![Tensor::from_slice(&[picks.len() / 3, 3], &picks)?.into()])
    }

    fn binds(&self) -> &[Symbol] {
        std::slice::from_ref(&self.count)
    }

    fn work(&self, inputs: &[&Type], _: &[&Type]) -> Dim {
        inputs[1].dims().iter().product::<Dim>() * 64
    }
}
