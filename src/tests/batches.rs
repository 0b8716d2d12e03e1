//! An operator that claims to keep rows apart gives the same rows when the interpreter runs it on a part of the batch.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::backend::interpreter;
use crate::error::Result;
use crate::ir::ops::*;
use crate::ir::{Builder, Evaluation, Graph, Node, Placement, ValueId};
use crate::opt;
use crate::tensor::{Bindings, DType, Dim, Tensor, TensorType, TensorView, Type, Value};
use crate::tests::sketch::{Dice, Sketch, inputs_for, random_graph};

/// Most sizes of the single nodes, so that only the axes' roles tell them apart.
const SIDE: usize = 4;

/// The rows of some of `samples` samples.
fn part_of(tensor: &Tensor, part: &Range<usize>, samples: usize) -> Tensor {
    let (mut shape, sample_bytes) = (tensor.shape().to_vec(), tensor.bytes().len() / samples);
    shape[0] = shape[0] / samples * part.len();
    let bytes = &tensor.bytes()[part.start * sample_bytes..part.end * sample_bytes];
    TensorView::new(tensor.dtype(), &shape, bytes).and_then(|view| view.to_tensor()).unwrap()
}

/// Runs the node on operands of any sizes, for results of the given types.
fn evaluate(node: &Node, operands: &[Tensor], results: &[Type], bindings: &Bindings) -> Result<Vec<Value>> {
    let values = Vec::from_iter(operands.iter().cloned().map(Value::from));
    if node.op.placement() == Placement::Evaluated {
        return Evaluation::standalone(&*node.op, &values, results, &mut bindings.clone());
    }
    let mut b = Builder::new();
    let inputs = Vec::from_iter(operands.iter().map(|operand| b.input(TensorType::of(operand))));
    let outputs = b.add_node(node.op.clone(), &inputs)?;
    interpreter::evaluate(&b.finish(&outputs), &values)
}

/// Each number of samples, above 1, for which all of the node's values but constants have whole rows.
fn sample_counts(graph: &Graph, node: &Node, bindings: &Bindings) -> BTreeSet<usize> {
    let batched = node.inputs.iter().chain(&node.outputs).filter(|&&value| graph.as_constant(value).is_none());
    let rows = Vec::from_iter(batched.map(|&value| graph.dims(value).first().cloned().unwrap_or(Dim::ONE)));
    let divides = |samples: &Dim| rows.iter().all(|own| own.exact_div(samples).is_some_and(|n| n.as_usize().is_some()));
    let candidates = rows.iter().cloned().chain([2, 3].map(Dim::from));
    let is_batch = |samples: &Dim| bindings.size(samples).is_ok_and(|count| count > 1);
    candidates.filter(is_batch).filter(divides).map(|samples| bindings.size(&samples).unwrap()).collect()
}

/// Puts each claim in the graph to the test, and adds the operators that had one to `tested`.
fn check_claims(graph: &Graph, dice: &mut Dice, tested: &mut BTreeSet<String>) {
    let (_, bindings) = inputs_for(graph, &[6, 5, 4]);
    if graph.requirements().iter().any(|requirement| requirement.check(&bindings).is_err()) {
        return;
    }
    for node in graph.nodes().iter().filter(|node| graph.keeps_rows_apart(node)) {
        let operand = |&value: &ValueId| {
            let random = || dice.tensor(graph.dtype(value), &bindings.shape(graph.dims(value)).unwrap(), 2.0);
            graph.as_constant(value).cloned().unwrap_or_else(random)
        };
        let operands = Vec::from_iter(node.inputs.iter().map(operand));
        let types = Vec::from_iter(graph.types(&node.outputs).into_iter().cloned());
        // A random index may lie outside its axis.
        let Ok(whole) = evaluate(node, &operands, &types, &bindings) else { continue };
        for samples in sample_counts(graph, node, &bindings) {
            let len = dice.between(1, samples - 1);
            let start = dice.between(0, samples - len);
            let cut = |tensor: &Tensor| part_of(tensor, &(start..start + len), samples);
            let own = |(&value, operand)| {
                if graph.as_constant(value).is_some() { Tensor::clone(operand) } else { cut(operand) }
            };
            let operands = Vec::from_iter(node.inputs.iter().zip(&operands).map(own));
            let expected = Vec::from_iter(whole.iter().map(|result| cut(result.tensor().unwrap())));
            let types = Vec::from_iter(expected.iter().map(|result| TensorType::of(result).into()));
            let case = || format!("{:?} on {len} of {samples} samples from {start} in\n{graph}", node.op);
            let found =
                evaluate(node, &operands, &types, &bindings).unwrap_or_else(|error| panic!("{error}: {}", case()));
            for (found, expected) in found.iter().map(|found| found.tensor().unwrap()).zip(&expected) {
                assert!(found.shape() == expected.shape() && found.bytes() == expected.bytes(), "{}", case());
            }
            tested.insert(if node.op::<Chain>().is_some() { "Chain".to_owned() } else { node.op.name() });
        }
    }
}

#[track_caller]
fn assert_tested(tested: &BTreeSet<String>, names: &str) {
    let missing = Vec::from_iter(names.split_whitespace().filter(|&name| !tested.contains(name)));
    assert!(missing.is_empty(), "no claim of {missing:?} was tested, only of {tested:?}");
}

#[test]
fn claims_hold_in_random_graphs_before_and_after_optimizing() {
    let mut tested = BTreeSet::new();
    for seed in 0..150 {
        let (graph, mut dice) = (random_graph(seed), Dice(!seed));
        check_claims(&graph, &mut dice, &mut tested);
        check_claims(&opt::optimize(graph).unwrap(), &mut dice, &mut tested);
    }
    assert_tested(&tested, "Add Chain Concat Conv MatMul Reshape Slice Strided Transpose");
}

/// An input, or now and then a constant.
fn operand(s: &mut Sketch, dtype: DType, shape: &[usize]) -> ValueId {
    let tensor = s.dice.tensor(dtype, shape, 2.0);
    if s.dice.one_in(3) { s.b.constant(tensor) } else { s.b.input(TensorType::of(&tensor)) }
}

fn floats(s: &mut Sketch, rank: usize) -> ValueId {
    operand(s, DType::F32, &vec![SIDE; rank])
}

/// An operand of rank 1 to 3, in which a size may be 1.
fn any(s: &mut Sketch, dtype: DType) -> ValueId {
    let shape = Vec::from_iter((0..s.dice.between(1, 3)).map(|_| s.dice.pick(&[SIDE, SIDE, SIDE, 1])));
    operand(s, dtype, &shape)
}

fn any_with_axis(s: &mut Sketch) -> (ValueId, usize) {
    let x = any(s, DType::F32);
    (x, s.dice.between(0, s.b.rank(x) - 1))
}

fn pointwise(groups: usize, steps: &[FusedStep]) -> Product {
    let conv = Conv { window: Window::plain(&[1, 1]), groups };
    Product::new(ProductForm::Conv(conv), WeightFormat::Plain, Epilogue(steps.to_vec()))
}

fn filters(s: &mut Sketch, channels: usize) -> ValueId {
    operand(s, DType::F32, &[SIDE, channels, 1, 1])
}

/// Each builds one node, whose axes and operands are as likely to mix samples as not.
const NODES: &[fn(&mut Sketch) -> Result<ValueId>] = &[
    |s| {
        let operands = [any(s, DType::Bool), any(s, DType::F32), any(s, DType::F32)];
        s.b.apply(Select, &operands)
    },
    |s| {
        let x = any(s, DType::F32);
        s.b.cast(x, DType::I32)
    },
    |s| {
        let (x, rank) = (any(s, DType::F32), s.dice.between(1, 3));
        s.b.broadcast(x, &vec![SIDE.into(); rank])
    },
    |s| {
        let (x, axis) = any_with_axis(s);
        s.b.reduce(Reduction::Sum, x, &[axis])
    },
    |s| {
        let (x, axis) = any_with_axis(s);
        s.b.apply(ArgReduce { axis, greatest: true, last: false }, &[x])
    },
    |s| {
        let (x, axis) = any_with_axis(s);
        s.b.apply(Softmax { axis, log: false }, &[x])
    },
    |s| {
        let operands = [any(s, DType::F32), floats(s, 1), floats(s, 1)];
        s.b.apply(LayerNorm { epsilon: 0.1, centered: true }, &operands)
    },
    |s| {
        let (x, axis) = any_with_axis(s);
        let axes = vec![ResizedAxis { axis, len: SIDE.into(), scale: Some(1.5), window: (0.0, 1.0) }];
        let (filter, alignment) = (Filter::Linear, Alignment::HalfPixel);
        s.b.apply(Resize { axes, filter, alignment, antialias: false, exclude_outside: false }, &[x])
    },
    |s| {
        let ((x, axis), indices) = (any_with_axis(s), any(s, DType::I64));
        s.b.apply(Gather { axis }, &[x, indices])
    },
    |s| {
        let (operands, axis) = ([floats(s, 2), floats(s, 2)], s.dice.between(0, 1));
        s.b.concat(&operands, axis)
    },
    |s| {
        let x = floats(s, 4);
        s.b.apply(Pool { kind: PoolKind::Average, window: Window::plain(&[2, 3]), ceil_mode: false }, &[x])
    },
    |s| {
        let x = floats(s, 4);
        Ok(s.b.add_node(std::sync::Arc::new(GroupMoments { epsilon: 0.1 }), &[x])?[0])
    },
    |s| {
        let x = floats(s, 3);
        s.b.apply(PairwiseDots { pairs: vec![(0, 1), (3, 2)] }, &[x])
    },
    |s| {
        let lookup = Lookup { format: RowFormat::Plain, bags: Bags::Fixed, weighted: true, mean: false };
        let (table, indices, weights) = (floats(s, 2), operand(s, DType::I64, &[SIDE; 2]), Some(floats(s, 2)));
        s.b.embedding_bag(lookup, LookupInputs { table, scales: None, indices, bags: None, weights })
    },
    |s| {
        let (operands, transpose_b) = ([any(s, DType::F32), any(s, DType::F32)], s.dice.one_in(2));
        s.b.apply(MatMul { transpose_b }, &operands)
    },
    |s| {
        let ranks = [s.dice.between(2, 3), s.dice.between(2, 3)];
        let operands = [ranks[0], ranks[1], 1, ranks[0].max(ranks[1])].map(|rank| floats(s, rank));
        let steps = Epilogue(vec![FusedStep::Shift, FusedStep::Add]);
        s.b.apply(Product::new(ProductForm::MatMul(MatMul::default()), WeightFormat::Plain, steps), &operands)
    },
    |s| {
        let operands = [floats(s, 4), filters(s, SIDE)];
        s.b.apply(ConvTranspose { window: Window::plain(&[1, 1]), groups: 1 }, &operands)
    },
    |s| {
        let operands = [floats(s, 4), filters(s, SIDE), operand(s, DType::F32, &[SIDE, 1, 1, SIDE]), floats(s, 4)];
        s.b.apply(Product { prologue: Some(Prologue::Gates), ..pointwise(1, &[FusedStep::Add]) }, &operands)
    },
    |s| {
        let operands = [floats(s, 4), filters(s, 1), filters(s, SIDE), floats(s, 4)];
        let project = Some(pointwise(1, &[FusedStep::Add]));
        s.b.apply(SeparableConv { expand: None, depthwise: pointwise(SIDE, &[]), project }, &operands)
    },
];

#[test]
fn claims_hold_where_all_sizes_are_alike() {
    let mut tested = BTreeSet::new();
    for (seed, build) in (0..).zip(NODES.iter().cycle().take(100 * NODES.len())) {
        let mut s = Sketch::new(seed);
        // Operands that do not fit each other are passed over.
        if let Ok(result) = build(&mut s) {
            check_claims(&s.b.finish(&[result]), &mut s.dice, &mut tested);
        }
    }
    assert_tested(&tested, "Broadcast Concat ConvTranspose EmbeddingBag GatedConv Gather GroupMoments LayerNorm");
    assert_tested(&tested, "MatMul PairwiseDots Resize Select SeparableConv Softmax");
    assert_tested(&tested, "ArgReduce AveragePool Cast ReduceSum");
}
