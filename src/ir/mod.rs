//! A model's inputs and outputs, and the graph that it has become.
//!
//! A [`Signature`] lists the [`Port`]s. A [`Graph`] is the typed SSA form that loaders build, the optimizer rewrites
//! and backends run. Users can list its nodes and print it; its operators are private, since they change with the
//! kernels.

// The only way to make a graph is a `Builder`, which infers types, folds constants and symbolic sizes, and shares
// repeated nodes, so a malformed node never exists. What cannot be proven from symbolic sizes becomes a `Requirement`
// that each run checks.

mod annotations;
mod builder;
mod coding;
mod copier;
mod evaluation;
mod fold;
mod graph;
pub(crate) mod hints;
mod inference;
mod operands;
mod operator;
pub(crate) mod ops;
mod origin;
mod outline;
mod partitioned;
mod pending;
mod requirement;
mod restore;
mod rows;
mod scope;
mod signature;
mod text;
mod view;

pub use annotations::NodeOptions;
pub(crate) use builder::Builder;
pub(crate) use coding::{CodedTensor, Coding, code_range};
pub(crate) use copier::Copier;
pub(crate) use evaluation::{Evaluation, RunRegions, bind_result, ravel, unravel};
pub use graph::{Graph, Node};
pub(crate) use graph::{NodeId, Region, Source, Stages, ValueId};
use hints::Hints;
pub(crate) use inference::Inference;
pub(crate) use operands::{InputSizeNames, Operands};
pub(crate) use operator::{Operator, Placement, any_of};
pub use origin::Origin;
pub(crate) use outline::Outline;
pub use partitioned::Place;
pub(crate) use partitioned::{Part, Partitioned, Wire};
pub(crate) use requirement::{Relation, Requirement};
pub(crate) use rows::Rows;
pub(crate) use scope::{Closure, Scope};
pub(crate) use signature::Fit;
pub use signature::{Metadata, Port, Quantization, Signature};
pub(crate) use view::View;
