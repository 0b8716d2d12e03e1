//! The types in which compositions keep their intermediate results.

use crate::error::Result;
use crate::ir::{Builder, ValueId};
use crate::tensor::DType;

/// Float32 for the floats up to that width, and float64 for all other numbers.
pub fn computing_type(dtype: DType) -> DType {
    if dtype.is_float() && dtype != DType::F64 { DType::F32 } else { DType::F64 }
}

/// Applies `steps` to `x` in its [`computing_type`], so that a narrow type is rounded once, at the end.
pub fn widened(
    b: &mut Builder,
    x: ValueId,
    steps: impl FnOnce(&mut Builder, ValueId) -> Result<ValueId>,
) -> Result<ValueId> {
    let wide = b.cast(x, computing_type(b.dtype(x)))?;
    let y = steps(b, wide)?;
    b.cast(y, b.dtype(x))
}
