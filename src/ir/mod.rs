//! The typed SSA graph that loaders build, the optimizer rewrites and backends run.
//!
//! A [`Graph`] is immutable and its nodes are in a valid order. The only way to make one is a [`Builder`], which
//! infers types, folds constants and symbolic sizes, and shares repeated nodes, so a malformed node never exists.
//! What cannot be proven from symbolic sizes becomes a [`Requirement`] that each run checks.
//!
//! ```
//! use onnxifi::ir::Builder;
//! use onnxifi::ir::ops::Unary;
//! use onnxifi::tensor::{DType, Dim, TensorType};
//!
//! let mut b = Builder::new();
//! let batch = b.new_input_size();
//! let x = b.input(TensorType::new(DType::F32, [batch.into(), Dim::from(8)]));
//! let y = b.unary(Unary::Relu, x)?;
//! assert_eq!(b.finish(&[y]).to_string(), "input %0: float32[s0, 8]\n%1: float32[s0, 8] = Relu (%0)\nreturn %1\n");
//! # Ok::<(), onnxifi::error::Error>(())
//! ```

mod annotations;
mod builder;
mod evaluation;
mod fold;
mod graph;
mod inference;
mod operator;
pub mod ops;
mod outline;
mod partitioned;
mod pending;
mod requirement;
mod restore;
mod scope;
mod signature;
mod text;
mod view;

pub use annotations::{NodeOptions, type_and_name};
pub use builder::Builder;
pub use evaluation::{Evaluation, NoRegions, RunRegions, ravel, unravel};
pub use graph::{Graph, Node, NodeId, Region, Source, Stages, ValueId};
pub use inference::Inference;
pub use operator::{Operator, Placement};
pub use outline::Outline;
pub use partitioned::{Part, Partitioned, Place, Wire};
pub use requirement::{Relation, Requirement};
pub use scope::{Closure, Scope};
pub use signature::{Metadata, Port, Quantization, Signature};
pub use view::View;
