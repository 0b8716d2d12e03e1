//! What every operator provides.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use super::ops::Sizes;
use super::{Builder, Evaluation, Inference, Region, Rows, ValueId};
use crate::error;
use crate::error::Result;
use crate::tensor::{Dim, Symbol, Type, Value};

/// How an operator is defined, and so what a backend without a kernel for it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// It has a reference evaluation, which runs on the host.
    Evaluated,
    /// It has a decomposition into other operators.
    Composite,
}

/// An operator with its attributes. Backends and rewrites recognize one by its Rust type.
///
/// An implementation derives `Debug` and `PartialEq`, gives a type rule, and gives either [`Self::evaluate`] or
/// [`Self::placement`] with [`Self::decompose`].
pub trait Operator: Any + Debug + Send + Sync + Comparable {
    /// Checks what the code that makes this operator ensures, and [`Self::infer`] therefore assumes. It is asked
    /// first, and only of an operator from a compiled file. Between them, the two must look at the last input.
    fn check_stored(&self, _cx: &mut Inference<'_>) -> Result<()> {
        Ok(())
    }

    /// Checks the inputs' types and gives those of the outputs.
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>>;

    /// The definition: plain loops and wide accumulators, sharing no arithmetic with fast kernels.
    fn evaluate(&self, _cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        Err(error!(Internal, "{} must be decomposed before it runs", self.name()))
    }

    fn placement(&self) -> Placement {
        Placement::Evaluated
    }

    /// Builds the same outputs from simpler operators.
    fn decompose(&self, _b: &mut Builder, _inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        Err(error!(Internal, "{} has no decomposition", self.name()))
    }

    /// A short name for traces and messages.
    fn name(&self) -> String {
        std::any::type_name::<Self>().rsplit("::").next().unwrap_or_default().to_owned()
    }

    /// Arithmetic operations in one run, a multiply-add counting as two.
    fn work(&self, inputs: &[&Type], outputs: &[&Type]) -> Dim {
        let largest = |types: &[&Type]| types.first().map_or(Dim::ZERO, |ty| ty.dims().iter().product());
        largest(if outputs.is_empty() { inputs } else { outputs })
    }

    /// The symbols whose values come from this operator's data. One that stands alone as a size of an output is
    /// bound from that output's shape; the operator binds any other itself.
    fn binds(&self) -> &[Symbol] {
        &[]
    }

    /// False if equal inputs can give different results, so that the node is neither folded nor shared.
    fn is_deterministic(&self) -> bool {
        true
    }

    /// False keeps the node even when its inputs are constant, for a later pass to see.
    fn folds(&self) -> bool {
        self.is_deterministic()
    }

    /// Whether each leading row of the results follows from the same rows of the operands, so that a batch can be
    /// computed in parts. The operator and its kernels must then take the number of rows from the shapes that they get.
    fn keeps_rows_apart(&self, _rows: &Rows<'_>) -> bool {
        false
    }

    /// How many leading inputs have their elements copied to the output unchanged. Symbolic sizes pass through such
    /// an operator at load time.
    fn moved_inputs(&self) -> usize {
        0
    }

    /// The input of which the single output is a changed copy. If the two have as many elements, they may share their
    /// memory, and a kernel then touches only what changes.
    fn updated_input(&self) -> Option<usize> {
        None
    }

    /// Computes the single output's elements from inputs that are all symbolic sizes, where that is possible.
    fn fold_sizes(&self, _inputs: &[Sizes], _shape: &[usize]) -> Option<Vec<Dim>> {
        None
    }

    /// The graphs that the operator runs through [`Evaluation::run_region`].
    fn regions(&self) -> &[Region] {
        &[]
    }

    /// The same operator over equivalent regions. Needed only by operators that have some.
    fn with_regions(&self, _regions: Vec<Region>) -> Result<Arc<dyn Operator>> {
        Err(error!(Internal, "{} has no regions", self.name()))
    }
}

/// Equality across operator types, implemented for whatever has `PartialEq`.
pub trait Comparable {
    fn same_as(&self, other: &dyn Any) -> bool;
}

impl<T: PartialEq + Any> Comparable for T {
    fn same_as(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}

impl dyn Operator {
    pub fn downcast<T: Operator>(&self) -> Option<&T> {
        (self as &dyn Any).downcast_ref()
    }

    /// Whether it makes new numbers, and does so in any type of floats that it is given.
    pub fn computes_on_floats(&self) -> bool {
        use super::ops::*;
        any_of!(self: Unary, Binary, MatMul, Conv, ConvTranspose, Pool, Reduce, Softmax, LayerNorm, GroupMoments, Attention)
            || any_of!(self: Cumulative, Determinant, Inverse, GridSample, RoiPool, Rotate, BoundedAttention, OverlapAdd)
            || self.downcast::<Resize>().is_some_and(|op| !matches!(op.filter, Filter::Nearest(_)))
            || self.downcast::<ScatterElements>().is_some_and(|op| op.combine.is_some())
            || self.downcast::<ScatterND>().is_some_and(|op| op.combine.is_some())
    }
}

/// Whether an operator is of one of these types.
macro_rules! any_of {
    ($op:ident: $($operator:ty),+) => { $($op.downcast::<$operator>().is_some())||+ };
}
pub(crate) use any_of;
