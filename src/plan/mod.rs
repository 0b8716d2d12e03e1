//! Where each value of a graph lives during a run, and when its size becomes known.
//!
//! A plan is made once, on symbolic sizes. Intermediate results share a few *slots*, each a buffer that grows to the
//! largest value it has held, so a new shape costs only the evaluation of the graph's distinct shapes and a steady
//! run allocates nothing. A reshape is another name for its input's place.

mod slots;

use std::collections::HashMap;

use slots::SlotAllocator;

use crate::error::Result;
use crate::ir::ops::Reshape;
use crate::ir::{Graph, Node, NodeId, Requirement, Source, Stages, ValueId};
use crate::tensor::{Bindings, DType, Dim, Dims, Shape};

/// The size assumed for every symbol where a choice depends on sizes that only a run knows.
const NOMINAL_SIZE: i64 = 64;

/// A size to base a choice on: exact if it is fixed, else a guess.
pub fn nominal(dim: &Dim) -> usize {
    Bindings::uniform(NOMINAL_SIZE).size(dim).unwrap_or(0)
}

/// Where a value's elements are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The caller's input at this position.
    Input(usize),
    /// The graph's constant with this id.
    Constant(ValueId),
    /// A buffer that other values use before and after.
    Slot(usize),
    /// The caller's output at this position.
    Output(usize),
    /// A value that its node allocates, such as a sequence or a result of unknown size.
    Owned(usize),
}

/// A value as a step reads or writes it.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub place: Place,
    pub dtype: DType,
    /// An index into the shapes that [`Plan::begin_stage`] fills; `None` for what is not a plain tensor.
    pub shape: Option<usize>,
}

/// One node to run.
#[derive(Debug)]
pub struct Step {
    pub node: NodeId,
    pub inputs: Vec<Operand>,
    pub outputs: Vec<Operand>,
    /// The owned values that nothing reads after this step.
    pub releases: Vec<usize>,
    /// The stage that begins after this step, if the node binds symbols.
    pub next_stage: Option<usize>,
}

#[derive(Debug)]
struct Stage {
    requirements: Vec<Requirement>,
    shapes: Vec<(usize, Dims)>,
}

/// The schedule and memory layout of one graph.
#[derive(Debug)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// The graph's outputs. One that is not in its own [`Place::Output`] must be copied there at the end.
    pub outputs: Vec<Operand>,
    pub slot_count: usize,
    pub owned_count: usize,
    pub shape_count: usize,
    /// The shapes of what is no constant. No constant has one of them.
    pub varying_shapes: Vec<usize>,
    stages: Vec<Stage>,
    /// The distinct slot, element size and shape of values whose sizes are known on entry.
    early_tenants: Vec<(usize, usize, usize)>,
}

impl Plan {
    /// `writes_in_place` tells whether a node fills buffers that it is given, instead of returning owned values.
    pub fn new(graph: &Graph, writes_in_place: &dyn Fn(NodeId) -> bool) -> Self {
        let roots = storage_roots(graph);
        let Placed { places, mut releases, slot_count, owned_count } = place_values(graph, &roots, writes_in_place);

        let staging = Stages::of(graph);
        let new_stage = |requirements| Stage { requirements, shapes: Vec::new() };
        let mut stages: Vec<Stage> = staging.requirements(graph).into_iter().map(new_stage).collect();
        let mut shape_ids: HashMap<(&Dims, bool), usize> = HashMap::new();
        let mut early_tenants = Vec::new();
        let mut operands = |values: &[ValueId]| -> Vec<Operand> {
            let mut operand = |value: ValueId| {
                let (place, dtype) = (places[roots[value.index()].index()], graph.dtype(value));
                let shape = graph.tensor_type(value).ok().map(|ty| {
                    let (next, stage) = (shape_ids.len(), staging.first_with(&ty.dims));
                    let id = *shape_ids.entry((&ty.dims, matches!(place, Place::Constant(_)))).or_insert(next);
                    stages[stage].shapes.extend((id == next).then(|| (id, ty.dims.clone())));
                    if let (Place::Slot(slot), 0) = (place, stage) {
                        early_tenants.push((slot, dtype.size(), id));
                    }
                    id
                });
                Operand { place, dtype, shape }
            };
            values.iter().map(|&value| operand(value)).collect()
        };

        let mut later_stages = 1..;
        let steps = (graph.nodes().iter().enumerate())
            .filter(|(_, node)| !is_alias(node))
            .map(|(id, node)| Step {
                node: id,
                inputs: operands(&node.inputs),
                outputs: operands(&node.outputs),
                releases: std::mem::take(&mut releases[id]),
                next_stage: if node.op.binds().is_empty() { None } else { later_stages.next() },
            })
            .collect();
        let outputs = operands(graph.outputs());
        early_tenants.sort_unstable();
        early_tenants.dedup();
        let varying_shapes = shape_ids.iter().filter(|((_, is_constant), _)| !is_constant).map(|(_, &id)| id).collect();
        Self {
            steps,
            outputs,
            slot_count,
            owned_count,
            shape_count: shape_ids.len(),
            varying_shapes,
            stages,
            early_tenants,
        }
    }

    /// Checks a stage's requirements and evaluates the shapes that become known in it. A run starts with stage 0.
    pub fn begin_stage(&self, stage: usize, bindings: &Bindings, shapes: &mut [Shape]) -> Result<()> {
        let Stage { requirements, shapes: dims } = &self.stages[stage];
        requirements.iter().try_for_each(|requirement| requirement.check(bindings))?;
        for (id, dims) in dims {
            shapes[*id] = bindings.shape(dims)?;
        }
        Ok(())
    }

    /// The bytes that each slot needs for the values whose shapes stage 0 gave.
    pub fn slot_bytes(&self, shapes: &[Shape]) -> impl Iterator<Item = (usize, usize)> {
        self.early_tenants.chunk_by(|a, b| a.0 == b.0).map(|tenants| {
            let bytes = tenants.iter().map(|&(_, size, shape)| size * shapes[shape].iter().product::<usize>());
            (tenants[0].0, bytes.max().unwrap_or(0))
        })
    }
}

/// Whether a node needs no step.
pub fn is_alias(node: &Node) -> bool {
    node.op::<Reshape>().is_some()
}

/// For each value, the one whose storage it shares.
fn storage_roots(graph: &Graph) -> Vec<ValueId> {
    let mut roots: Vec<ValueId> = graph.values().collect();
    for node in graph.nodes().iter().filter(|node| is_alias(node)) {
        roots[node.output().index()] = roots[node.inputs[0].index()];
    }
    roots
}

struct Placed {
    /// By root value.
    places: Vec<Place>,
    /// By node.
    releases: Vec<Vec<usize>>,
    slot_count: usize,
    owned_count: usize,
}

fn place_values(graph: &Graph, roots: &[ValueId], writes_in_place: &dyn Fn(NodeId) -> bool) -> Placed {
    let steps = || graph.nodes().iter().enumerate().filter(|(_, node)| !is_alias(node));
    let mut last_use = vec![0; graph.value_count()];
    for (id, node) in steps() {
        node.inputs.iter().chain(&node.outputs).for_each(|value| last_use[roots[value.index()].index()] = id);
    }
    let (staging, mut output_of) = (Stages::of(graph), HashMap::new());
    for (position, &output) in graph.outputs().iter().enumerate() {
        let root = roots[output.index()];
        last_use[root.index()] = usize::MAX;
        // The caller's buffer can be written only once the output's own shape is known and checked against it.
        if staging.first_with(graph.dims(output)) <= staging.first_with(graph.dims(root)) {
            output_of.entry(root).or_insert(position);
        }
    }

    let source_place =
        |value| if let Source::Input(at) = graph.source(value) { Place::Input(*at) } else { Place::Constant(value) };
    let mut places: Vec<Place> = graph.values().map(source_place).collect();
    let (mut slots, mut owned_count) = (SlotAllocator::default(), 0);
    let mut releases = vec![Vec::new(); graph.nodes().len()];
    let guessed = Bindings::uniform(NOMINAL_SIZE);
    for (id, node) in steps() {
        for &output in &node.outputs {
            places[output.index()] = if !writes_in_place(id) {
                owned_count += 1;
                Place::Owned(owned_count - 1)
            } else if let Some(&position) = output_of.get(&output) {
                Place::Output(position)
            } else {
                let count = guessed.shape(graph.dims(output)).map_or(0, |shape| shape.iter().product());
                Place::Slot(slots.take(count * graph.dtype(output).size()))
            };
        }
        for root in node.inputs.iter().chain(&node.outputs).map(|value| roots[value.index()].index()) {
            if last_use[root] == id {
                last_use[root] = usize::MAX;
                match places[root] {
                    Place::Slot(slot) => slots.give_back(slot),
                    Place::Owned(owned) => releases[id].push(owned),
                    _ => {}
                }
            }
        }
    }
    Placed { places, releases, slot_count: slots.count(), owned_count }
}
