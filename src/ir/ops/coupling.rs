//! Class probabilities from those of pairs of classes.

use serde::{Deserialize, Serialize};

use crate::check;
use crate::error::Result;
use crate::ir::{Evaluation, Inference, Operator};
use crate::tensor::{Tensor, Type, Value};

/// From `[rows, pairs]` chances that the first class of a pair beats the second, with pairs in the order (0, 1),
/// (0, 2), ..., (1, 2), ..., gives `[rows, classes]` probabilities.
///
/// This is the second method of Wu, Lin and Weng, "Probability estimates for multi-class classification by pairwise
/// coupling" (2004), stopped where LIBSVM stops it, since exported models are compared with that.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CouplePairs {
    pub classes: usize,
}

impl CouplePairs {
    pub fn pairs(self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.classes).flat_map(move |first| (first + 1..self.classes).map(move |second| (first, second)))
    }

    /// Minimizes `p Q p` among the `p` that sum to one, a coordinate at a time.
    fn solve(self, chances: &[f64]) -> Vec<f64> {
        let (classes, tolerance) = (self.classes, 0.005 / self.classes as f64);
        let mut q = vec![vec![0.0; classes]; classes];
        for ((first, second), &wins) in self.pairs().zip(chances) {
            q[first][first] += (1.0 - wins).powi(2);
            q[second][second] += wins.powi(2);
            (q[first][second], q[second][first]) = (wins * (wins - 1.0), wins * (wins - 1.0));
        }
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let mut p = vec![1.0 / classes as f64; classes];
        for _ in 0..classes.max(100) {
            let mut slopes: Vec<f64> = q.iter().map(|row| dot(row, &p)).collect();
            let level = dot(&p, &slopes);
            if !slopes.iter().any(|slope| (slope - level).abs() >= tolerance) {
                break;
            }
            for (class, row) in q.iter().enumerate() {
                let step = (dot(&p, &slopes) - slopes[class]) / row[class];
                p[class] += step;
                p.iter_mut().for_each(|p| *p /= 1.0 + step);
                slopes.iter_mut().zip(row).for_each(|(slope, q)| *slope = (*slope + step * q) / (1.0 + step));
            }
        }
        p
    }
}

impl Operator for CouplePairs {
    fn check_stored(&self, _: &mut Inference<'_>) -> Result<()> {
        check!(self.classes < 1 << 16, InvalidModel, "cannot couple {} classes", self.classes)
    }

    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let x = cx.float(0)?;
        check!(
            x.rank() == 2 && self.classes >= 2,
            InvalidModel,
            "expected a matrix and two classes or more, found {x}"
        )?;
        cx.unify("the number of pairs", &x.dims[1], &(self.classes * (self.classes - 1) / 2).into())?;
        cx.one(x.dtype, vec![x.dims[0].clone(), self.classes.into()])
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let (x, chances) = (cx.tensor(0)?, cx.tensor(0)?.floats()?);
        let solved: Vec<f64> = chances.chunks(x.shape()[1]).flat_map(|row| self.solve(row)).collect();
        Ok(vec![Tensor::from_floats(x.dtype(), &cx.output_shape(0)?, &solved)?.into()])
    }
}
