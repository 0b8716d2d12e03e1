//! Non-maximum suppression. The size of its result depends on data, so every backend runs this one definition.

use std::collections::BinaryHeap;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::ir::{Evaluation, Inference, Operator};
use crate::simd::{self, Isa, Level, MAX_LANES};
use crate::tensor::{DType, Dim, Symbol, Tensor, Type, Value, try_collect};
use crate::{check, pool};

/// The fewest scores that are worth a task of their own.
const TASK_SCORES: usize = 512;

/// Picks boxes by falling score, leaving out those that overlap a picked one too much.
///
/// Inputs: float32 boxes `[batch, boxes, 4]` and scores `[batch, classes, boxes]`, then one element each: the most
/// picks per class (int64), the largest intersection over union that is tolerated, and the score to exceed. The result
/// is int64 `[count, 3]`: the image, class and box of each pick.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct NonMaxSuppression {
    /// A box is a centre and a size, instead of two opposite corners.
    pub centred: bool,
    pub count: Symbol,
}

/// A box as its low ends along two axes, its high ends and its area.
type Extent = [f32; 5];

/// The limits of one run.
#[derive(Clone, Copy)]
struct Limits {
    picks: usize,
    overlap: f32,
    score: f32,
}

impl NonMaxSuppression {
    fn extent(self, [a, b, c, d]: [f32; 4]) -> Extent {
        let [a, b, c, d] = match self.centred {
            true => [a - c / 2.0, b - d / 2.0, a + c / 2.0, b + d / 2.0],
            false => [a.min(c), b.min(d), a.max(c), b.max(d)],
        };
        [a, b, c, d, (c - a) * (d - b)]
    }

    /// The picks among the boxes of one image by the scores of one class.
    fn pick(self, level: Level, boxes: &[[f32; 4]], scores: &[f32], limits: Limits) -> Vec<u32> {
        // One integer orders by score and then by earlier position. A heap sorts no more than is taken from it.
        let key = |(at, score): (usize, &f32)| {
            let bits = (score + 0.0).to_bits();
            u64::from(if bits >> 31 == 0 { bits | 1 << 31 } else { !bits }) << 32 | u64::from(!(at as u32))
        };
        let mut candidates: BinaryHeap<u64> =
            scores.iter().enumerate().filter(|(_, score)| **score > limits.score).map(key).collect();
        let (mut picks, mut picked) = (Vec::new(), Vec::<[[f32; MAX_LANES]; 5]>::new());
        while picks.len() < limits.picks
            && let Some(key) = candidates.pop()
        {
            let extent = self.extent(boxes[!key as u32 as usize]);
            if !simd::dispatch!(level, |isa| overlaps(isa, extent, &picked, limits.overlap)) {
                picked.resize(picks.len() / MAX_LANES + 1, [[f32::NAN; MAX_LANES]; 5]);
                let block = picked[picks.len() / MAX_LANES].iter_mut();
                block.zip(extent).for_each(|(lanes, value)| lanes[picks.len() % MAX_LANES] = value);
                picks.push(!key as u32);
            }
        }
        picks
    }
}

/// Whether the intersection over the union with any of the `picked` boxes is above `limit`. NaN overlaps nothing.
#[inline(always)]
fn overlaps<I: Isa>(isa: I, extent: Extent, picked: &[[[f32; MAX_LANES]; 5]], limit: f32) -> bool {
    for block in picked {
        for at in (0..MAX_LANES).step_by(I::LANES) {
            let mut intersection = isa.splat(1.0);
            for axis in 0..2 {
                let low = isa.max(isa.splat(extent[axis]), isa.load(&block[axis][at..]));
                let high = isa.min(isa.splat(extent[axis + 2]), isa.load(&block[axis + 2][at..]));
                intersection = isa.mul(intersection, isa.max(isa.zero(), isa.sub(high, low)));
            }
            let union = isa.sub(isa.add(isa.splat(extent[4]), isa.load(&block[4][at..])), intersection);
            if isa.any(isa.lt(isa.splat(limit), isa.div(intersection, union))) {
                return true;
            }
        }
    }
    false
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
        check!(u32::try_from(count).is_ok(), UnsupportedShape, "expected fewer than 2^32 boxes, found {count}")?;
        let limits = Limits {
            picks: usize::try_from(cx.tensor(2)?.ints()?[0]).unwrap_or(0),
            overlap: cx.tensor(3)?.as_slice::<f32>()?[0],
            score: cx.tensor(4)?.as_slice::<f32>()?[0],
        };
        let (scores, level) = (scores.as_slice::<f32>()?, simd::level());
        let mut lines = try_collect(scores.chunks(count.max(1)).map(|scores| Ok((scores, Vec::new()))))?;
        pool::for_each_rows(&mut lines, 1, TASK_SCORES.div_ceil(count.max(1)), |range, lines| {
            for (line, (scores, picks)) in range.zip(lines) {
                *picks = self.pick(level, &boxes[line / classes * count..], scores, limits);
            }
        });
        let rows = lines.iter().enumerate().flat_map(|(line, (_, picks))| {
            picks.iter().map(move |&at| Ok([(line / classes) as i64, (line % classes) as i64, at.into()]))
        });
        let rows = try_collect(rows)?;
        Ok(vec![Tensor::from_slice(&[rows.len(), 3], rows.as_flattened())?.into()])
    }

    fn binds(&self) -> &[Symbol] {
        std::slice::from_ref(&self.count)
    }

    fn work(&self, inputs: &[&Type], _: &[&Type]) -> Dim {
        inputs[1].dims().iter().product::<Dim>() * 64
    }
}
