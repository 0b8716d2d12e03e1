//! Lets matrix products read transposed weights where they lie.
//!
//! A language model's output layer is the transpose of its embedding table. The builder would fold that Transpose
//! into a second copy of the model's largest tensor, so its readers are pointed at the table before it is built.

use std::collections::{HashMap, HashSet};

use super::proto::attribute_proto::AttributeType;
use super::proto::{AttributeProto, NodeProto};
use super::rules::canonical;
use crate::tensor::Tensor;

/// The attribute of a MatMul whose second operand is stored transposed.
pub const TRANSPOSED: &str = "__onnxifi_transposed";

pub fn bypass_transposes(nodes: &mut [NodeProto], weights: &[(String, Tensor)]) {
    let is = |node: &NodeProto, name: &str| node.op_type() == name && canonical(node.domain()).is_empty();
    let matrices: HashSet<&String> =
        weights.iter().filter(|(_, tensor)| tensor.shape().len() == 2).map(|(name, _)| name).collect();
    let mut originals = HashMap::new();
    for node in nodes.iter().filter(|node| is(node, "Transpose")) {
        let swaps = node.attribute.iter().all(|attribute| attribute.name() == "perm" && attribute.ints == [1, 0]);
        if let ([input], [output]) = (&node.input[..], &node.output[..])
            && swaps
            && matrices.contains(input)
        {
            originals.insert(output.clone(), input.clone());
        }
    }
    for node in nodes.iter_mut().filter(|node| is(node, "MatMul") && node.input.len() == 2) {
        if let Some(original) = originals.get(&node.input[1]) {
            node.input[1].clone_from(original);
            let (name, kind) = (Some(TRANSPOSED.to_owned()), Some(AttributeType::Int.into()));
            node.attribute.push(AttributeProto { name, r#type: kind, i: Some(1), ..AttributeProto::default() });
        }
    }
}
