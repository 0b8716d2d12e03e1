//! Sampling channels-last data at computed positions.

use serde::{Deserialize, Serialize};

use super::Filter;
use crate::check;
use crate::error::Result;
use crate::ir::{Evaluation, Inference, Operator, Relation};
use crate::tensor::{Dim, Number, Tensor, Type, Value};

/// What the numbers in a grid measure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GridUnits {
    /// -1 and 1 are the outer edges of the first and last pixel.
    Edges,
    /// -1 and 1 are their centres.
    Centres,
    /// Pixel `i` has its centre at `i`.
    Pixels,
}

/// What lies beyond the input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Surround {
    Zeros,
    Border,
    /// Mirror images about the places that -1 and 1 stand for.
    Reflection,
}

/// Inputs: `[N, spatial..., C]` and a grid `[N, any..., coordinates]` that lists the last spatial axis first. The
/// result is `[N, any..., C]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GridSample {
    /// The nearest filter rounds halves to even, whatever its own rounding says.
    pub filter: Filter,
    pub units: GridUnits,
    pub surround: Surround,
}

impl GridSample {
    /// The positions and weights along an axis of `size` pixels for one number of the grid. Zeros have no taps.
    pub fn taps(&self, coordinate: f64, size: usize) -> impl Iterator<Item = (usize, f64)> {
        const FAR: f64 = 1e15;
        let (size, last) = (size as f64, size as f64 - 1.0);
        let center = match self.units {
            GridUnits::Edges => ((coordinate + 1.0) * size - 1.0) / 2.0,
            GridUnits::Centres => (coordinate + 1.0) / 2.0 * last,
            GridUnits::Pixels => coordinate,
        };
        let center = if center.is_nan() { -FAR } else { center.clamp(-FAR, FAR) };
        let (low, span) = if self.units == GridUnits::Centres { (0.0, last) } else { (-0.5, size) };
        let bring_in = move |at: f64| match self.surround {
            Surround::Zeros => at,
            Surround::Reflection if span > 0.0 => {
                (low + span - ((at - low).rem_euclid(2.0 * span) - span).abs()).clamp(0.0, last)
            }
            _ => at.clamp(0.0, last),
        };
        let (center, count) = match self.filter {
            Filter::Nearest(_) => (bring_in(center).round_ties_even(), 1),
            _ => (center, 2 * self.filter.radius() as i32),
        };
        let positions = (0..count).map(move |tap| center.floor() + f64::from(tap - (count - 1) / 2));
        positions.filter_map(move |at| {
            let source = bring_in(at);
            (0.0..=last).contains(&source).then(|| (source as usize, self.filter.weight(at - center)))
        })
    }
}

impl Operator for GridSample {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        const MAX_AXES: usize = 8;
        let x = if matches!(self.filter, Filter::Nearest(_)) { cx.tensor(0)? } else { cx.numeric(0)? };
        let grid = cx.float(1)?;
        check!(x.rank() > 2 && grid.rank() > 1, InvalidModel, "cannot sample {x} with the grid {grid}")?;
        check!(x.rank() - 2 <= MAX_AXES, UnsupportedShape, "expected at most {MAX_AXES} spatial axes, found {x}")?;
        let (last, mut dims) = (grid.rank() - 1, grid.dims.clone());
        cx.unify("the number of coordinates in the grid", &dims[last], &(x.rank() - 2).into())?;
        dims[0] = cx.unify("the grid's batch size", &dims[0], &x.dims[0])?;
        dims[last] = x.dims[x.rank() - 1].clone();
        for size in &x.dims[1..x.rank() - 1] {
            cx.require("the size of a sampled axis", size, Relation::AtLeast, &Dim::ONE)?;
        }
        cx.one(x.dtype, dims)
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let (x, grid, shape) = (cx.tensor(0)?, cx.tensor(1)?.numbers()?, cx.output_shape(0)?);
        let (sizes, channels) = (&x.shape()[1..x.shape().len() - 1], shape[shape.len() - 1]);
        let points_per_image = shape[1..shape.len() - 1].iter().product::<usize>();
        let neighbours = |index: usize| {
            let point = index / channels;
            let mut all = vec![(point / points_per_image, 1.0)];
            for (axis, &size) in sizes.iter().enumerate() {
                let coordinate = grid.float((point + 1) * sizes.len() - 1 - axis);
                let spread = |(pixel, weight): (usize, f64)| {
                    self.taps(coordinate, size).map(move |(at, share)| (pixel * size + at, weight * share))
                };
                all = all.into_iter().flat_map(spread).collect();
            }
            all.into_iter().map(move |(pixel, weight)| (pixel * channels + index % channels, weight))
        };
        if matches!(self.filter, Filter::Nearest(_)) {
            let zero = Tensor::zeros(x.dtype(), &[])?;
            let mut locate = |index| Ok(neighbours(index).next().map_or((1, 0), |(source, _)| (0, source)));
            return Ok(vec![Tensor::assemble(x.dtype(), &shape, &[x, &zero], &mut locate)?.into()]);
        }
        let numbers = x.numbers()?;
        cx.compute(|index| {
            Ok(Number::Float(neighbours(index).fold(0.0, |sum, (at, weight)| sum + numbers.float(at) * weight)))
        })
    }

    fn work(&self, _: &[&Type], outputs: &[&Type]) -> Dim {
        outputs[0].dims().iter().product::<Dim>() * 8
    }
}
