//! Moves the elementwise operators after an integer product into it, and joins those between two quantized tensors.

use super::stored::grid_of;
use crate::ir::ops::{
    Binary, ByteGrid, Cast, Dequantize, Finish, FinishStep, IntegerProduct, Quantize, Requantize, Reshape, Unary,
};
use crate::ir::{Graph, Node, ValueId};
use crate::opt::pattern::{either_order, is_line, under_reshape};
use crate::opt::products::fits_epilogue;
use crate::opt::{Rewriter, Rule};
use crate::tensor::DType;

pub const RULES: &[Rule] = &[to_real, with_line, with_addend, with_activation, quantize_result, requantize];

/// Keeps a pass linear on a long chain.
const MAX_STEPS: usize = 12;

/// The bytes that `value` is the plain `Dequantize` of.
fn dequantized(g: &Graph, value: ValueId) -> Option<(ValueId, ByteGrid)> {
    let (_, inputs) = g.made_by::<Dequantize>(value)?;
    Some((inputs[0], grid_of(g, inputs[1], inputs[2])?))
}

/// The step that adds `addend`, and its input.
fn adding(g: &Graph, addend: ValueId) -> (FinishStep, ValueId) {
    let unshaped = g.made_by::<Reshape>(addend).map_or(addend, |(_, inputs)| inputs[0]);
    dequantized(g, unshaped).map_or((FinishStep::Add, addend), |(bytes, grid)| (FinishStep::AddStored(grid), bytes))
}

/// An integer product that only the node being rewritten reads, taken apart.
struct Product {
    node: Node,
    op: IntegerProduct,
}

impl Product {
    /// The product whose result, perhaps reshaped or dequantized, is `value`, if `result` has the same shape.
    fn behind(g: &Rewriter, value: ValueId, result: ValueId) -> Option<Self> {
        let value = Some(value).filter(|&value| g.dims(value) == g.dims(result) && g.has_one_use(value))?;
        let value = under_reshape(g, value);
        let round_trip = dequantized(g, value).filter(|_| g.has_one_use(value));
        let source = round_trip.map_or(value, |(bytes, _)| under_reshape(g, bytes));
        let (mut op, _) = g.solely_made_by::<IntegerProduct>(source)?;
        if let Some(finish) = &mut op.finish {
            if finish.stored != round_trip.map(|(_, grid)| grid) || finish.steps.len() >= MAX_STEPS {
                return None;
            }
            finish.steps.extend(finish.stored.take().map(FinishStep::Round));
        }
        Some(Self { node: g.producer(source)?.clone(), op })
    }

    fn then(mut self, step: FinishStep, input: Option<ValueId>) -> Option<Self> {
        self.op.finish.as_mut()?.steps.push(step);
        self.node.inputs.extend(input);
        Some(self)
    }

    /// Builds the changed product, shaped as `result`, under its own name.
    fn build(self, g: &mut Rewriter, result: ValueId) -> Option<ValueId> {
        g.set_origin(self.node.origin);
        let (product, dims) = (g.apply(self.op, &self.node.inputs).ok()?, g.dims(result).to_vec());
        g.reshape(product, &dims).ok()
    }
}

fn to_real(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
    node.op::<Cast>().filter(|cast| cast.to == DType::F32 && g.dtype(node.inputs[0]) == DType::I32)?;
    let mut product = Product::behind(g, node.inputs[0], node.output())?;
    product.op.finish = Some(Finish::default());
    product.build(g, node.output())
}

/// Scales and biases, with one value or one for each channel.
fn with_line(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
    let (result, function) = (node.output(), *node.op::<Binary>()?);
    let step = match function {
        Binary::Mul => FinishStep::Scale,
        Binary::Add => FinishStep::Shift,
        _ => return None,
    };
    either_order(g, result, function).find_map(|(x, operand)| {
        let mut product = Product::behind(g, x, result)?;
        let (channels, len) = (g.dims(product.node.output()).last()?.clone(), g.tensor_type(operand).ok()?.count());
        let is_stored =
            function == Binary::Add && adding(g, operand).0 != FinishStep::Add && g.dims(operand) == g.dims(x);
        if is_stored
            || !is_line(g.dims(operand), &channels)
            || !(len.is_one() || g.dims(result).last() == Some(&channels))
        {
            return None;
        }
        let line = g.reshape(operand, &[len]).ok()?;
        let line = g.broadcast(line, &[channels]).ok()?;
        if product.op.finish.is_some() {
            return product.then(step, Some(line))?.build(g, result);
        }
        let offsets = &mut product.node.inputs[IntegerProduct::OFFSETS];
        *offsets = (function == Binary::Add).then(|| g.add(*offsets, line))?.ok()?;
        product.build(g, result)
    })
}

fn with_addend(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
    let result = node.output();
    let candidates = either_order(g, result, Binary::Add).filter_map(|(x, other)| {
        let product = Product::behind(g, x, result)?;
        let is_whole = g.tensor_type(other).ok()?.count() == g.tensor_type(result).ok()?.count();
        let (step, input) = is_whole.then(|| adding(g, other))?;
        product.then(step, Some(input))
    });
    // The later of two products is already where the sum is needed.
    candidates.max_by_key(|product| product.node.output())?.build(g, result)
}

fn with_activation(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
    let function = *node.op::<Unary>().filter(|&&function| fits_epilogue(function))?;
    Product::behind(g, node.inputs[0], node.output())?
        .then(FinishStep::Activate(function), None)?
        .build(g, node.output())
}

fn quantized_to(g: &Graph, node: &Node) -> Option<ByteGrid> {
    node.op::<Quantize>().and_then(|_| grid_of(g, node.inputs[1], node.inputs[2]))
}

fn quantize_result(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
    let grid = quantized_to(g, node)?;
    let mut product = Product::behind(g, node.inputs[0], node.output())?;
    product.op.finish.as_mut()?.stored = Some(grid);
    product.build(g, node.output())
}

/// A sum, an activation or both between quantized tensors, where no product is there to take them.
fn requantize(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
    let (stored, mut value) = (Some(quantized_to(g, node)?), node.inputs[0]);
    let (mut steps, mut addend) = (Vec::new(), None);
    if let Some((function, inputs)) = g.solely_made_by::<Unary>(value).filter(|&(function, _)| fits_epilogue(function))
    {
        (steps, value) = (vec![FinishStep::Activate(function)], inputs[0]);
    }
    let is_whole = |&(x, other): &(ValueId, ValueId)| g.dims(x) == g.dims(other) && dequantized(g, x).is_some();
    if let Some((x, other)) = either_order(g, value, Binary::Add).find(is_whole).filter(|_| g.has_one_use(value)) {
        let (step, input) = adding(g, other);
        steps.insert(0, step);
        (value, addend) = (x, Some(input));
    }
    // Between two grids alone, halves are common, and only the division of a plain `Quantize` decides them as ONNX does.
    let (bytes, from) = dequantized(g, value).filter(|_| !steps.is_empty())?;
    let inputs: Vec<ValueId> = [bytes].into_iter().chain(addend).collect();
    g.apply(Requantize { from, finish: Finish { steps, stored } }, &inputs).ok()
}
