//! Where each value of a graph lives during a run, and when its size becomes known.
//!
//! A plan is made once, on symbolic sizes. Values that [alias](aliases) share one buffer. The buffers of intermediate
//! results share a few *slots*, each of which grows to the largest that it has held, so a new shape costs only the
//! evaluation of the graph's distinct shapes and views, and a steady run allocates nothing.
//!
//! Backends rely on this: no element that a step writes is one that it reads or that a later step still needs, but for
//! the inputs that the step has [in place](Step::in_place).

mod access;
mod aliases;
mod slots;

use std::collections::HashMap;

pub use access::{Access, Kernels, Side};
use aliases::Aliases;
use slots::Lifetime;
use smallvec::SmallVec;

use crate::error::Result;
use crate::ir::ops::Reshape;
use crate::ir::{Graph, Node, NodeId, Requirement, Source, Stages, ValueId, View};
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
    /// The graph's constant or placeholder with this id.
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
    /// An index into [`RunSizes::shapes`]; `None` for what is not a plain tensor.
    pub shape: Option<usize>,
    /// An index into [`Plan::views`] and [`RunSizes::views`]; `None` if it is all of its place, in order.
    pub view: Option<usize>,
}

/// One node to run.
#[derive(Debug)]
pub struct Step {
    pub node: NodeId,
    /// The input of a node that only moves data is viewed as its output already, so that the node is a plain copy.
    pub inputs: Vec<Operand>,
    pub outputs: Vec<Operand>,
    /// The inputs that already lie where they belong in the output, in ascending order.
    pub in_place: Vec<usize>,
    /// The input that is in place too, if the caller gives one buffer for it and for the output.
    pub updatable: Option<usize>,
    /// The buffers that this step is the first to write, each as a whole.
    pub claims: Vec<Operand>,
    /// The owned values that nothing reads after this step.
    pub releases: Vec<usize>,
    /// The stage that begins after this step, if the node binds symbols.
    pub next_stage: Option<usize>,
}

#[derive(Debug, Default)]
struct Stage {
    requirements: Vec<Requirement>,
    shapes: Vec<(usize, Dims)>,
    views: Vec<usize>,
}

/// The schedule and memory layout of one graph.
#[derive(Debug)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// The graph's outputs. One that is not in its own [`Place::Output`] must be copied there at the end.
    pub outputs: Vec<Operand>,
    /// Each with whether it is contiguous.
    pub views: Vec<(View, bool)>,
    /// Each input and output for which the caller may give one buffer. See [`Step::updatable`].
    pub updates: Vec<(usize, usize)>,
    pub slot_count: usize,
    pub owned_count: usize,
    /// The shapes of what is no constant. No constant has one of them.
    pub varying_shapes: Vec<usize>,
    shape_count: usize,
    stages: Vec<Stage>,
    /// The distinct slot, element size and shape of buffers whose sizes are known on entry.
    early_tenants: Vec<(usize, usize, usize)>,
}

/// A plan's sizes in one run.
pub struct RunSizes {
    pub shapes: Vec<Shape>,
    /// The offset and the strides, in elements.
    pub views: Vec<(isize, SmallVec<[isize; 6]>)>,
}

impl RunSizes {
    pub fn new(plan: &Plan) -> Self {
        Self { shapes: vec![Shape::new(); plan.shape_count], views: vec![Default::default(); plan.views.len()] }
    }

    #[inline]
    pub fn shape(&self, operand: &Operand) -> &[usize] {
        if let Some(shape) = operand.shape { &self.shapes[shape] } else { &[] }
    }

    #[inline]
    pub fn byte_count(&self, operand: &Operand) -> usize {
        self.shape(operand).iter().product::<usize>() * operand.dtype.size()
    }

    /// The bytes from the start of its place to an operand's first element. An empty one may claim to lie anywhere.
    #[inline]
    pub fn byte_offset(&self, operand: &Operand) -> usize {
        match operand.view {
            Some(view) if !self.shape(operand).contains(&0) => {
                (self.views[view].0 as usize).saturating_mul(operand.dtype.size())
            }
            _ => 0,
        }
    }
}

impl Plan {
    pub fn new(graph: &Graph, kernels: &dyn Kernels) -> Self {
        let staging = Stages::of(graph);
        let aliases = Aliases::find(graph, kernels, &staging);
        let Placed { places, claims, mut releases, slot_count, owned_count } =
            place_roots(graph, &aliases, kernels, &staging);

        let new_stage = |requirements| Stage { requirements, ..Stage::default() };
        let mut stages: Vec<Stage> = staging.requirements(graph).into_iter().map(new_stage).collect();
        let (mut shape_ids, mut view_ids, mut views) =
            (HashMap::<(&Dims, bool), usize>::new(), HashMap::new(), Vec::new());
        // `value` gives the type, and `stored` the place.
        let mut operand = |value: ValueId, stored: ValueId, view: Option<&View>| {
            let shape = graph.tensor_type(value).ok().map(|ty| {
                let next = shape_ids.len();
                let id = *shape_ids.entry((&ty.dims, graph.as_constant(value).is_some())).or_insert(next);
                stages[staging.first_with(&ty.dims)].shapes.extend((id == next).then(|| (id, ty.dims.clone())));
                id
            });
            let view = view.map(|view| {
                *view_ids.entry(view.clone()).or_insert_with(|| {
                    stages[staging.first_with(view.sizes())].views.push(views.len());
                    views.push((view.clone(), view.is_contiguous()));
                    views.len() - 1
                })
            });
            let dtype = kernels.stored_as(value).unwrap_or_else(|| graph.dtype(value));
            Operand { place: places[aliases.root(stored).index()], dtype, shape, view }
        };

        let (mut steps, mut updates, mut early_tenants, mut later_stages) = (Vec::new(), Vec::new(), Vec::new(), 1..);
        for (id, node) in graph.nodes().iter().enumerate().filter(|&(id, _)| aliases.needs_step[id]) {
            let mut own = |values: &[ValueId]| {
                Vec::from_iter(values.iter().map(|&value| operand(value, value, aliases.view(value))))
            };
            let (mut inputs, outputs, claimed) = (own(&node.inputs), own(&node.outputs), own(&claims[id]));
            if let Some(view) = aliases.moved_view(node).filter(|_| kernels.fills_memory(id)) {
                inputs[0] = operand(node.output(), node.inputs[0], Some(&view));
            }
            for (&root, buffer) in claims[id].iter().zip(&claimed) {
                if let (Place::Slot(slot), Some(shape), 0) =
                    (buffer.place, buffer.shape, staging.first_with(graph.dims(root)))
                {
                    early_tenants.push((slot, buffer.dtype.size(), shape));
                }
            }
            let mut updatable = None;
            if let Some(at) = aliases.dying_input(id)
                && let (Place::Input(input), Place::Output(output)) = (inputs[at].place, outputs[0].place)
            {
                updatable = Some(at);
                updates.push((input, output));
            }
            steps.push(Step {
                node: id,
                inputs,
                outputs,
                in_place: aliases.in_place[id].clone(),
                updatable,
                claims: claimed,
                releases: std::mem::take(&mut releases[id]),
                next_stage: if node.op.binds().is_empty() { None } else { later_stages.next() },
            });
        }
        let outputs = graph.outputs().iter().map(|&output| operand(output, output, None)).collect();
        early_tenants.sort_unstable();
        early_tenants.dedup();
        let varying_shapes = shape_ids.iter().filter(|((_, is_constant), _)| !is_constant).map(|(_, &id)| id).collect();
        let shape_count = shape_ids.len();
        Self {
            steps,
            outputs,
            views,
            updates,
            slot_count,
            owned_count,
            varying_shapes,
            shape_count,
            stages,
            early_tenants,
        }
    }

    /// Checks a stage's requirements and evaluates the sizes that become known in it. A run starts with stage 0.
    pub fn begin_stage(&self, stage: usize, bindings: &Bindings, sizes: &mut RunSizes) -> Result<()> {
        let Stage { requirements, shapes, views } = &self.stages[stage];
        requirements.iter().try_for_each(|requirement| requirement.check(bindings))?;
        for (id, dims) in shapes {
            sizes.shapes[*id] = bindings.shape(dims)?;
        }
        for &id in views {
            // The strides of an empty view may have no value. Any other view at this offset is out of bounds.
            let nowhere = |_| (isize::MAX, SmallVec::from_elem(0, self.views[id].0.dims.len()));
            sizes.views[id] = self.views[id].0.resolve(bindings).unwrap_or_else(nowhere);
        }
        Ok(())
    }

    /// The bytes that each slot needs for the buffers whose shapes stage 0 gave.
    pub fn slot_bytes(&self, sizes: &RunSizes) -> impl Iterator<Item = (usize, usize)> {
        self.early_tenants.chunk_by(|a, b| a.0 == b.0).map(|tenants| {
            let bytes = tenants.iter().map(|&(_, size, shape)| size * sizes.shapes[shape].iter().product::<usize>());
            (tenants[0].0, bytes.max().unwrap_or(0))
        })
    }

    /// A line of a graph's text for each node, other than a reshape, that the plan has spared some copying.
    pub fn describe(&self, graph: &Graph) -> String {
        let mut steps = self.steps.iter().peekable();
        let line = |(id, node): (NodeId, &Node)| {
            let how = match steps.next_if(|step| step.node == id) {
                Some(step) => Some("partly in place").filter(|_| !step.in_place.is_empty()),
                None => Some("in place").filter(|_| !is_alias(node) && !node.inputs.is_empty()),
            };
            Some(format!("# {}: {} from {}\n", how?, node.op.name(), node.origin))
        };
        graph.nodes().iter().enumerate().filter_map(line).collect()
    }
}

/// Whether a node needs no step, whatever reads its result.
pub fn is_alias(node: &Node) -> bool {
    node.op::<Reshape>().is_some()
}

struct Placed {
    /// By root.
    places: Vec<Place>,
    /// By node, as in [`Step`].
    claims: Vec<Vec<ValueId>>,
    releases: Vec<Vec<usize>>,
    slot_count: usize,
    owned_count: usize,
}

fn place_roots(graph: &Graph, aliases: &Aliases<'_>, kernels: &dyn Kernels, staging: &Stages) -> Placed {
    let mut output_of = HashMap::new();
    for (position, &output) in graph.outputs().iter().enumerate() {
        let root = aliases.root(output);
        // The caller's buffer can be written only once the output's own shape is known and checked against it.
        if staging.first_with(graph.dims(output)) <= staging.first_with(graph.dims(root)) {
            output_of.entry(root).or_insert(position);
        }
    }

    let source_place =
        |value| if let Source::Input(at) = graph.source(value) { Place::Input(*at) } else { Place::Constant(value) };
    let (mut places, mut is_placed) =
        (Vec::from_iter(graph.values().map(source_place)), vec![false; graph.value_count()]);
    let (mut lifetimes, mut owned_count, mut last_use) = (Vec::new(), 0, aliases.last_use.clone());
    let (mut claims, mut releases) = (vec![Vec::new(); graph.nodes().len()], vec![Vec::new(); graph.nodes().len()]);
    let guessed = Bindings::uniform(NOMINAL_SIZE);
    for (id, node) in graph.nodes().iter().enumerate().filter(|&(id, _)| aliases.needs_step[id]) {
        for root in node.outputs.iter().map(|&output| aliases.root(output)) {
            if std::mem::replace(&mut is_placed[root.index()], true) {
                continue;
            }
            claims[id].extend(kernels.fills_memory(id).then_some(root));
            places[root.index()] = if !kernels.fills_memory(id) {
                owned_count += 1;
                Place::Owned(owned_count - 1)
            } else if let Some(&position) = output_of.get(&root) {
                Place::Output(position)
            } else {
                let count = guessed.shape(graph.dims(root)).map_or(0, |shape| shape.iter().product());
                lifetimes.push(Lifetime { bytes: count * graph.dtype(root).size(), first: id, last: usize::MAX });
                // Until the slots are chosen, each buffer has its own.
                Place::Slot(lifetimes.len() - 1)
            };
        }
        for root in node.inputs.iter().chain(&node.outputs).map(|&value| aliases.root(value).index()) {
            if last_use[root] == id {
                last_use[root] = usize::MAX;
                match places[root] {
                    Place::Slot(own) => lifetimes[own].last = id,
                    Place::Owned(owned) => releases[id].push(owned),
                    _ => {}
                }
            }
        }
    }
    let (chosen, slot_count) = slots::assign(&lifetimes);
    for place in &mut places {
        if let Place::Slot(slot) = place {
            *slot = chosen[*slot];
        }
    }
    Placed { places, claims, releases, slot_count, owned_count }
}
