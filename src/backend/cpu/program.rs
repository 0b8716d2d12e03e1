//! A graph compiled for the CPU: its plan, its kernels and the constants that they still read.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use super::bind;
use super::kernel::{Kernel, Packings, Site};
use super::micro_batches::{BatchSplit, BatchSplitter};
use super::workspace::Workspace;
use crate::backend::{Executable, Request, StepEstimate};
use crate::error::{Context, Result};
use crate::ir::ops::{EmbeddingBag, Product, TiedRows};
use crate::ir::{Graph, Node, Operator, Origin, Region, ValueId};
use crate::limits::idle::IdlePool;
use crate::machine::{self, Cycles};
use crate::plan::{Place, Plan, nominal};
use crate::tensor::{Bindings, Dim, Dims, Purpose, Recycler, Symbol, Tensor, Type};

/// Rough costs in arithmetic operations, for telling short runs from long ones.
const OPERATIONS_PER_CYCLE: Cycles = 5.0;
const REFERENCE_SLOWDOWN: i64 = 400;
const STEP_OVERHEAD: i64 = 1000;

/// How one step computes.
pub(super) enum Method {
    Kernel(Kernel),
    Reference { op: Arc<dyn Operator>, output_types: Vec<Type>, regions: Vec<Program> },
}

pub(super) struct Action {
    pub method: Method,
    pub name: Arc<str>,
    pub origin: Origin,
    pub work: Dim,
}

pub(super) struct Program {
    pub plan: Plan,
    /// One for each step of the plan.
    pub actions: Vec<Action>,
    /// By value; `None` for what is no constant or is read only in packed form.
    pub constants: Vec<Option<Arc<Tensor>>>,
    /// Those that no run is using.
    pub workspaces: Arc<IdlePool<Box<Workspace>>>,
    /// For the outputs that runs allocate.
    pub results: Recycler,
    /// Set if threads can each take some samples through all the steps.
    pub splitter: Option<BatchSplitter>,
    pub output_dims: Vec<Dims>,
    pub input_dims: Vec<Dims>,
    pub input_symbols: Vec<Symbol>,
    /// In kernel operations; `None` with regions, whose cost depends on data.
    cost: Option<Dim>,
    weight_bytes: usize,
    text: String,
}

impl Program {
    pub fn compile(mut graph: Graph, packings: &Packings) -> Result<Self> {
        let bindings: Vec<_> = graph.nodes().iter().map(|node| bind::find(&graph, node)).collect();
        let plan = Plan::new(&graph, &bind::NodeBindings { graph: &graph, bindings: &bindings });
        let has_kernels = plan.steps.iter().all(|step| bindings[step.node].is_some());
        let splitter = has_kernels.then(|| BatchSplitter::of(&graph, &plan)).flatten();
        let parts =
            splitter.as_ref().and_then(|splitter| splitter.cut(&Bindings::default())).map_or(1, BatchSplit::parts);
        let (mut text, weight_bytes, mut uses_left) =
            (graph.to_string() + &plan.describe(&graph), graph.weight_bytes(), graph.use_counts());
        let mut constants = Constants { kept: vec![None; graph.value_count()], packings, by_storage: HashMap::new() };

        let lookups = graph.nodes().iter().filter(|node| node.op::<TiedRows>().is_some());
        let tables = Vec::from_iter(lookups.map(|node| node.inputs[Product::WEIGHTS]));

        let mut actions = Vec::new();
        for step in &plan.steps {
            let node = &graph.nodes()[step.node];
            let mut site = Site::new(&graph, node, packings);
            (site.parts, site.weight_bytes, site.tables) = (parts, weight_bytes, &tables);
            let method = match bindings[step.node] {
                Some(binding) => (binding.prepare)(&site).map(Method::Kernel),
                None => Method::reference(&graph, node, packings),
            };
            actions.push(Action::new(&graph, node, method.within(|| &node.origin)?));
            let purpose = if node.op::<EmbeddingBag>().is_some() { Purpose::Lookups } else { Purpose::Lasting };
            for (_, operand) in step.inputs.iter().enumerate().filter(|&(input, _)| !site.has_absorbed(input)) {
                constants.keep(&graph, operand.place, purpose)?;
            }
            // Each weight goes as soon as it is packed, so that loading holds little more than the result.
            for input in node.inputs.clone() {
                uses_left[input.index()] -= 1;
                if uses_left[input.index()] == 0 {
                    graph.release_constant(input);
                }
            }
        }
        plan.outputs.iter().try_for_each(|operand| constants.keep(&graph, operand.place, Purpose::Lasting))?;

        for action in actions.iter().filter(|action| matches!(action.method, Method::Reference { .. })) {
            let _ = writeln!(text, "# no kernel: {} from {}", action.name, action.origin);
        }
        Ok(Self {
            cost: actions.iter().map(Action::cost).sum(),
            constants: constants.kept,
            workspaces: IdlePool::new(),
            results: Recycler::new(2 * plan.outputs.len()),
            splitter,
            output_dims: graph.outputs().iter().map(|&output| graph.dims(output).to_vec()).collect(),
            input_dims: graph.inputs().iter().map(|&input| graph.dims(input).to_vec()).collect(),
            input_symbols: graph.input_symbols().to_vec(),
            weight_bytes,
            plan,
            actions,
            text,
        })
    }
}

/// Copies the constants that runs read out of the model's bytes, each storage once.
struct Constants<'a> {
    kept: Vec<Option<Arc<Tensor>>>,
    packings: &'a Packings,
    by_storage: HashMap<usize, ValueId>,
}

impl Constants<'_> {
    fn keep(&mut self, graph: &Graph, place: Place, purpose: Purpose) -> Result<()> {
        let Place::Constant(value) = place else { return Ok(()) };
        let Some(tensor) = graph.as_constant(value) else { return Ok(()) };
        let first = *self.by_storage.entry(tensor.storage_id()).or_insert(value);
        let copy = || self.packings.pack(tensor, (), |tensor| tensor.detached_for(purpose));
        self.kept[value.index()] = Some(self.kept[first.index()].clone().map_or_else(copy, Ok)?);
        Ok(())
    }
}

impl Method {
    fn reference(graph: &Graph, node: &Node, packings: &Packings) -> Result<Self> {
        let regions = node.op.regions();
        let compiled =
            regions.iter().map(|region| Program::compile(Graph::clone(region), packings)).collect::<Result<_>>()?;
        // The operator now needs only its regions' types, and must not keep their unpacked weights alive.
        let interfaces = || regions.iter().map(|region| Region::from(region.interface())).collect();
        let op = if regions.is_empty() { node.op.clone() } else { node.op.with_regions(interfaces())? };
        let output_types = graph.types(&node.outputs).into_iter().cloned().collect();
        Ok(Self::Reference { op, output_types, regions: compiled })
    }
}

impl Action {
    fn new(graph: &Graph, node: &Node, method: Method) -> Self {
        let name = node.op.name()
            + if matches!(method, Method::Kernel(_)) || !node.op.regions().is_empty() { "" } else { " (reference)" };
        Self { method, name: name.into(), origin: node.origin.clone(), work: graph.node_work(node) }
    }

    fn cost(&self) -> Option<Dim> {
        match &self.method {
            Method::Kernel(_) => Some(&self.work + STEP_OVERHEAD),
            Method::Reference { regions, .. } => {
                regions.is_empty().then(|| &self.work * REFERENCE_SLOWDOWN + STEP_OVERHEAD)
            }
        }
    }
}

impl Executable for Program {
    fn run(&self, request: Request<'_, '_>) -> Result<()> {
        let Request { context, inputs, outputs, bindings, trace } = request;
        context.enter(|| self.execute(context, inputs, outputs, &mut bindings.clone(), trace))
    }

    fn run_and_bind(&self, request: Request<'_, '_>) -> Result<Bindings> {
        let Request { context, inputs, outputs, bindings, trace } = request;
        let mut bindings = bindings.clone();
        context.enter(|| self.execute(context, inputs, outputs, &mut bindings, trace)).map(|()| bindings)
    }

    fn updates_in_place(&self, input: usize, output: usize) -> bool {
        self.plan.updates.contains(&(input, output))
    }

    fn estimate(&self, bindings: &Bindings) -> Option<Duration> {
        self.cost.as_ref()?.evaluate(bindings).map(|operations| time_of(operations as f32))
    }

    fn step_estimates(&self) -> Vec<StepEstimate> {
        let of_action = |action: &Action| match (&action.method, action.cost()) {
            (Method::Reference { regions, .. }, None) => regions.iter().flat_map(Self::step_estimates).collect(),
            (method, cost) => vec![StepEstimate {
                origin: action.origin.clone(),
                time: time_of(cost.as_ref().map_or(0, nominal) as f32),
                is_reference: matches!(method, Method::Reference { .. }),
            }],
        };
        self.actions.iter().flat_map(of_action).collect()
    }

    fn weight_bytes(&self) -> usize {
        self.weight_bytes
    }

    fn describe(&self) -> String {
        self.text.clone()
    }
}

fn time_of(operations: f32) -> Duration {
    Duration::from_nanos((operations * const { 1.0 / (OPERATIONS_PER_CYCLE * machine::CYCLES_PER_NANOSECOND) }) as u64)
}
