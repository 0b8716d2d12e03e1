//! Weights that arrive after their program has been compiled.
//!
//! The program has room for each of them from the start. A weight that kernels read as it is goes straight there.
//! Where the graph computes on weights alone, those are parked on the device until the last has come, and the device
//! computes the result once. So the host holds one weight at a time, whatever their order.

#![allow(unsafe_code, reason = "copies to a device")]

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};

use super::body::{Body, Compiler};
use super::device::{BudgetedMemory, GpuState};
use super::driver::Location;
use super::fault::Record;
use super::run::{Frame, Runner};
use super::weights::{Rooms, upload};
use crate::check;
use crate::error::Result;
use crate::ir::ops::Placeholder;
use crate::ir::{Builder, Graph, Origin, Source, ValueId};
use crate::limits::RunContext;
use crate::tensor::{Bindings, Tensor};

/// A value that runs read and that follows from weights yet to arrive, with the name of its stand-in.
pub(super) type Late = (ValueId, String);

/// The part of `graph` that runs, with a placeholder for each late value.
pub(super) fn split(graph: &Graph) -> Result<(Cow<'_, Graph>, Vec<Late>)> {
    let running = graph.nodes().iter().filter(|node| !node.outputs.iter().any(|&output| graph.is_pending(output)));
    let read = running.flat_map(|node| &node.inputs).chain(graph.outputs()).copied();
    let (mut late, mut stand_ins) = (Vec::new(), HashMap::new());
    for value in BTreeSet::from_iter(read.filter(|&value| graph.is_pending(value))) {
        let sources =
            ancestors(graph, value).into_iter().filter_map(|own| Some(&graph.made_by::<Placeholder>(own)?.0.name));
        let name = format!("weight {} from {:?}", late.len(), Vec::from_iter(sources));
        let shape = Bindings::default().shape(graph.dims(value))?;
        stand_ins.insert(value, Tensor::pending(&name, graph.dtype(value), &shape)?);
        late.push((value, name));
    }
    Ok((if late.is_empty() { Cow::Borrowed(graph) } else { Cow::Owned(graph.with_constants(stand_ins)?) }, late))
}

/// `value` and all that it is computed from, in the graph's order.
fn ancestors(graph: &Graph, value: ValueId) -> BTreeSet<ValueId> {
    let (mut found, mut pending) = (BTreeSet::new(), vec![value]);
    while let Some(value) = pending.pop() {
        if found.insert(value) {
            pending.extend(graph.producer(value).iter().flat_map(|node| &node.inputs));
        }
    }
    found
}

/// Computes one late value, in each layout that has a room.
struct Derivation {
    body: Body,
    sources: Vec<String>,
    rooms: Vec<Location>,
    /// How many of the sources have yet to arrive.
    lacking: usize,
}

/// A weight that derivations read.
#[derive(Default)]
struct Ingredient {
    /// The derivations that have not been computed.
    readers: BTreeSet<usize>,
    parked: Option<BudgetedMemory>,
}

#[derive(Default)]
pub(super) struct Awaited {
    /// The weights that are missing, each with the rooms that take it as it is.
    missing: HashMap<String, (Placeholder, Rooms)>,
    derivations: Vec<Derivation>,
    ingredients: HashMap<String, Ingredient>,
    /// Those of the derivations.
    origins: Vec<Origin>,
    _constants: Vec<BudgetedMemory>,
}

impl Awaited {
    pub fn new(device: &GpuState, graph: &Graph, late: Vec<Late>, mut rooms: HashMap<String, Rooms>) -> Result<Self> {
        let awaiting = |(_, weight): (_, &Placeholder)| (weight.name.clone(), (weight.clone(), Rooms::new()));
        let mut missing: HashMap<_, _> = graph.placeholders().map(awaiting).collect();
        let (mut compiler, mut derivations, mut graphs) = (Compiler::new(device), Vec::new(), Vec::new());
        let mut ingredients = HashMap::<_, Ingredient>::new();
        for (value, rooms) in late.into_iter().filter_map(|(value, name)| Some((value, rooms.remove(&name)?))) {
            if let Some((_, own)) = graph.made_by::<Placeholder>(value).and_then(|made| missing.get_mut(&made.0.name)) {
                own.extend(rooms);
                continue;
            }
            let (graph, sources) = derivation_graph(graph, value, &rooms)?;
            let rooms = rooms.into_iter().map(|(_, room)| room).collect();
            let mut lacking = 0;
            for source in &sources {
                lacking +=
                    usize::from(ingredients.entry(source.clone()).or_default().readers.insert(derivations.len()));
            }
            derivations.push(Derivation { body: compiler.compile(&graph)?, sources, rooms, lacking });
            // The compiler knows constants by their addresses.
            graphs.push(graph);
        }
        let (origins, _constants) = (compiler.origins, compiler.weights.finish().0);
        Ok(Self { missing, derivations, ingredients, origins, _constants })
    }

    /// Takes a weight, unless the graph has no use for it.
    pub fn receive(&mut self, device: &GpuState, name: &str, tensor: &Tensor) -> Result<()> {
        let Some((weight, rooms)) = self.missing.remove(name) else { return Ok(()) };
        let fits = (weight.dtype, &weight.shape[..]) == (tensor.dtype(), tensor.shape());
        check!(fits, MismatchingShape, "expected {}, found {}{:?}", weight.ty(), tensor.dtype(), tensor.shape())?;
        for (view, room) in rooms {
            // SAFETY: the room is among the program's weights, and was made for this view of a weight of this type.
            unsafe { upload(device, tensor, view.as_ref(), room) }?;
        }
        let mut readers = BTreeSet::new();
        if let Some(ingredient) = self.ingredients.get_mut(name) {
            let memory = ingredient.parked.insert(device.allocate(tensor.bytes().len())?);
            // SAFETY: the allocation has the tensor's size.
            unsafe { upload(device, tensor, None, memory.start()) }?;
            readers.clone_from(&ingredient.readers);
        }
        tensor.release_pages();
        for reader in readers {
            self.derivations[reader].lacking -= 1;
            if self.derivations[reader].lacking == 0 {
                self.derive(device, &self.derivations[reader])?;
                self.release_sources(reader);
            }
        }
        if self.missing.is_empty() {
            *self = Self::default();
        }
        Ok(())
    }

    /// Frees the weights that only this derivation still needed.
    fn release_sources(&mut self, reader: usize) {
        for source in &self.derivations[reader].sources {
            let Some(Ingredient { readers, .. }) = self.ingredients.get_mut(source) else { continue };
            readers.remove(&reader);
            if readers.is_empty() {
                self.ingredients.remove(source);
            }
        }
    }

    fn derive(&self, device: &GpuState, Derivation { body, sources, rooms, .. }: &Derivation) -> Result<()> {
        let (mut frame, mut scratch) = (Frame::new(body), Vec::new());
        let (record, queue) = (device.allocate(size_of::<Record>())?, &mut *device.transfers()?);
        let (fault, origins, bindings) = (record.start(), &self.origins[..], &mut Bindings::default());
        let result = RunContext::with_current(|context| {
            let mut runner = Runner { device, context, queue, scratch: &mut scratch, fault, origins, trace: None };
            runner.clear_fault()?;
            frame.begin(body, bindings)?;
            let inputs = sources.iter().flat_map(|name| &self.ingredients[name].parked).map(BudgetedMemory::start);
            let outputs = rooms.iter().copied().map(Some);
            runner.run(body, &mut frame, inputs.collect(), outputs.collect(), bindings, &|_, _| Ok(()))?;
            runner.check_fault()
        });
        result.and(queue.finish())
    }
}

/// The graph from weights to each layout of `value`, and the names of its inputs.
fn derivation_graph(graph: &Graph, value: ValueId, rooms: &Rooms) -> Result<(Graph, Vec<String>)> {
    let (mut b, mut renamed, mut sources) = (Builder::new(), HashMap::new(), Vec::new());
    for own in ancestors(graph, value) {
        match (graph.source(own), graph.made_by::<Placeholder>(own)) {
            (_, Some((weight, _))) => {
                sources.push(weight.name.clone());
                renamed.insert(own, b.input(weight.ty()));
            }
            (Source::Constant(tensor), _) => _ = renamed.insert(own, b.constant(tensor.clone())),
            (Source::Node(node), _) => b.copy_node(&graph.nodes()[*node], &mut renamed)?,
            (Source::Input(_), _) => unreachable!("a pending value follows from weights alone"),
        }
    }
    let value = renamed[&value];
    let outputs = rooms.iter().map(|(view, _)| view.clone().map_or(Ok(value), |view| b.strided(value, view)));
    let outputs = outputs.collect::<Result<Vec<_>>>()?;
    Ok((b.finish(&outputs), sources))
}
