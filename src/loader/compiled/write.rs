//! Writes a compiled model.

use std::collections::HashMap;

use bytes::Bytes;
use prost::Message;
use serde::Serialize;

use super::format2::{Format2, encode_operator, encode_origin};
use super::{
    CHECKSUM_KEY, CompiledModel, DOMAIN, INTERFACE, Interface, VERSION, VERSION_KEY, Wiring, checksum, map_keys_name,
};
use crate::error::{Context, Result};
use crate::ir::ops::Encoder;
use crate::ir::{Graph, Node, NodeId, Outline, Part, ValueId, Wire};
use crate::loader::onnx::hints::{NODE_OPTION, PARTITION};
use crate::loader::onnx::proto::attribute_proto::AttributeType;
use crate::loader::onnx::proto::tensor_proto::DataLocation;
use crate::loader::onnx::proto::tensor_shape_proto::{Dimension, dimension};
use crate::loader::onnx::proto::{
    AttributeProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto, StringStringEntryProto, TensorProto,
    TensorShapeProto, TypeProto, ValueInfoProto, type_proto,
};
use crate::tensor::{DType, Dim, Tensor, TensorType, Type};

/// Protobuf allows 2 GiB in all, so weights beyond this go into a file of their own.
const MAX_INLINE_BYTES: usize = 1 << 30;
/// Smaller tensors stay inside in any case.
const MIN_EXTERNAL_BYTES: usize = 1024;

/// The contents of a compiled model's files.
pub struct Encoded {
    pub model: Vec<u8>,
    /// What the file of external data holds, piece after piece; empty if there is none.
    pub data: Vec<Bytes>,
}

struct Writer<'a> {
    /// The name of the file for weights, if they go outside.
    data_file: Option<&'a str>,
    data: Vec<Bytes>,
    data_len: usize,
    /// ONNX wants names to differ across nested graphs, so each graph's start with its number.
    graph_count: usize,
}

impl CompiledModel {
    /// Weights go into `data_file` if they are too large to stay inside, or if `always_outside`.
    pub fn encode(&self, data_file: &str, always_outside: bool) -> Result<Encoded> {
        let parts = &self.partitioned.parts;
        let is_large = parts.iter().map(|part| part.graph.weight_bytes()).sum::<usize>() > MAX_INLINE_BYTES;
        let data_file = (always_outside || is_large).then_some(data_file);
        let mut writer = Writer { data_file, data: Vec::new(), data_len: 0, graph_count: 0 };
        let graph = writer.whole(self)?;

        let mut metadata_props = vec![entry(VERSION_KEY, VERSION), entry(CHECKSUM_KEY, checksum(&graph))];
        metadata_props.push(entry("numPartitions", parts.len()));
        metadata_props.extend(parts.iter().enumerate().flat_map(|(index, part)| describe_part(index, part)));
        let opset = |domain: &str, version| OperatorSetIdProto { domain: Some(domain.into()), version: Some(version) };
        let model = ModelProto {
            ir_version: Some(10),
            producer_name: Some(env!("CARGO_PKG_NAME").to_owned()),
            producer_version: Some(env!("CARGO_PKG_VERSION").to_owned()),
            opset_import: vec![opset("", 21), opset(DOMAIN, VERSION.into())],
            graph: Some(graph),
            metadata_props,
            ..ModelProto::default()
        };
        Ok(Encoded { model: model.encode_to_vec(), data: writer.data })
    }
}

/// Glow's keys for one partition.
fn describe_part(index: usize, Part { place, weight_bytes, .. }: &Part) -> Vec<StringStringEntryProto> {
    let key = |name: &str| format!("partition_{index}_{name}");
    let mut entries = vec![
        entry(key("name"), &place.name),
        entry(key("backendName"), place.kind),
        entry(key("size"), weight_bytes),
        entry(key("replicationCount"), 1),
        entry(key("numBackendSpecificOpts"), 0),
        entry(key("numLogicalDevices"), place.devices.len()),
    ];
    entries.extend(place.devices.iter().enumerate().map(|(at, id)| entry(key(&format!("logicalDevice_{at}")), id)));
    entries
}

impl Writer<'_> {
    /// Only the bodies and initializers are read back. The rest shows the model to ONNX's tools.
    fn whole(&mut self, CompiledModel { signature, partitioned, weights }: &CompiledModel) -> Result<GraphProto> {
        let name_of = |wire: &Wire| match *wire {
            Wire::Input(position) => signature.inputs[position].name.clone(),
            Wire::Result { part, output } => format!("{DOMAIN}.partition_{part}.{output}"),
        };
        let mut graph = GraphProto { name: Some("glow".to_owned()), ..GraphProto::default() };
        graph.input.extend(signature.inputs.iter().map(|port| value_info(&port.name, &port.ty)));
        for weight in weights.iter().filter(|weight| weight.checksum.is_none()) {
            let ty = TensorType::new(weight.dtype, weight.shape.iter().copied()).into();
            graph.input.push(ValueInfoProto { doc_string: Some("$offline:1".into()), ..value_info(&weight.name, &ty) });
        }
        for (part, Part { place, graph: body, inputs, .. }) in partitioned.parts.iter().enumerate() {
            let outputs = (0..body.outputs().len()).map(|output| name_of(&Wire::Result { part, output }));
            let body = AttributeProto { g: Some(self.graph(body)?), ..attribute("body", AttributeType::Graph) };
            graph.node.push(NodeProto {
                attribute: vec![bytes_attribute(PARTITION, place.name.clone()), body],
                ..node("Partition", &place.name, inputs.iter().map(name_of).collect(), outputs.collect())
            });
        }
        for (position, (port, wire)) in signature.outputs.iter().zip(&partitioned.outputs).enumerate() {
            graph.output.push(value_info(&port.name, &port.ty));
            let identity = node("Identity", &port.name, vec![name_of(wire)], vec![port.name.clone()]);
            graph.node.extend((identity.input != identity.output).then_some(NodeProto { domain: None, ..identity }));
            graph.initializer.extend(port.map_keys.iter().map(|keys| self.tensor(map_keys_name(position), keys)));
        }
        let wiring = |Part { inputs, waits_for, weight_bytes, .. }: &Part| Wiring {
            inputs: inputs.clone(),
            waits_for: waits_for.clone(),
            weight_bytes: *weight_bytes,
        };
        let interface = Interface {
            signature: signature.clone(),
            weights: weights.clone(),
            requirements: partitioned.requirements.clone(),
            outputs: partitioned.outputs.clone(),
            parts: partitioned.parts.iter().map(wiring).collect(),
        };
        graph.initializer.push(record(INTERFACE.to_owned(), &interface)?);
        Ok(graph)
    }

    fn graph(&mut self, graph: &Graph) -> Result<GraphProto> {
        self.graph_count += 1;
        let prefix = format!("{DOMAIN}.g{}", self.graph_count);
        let name = |value: &ValueId| format!("{prefix}.{}", value.index());
        let infos =
            |values: &[ValueId]| values.iter().map(|value| value_info(&name(value), graph.ty(*value))).collect();
        let mut initializer = vec![record(format!("{prefix}.outline"), &Outline::of(graph))?];
        for value in graph.values() {
            initializer.extend(graph.as_constant(value).map(|tensor| self.tensor(name(&value), tensor)));
        }
        let mut nodes = Vec::new();
        for own in graph.nodes() {
            let (op_type, attribute) = self.attributes(graph, own).within(|| &own.origin)?;
            let (inputs, outputs) = (own.inputs.iter().map(name).collect(), own.outputs.iter().map(name).collect());
            nodes.push(NodeProto { attribute, ..node(op_type, &own.origin, inputs, outputs) });
        }
        for id in bearers_of_options(graph) {
            nodes[id]
                .attribute
                .extend(graph.options_of(&graph.nodes()[id]).into_iter().flatten().map(option_attribute));
        }
        let (input, output) = (infos(graph.inputs()), infos(graph.outputs()));
        Ok(GraphProto { name: Some(prefix), node: nodes, initializer, input, output, ..GraphProto::default() })
    }

    /// The node's type in the file, and its attributes.
    fn attributes(&mut self, graph: &Graph, node: &Node) -> Result<(&'static str, Vec<AttributeProto>)> {
        let (op_type, fields) = encode_operator(graph, node)?;
        let mut attributes =
            vec![bytes_attribute("fields", fields), bytes_attribute("origin", encode_origin(&node.origin)?)];
        if !node.op.regions().is_empty() {
            let graphs = node.op.regions().iter().map(|region| self.graph(region)).collect::<Result<_>>()?;
            attributes.push(AttributeProto { graphs, ..attribute("regions", AttributeType::Graphs) });
        }
        Ok((op_type, attributes))
    }

    fn tensor(&mut self, name: String, tensor: &Tensor) -> TensorProto {
        let mut proto = tensor_header(name, tensor.dtype(), tensor.shape());
        if let Ok(strings) = tensor.strings() {
            return TensorProto { string_data: strings.iter().map(|text| text.to_string().into()).collect(), ..proto };
        }
        let bytes = packed(tensor);
        match self.data_file.filter(|_| bytes.len() >= MIN_EXTERNAL_BYTES) {
            Some(file) => {
                proto.set_data_location(DataLocation::External);
                proto.external_data =
                    vec![entry("location", file), entry("offset", self.data_len), entry("length", bytes.len())];
                proto.doc_string = Some(super::seal_of(tensor).into());
                self.data_len += bytes.len();
                self.data.push(bytes);
            }
            None => proto.raw_data = Some(bytes),
        }
        proto
    }
}

/// For each node of the model that has options, the one stored node that shows them, so that users have one place to
/// edit: the first that computes, where the others only move data or prepare weights.
fn bearers_of_options(graph: &Graph) -> impl Iterator<Item = NodeId> {
    let computes = |node: &Node| node.op.moved_inputs() == 0 && !node.outputs.iter().any(|&own| graph.is_pending(own));
    let mut bearers = HashMap::new();
    for (id, node) in graph.nodes().iter().enumerate().filter(|(_, node)| graph.options_of(node).is_some()) {
        let bearer = bearers.entry(&*node.origin).or_insert(id);
        if !computes(&graph.nodes()[*bearer]) {
            *bearer = id;
        }
    }
    bearers.into_values()
}

fn option_attribute((key, value): (&String, &String)) -> AttributeProto {
    let empty = attribute(&format!("{NODE_OPTION}{key}"), AttributeType::Strings);
    AttributeProto { strings: vec![value.clone().into()], ..empty }
}

/// The elements as ONNX stores them: those narrower than a byte share one, lowest bits first.
fn packed(tensor: &Tensor) -> Bytes {
    struct Elements(Tensor);
    impl AsRef<[u8]> for Elements {
        fn as_ref(&self) -> &[u8] {
            self.0.bytes()
        }
    }
    let bits = tensor.dtype().bits();
    if bits >= 8 {
        return Bytes::from_owner(Elements(tensor.clone()));
    }
    let join =
        |elements: &[u8]| elements.iter().rev().fold(0, |byte, element| byte << bits | element & ((1 << bits) - 1));
    tensor.bytes().chunks(8 / bits).map(join).collect()
}

/// An initializer of bytes that holds `value`.
fn record(name: String, value: &impl Serialize) -> Result<TensorProto> {
    let bytes = Format2::encode(value)?;
    let header = tensor_header(name, DType::U8, &[bytes.len()]);
    Ok(TensorProto { raw_data: Some(bytes.into()), ..header })
}

fn tensor_header(name: String, dtype: DType, shape: &[usize]) -> TensorProto {
    let dims = shape.iter().map(|&size| size as i64).collect();
    TensorProto { name: Some(name), data_type: Some(dtype.code()), dims, ..TensorProto::default() }
}

fn node(op_type: &str, name: &str, input: Vec<String>, output: Vec<String>) -> NodeProto {
    let [op_type, name, domain] = [op_type, name, DOMAIN].map(|text| Some(text.to_owned()));
    NodeProto { op_type, name, domain, input, output, ..NodeProto::default() }
}

fn attribute(name: &str, kind: AttributeType) -> AttributeProto {
    AttributeProto { name: Some(name.to_owned()), r#type: Some(kind.into()), ..AttributeProto::default() }
}

fn bytes_attribute(name: &str, bytes: impl Into<Bytes>) -> AttributeProto {
    AttributeProto { s: Some(bytes.into()), ..attribute(name, AttributeType::String) }
}

fn entry(key: impl Into<String>, value: impl ToString) -> StringStringEntryProto {
    StringStringEntryProto { key: Some(key.into()), value: Some(value.to_string()) }
}

fn value_info(name: &str, ty: &Type) -> ValueInfoProto {
    ValueInfoProto { name: Some(name.to_owned()), r#type: Some(type_of(ty)), doc_string: None }
}

fn type_of(ty: &Type) -> TypeProto {
    use type_proto::{Map, Optional, Sequence, Value};
    let size = |dim: &Dim| {
        let value =
            dim.as_fixed().map_or_else(|| dimension::Value::DimParam(dim.to_string()), dimension::Value::DimValue);
        Dimension { value: Some(value), denotation: None }
    };
    let whole = |value| TypeProto { value: Some(value), denotation: None };
    let tensor = |shape| whole(Value::TensorType(type_proto::Tensor { elem_type: Some(ty.dtype().code()), shape }));
    match ty {
        Type::Tensor(_) => tensor(Some(TensorShapeProto { dim: ty.dims().iter().map(size).collect() })),
        Type::Sequence { .. } => {
            whole(Value::SequenceType(Box::new(Sequence { elem_type: Some(tensor(None).into()) })))
        }
        Type::Map { key, .. } => {
            whole(Value::MapType(Box::new(Map { key_type: Some(key.code()), value_type: Some(tensor(None).into()) })))
        }
        Type::Optional(inner) => {
            whole(Value::OptionalType(Box::new(Optional { elem_type: Some(type_of(inner).into()) })))
        }
    }
}
