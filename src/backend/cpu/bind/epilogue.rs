//! Finds the operands of an epilogue's steps in a run.

use smallvec::SmallVec;

use crate::backend::cpu::kernel::{Call, Site};
use crate::ir::ops::{ByteGrid, Epilogue, FusedStep};
use crate::kernels::activation::Activation;
use crate::kernels::elementwise::as_activation;
use crate::kernels::product::{Destination, Grid, OutType, PostOp};
use crate::plan::{Access, Side};
use crate::tensor::DType;

pub(super) struct PostOps {
    list: Vec<Unbound>,
    pub outcome: OutType,
}

/// A step, with the position of its input in place of that input.
enum Unbound {
    Scale(usize),
    Shift(usize),
    Add(usize),
    AddStored(usize, Grid),
    Round(Grid),
    Activate(Activation),
}

impl Unbound {
    fn of((step, input): (FusedStep, Option<usize>)) -> Option<Self> {
        Some(match step {
            FusedStep::Scale => Self::Scale(input?),
            FusedStep::Shift => Self::Shift(input?),
            FusedStep::Add => Self::Add(input?),
            FusedStep::AddStored(to) => Self::AddStored(input?, grid(to)),
            FusedStep::Round(to) => Self::Round(grid(to)),
            FusedStep::Activate(function) => Self::Activate(as_activation(function).expect("it was fused")),
            FusedStep::ToFloat | FusedStep::Store(_) => return None,
        })
    }
}

fn grid(ByteGrid { scale, zero_point, signed }: ByteGrid) -> Grid {
    Grid::new(scale, zero_point, signed)
}

/// For a product or a block of them: rows for the result and for the addends among `steps`, and dense for the rest.
pub(super) fn access(
    site: &Site<'_>,
    side: Side,
    mut steps: impl Iterator<Item = (FusedStep, Option<usize>)>,
) -> Access {
    let is_addend = |(step, input): (_, Option<usize>)| {
        matches!(step, FusedStep::Add | FusedStep::AddStored(_)) && input.map(Side::Input) == Some(side)
    };
    if side == Side::Output || steps.any(is_addend) { site.rows(Side::Output) } else { Access::Dense }
}

impl PostOps {
    /// For an epilogue whose inputs start at `first`, and whose result is of `dtype`.
    pub fn new(epilogue: &Epilogue, first: usize, dtype: DType) -> Self {
        let outcome = match epilogue.0.last() {
            Some(&FusedStep::Store(stored)) => OutType::Stored(grid(stored)),
            _ if dtype == DType::I32 => OutType::Sums,
            _ => OutType::Real,
        };
        Self { list: epilogue.with_inputs(first).filter_map(Unbound::of).collect(), outcome }
    }

    /// Lets `compute` fill the result, with all its axes but the last as rows, through the steps.
    #[inline(always)]
    pub fn write<T>(&self, call: &mut Call<'_, '_>, compute: impl FnOnce(Destination<'_>) -> T) -> T {
        let (size, line) = (call.output_size(), |input: usize| call.inputs[input].as_slice());
        // The usual steps are spelled out, since building a list would show in the time of a tiny model.
        let steps: &[PostOp<'_>] = match self.list[..] {
            [] => &[],
            [Unbound::Shift(bias)] => &[PostOp::Shift(line(bias))],
            [Unbound::Shift(bias), Unbound::Activate(function)] => {
                &[PostOp::Shift(line(bias)), PostOp::Activate(function)]
            }
            _ => &self.of(call, size),
        };
        compute(call.destination(size, self.outcome).with_steps(steps, 0))
    }

    /// The steps for a result of this size.
    pub fn of<'a>(&self, call: &Call<'a, '_>, size: [usize; 2]) -> SmallVec<[PostOp<'a>; 4]> {
        let bound = |step: &Unbound| match *step {
            Unbound::Scale(input) => PostOp::Scale(call.inputs[input].as_slice()),
            Unbound::Shift(input) => PostOp::Shift(call.inputs[input].as_slice()),
            Unbound::Add(input) => PostOp::Add(call.matrix(input, size)),
            Unbound::AddStored(input, grid) => PostOp::AddStored(call.matrix(input, size), grid),
            Unbound::Round(grid) => PostOp::Round(grid),
            Unbound::Activate(activation) => PostOp::Activate(activation),
        };
        self.list.iter().map(bound).collect()
    }
}
