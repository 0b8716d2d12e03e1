//! The contract between a node and the kernel that runs it.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::sync::Arc;

pub use super::packings::Packings;
use crate::error::Result;
use crate::ir::{Graph, Node, Operator, ValueId};
use crate::kernels::Order;
use crate::kernels::product::{Destination, Matrix, OutType};
use crate::kernels::strided::{Spacing, StridedView, StridedViewMut};
use crate::machine::ExpectedSize;
use crate::plan::{Access, Side};
use crate::tensor::{Bindings, DType, Dim, Tensor, TensorView, TensorViewMut};
use bytemuck::Pod;

/// One node in one run. Shapes satisfy the node's type rule, and at least one output has elements unless
/// the kernel [says otherwise](Kernel::checking).
pub struct Call<'a, 'memory> {
    /// An input has its shape here but no bytes if the kernel has [absorbed](Site::absorb) it, if it is in place, or
    /// if it has gaps, which only a kernel that [takes those](Binding::access) meets.
    pub inputs: &'a [TensorView<'a>],
    /// These hold stale data, but for the inputs in place, and never overlap the others. With gaps, the first has no
    /// bytes here.
    pub outputs: &'a mut [TensorViewMut<'memory>],
    /// The inputs that already lie where they belong in the output, in ascending order.
    pub in_place: &'a [usize],
    pub bindings: &'a Bindings,
    /// Follows the operator's name in traces. A kernel that has several algorithms sets it.
    pub algorithm: &'a Cell<Option<&'static str>>,
    /// By input, if any has gaps.
    pub(super) strided_inputs: &'a [Option<StridedView<'a>>],
    pub(super) strided_output: Option<StridedViewMut<'memory>>,
}

impl<'a> Call<'a, '_> {
    #[inline]
    pub fn strided(&self, input: usize) -> StridedView<'a> {
        let (own, dense) = (self.strided_inputs.get(input).copied().flatten(), &self.inputs[input]);
        let spacing = Spacing { element_size: dense.dtype().size(), shape: dense.shape(), offset: 0, strides: None };
        own.unwrap_or_else(|| StridedView::new(dense.bytes(), spacing))
    }

    /// An input as so many rows and columns.
    #[inline]
    pub fn matrix<T: Pod>(&self, input: usize, size: [usize; 2]) -> Matrix<'a, T> {
        match self.strided_inputs.get(input) {
            Some(Some(view)) => view.matrix(size),
            _ => Matrix::new(self.inputs[input].as_slice(), size[0], size[1], size[1]),
        }
    }

    /// The first output. This or `destination` can be called once.
    pub fn strided_output(&mut self) -> StridedViewMut<'_> {
        let (size, shape, bytes) =
            (self.outputs[0].dtype().size(), self.outputs[0].shape(), self.outputs[0].bytes_mut());
        self.strided_output.take().unwrap_or_else(|| StridedViewMut::dense(bytes, size, shape))
    }

    /// The first output as a matrix: its size along the last axis, and all else as rows.
    #[inline]
    pub fn output_size(&self) -> [usize; 2] {
        as_matrix(self.outputs[0].shape())
    }

    /// The first output as so many rows and columns.
    #[inline(always)]
    pub fn destination(&mut self, size: [usize; 2], outcome: OutType) -> Destination<'_> {
        match self.strided_output.take() {
            Some(view) => view.into_destination(size, outcome),
            None => Destination::new(self.outputs[0].bytes_mut(), size, size[1], &[], outcome),
        }
    }
}

/// All axes but the last as rows, and the last as columns.
#[inline(always)]
pub fn as_matrix(shape: &[usize]) -> [usize; 2] {
    match *shape {
        [] => [1, 1],
        [rows, columns] => [rows, columns],
        [ref rows @ .., columns] => [rows.iter().product(), columns],
    }
}

/// A node made ready to run, with its weights packed.
pub struct Kernel {
    pub(super) run: Box<dyn Fn(Call<'_, '_>) -> Result<()> + Send + Sync>,
    pub(super) checked_input: Option<usize>,
}

impl Kernel {
    pub fn new(run: impl Fn(Call<'_, '_>) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { run: Box::new(run), checked_input: None }
    }

    /// Has it called whenever this input has elements, so that it can refuse them even if no output has any.
    pub fn checking(self, input: usize) -> Self {
        Self { checked_input: Some(input), ..self }
    }
}

/// One row of the kernel table.
pub struct Binding {
    /// Cheap, and asked more than once. Nodes that bind symbols or have regions are never offered.
    pub accepts: fn(&Site<'_>) -> bool,
    pub prepare: fn(&Site<'_>) -> Result<Kernel>,
    /// The layouts that the kernel takes for each operand.
    pub access: fn(&Site<'_>, Side) -> Access,
}

impl Binding {
    /// For a kernel that takes only dense operands.
    pub const fn new(accepts: fn(&Site<'_>) -> bool, prepare: fn(&Site<'_>) -> Result<Kernel>) -> Self {
        Self { accepts, prepare, access: |_, _| Access::Dense }
    }

    pub const fn with(self, access: fn(&Site<'_>, Side) -> Access) -> Self {
        Self { access, ..self }
    }
}

/// A node that is looking for a kernel.
pub struct Site<'a> {
    pub graph: &'a Graph,
    pub node: &'a Node,
    packings: &'a Packings,
    absorbed: RefCell<Vec<usize>>,
    /// Into how many [micro-batches](super::micro_batches) the samples of a run will be cut.
    pub(super) parts: usize,
    /// Of the whole graph.
    pub(super) weight_bytes: usize,
    /// The weights in which [`TiedRows`](crate::ir::ops::TiedRows) look rows up.
    pub(super) tables: &'a [ValueId],
}

impl<'a> Site<'a> {
    pub(super) fn new(graph: &'a Graph, node: &'a Node, packings: &'a Packings) -> Self {
        Self { graph, node, packings, absorbed: RefCell::default(), parts: 1, weight_bytes: 0, tables: &[] }
    }

    pub fn op<T: Operator>(&self) -> Option<&'a T> {
        self.node.op()
    }

    /// The operator, for a `prepare` whose `accepts` has seen that it is a `T`.
    pub fn accepted<T: Operator>(&self) -> &'a T {
        self.op().expect("the binding accepted this operator")
    }

    /// Whether the node is a `T` with a float32 result.
    pub fn is_f32<T: Operator>(&self) -> bool {
        self.op::<T>().is_some() && self.output_dtype() == DType::F32
    }

    pub fn dtype(&self, input: usize) -> DType {
        self.graph.dtype(self.node.inputs[input])
    }

    pub fn dims(&self, input: usize) -> &'a [Dim] {
        self.graph.dims(self.node.inputs[input])
    }

    /// Rows along the last axis of an operand.
    pub fn rows(&self, side: Side) -> Access {
        let dims = if let Side::Input(input) = side { self.dims(input) } else { self.output_dims() };
        dims.last().cloned().map_or(Access::Dense, Access::Rows)
    }

    pub fn output_dtype(&self) -> DType {
        self.graph.dtype(self.node.output())
    }

    pub fn output_dims(&self) -> &'a [Dim] {
        self.graph.dims(self.node.output())
    }

    /// The order in which the kernel is to add.
    pub fn order(&self) -> Order {
        self.packings.order
    }

    /// How many of these samples or rows one call is likely to get, unless only a run knows their number.
    pub fn at_once(&self, all: &Dim) -> Option<usize> {
        Some(all.as_usize()?.div_ceil(self.parts))
    }

    /// The size of the channels-last result in one call.
    pub fn expected_size(&self) -> ExpectedSize {
        let (dims, mut size) = (self.output_dims(), [Some(1); 4]);
        size.iter_mut().rev().zip(dims[1..].iter().rev().skip(1)).for_each(|(size, dim)| *size = dim.as_usize());
        size[0] = self.at_once(&dims[0]);
        size
    }

    pub fn constant(&self, input: usize) -> Option<&'a Tensor> {
        self.graph.as_constant(self.node.inputs[input])
    }

    /// Gives a constant input, if it is one, on the promise that the kernel keeps what it needs of it. The original
    /// is dropped after compiling. The kernel must not keep the tensor itself unless it is [`Tensor::detached`].
    pub fn absorb(&self, input: usize) -> Option<&'a Tensor> {
        self.constant(input).inspect(|_| self.absorbed.borrow_mut().push(input))
    }

    /// Absorbs a constant input and packs it, unless another node has done so with equal `parameters`.
    pub fn pack<T: Any + Send + Sync>(
        &self,
        input: usize,
        parameters: impl std::fmt::Debug,
        pack: impl FnOnce(&Tensor) -> Result<T>,
    ) -> Result<Option<Arc<T>>> {
        self.absorb(input).map(|tensor| self.packings.pack(tensor, parameters, pack)).transpose()
    }

    /// Stands for another constant among the parameters of a packing.
    pub fn identity(&self, tensor: &Tensor) -> impl std::fmt::Debug + use<> {
        (self.packings.identity(tensor), tensor.dtype(), tensor.shape().to_vec())
    }

    pub(super) fn has_absorbed(&self, input: usize) -> bool {
        self.absorbed.borrow().contains(&input)
    }
}
