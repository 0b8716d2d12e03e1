//! Cuts a graph into partitions that each run on one device.
//!
//! A scheme only says where each node belongs. [`order`] then gathers the nodes into as few partitions as their
//! dependencies allow, and [`cut`] builds a graph for each. So no scheme can make a cycle: a place whose nodes cannot
//! run in one go becomes several partitions on one device.
//!
//! The first scheme that applies is used: a given [`Assignment`], [`sparse`] if the options ask for it, and otherwise
//! each node on the first kind of device that [supports](kinds) it, spread over that kind's devices by [`memory`].

mod assigned;
mod cut;
mod kinds;
mod layout;
mod memory;
mod nodes;
mod order;
mod sparse;

pub use layout::{Layout, PartitionInfo, PlacedNode};
use nodes::Nodes;

use crate::error::Result;
use crate::ir::{Graph, Node, Requirement};
pub use crate::loader::{AssignedPartition, Assignment};
use crate::options::{DeviceKind, Options};
use crate::tensor::{DType, Type};

/// The devices of one kind.
pub struct Target<'a> {
    pub kind: DeviceKind,
    /// The free bytes of each, largest first. There is at least one.
    pub room: Vec<u64>,
    pub supports: &'a dyn Fn(&Graph, &Node) -> bool,
}

/// A graph in partitions.
#[derive(Clone, Debug)]
pub struct Partitioned {
    /// Each comes after those that it waits for.
    pub parts: Vec<Part>,
    pub outputs: Vec<Wire>,
    /// What the whole graph needs of its inputs' sizes. Later requirements are in the parts that can check them.
    pub requirements: Vec<Requirement>,
}

/// One partition.
#[derive(Clone, Debug)]
pub struct Part {
    pub place: Place,
    pub graph: Graph,
    /// Where each of the graph's inputs comes from.
    pub inputs: Vec<Wire>,
    /// The earlier parts whose results or symbols it needs.
    pub waits_for: Vec<usize>,
    /// Without weights that an earlier part has put in the same place.
    pub weight_bytes: u64,
}

/// Where nodes run.
#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    pub name: String,
    pub kind: DeviceKind,
    /// The logical devices of that kind that each hold a copy. The runtime maps them to real ones.
    pub devices: Vec<usize>,
}

/// A value that enters or leaves a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Wire {
    /// An input of the whole graph.
    Input(usize),
    Result {
        part: usize,
        output: usize,
    },
}

/// What a scheme decides.
struct Placement {
    places: Vec<Place>,
    /// By node, an index into `places`; `None` for those that are [copied](Nodes::is_copied).
    of_node: Vec<Option<usize>>,
}

/// Partitions `graph` for `targets`, which are in order of preference.
pub fn partition(
    graph: Graph,
    assignment: Option<&Assignment>,
    targets: &[Target<'_>],
    options: &Options,
) -> Result<Partitioned> {
    let graph = kinds::lower(graph, targets)?;
    let nodes = Nodes::new(&graph, targets);
    let placement = match assignment {
        Some(assignment) => assigned::place(&nodes, assignment, targets)?,
        None => {
            let whole = &targets[0];
            let wants_cards = options.use_sparsenn_partitioning_scheme;
            let weight_bytes = nodes.total_bytes();
            if !wants_cards && weight_bytes <= whole.room[0] && kinds::takes_whole(whole, &graph) {
                drop(nodes);
                return Ok(cut::uncut(graph, Place::on(whole.kind, 0), weight_bytes));
            }
            place_by_kind(&nodes, targets, options)?
        }
    };
    let groups = order::group(&nodes, &placement.of_node);
    cut::cut(&nodes, &placement.places, &groups, targets[targets.len() - 1].kind)
}

fn place_by_kind(nodes: &Nodes<'_>, targets: &[Target<'_>], options: &Options) -> Result<Placement> {
    let kinds = kinds::choose(nodes, targets)?;
    let mut placement = Placement { places: Vec::new(), of_node: vec![None; kinds.len()] };
    for (index, target) in targets.iter().enumerate() {
        let members: Vec<_> = (0..kinds.len()).filter(|&node| kinds[node] == Some(index)).collect();
        let own = if index == 0 && options.use_sparsenn_partitioning_scheme {
            sparse::place(nodes, &members, target, options)?
        } else {
            memory::place(nodes, &members, target, options.partitioner_enable_load_balance)?
        };
        for node in members {
            placement.of_node[node] = own.of_node[node].map(|place| place + placement.places.len());
        }
        placement.places.extend(own.places);
    }
    Ok(placement)
}

impl Place {
    fn on(kind: DeviceKind, device: usize) -> Self {
        Self { name: format!("{kind}_{device}"), kind, devices: vec![device] }
    }
}

impl Partitioned {
    /// Whether the one part has the whole graph's inputs and outputs, in their order.
    pub fn is_uncut(&self, input_count: usize) -> bool {
        let [part] = &self.parts[..] else { return false };
        let results = (0..part.graph.outputs().len()).map(|output| Wire::Result { part: 0, output });
        part.inputs.iter().copied().eq((0..input_count).map(Wire::Input)) && self.outputs.iter().copied().eq(results)
    }
}

/// Whether values of this type are plain bytes, which any device can hold.
pub fn is_plain(ty: &Type) -> bool {
    matches!(ty, Type::Tensor(tensor) if tensor.dtype != DType::String)
}
