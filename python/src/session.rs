//! The base class of `InferenceSession`. `run` is inherited as it is, so a plain call runs no Python code.

use std::borrow::Cow;
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use onnxifi::cli::best_operator_times;
use onnxifi::ir::Port;
use onnxifi::job_files::{self, JobFiles};
use onnxifi::options::TABLE;
use onnxifi::runtime::ModelSource;
use onnxifi::runtime::{RunTrace, TraceEvent};
use onnxifi::tensor::{Input, Output, Shape, Type, Value};
use onnxifi::{Error, Options, Session, error};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyList, PyMapping, PyString, PyTuple};
use smallvec::SmallVec;

use crate::arrays::NewArray;
use crate::destinations::{Delivered, Destinations};
use crate::device_array::GpuPool;
use crate::errors::Result;
use crate::files::{self, Stamp};
use crate::ports::{self, PortFields};
use crate::profile::{self, StepFields};
use crate::source::PythonSource;
use crate::values::{PinnedInput, has_same_bytes, to_maps, to_python};

/// In elements.
const RECYCLED_FROM: usize = 16 << 10;

/// One item for each port, on the stack for most models.
type PerPort<T> = SmallVec<[T; 4]>;
type PyValue<'py> = Bound<'py, PyAny>;
/// In the order of the fields of `Partition`.
type PartitionFields = (String, &'static str, Vec<String>, u64, Vec<(String, String)>, Vec<String>, Vec<usize>);

#[pyclass(subclass, frozen, module = "glow_onnxifi._native")]
#[derive(Default)]
pub struct NativeSession {
    /// Set by `_load`, so that loading is part of `__init__` and a subclass can have a signature of its own.
    loaded: OnceLock<LoadedSession>,
    /// What `_run_recorded` has seen. It is locked only while other Python threads may run.
    recorded: Mutex<Vec<TraceEvent>>,
}

pub struct LoadedSession {
    session: Session,
    /// For a session on a GPU.
    gpu_pool: Option<Arc<GpuPool>>,
    input_names: Vec<Py<PyString>>,
    output_names: Vec<Py<PyString>>,
    /// Whether a run can write all outputs straight into NumPy arrays, given their shapes.
    has_plain_outputs: bool,
    has_fixed_outputs: bool,
    /// Kept from the first run, if `has_fixed_outputs`.
    output_shapes: OnceLock<Vec<Shape>>,
}

#[pymethods]
impl NativeSession {
    #[new]
    #[pyo3(signature = (*_arguments, **_keywords))]
    fn new(_arguments: &Bound<'_, PyTuple>, _keywords: Option<&Bound<'_, PyDict>>) -> Self {
        Self::default()
    }

    /// Loads a file or bytes, and returns the value of every option, the files that were read, and with
    /// `sums_weights` a checksum of the deferred weights that were taken.
    fn _load(
        &self,
        py: Python<'_>,
        source: PythonSource<'_>,
        settings: Vec<(String, String)>,
        sums_weights: bool,
    ) -> Result<(HashMap<&'static str, String>, Vec<Stamp>, u64)> {
        let options = Options::from_env_and(&settings).map_err(Error::from)?;
        let (job, sum) = (JobFiles::begin(), Arc::new(AtomicU64::new(0)));
        let session = source.lend(|source| {
            let summed = |weights| if sums_weights { files::summed(weights, Arc::clone(&sum)) } else { weights };
            let source = ModelSource { deferred: source.deferred.clone().map(summed), ..source.clone() };
            job.scope(|| Session::from_source(&source, &options))
        })?;
        self.loaded
            .set(LoadedSession::new(py, session, GpuPool::of(&options)))
            .map_err(|_| error!(InvalidOption, "a session loads only once"))?;
        let values = TABLE.iter().filter_map(|entry| Some((entry.keyword, options.get(entry.keyword).ok()?)));
        Ok((values.collect(), files::stamps(&job), sum.load(Ordering::Relaxed)))
    }

    /// Computes the outputs named in `output_names`, or all if that is `None` or empty.
    ///
    /// `input_feed` maps the names of the inputs to arrays, to lists of arrays for sequences, or to `None` for empty
    /// optionals. Other threads may run Python code and this session meanwhile, but must not write to those arrays.
    ///
    /// `out` maps the names of some outputs to arrays of exactly their type and shape, which the run writes and returns.
    /// Such an array may also be an input. The results are those of separate arrays.
    #[pyo3(signature = (output_names, input_feed, run_options = None, *, out = None))]
    fn run<'py>(
        &self,
        output_names: Option<&PyValue<'py>>,
        input_feed: &PyValue<'py>,
        run_options: Option<&PyValue<'py>>,
        out: Option<&PyValue<'py>>,
    ) -> Result<Bound<'py, PyList>> {
        let (py, loaded) = (input_feed.py(), self.loaded()?);
        let selection = select(loaded.session.outputs(), output_names)?;
        let session = loaded.session_for(run_options)?;
        let outputs = match out {
            None => loaded.with_inputs(input_feed, |inputs| loaded.run(py, &session, inputs)),
            Some(out) => loaded.run_into(input_feed, out, |inputs, outputs| session.run_into(inputs, outputs)),
        }?;
        selected(py, loaded.session.outputs(), outputs, &selection)
    }

    /// `run`, which also keeps a trace for `_write_trace`.
    #[pyo3(signature = (output_names, input_feed, run_options = None, *, out = None))]
    fn _run_recorded<'py>(
        &self,
        output_names: Option<&PyValue<'py>>,
        input_feed: &PyValue<'py>,
        run_options: Option<&PyValue<'py>>,
        out: Option<&PyValue<'py>>,
    ) -> Result<Bound<'py, PyList>> {
        let (py, loaded) = (input_feed.py(), self.loaded()?);
        let selection = select(loaded.session.outputs(), output_names)?;
        let session = loaded.session_for(run_options)?;
        let out = out.cloned().unwrap_or_else(|| PyDict::new(py).into_any());
        let outputs =
            loaded.run_into(input_feed, &out, |inputs, outputs| self.run_and_record(&session, inputs, outputs))?;
        selected(py, loaded.session.outputs(), outputs, &selection)
    }

    /// Writes the recorded runs, and forgets them if that succeeds.
    fn _write_trace(&self, py: Python<'_>, path: PathBuf) -> Result<()> {
        Ok(py.detach(|| {
            let mut recorded = self.recorded.lock().unwrap_or_else(PoisonError::into_inner);
            let trace = RunTrace { events: std::mem::take(&mut recorded) };
            job_files::write(&path, trace.to_onnx_runtime_json().as_bytes()).inspect_err(|_| *recorded = trace.events)
        })?)
    }

    /// The steps of a run, each with its best time of `runs` runs.
    fn _profile(&self, input_feed: &PyValue<'_>, runs: usize) -> Result<Vec<StepFields>> {
        let loaded = self.loaded()?;
        loaded.with_inputs(input_feed, |inputs| {
            Ok(profile::steps(&input_feed.py().detach(|| best_operator_times(&loaded.session, inputs, runs))?))
        })
    }

    /// Makes the runs that other threads are computing raise `StoppedError`. Later runs are not affected.
    fn stop_runs(&self) -> Result<()> {
        self.loaded().map(|loaded| loaded.session.stop_runs())
    }

    fn _notes(&self) -> Result<Vec<String>> {
        Ok(self.loaded()?.session.notes())
    }

    /// The inputs, the outputs and the overridable inputs.
    fn _ports(&self) -> Result<[Vec<PortFields>; 3]> {
        let signature = self.loaded()?.session.signature();
        let sides = [&signature.inputs, &signature.outputs, &signature.overridable];
        Ok(sides.map(|side| side.iter().map(|port| ports::describe(signature, port)).collect()))
    }

    /// The model's own description, in the order of the fields of `ModelMetadata`.
    fn _metadata<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyTuple>> {
        let about = &self.loaded()?.session.signature().metadata;
        let properties: HashMap<_, _> = about.properties.iter().cloned().collect();
        let fields = (
            &about.producer_name,
            &about.graph_name,
            &about.domain,
            &about.description,
            &about.graph_description,
            about.version,
            properties,
        );
        Ok(fields.into_pyobject(py)?)
    }

    /// The partitions, and the same as a table and as a drawing.
    fn _layout(&self) -> Result<(Vec<PartitionFields>, String, String)> {
        let layout = self.loaded()?.session.layout();
        let (table, drawing) = (layout.to_string(), layout.to_dot());
        let partitions = layout.partitions.into_iter().map(|own| {
            let nodes = own.nodes.into_iter().map(|node| (node.operator, node.origin.to_string())).collect();
            (own.name, own.kind.name(), own.devices, own.weight_bytes, nodes, own.deferred_weights, own.waits_for)
        });
        Ok((partitions.collect(), table, drawing))
    }

    /// Returns the counters of requests and the gauges of the devices and the queue.
    fn statistics(&self) -> Result<std::collections::BTreeMap<String, u64>> {
        Ok(self.loaded()?.session.host().statistics())
    }

    /// Returns the graph as it runs, in text form; `None` for a model that is compiled anew for its inputs.
    fn describe(&self) -> Result<Option<String>> {
        Ok(self.loaded()?.session.describe())
    }
}

impl NativeSession {
    fn run_and_record<'data>(
        &self,
        session: &Session,
        inputs: &[Input<'data>],
        outputs: &mut [Output<'data>],
    ) -> onnxifi::Result<()> {
        let (result, trace) =
            RunTrace::record(|operators| session.profile_into(inputs, outputs).map(|times| *operators = times));
        result.inspect(|()| self.recorded.lock().unwrap_or_else(PoisonError::into_inner).extend(trace.events))
    }

    pub fn session(&self) -> Result<&Session> {
        self.loaded().map(|loaded| &loaded.session)
    }

    fn loaded(&self) -> Result<&LoadedSession> {
        Ok(self
            .loaded
            .get()
            .ok_or_else(|| error!(InvalidOption, "the session has no model: its __init__ did not run"))?)
    }
}

impl LoadedSession {
    pub fn new(py: Python<'_>, session: Session, gpu_pool: Option<Arc<GpuPool>>) -> Self {
        let outputs = || session.outputs().iter().map(|port| port.ty.tensor());
        let names = |ports: &[Port]| ports.iter().map(|port| PyString::intern(py, &port.name).unbind()).collect();
        Self {
            input_names: names(session.inputs()),
            output_names: names(session.outputs()),
            has_plain_outputs: outputs().all(|ty| ty.is_ok_and(|ty| has_same_bytes(ty.dtype))),
            has_fixed_outputs: !session.signature().can_be_contradicted()
                && outputs().all(|ty| ty.is_ok_and(|ty| ty.fixed_shape().is_some())),
            output_shapes: OnceLock::new(),
            session,
            gpu_pool,
        }
    }

    /// The session at the priority that `run_options` asks for.
    fn session_for(&self, run_options: Option<&PyValue<'_>>) -> Result<Cow<'_, Session>> {
        static PRIORITY_OF: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let Some(options) = run_options else { return Ok(Cow::Borrowed(&self.session)) };
        let priority = PRIORITY_OF.import(options.py(), "glow_onnxifi.options", "priority_of")?.call1((options,))?;
        let refused = |_| error!(InvalidOption, "priority: expected a whole number from 0, found {priority:?}");
        Ok(Cow::Owned(self.session.with_priority(priority.extract().map_err(refused)?)))
    }

    pub fn with_inputs<T>(&self, feed: &PyValue<'_>, work: impl FnOnce(&[Input<'_>]) -> Result<T>) -> Result<T> {
        self.with_pinned(feed, |held| {
            let mut inputs = PerPort::new();
            for value in held {
                inputs.push(value.input()?);
            }
            work(&inputs)
        })
    }

    #[inline]
    fn with_pinned<'py, T>(
        &self,
        feed: &PyValue<'py>,
        work: impl FnOnce(&[PinnedInput<'py>]) -> Result<T>,
    ) -> Result<T> {
        let feed = &as_dict(feed)?;
        let (mut held, mut unread) = (PerPort::new(), feed.len());
        for (port, name) in self.session.inputs().iter().zip(&self.input_names) {
            match feed.get_item(name)? {
                Some(value) => {
                    held.push(PinnedInput::new(&value, &port.ty).map_err(|cause| cause.in_input(&port.name))?);
                    unread = unread.saturating_sub(1);
                }
                None if matches!(port.ty, Type::Optional(_)) => held.push(PinnedInput::Copied(Value::None)),
                None => {
                    let default = port.default.clone().ok_or_else(|| self.wrong_names(feed))?;
                    held.push(PinnedInput::Copied(default.into()));
                }
            }
        }
        for port in self.session.overridable_inputs() {
            if unread == 0 {
                break;
            }
            let value = feed.get_item(&port.name)?.inspect(|_| unread -= 1);
            let pin = |value| PinnedInput::new(&value, &port.ty).map_err(|cause| cause.in_input(&port.name));
            held.push(value.map_or(Ok(PinnedInput::Copied(Value::None)), pin)?);
        }
        if unread > 0 {
            return Err(self.wrong_names(feed).into());
        }
        work(&held)
    }

    #[cold]
    fn wrong_names(&self, feed: &Bound<'_, PyDict>) -> Error {
        let expected = ports::names(self.session.inputs());
        error!(InvalidName, "expected the inputs {expected:?}, found {}", feed.keys())
    }

    fn run<'py>(&self, py: Python<'py>, session: &Session, inputs: &[Input<'_>]) -> Result<PerPort<PyValue<'py>>> {
        if let Some(gpu_pool) = self.gpu_pool_for(inputs) {
            return self.run_on_device(py, session, inputs, gpu_pool);
        }
        if let Some(shapes) = self.output_shapes.get() {
            return self.run_into_arrays(py, session, inputs, shapes);
        }
        let shapes = if self.has_plain_outputs { session.output_shapes(inputs)? } else { None };
        match shapes {
            Some(shapes) if self.has_fixed_outputs => {
                self.run_into_arrays(py, session, inputs, self.output_shapes.get_or_init(|| shapes))
            }
            // NumPy gets fresh pages for a large array of a new size, such as a growing cache. The library recycles its own.
            Some(shapes) if shapes.iter().all(|shape| shape.iter().product::<usize>() < RECYCLED_FROM) => {
                self.run_into_arrays(py, session, inputs, &shapes)
            }
            _ => self.results(py, inputs, py.detach(|| session.run_values(inputs))?),
        }
    }

    /// Calls `run` without the GIL, with the arrays of the mapping `out` among its outputs.
    fn run_into<'py>(
        &self,
        feed: &PyValue<'py>,
        out: &PyValue<'py>,
        run: impl for<'data> FnOnce(&[Input<'data>], &mut [Output<'data>]) -> onnxifi::Result<()> + Send,
    ) -> Result<PerPort<PyValue<'py>>> {
        let (py, ports) = (feed.py(), self.session.outputs());
        let destinations = Destinations::new(&as_dict(out)?, ports, &self.output_names)?;
        self.with_pinned(feed, |held| {
            let gpu_pool = self.gpu_pool.as_ref().filter(|_| held.iter().any(PinnedInput::is_on_device));
            let result = |(output, port)| match output {
                Delivered::InPlace(array) => Ok(array),
                Delivered::Allocated(value) => to_caller(py, value, port, gpu_pool),
            };
            let outputs = destinations.fill(held, |inputs, outputs| py.detach(|| run(inputs, outputs)))?;
            outputs.into_iter().zip(ports).map(result).collect()
        })
    }

    /// Where the results stay, which is on the GPU if any input is there.
    fn gpu_pool_for(&self, inputs: &[Input<'_>]) -> Option<&Arc<GpuPool>> {
        self.gpu_pool.as_ref().filter(|_| inputs.iter().any(|input| matches!(input, Input::Device(_))))
    }

    fn run_on_device<'py>(
        &self,
        py: Python<'py>,
        session: &Session,
        inputs: &[Input<'_>],
        gpu_pool: &Arc<GpuPool>,
    ) -> Result<PerPort<PyValue<'py>>> {
        let is_plain = self.has_plain_outputs && session.outputs().iter().all(|port| port.map_keys.is_none());
        let shapes = if is_plain { session.output_shapes(inputs)? } else { None };
        let Some(shapes) = shapes else {
            return self.results(py, inputs, py.detach(|| session.run_values(inputs))?);
        };
        let allocate = |(port, shape): (&Port, &Shape)| gpu_pool.allocate(port.ty.dtype(), shape);
        let arrays = session.outputs().iter().zip(&shapes).map(allocate).collect::<Result<Vec<_>>>()?;
        let mut outputs: Vec<_> = arrays.iter().map(|array| Output::Device(array.tensor())).collect();
        py.detach(|| session.run_into(inputs, &mut outputs))?;
        arrays.into_iter().map(|array| Ok(Bound::new(py, array)?.into_any())).collect()
    }

    /// Results that the library allocated on the host, in the memory where a caller with these inputs expects them.
    fn results<'py>(&self, py: Python<'py>, inputs: &[Input<'_>], values: Vec<Value>) -> Result<PerPort<PyValue<'py>>> {
        let gpu_pool = self.gpu_pool_for(inputs);
        values
            .into_iter()
            .zip(self.session.outputs())
            .map(|(value, port)| to_caller(py, value, port, gpu_pool))
            .collect()
    }

    fn run_into_arrays<'py>(
        &self,
        py: Python<'py>,
        session: &Session,
        inputs: &[Input<'_>],
        shapes: &[Shape],
    ) -> Result<PerPort<PyValue<'py>>> {
        /// A result this small takes less than the objects around it, and counting would show in a tiny model's time.
        const UNCOUNTED_BYTES: usize = 128;
        // NumPy's memory is not ours, but the model chose its size.
        let (mut arrays, mut during_run) = (PerPort::new(), session.host().memory_charge());
        for (port, shape) in session.outputs().iter().zip(shapes) {
            let bytes = shape.iter().product::<usize>() * port.ty.dtype().size();
            if bytes > UNCOUNTED_BYTES {
                during_run.add(bytes)?;
            }
            arrays.push(NewArray::new(py, port.ty.dtype(), shape)?);
        }
        let mut outputs = PerPort::new();
        for array in &mut arrays {
            outputs.push(Output::Borrowed(array.view_mut()?));
        }
        py.detach(|| session.run_into(inputs, &mut outputs))?;
        drop(outputs);
        Ok(arrays.into_iter().map(NewArray::finish).collect())
    }
}

/// The positions of the outputs in `names`, which may be anything to iterate over.
pub fn select(outputs: &[Port], names: Option<&PyValue<'_>>) -> Result<PerPort<usize>> {
    let Some(names) = names else { return Ok(PerPort::new()) };
    if names.is_instance_of::<PyString>() {
        return Err(
            pyo3::exceptions::PyTypeError::new_err("output_names: expected a list of names, found one string").into()
        );
    }
    let position = |name: PyResult<PyValue<'_>>| {
        let name = name?.cast_into::<PyString>().map_err(PyErr::from)?;
        let name = name.to_str()?;
        let unknown = || error!(InvalidName, "no output is called {name:?}; there are {:?}", ports::names(outputs));
        Ok(outputs.iter().position(|port| port.name == name).ok_or_else(unknown)?)
    };
    names.try_iter()?.map(position).collect()
}

/// An empty selection stands for all outputs.
pub fn selected<'py>(
    py: Python<'py>,
    ports: &[Port],
    mut outputs: PerPort<PyValue<'py>>,
    selection: &[usize],
) -> Result<Bound<'py, PyList>> {
    for (position, (output, port)) in outputs.iter_mut().zip(ports).enumerate() {
        if let Some(keys) = port.map_keys.as_ref().filter(|_| selection.is_empty() || selection.contains(&position)) {
            *output = to_maps(keys, output)?;
        }
    }
    if selection.is_empty() {
        return Ok(PyList::new(py, outputs)?);
    }
    Ok(PyList::new(py, selection.iter().map(|&position| &outputs[position]))?)
}

/// A result from the host, which goes to `gpu_pool` if there is one and it can hold the value.
fn to_caller<'py>(py: Python<'py>, value: Value, port: &Port, gpu_pool: Option<&Arc<GpuPool>>) -> Result<PyValue<'py>> {
    match (&value, gpu_pool) {
        (Value::Tensor(tensor), Some(gpu_pool)) if has_same_bytes(tensor.dtype()) && port.map_keys.is_none() => {
            Ok(Bound::new(py, gpu_pool.upload(tensor.view()?)?)?.into_any())
        }
        _ => to_python(py, value),
    }
}

/// A dictionary as it is, and a copy of any other mapping.
#[inline]
pub fn as_dict<'py>(mapping: &PyValue<'py>) -> PyResult<Bound<'py, PyDict>> {
    if let Ok(dict) = mapping.cast::<PyDict>() {
        return Ok(dict.clone());
    }
    let copy = PyDict::new(mapping.py());
    copy.update(mapping.cast::<PyMapping>()?)?;
    Ok(copy)
}
