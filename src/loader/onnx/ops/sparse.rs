//! The recommender operators that Glow reads in ONNX's own domain, and Caffe2's operators in theirs.

use super::{Node, Outputs, Rule};
use crate::error::Result;
use crate::ir::Builder;
use crate::ir::ops::{Bags, Lookup, LookupInputs, RowFormat};
use crate::loader::caffe2::import_foreign;
use crate::loader::caffe2::proto::{Argument, OperatorDef};
use crate::loader::onnx::proto::AttributeProto;

/// Stands for every operator of Caffe2's domain.
pub const CAFFE2: Rule = Rule::new("", 1, as_in_caffe2);

pub(super) const RULES: &[Rule] = &[
    Rule::new("BatchBoxCox", 1, as_in_caffe2),
    Rule::new("BatchMatMul", 1, as_in_caffe2),
    Rule::new("BatchOneHot", 1, as_in_caffe2),
    Rule::new("DotProduct", 1, as_in_caffe2),
    Rule::new("EmbeddingBag", 1, as_in_caffe2),
    Rule::new("ExpandDims", 1, as_in_caffe2),
    Rule::new("FCTransposed", 1, as_in_caffe2),
    Rule::new("GatherRanges", 1, as_in_caffe2),
    Rule::new("LengthsRangeFill", 1, as_in_caffe2),
    Rule::new("LengthsSum", 1, as_in_caffe2),
    Rule::new("LengthsToRanges", 1, as_in_caffe2),
    Rule::new("ReplaceNaN", 1, as_in_caffe2),
    Rule::new("ScatterAssign", 1, as_in_caffe2),
    Rule::new("SparseLengthsSum", 1, as_in_caffe2),
    Rule::new("SparseLengthsWeightedSum", 1, as_in_caffe2),
    Rule::new("SparseToDense", 1, as_in_caffe2),
    Rule::new("SparseToDenseMask", 1, as_in_caffe2),
    Rule::new("FullyConnected", 1, |n, b| as_caffe2(n, b, "FCTransposed")),
    Rule::new("FusedRowwiseQuantizedSparseLengthsSum", 1, |n, b| as_caffe2(n, b, "SparseLengthsSumFused8BitRowwise")),
    Rule::new("FusedRowwiseQuantizedSparseLengthsWeightedSum", 1, |n, b| {
        as_caffe2(n, b, "SparseLengthsWeightedSumFused8BitRowwise")
    }),
    Rule::new("RowwiseQuantizedSparseLengthsWeightedSum", 1, rowwise_lookup),
];

fn as_in_caffe2(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    as_caffe2(n, b, n.op_type())
}

fn as_caffe2(n: &Node<'_>, b: &mut Builder, op_type: &str) -> Result<Outputs> {
    let argument = |(name, attribute): (&str, &AttributeProto)| {
        let AttributeProto { f, i, s, floats, ints, strings, .. } = attribute.clone();
        Argument { name: Some(name.to_owned()), f, i, s, floats, ints, strings, ..Argument::default() }
    };
    let op = OperatorDef {
        r#type: Some(op_type.to_owned()),
        output: vec![String::new(); n.output_count()],
        arg: n.all_attributes().map(argument).collect(),
        ..OperatorDef::default()
    };
    import_foreign(b, &op, &n.inputs_from(0)?)
}

/// The scales and the biases are two lists.
fn rowwise_lookup(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    let [table, scales, biases, weights, indices, lengths] = n.inputs()?;
    // Glow's hint that every bag has one index.
    n.ignore("length1");
    let columns = [b.unsqueeze(scales, &[1])?, b.unsqueeze(biases, &[1])?];
    let (scales, bags, weights) = (Some(b.concat(&columns, 1)?), Some(lengths), Some(weights));
    let lookup = Lookup { format: RowFormat::Scaled, bags: Bags::Lengths, weighted: true, mean: false };
    Ok(vec![b.embedding_bag(lookup, LookupInputs { table, scales, indices, bags, weights })?])
}
