//! Computes nodes at load time: on constants, and on small tensors of symbolic sizes.

use super::ops::{Cast, Sizes};
use super::{Builder, Evaluation, Operator, ValueId};
use crate::error::Result;
use crate::limits::{FOLDED_BYTES, FOLDED_WORK, FOLDING_PER_WEIGHT_BYTE};
use crate::tensor::{Bindings, DType, Dim, Overflow, Tensor, TensorType, Type, Value};

/// A folded result may always be this large; beyond it, only a few times the size of its inputs.
const FREE_BYTES: usize = 1 << 20;
const MAX_GROWTH: usize = 8;
/// Reference loops are slow, so a product or convolution beyond this is left to a backend's kernel.
const FREE_WORK: usize = 1 << 24;
/// A node this cheap folds even when the model's allowance is spent, since shapes and axes depend on it.
const TRIFLE: usize = 512;

/// What folding has cost one model, from its loading through all passes.
#[derive(Clone, Copy, Default)]
pub(super) struct Folding {
    bytes: usize,
    work: usize,
    /// The size of the model's own constants, as far as it is known.
    weight_bytes: usize,
    /// Of all constants that the current pass has seen, folded ones too.
    constant_bytes: usize,
    shortcut: Option<Shortcut>,
}

/// A quicker way to the single result of some nodes.
type Shortcut = fn(&dyn Operator, &[&Tensor], &TensorType) -> Option<Tensor>;

impl Folding {
    pub fn for_next_pass(self) -> Self {
        Self { constant_bytes: 0, ..self }
    }

    pub fn with_constant(self, tensor: &Tensor) -> Self {
        let constant_bytes = self.constant_bytes.saturating_add(tensor.bytes().len());
        // What was folded earns no allowance, or each pass could multiply the last one's.
        Self { constant_bytes, weight_bytes: self.weight_bytes.max(constant_bytes.saturating_sub(self.bytes)), ..self }
    }

    fn allows(self, bytes: usize, work: usize) -> bool {
        let earned = self.weight_bytes.saturating_mul(FOLDING_PER_WEIGHT_BYTE);
        let fits = |spent: usize, more, limit| spent.saturating_add(more).saturating_sub(earned) <= limit;
        bytes.max(work) <= TRIFLE || (fits(self.bytes, bytes, FOLDED_BYTES) && fits(self.work, work, FOLDED_WORK))
    }

    fn after(self, bytes: usize, work: usize) -> Self {
        Self { bytes: self.bytes.saturating_add(bytes), work: self.work.saturating_add(work), ..self }
    }
}

impl Builder {
    pub(crate) fn folding_with(shortcut: Shortcut) -> Self {
        let builder = Self::new();
        builder.folding.set(Folding { shortcut: Some(shortcut), ..Folding::default() });
        builder
    }

    /// The outputs of a node that need not run, if it is one.
    pub(super) fn fold(
        &mut self,
        op: &dyn Operator,
        inputs: &[ValueId],
        types: &[Type],
    ) -> Result<Option<Vec<ValueId>>> {
        let symbols_are_unused = op.binds().iter().all(|symbol| symbol.index() >= self.first_own_symbol);
        if !op.folds() || !op.regions().is_empty() || !symbols_are_unused || op.downcast::<Sizes>().is_some() {
            return Ok(None);
        }
        if let Some(tensors) = self.evaluate_constants(op, inputs, types) {
            if self.would_round(op, inputs, &tensors) {
                return Ok(None);
            }
            return Ok(Some(tensors.into_iter().map(|tensor| self.constant(tensor)).collect()));
        }
        self.evaluate_sizes(op, inputs, types).map(|sizes| Ok(vec![self.sizes(sizes)?])).transpose()
    }

    /// A failure gives `None` too: the node may be in a branch that never runs, and otherwise the run reports it.
    fn evaluate_constants(&self, op: &dyn Operator, inputs: &[ValueId], types: &[Type]) -> Option<Vec<Tensor>> {
        let constants: Vec<&Tensor> = inputs.iter().map(|&input| self.as_constant(input)).collect::<Option<_>>()?;
        let size = |tensor: &Tensor| tensor.len() * tensor.dtype().size().max(1) + text_bytes(tensor);
        let input_bytes: usize = constants.iter().copied().map(size).sum();
        let work = op.work(&self.types(inputs), &types.iter().collect::<Vec<_>>()).as_usize();
        let (output_bytes, work) = if op.binds().is_empty() {
            // A string of the result is taken to be as long as an average one of each input together.
            let length: usize = constants.iter().map(|tensor| text_bytes(tensor) / tensor.len().max(1)).sum();
            let element = |dtype: DType| if dtype == DType::String { length + 1 } else { dtype.size() };
            let bytes = |ty: &Type| Some(ty.tensor().ok()?.count() * element(ty.dtype()));
            (types.iter().map(bytes).sum::<Option<Dim>>()?.as_usize()?, work?)
        } else {
            // Only the data tells.
            (input_bytes, input_bytes)
        };
        let proportionate = input_bytes.saturating_mul(MAX_GROWTH);
        if output_bytes > FREE_BYTES.max(proportionate) || work > FREE_WORK.max(proportionate) {
            return None;
        }
        if !self.folding.get().allows(output_bytes, work) {
            return None;
        }
        let quick = match (self.folding.get().shortcut, types) {
            (Some(shortcut), [Type::Tensor(ty)]) => shortcut(op, &constants, ty).map(|result| vec![result]),
            _ => None,
        };
        let results = quick.or_else(|| evaluate(op, constants.into_iter().cloned().collect(), types));
        self.folding.update(|folding| folding.after(results.iter().flatten().map(size).sum(), work));
        results
    }

    /// Whether computing a constant in 16 bits has lost something. It then waits for the optimizer to widen it.
    fn would_round(&self, op: &dyn Operator, inputs: &[ValueId], results: &[Tensor]) -> bool {
        let [result] = results else { return false };
        let may_round = op.computes_on_floats() || op.downcast::<Cast>().is_some_and(|cast| cast.only_restores_type());
        if !result.dtype().is_half() || !may_round {
            return false;
        }
        let widened = |tensor: &Tensor| match tensor.dtype().is_half() {
            true => tensor.cast(DType::F32, Overflow::Saturate).ok(),
            false => Some(tensor.clone()),
        };
        let is_exact = || {
            let operands = inputs.iter().map(|&input| widened(self.as_constant(input)?)).collect::<Option<_>>()?;
            let narrow = widened(result)?;
            let wide = match op.downcast::<Cast>() {
                Some(_) => operands,
                None => evaluate(op, operands, &[TensorType::of(&narrow).into()])?,
            };
            Some(wide[0].bytes() == narrow.bytes())
        };
        is_exact() == Some(false)
    }

    fn evaluate_sizes(&self, op: &dyn Operator, inputs: &[ValueId], types: &[Type]) -> Option<Sizes> {
        let [Type::Tensor(ty)] = types else { return None };
        let shape = ty.fixed_shape().filter(|shape| shape.iter().product::<usize>() <= Sizes::MAX_LEN)?;
        if !Sizes::holds(ty.dtype) || !op.binds().is_empty() {
            return None;
        }
        let operands: Vec<Sizes> = inputs.iter().map(|&input| self.as_sizes(input)).collect::<Option<_>>()?;
        let values =
            if op.moved_inputs() > 0 { move_sizes(op, &operands, ty)? } else { op.fold_sizes(&operands, &shape)? };
        (!values.iter().any(Dim::is_intractable)).then_some(Sizes { dtype: ty.dtype, shape, values })
    }
}

fn text_bytes(tensor: &Tensor) -> usize {
    if tensor.dtype() == DType::String {
        tensor.strings().into_iter().flatten().map(|text| text.len()).sum()
    } else {
        0
    }
}

fn evaluate(op: &dyn Operator, inputs: Vec<Tensor>, types: &[Type]) -> Option<Vec<Tensor>> {
    let inputs: Vec<Value> = inputs.into_iter().map(Value::from).collect();
    let results = Evaluation::standalone(op, &inputs, types, &mut Bindings::default()).ok()?;
    let plain = |(ty, result): (&Type, Value)| ty.tensor().and(result.tensor().cloned()).ok();
    types.iter().zip(results).map(plain).collect()
}

/// Runs an operator that only moves elements on their indices, to see where each symbolic size ends up.
fn move_sizes(op: &dyn Operator, operands: &[Sizes], ty: &TensorType) -> Option<Vec<Dim>> {
    let mut table: Vec<&Dim> = Vec::new();
    let mut inputs = Vec::new();
    for (position, operand) in operands.iter().enumerate() {
        if position < op.moved_inputs() {
            let indices: Vec<i64> = (table.len() as i64..).take(operand.values.len()).collect();
            table.extend(&operand.values);
            inputs.push(Tensor::from_slice(&operand.shape, &indices).ok()?);
        } else {
            inputs.push(operand.to_tensor(&Bindings::default()).ok()?);
        }
    }
    let moved = evaluate(op, inputs, &[ty.with_dtype(DType::I64).into()])?;
    Some(moved[0].ints().ok()?.into_iter().map(|index| table[index as usize].clone()).collect())
}
