//! Looking up whole slices by index.

use serde::{Deserialize, Serialize};

use crate::error;
use crate::error::Result;
use crate::ir::{Builder, Evaluation, Inference, Operator, Rows, ValueId, ravel};
use crate::tensor::{Type, Value};

/// Resolves an index that may count from the end of an axis.
#[inline]
pub fn wrap_index(index: i64, size: usize) -> Result<usize> {
    let wrapped = if index < 0 { index + size as i64 } else { index };
    let inside = usize::try_from(wrapped).ok().filter(|&wrapped| wrapped < size);
    inside.ok_or_else(|| outside_axis(index, size))
}

/// The error for an index that names no position.
pub fn outside_axis(index: i64, size: usize) -> error::Error {
    error!(InvalidData, "index {index} is outside an axis of size {size}")
}

/// Inputs: data and indices. The indices' axes take the place of `axis`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gather {
    pub axis: usize,
}

impl Operator for Gather {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let (data, indices) = (cx.tensor(0)?, cx.integer(1)?);
        cx.axis(data, self.axis)?;
        cx.one(data.dtype, [&data.dims[..self.axis], &indices.dims, &data.dims[self.axis + 1..]].concat())
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let (shape, index_shape, indices) = (cx.tensor(0)?.shape(), cx.tensor(1)?.shape(), cx.tensor(1)?.ints()?);
        cx.rearrange(|position| {
            let (outer, rest) = position.split_at(self.axis);
            let (which, inner) = rest.split_at(index_shape.len());
            let index = wrap_index(indices[ravel(which, index_shape)], shape[self.axis])?;
            let (before, after) = (&shape[..self.axis], &shape[self.axis + 1..]);
            let slice = ravel(outer, before) * shape[self.axis] + index;
            Ok((0, slice * after.iter().product::<usize>() + ravel(inner, after)))
        })
    }

    fn moved_inputs(&self) -> usize {
        1
    }

    /// Along the first axis the rows are those of the indices, along any other those of the data.
    fn keeps_rows_apart(&self, rows: &Rows<'_>) -> bool {
        rows.come_only_from(&[usize::from(self.axis == 0)])
    }
}

impl Builder {
    pub fn gather(&mut self, data: ValueId, indices: ValueId, axis: usize) -> Result<ValueId> {
        self.apply(Gather { axis }, &[data, indices])
    }
}
