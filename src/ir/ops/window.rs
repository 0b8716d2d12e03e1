//! The sliding window of convolutions and pools.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::check;
use crate::error::Result;
use crate::ir::evaluation::advance;
use crate::tensor::{Bindings, Dim, Shape, TensorType, element_count};

/// One entry for each spatial axis of a channels-last tensor `[N, spatial..., C]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Window {
    pub kernel: Vec<usize>,
    pub strides: Vec<usize>,
    pub dilations: Vec<usize>,
    /// Before and after. Symbolic, since "same" padding with a stride depends on the input's size.
    pub pads: Vec<(Dim, Dim)>,
}

impl Window {
    /// A window that moves one step at a time, without padding.
    pub fn plain(kernel: &[usize]) -> Self {
        let (ones, pads) = (vec![1; kernel.len()], vec![(Dim::ZERO, Dim::ZERO); kernel.len()]);
        Self { kernel: kernel.to_vec(), strides: ones.clone(), dilations: ones, pads }
    }

    pub fn rank(&self) -> usize {
        self.kernel.len()
    }

    /// The number of positions in the window.
    pub fn taps(&self) -> usize {
        self.kernel.iter().product()
    }

    /// The distance that the dilated window covers along an axis.
    pub fn extent(&self, axis: usize) -> Dim {
        (Dim::from(self.kernel[axis]) - 1) * self.dilations[axis] + 1
    }

    /// How far the window can move along an axis of this size.
    pub(super) fn travel(&self, axis: usize, size: &Dim) -> Dim {
        size + &self.pads[axis].0 + &self.pads[axis].1 - self.extent(axis)
    }

    /// The pads in one run.
    pub fn resolve_pads(&self, bindings: &Bindings) -> Result<SmallVec<[(i64, i64); 3]>> {
        self.pads.iter().map(|(before, after)| Ok((bindings.integer(before)?, bindings.integer(after)?))).collect()
    }

    /// Checks the window against its input, and gives that input's spatial sizes.
    pub(super) fn spatial_dims<'a>(&self, x: &'a TensorType) -> Result<&'a [Dim]> {
        const MAX_STEP: usize = 1 << 31;
        let rank = self.rank();
        check!(rank > 0 && x.rank() == rank + 2, InvalidModel, "a window over {rank} axes does not fit {x}")?;
        for (name, values) in
            [("kernel sizes", &self.kernel), ("strides", &self.strides), ("dilations", &self.dilations)]
        {
            let valid = values.len() == rank && values.iter().all(|value| (1..MAX_STEP).contains(value));
            check!(valid, InvalidModel, "expected {rank} positive {name}, found {values:?}")?;
        }
        element_count(&self.kernel)?;
        check!(self.pads.len() == rank, InvalidModel, "expected {rank} pairs of pads, found {}", self.pads.len())?;
        Ok(&x.dims[1..=rank])
    }

    /// The taps along an axis that lie before the input coordinate `end`, with the window at output position `at`.
    pub(super) fn taps_before(&self, axis: usize, at: usize, pad_before: i64, end: i128) -> usize {
        let distance = (end - self.origin(axis, at, pad_before)).max(0) as u128;
        distance.div_ceil(self.dilations[axis] as u128).min(self.kernel[axis] as u128) as usize
    }

    /// The input coordinate of the first tap, which is negative in the padding.
    fn origin(&self, axis: usize, at: usize, pad_before: i64) -> i128 {
        at as i128 * self.strides[axis] as i128 - i128::from(pad_before)
    }

    /// The taps of the window at output position `at` that fall on an input of this shape: the number of each, and
    /// its input coordinates. Padding takes no time, however much of the window it fills.
    pub fn taps_at(
        &self,
        at: &[usize],
        pads: &[(i64, i64)],
        shape: &[usize],
    ) -> impl Iterator<Item = (usize, SmallVec<[i64; 3]>)> + use<'_> {
        let (mut starts, mut counts) = (SmallVec::<[(usize, i64); 3]>::new(), Shape::new());
        for (axis, (&at, &(pad, _))) in at.iter().zip(pads).enumerate() {
            let [first, end] = [0, shape[axis + 1]].map(|end| self.taps_before(axis, at, pad, end as i128));
            starts.push((first, (self.origin(axis, at, pad) + (first * self.dilations[axis]) as i128) as i64));
            counts.push(end - first);
        }
        let mut steps = Shape::from_elem(0, self.rank());
        (0..counts.iter().product()).map(move |_: usize| {
            let (mut number, mut coordinates) = (0, SmallVec::new());
            for (axis, (&(first, coordinate), &step)) in starts.iter().zip(&steps).enumerate() {
                number = number * self.kernel[axis] + first + step;
                coordinates.push(coordinate + (step * self.dilations[axis]) as i64);
            }
            advance(&mut steps, &counts);
            (number, coordinates)
        })
    }

    /// The index of a pixel among all of a channels-last tensor's, if the coordinates lie inside it.
    pub fn pixel(shape: &[usize], image: usize, coordinates: &[i64]) -> Option<usize> {
        coordinates.iter().zip(&shape[1..]).try_fold(image, |index, (&coordinate, &size)| {
            usize::try_from(coordinate).ok().filter(|&at| at < size).map(|at| index * size + at)
        })
    }
}
