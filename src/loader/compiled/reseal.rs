//! Makes an edited file look undamaged, as a forger would, so that a fuzzer reaches the checks behind that.

use bytes::Bytes;
use prost::Message;

use super::{CHECKSUM_KEY, checksum};
use crate::ir::ops;
use crate::loader::onnx::proto::{AttributeProto, GraphProto, StringStringEntryProto};

/// The file with each operator's text and the checksum made to match; `None` if it is no ONNX model.
#[doc(hidden)]
pub fn reseal(file: &[u8]) -> Option<Vec<u8>> {
    let mut model = crate::loader::onnx::decode(Bytes::copy_from_slice(file)).ok()?;
    let graph = model.graph.as_mut()?;
    rewrite_texts(graph);
    let entry = StringStringEntryProto { key: Some(CHECKSUM_KEY.into()), value: Some(checksum(graph).to_string()) };
    model.metadata_props.insert(0, entry);
    Some(model.encode_to_vec())
}

fn rewrite_texts(graph: &mut GraphProto) {
    for node in &mut graph.node {
        let fields = node.attribute.iter().find(|attribute| attribute.name() == "fields");
        if let Some(op) = ops::decode(node.op_type(), fields.map_or(&[], AttributeProto::s)) {
            let (name, s) = (Some("text".into()), Some(format!("{op:?}").into()));
            node.attribute.insert(0, AttributeProto { name, s, ..AttributeProto::default() });
        }
        for attribute in &mut node.attribute {
            attribute.g.iter_mut().chain(&mut attribute.graphs).for_each(rewrite_texts);
        }
    }
}
