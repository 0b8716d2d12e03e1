//! The sliding window of convolutions and pools.

use serde::{Deserialize, Serialize};

use crate::check;
use crate::error::Result;
use crate::ir::unravel;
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
    pub fn resolve_pads(&self, bindings: &Bindings) -> Result<smallvec::SmallVec<[(i64, i64); 3]>> {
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

    /// For each tap of the window at output position `at`: the input coordinates, counted from the unpadded origin.
    pub fn taps_at<'a>(
        &'a self,
        at: &'a [usize],
        pads: &'a [(i64, i64)],
    ) -> impl Iterator<Item = smallvec::SmallVec<[i64; 3]>> + 'a {
        (0..self.taps()).map(move |tap| {
            let tap: Shape = unravel(tap, &self.kernel);
            let coordinate = |axis: usize| (at[axis] * self.strides[axis] + tap[axis] * self.dilations[axis]) as i64;
            (0..self.rank()).map(|axis| coordinate(axis) - pads[axis].0).collect()
        })
    }

    /// The index of a pixel among all of a channels-last tensor's, if the coordinates lie inside it.
    pub fn pixel(shape: &[usize], image: usize, coordinates: &[i64]) -> Option<usize> {
        coordinates.iter().zip(&shape[1..]).try_fold(image, |index, (&coordinate, &size)| {
            usize::try_from(coordinate).ok().filter(|&at| at < size).map(|at| index * size + at)
        })
    }
}
