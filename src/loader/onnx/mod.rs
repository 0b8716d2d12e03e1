//! The ONNX loader.
//!
//! Each ONNX operator is a [`Rule`](rules::Rule): a function that reads one [`Node`](node::Node) and builds core
//! operators. The tables in [`ops`] decide what loads, what the compatibility query accepts and what the manual lists.
//!
//! ```text
//! bytes -> ModelProto -> Document (ports, weights, functions) -> Frame::import -> rules -> Builder
//! ```
//!
//! A rule that needs a constant where the model gives an input records a demand (see [`facts`]) and fails. The
//! document then becomes a [`Template`](super::Template), and is built again once a run supplies the fact.

mod attribute;
mod document;
mod external;
mod facts;
mod frame;
mod instance;
mod node;
mod ops;
mod order;
pub(super) mod proto;
mod rules;
mod subgraph;
mod support;
mod tensors;
#[cfg(test)]
mod tests;
mod tied_weights;
mod types;

use bytes::Bytes;
use prost::Message;

use self::document::Document;
use self::proto::ModelProto;
pub use self::support::operators;
use super::{LoadOptions, Loaded, Weight};
use crate::error;
use crate::error::Result;

/// No model needs more axes, and the bound keeps work on axes cheap.
const MAX_RANK: usize = 64;

/// Decodes a model. Its tensors share `bytes`.
pub(super) fn decode(bytes: Bytes) -> Result<ModelProto> {
    ModelProto::decode(bytes).map_err(|cause| error!(InvalidProtobuf, "the bytes are not an ONNX model: {cause}"))
}

pub(super) fn load(model: ModelProto, weights: Vec<Weight>, options: &LoadOptions) -> Result<Loaded> {
    Document::new(model, weights, options)?.load()
}
