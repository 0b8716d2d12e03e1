//! Tests of the loader as a whole, and the short forms in which they write models.

mod external;
mod refusals;
mod structure;
mod templates;

use prost::Message;

use super::proto::attribute_proto::AttributeType;
use super::proto::tensor_shape_proto::{Dimension, dimension};
use super::proto::{
    AttributeProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto, TensorProto, TensorShapeProto, TypeProto,
    ValueInfoProto, type_proto,
};
use crate::error::{ErrorKind, Result};
use crate::loader::{LoadOptions, Loaded, Model, ONNXIFIModelLoader, Weight};
use crate::tensor::{DType, Element};

/// From `"y = Add x w"`. Several outputs are separated by spaces too.
fn node(text: &str) -> NodeProto {
    let (outputs, call) = text.split_once(" = ").unwrap();
    let words = |text: &str| text.split(' ').map(str::to_owned).collect::<Vec<_>>();
    let mut input = words(call);
    NodeProto { op_type: Some(input.remove(0)), input, output: words(outputs), ..Default::default() }
}

impl NodeProto {
    fn with(mut self, name: &str, kind: AttributeType, value: AttributeProto) -> Self {
        self.attribute.push(AttributeProto { name: Some(name.into()), r#type: Some(kind.into()), ..value });
        self
    }

    fn with_int(self, name: &str, value: i64) -> Self {
        self.with(name, AttributeType::Int, AttributeProto { i: Some(value), ..Default::default() })
    }

    fn with_graph(self, name: &str, graph: GraphProto) -> Self {
        self.with(name, AttributeType::Graph, AttributeProto { g: Some(graph), ..Default::default() })
    }
}

/// `sizes` are numbers and names, as in `"batch 3"`, or `"*"` for no shape at all.
fn port(name: &str, dtype: DType, sizes: &str) -> ValueInfoProto {
    let dim = |size: &str| Dimension {
        value: Some(size.parse().map_or(dimension::Value::DimParam(size.into()), dimension::Value::DimValue)),
        denotation: None,
    };
    let shape = (sizes != "*").then(|| TensorShapeProto { dim: sizes.split_whitespace().map(dim).collect() });
    let tensor = type_proto::Value::TensorType(type_proto::Tensor { elem_type: Some(dtype.code()), shape });
    ValueInfoProto {
        name: Some(name.into()),
        r#type: Some(TypeProto { value: Some(tensor), denotation: None }),
        doc_string: None,
    }
}

fn initializer<T: Element>(name: &str, dims: &[i64], elements: &[T]) -> TensorProto {
    TensorProto {
        name: Some(name.into()),
        dims: dims.to_vec(),
        data_type: Some(T::DTYPE.code()),
        raw_data: Some(bytemuck::cast_slice::<T, u8>(elements).to_vec().into()),
        ..Default::default()
    }
}

/// A graph from the float32 input `x`, of these sizes, to the output `y`.
fn graph(sizes: &str, nodes: impl IntoIterator<Item = NodeProto>) -> GraphProto {
    let output = vec![ValueInfoProto { name: Some("y".into()), r#type: None, doc_string: None }];
    GraphProto {
        input: vec![port("x", DType::F32, sizes)],
        output,
        node: nodes.into_iter().collect(),
        ..Default::default()
    }
}

fn model(graph: GraphProto) -> ModelProto {
    let opset_import = vec![OperatorSetIdProto { domain: None, version: Some(21) }];
    ModelProto { ir_version: Some(10), opset_import, graph: Some(graph), ..Default::default() }
}

fn parse(model: &ModelProto, weights: Vec<Weight>, options: &LoadOptions) -> Result<Loaded> {
    ONNXIFIModelLoader::parse(model.encode_to_vec().into(), weights, options)
}

fn load(model: &ModelProto) -> Result<Loaded> {
    parse(model, Vec::new(), &LoadOptions::default())
}

#[track_caller]
fn ready(loaded: Result<Loaded>) -> Model {
    match loaded.unwrap() {
        Loaded::Ready(model) => *model,
        Loaded::Template(_) => panic!("expected a graph, found a template"),
    }
}

fn operator_names(model: &Model) -> Vec<String> {
    model.graph.nodes().iter().map(|node| node.op.name()).collect()
}

/// The elements of a model's first output, which must have folded to a constant.
#[track_caller]
fn constant_output(loaded: Result<Loaded>) -> Vec<f64> {
    let graph = ready(loaded).graph;
    graph.as_constant(graph.outputs()[0]).unwrap().floats().unwrap()
}

#[track_caller]
fn assert_refused(loaded: Result<Loaded>, kind: ErrorKind, message: &str) {
    let error = loaded.err().unwrap_or_else(|| panic!("loaded, but should say: {message}"));
    assert!(error.kind() == kind && error.message().contains(message), "expected {kind:?}: {message}, found {error:?}");
}
