//! Where the maxima of a pool lie.

use serde::{Deserialize, Serialize};

use super::{Pool, Window};
use crate::error::Result;
use crate::ir::{Evaluation, Inference, Operator, unravel};
use crate::tensor::{DType, Dim, Number, Type, Value};

/// For each result of `pool`, the int64 place of the first greatest element in its window, or -1 if the window holds
/// only padding. Data and result are channels-last, but places count through the channels-first form of the data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ArgMaxPool {
    pub pool: Pool,
    /// Within a channel, the first spatial axis counts fastest instead of the last.
    pub column_major: bool,
}

impl ArgMaxPool {
    /// The place of an element that lies inside channels-last data of this shape.
    pub fn place(&self, shape: &[usize], image: usize, channel: usize, coordinates: &[i64]) -> usize {
        let (plane, axes) = (image * shape[shape.len() - 1] + channel, coordinates.iter().zip(&shape[1..]));
        let descend = |place, (&at, &size): (&i64, &usize)| place * size + at as usize;
        if self.column_major { axes.rev().fold(plane, descend) } else { axes.fold(plane, descend) }
    }
}

impl Operator for ArgMaxPool {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let dims = self.pool.infer(cx)?[0].dims().to_vec();
        cx.one(DType::I64, dims)
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let (x, shape, window) = (cx.tensor(0)?, cx.output_shape(0)?, &self.pool.window);
        let (numbers, pads, last) = (x.numbers()?, window.resolve_pads(cx.bindings)?, shape.len() - 1);
        cx.compute(|index| {
            let position = unravel(index, &shape);
            let (image, channel) = (position[0], position[last]);
            let taps = window.taps_at(&position[1..last], &pads, x.shape()).filter_map(|(_, coordinates)| {
                let pixel = Window::pixel(x.shape(), image, &coordinates)?;
                Some((numbers.float(pixel * shape[last] + channel), coordinates))
            });
            let best = taps.reduce(
                |best, next| if !best.0.is_nan() && (next.0 > best.0 || next.0.is_nan()) { next } else { best },
            );
            Ok(Number::Int(best.map_or(-1, |(_, at)| self.place(x.shape(), image, channel, &at) as i128)))
        })
    }

    fn work(&self, inputs: &[&Type], outputs: &[&Type]) -> Dim {
        self.pool.work(inputs, outputs)
    }
}
