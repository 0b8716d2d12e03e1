//! A model that is loaded on a HostManager.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::deployment::Deployment;
use super::segments::SegmentedRun;
use super::specializations::{Specializations, Variant};
use super::statistics::Counters;
use super::{HostManager, Priority, in_output};
use crate::backend::{OperatorTime, Request, StepEstimate};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::ir::{Fit, Signature};
use crate::limits::RunContext;
use crate::limits::memory::MemoryAccount;
use crate::limits::run::{Cancellation, RunLimits};
use crate::loader::Hints;
use crate::partition::PartitionLayout;
use crate::pool;
use crate::tensor::{Bindings, DType, Dim, Input, Output, Shape, Value};
use crate::{check, error};

/// A run up to this long costs less than handing it to another thread would.
const SHORT_RUN: Duration = Duration::from_micros(50);

/// A loaded model, which any number of threads may run at once.
pub struct Network {
    compiled: Compiled,
    name: String,
    notes: Vec<String>,
    counters: Arc<Counters>,
    cancellation: Cancellation,
    host: Arc<HostManager>,
}

/// It has at least one of the two.
pub(super) struct Compiled {
    /// The model as it is declared, unless building it takes a run's inputs.
    pub declared: Option<Deployment>,
    /// For the runs that `declared` does not serve.
    pub variants: Option<Specializations>,
    /// Whether it comes from a compiled file.
    pub is_ahead: bool,
}

impl From<Deployment> for Compiled {
    fn from(deployment: Deployment) -> Self {
        Self { declared: Some(deployment), variants: None, is_ahead: false }
    }
}

/// The symbolic sizes of inputs that a network has checked.
#[derive(Clone)]
pub struct InputSizes {
    /// Those of the deployment that `route` names.
    bindings: Bindings,
    route: Route,
    is_short: bool,
}

/// What serves some inputs.
#[derive(Clone)]
enum Route {
    Declared,
    /// One that is the whole model.
    Variant(Arc<Variant>),
    /// A variant that the run will find or compile.
    Undecided,
}

/// What checking inputs may do to find their variant.
#[derive(Clone, Copy, PartialEq)]
pub enum Effort {
    LookUp,
    Compile,
}

impl InputSizes {
    /// Whether a run should compute on its caller, without passing through the queue.
    pub fn is_short(&self) -> bool {
        self.is_short
    }
}

impl Network {
    pub(super) fn new(host: Arc<HostManager>, compiled: Compiled, hints: &Hints) -> Self {
        let (name, counters) = host.statistics.add_network();
        let notes = if compiled.is_ahead { host.notes_on_compiled_file() } else { host.notes_on_hints(hints) };
        notes.iter().for_each(|note| log::warn!("{note}"));
        Self { compiled, name, notes, counters, cancellation: Cancellation::default(), host }
    }

    /// Sentences for the user: layers that stay in float, settings without effect on this model, and earlier profiles.
    pub fn notes(&self) -> Vec<String> {
        let on_profiles = self.host.profiler.as_ref().map(|profiler| profiler.notes()).unwrap_or_default();
        [&self.signature().left_in_float[..], &self.notes, &on_profiles].concat()
    }

    pub fn host(&self) -> &Arc<HostManager> {
        &self.host
    }

    pub fn cancellation(&self) -> &Cancellation {
        &self.cancellation
    }

    pub fn signature(&self) -> &Signature {
        match (&self.compiled.declared, &self.compiled.variants) {
            (Some(deployment), _) => &deployment.signature,
            (None, variants) => variants.as_ref().expect("a model is compiled in one of two ways").signature(),
        }
    }

    /// The graph as it runs, in text form; `None` for a model that is compiled anew for its inputs.
    pub fn describe(&self) -> Option<String> {
        self.compiled.declared.as_ref().map(Deployment::describe)
    }

    /// Whether it has been compiled already, and not left for its first run.
    pub fn is_built(&self) -> bool {
        self.compiled.declared.is_some()
    }

    /// Those of the steps on the host's processor, if it [is built](Self::is_built).
    pub fn step_estimates(&self) -> Vec<StepEstimate> {
        self.compiled.declared.as_ref().map(Deployment::step_estimates).unwrap_or_default()
    }

    /// Where the nodes run. A model that is compiled anew for its inputs gives that of its last run, or none.
    pub fn layout(&self) -> PartitionLayout {
        let latest = || Some(self.compiled.variants.as_ref()?.latest()?.deployment.layout.clone());
        self.compiled.declared.as_ref().map(|deployment| deployment.layout.clone()).or_else(latest).unwrap_or_default()
    }

    /// Checks a run's inputs by their types and shapes, which is all that they need to have so far.
    pub fn check_inputs(&self, inputs: &[Input<'_>], effort: Effort) -> Result<InputSizes> {
        let mut sizes = self.admit(inputs)?;
        if let (Route::Undecided, Some(_), Some(variants)) =
            (&sizes.route, &self.compiled.declared, &self.compiled.variants)
        {
            let mut variant = variants.find(inputs);
            if variant.is_none() && effort == Effort::Compile && !variants.depends_on_values() {
                variant = match self.variant_for(variants, inputs) {
                    // It has asked for elements, which only the run has.
                    Err(error) if error.kind() == ErrorKind::InvalidData => None,
                    compiled => Some(compiled.map_err(|error| self.explained(error, inputs))?),
                };
            }
            if let Some(variant) = variant.filter(|variant| variant.sequel.is_none()) {
                sizes = self.sizes(variant.deployment.signature.bind(&self.given(inputs))?, Route::Variant(variant));
            }
        }
        let mut requirements = self.deployment(&sizes.route).into_iter().flat_map(|own| &own.input_requirements);
        let checked = requirements.try_for_each(|requirement| requirement.check(&sizes.bindings));
        checked.map_err(|error| self.explained(error, inputs)).map(|()| sizes)
    }

    /// Checks the buffer of each output, in order, as far as the inputs' sizes decide. The run checks the rest.
    pub fn check_outputs<'a>(
        &self,
        sizes: &InputSizes,
        layouts: impl Iterator<Item = (DType, &'a [usize])>,
    ) -> Result<()> {
        // What a model declares for its outputs may be stale.
        let (signature, needed) =
            self.deployment(&sizes.route).map_or((self.signature(), Fit::None), |own| (&own.signature, Fit::Exact));
        let mut bindings = sizes.bindings.clone();
        signature.outputs.iter().zip(layouts).try_for_each(|(port, (dtype, shape))| {
            let fit = signature.bind_tensor(port, dtype, shape, &mut bindings, needed);
            fit.map(drop).within(|| format!("output {:?}", port.name))
        })
    }

    /// The shapes of all outputs, unless it takes a run to know them.
    pub fn output_shapes(&self, sizes: &InputSizes) -> Option<Vec<Shape>> {
        self.output_layouts(sizes, &[]).map(|layout| Some(layout?.1)).collect()
    }

    /// The type and shape of each output, unless it takes a run to know them. With `inputs`, also those that follow
    /// from sizes which are given as data, as the length of a decoder's cache is.
    #[inline]
    pub fn output_layouts<'a>(
        &'a self,
        sizes: &'a InputSizes,
        inputs: &[Input<'_>],
    ) -> impl Iterator<Item = Option<(DType, Shape)>> + use<'a> {
        let (deployment, mut bindings) = (self.deployment(&sizes.route), Cow::Borrowed(&sizes.bindings));
        for (input, symbols) in deployment.iter().flat_map(|deployment| &deployment.sizes_in_inputs) {
            let values = inputs.get(*input).and_then(|input| input.to_value().ok()?.tensor().ok()?.ints().ok());
            for (&symbol, value) in symbols.iter().zip(values.unwrap_or_default()) {
                let (least, greatest) = Dim::from(symbol).bounds();
                if (least..=greatest).contains(&value) {
                    bindings.to_mut().bind(symbol, value);
                }
            }
        }
        (0..self.signature().outputs.len()).map(move |output| {
            let port = Some(&deployment?.signature.outputs[output]).filter(|port| port.has_rank)?;
            Some((port.ty.dtype(), bindings.shape(port.ty.dims()).ok()?))
        })
    }

    /// Checks the inputs, waits for its turn unless the run is short, and computes on this thread.
    pub fn run<'data>(
        &self,
        priority: Priority,
        inputs: &[Input<'data>],
        outputs: &mut [Output<'data>],
        trace: Option<&mut Vec<OperatorTime>>,
    ) -> Result<()> {
        self.run_checked(priority, &self.admit(inputs)?, inputs, outputs, trace)
    }

    /// [`Self::run`] for inputs that have been checked.
    #[inline]
    pub fn run_checked<'data>(
        &self,
        priority: Priority,
        sizes: &InputSizes,
        inputs: &[Input<'data>],
        outputs: &mut [Output<'data>],
        trace: Option<&mut Vec<OperatorTime>>,
    ) -> Result<()> {
        let (expected, found) = (self.signature().outputs.len(), outputs.len());
        check!(expected == found, MissingName, "expected {expected} outputs, found {found}")?;
        let _slot = if sizes.is_short { None } else { Some(self.host.queue().turn(priority)?) };
        self.compute(sizes, inputs, outputs, trace)
    }

    /// [`Self::run`] with outputs that the run allocates.
    pub fn run_to_values(
        &self,
        priority: Priority,
        inputs: &[Input<'_>],
        trace: Option<&mut Vec<OperatorTime>>,
    ) -> Result<Vec<Value>> {
        let mut outputs: Vec<_> = self.signature().outputs.iter().map(|_| Output::Owned(None)).collect();
        self.run(priority, inputs, &mut outputs, trace)?;
        let value = |output| match output {
            Output::Owned(Some(value)) => Ok(value),
            _ => Err(error!(Internal, "the run left an output unset")),
        };
        outputs.into_iter().map(value).collect()
    }

    /// Computes at once, for a caller that has checked all inputs and either has its turn or a short run.
    pub(crate) fn compute<'data>(
        &self,
        sizes: &InputSizes,
        inputs: &[Input<'data>],
        outputs: &mut [Output<'data>],
        trace: Option<&mut Vec<OperatorTime>>,
    ) -> Result<()> {
        if in_output::any(inputs) {
            in_output::check(self.signature(), inputs, outputs).inspect_err(|_| self.counters.count(false, None))?;
        }
        let began = (!sizes.is_short).then(Instant::now);
        let result = match &self.host.recorder {
            None => self.run_deployment(sizes, inputs, outputs, trace),
            Some(recorder) => {
                recorder.record(trace, &mut |trace| self.run_deployment(sizes, inputs, outputs, Some(trace)))
            }
        };
        let took = began.map(|began| began.elapsed());
        self.counters.count(result.is_ok(), took);
        took.into_iter().for_each(crate::tensor::join_pages_after);
        if let Err(error) = result {
            outputs.iter_mut().for_each(Output::discard);
            return Err(self.explained(error, inputs));
        }
        self.host.profiler.as_ref().map_or(Ok(()), |profiler| profiler.save())
    }

    fn run_deployment<'data>(
        &self,
        sizes: &InputSizes,
        inputs: &[Input<'data>],
        outputs: &mut [Output<'data>],
        trace: Option<&mut Vec<OperatorTime>>,
    ) -> Result<()> {
        let shares_buffers = in_output::any(inputs);
        let (found, given);
        let (deployment, bindings, inputs) = match (&sizes.route, &self.compiled.declared, &self.compiled.variants) {
            (Route::Declared, Some(declared), _) => {
                (declared, &sizes.bindings, &inputs[..declared.signature.inputs.len()])
            }
            (Route::Variant(variant), ..) => {
                given = self.given(inputs);
                (&variant.deployment, &sizes.bindings, &*given)
            }
            (_, _, variants) => {
                let variants = variants.as_ref().ok_or_else(|| error!(Internal, "the model has no variants"))?;
                let variant = self.variant_for(variants, &in_output::readable(inputs, outputs)?)?;
                if let Some(sequel) = &variant.sequel {
                    return self.with_context(false, |context| {
                        let mut run = SegmentedRun { host: &self.host, variants, context, trace };
                        let results = run.compute(&variant, &self.given(&in_output::readable(inputs, outputs)?))?;
                        run.finish(sequel, results, outputs)
                    });
                }
                given = self.given(inputs);
                found = (variant.deployment.signature.bind(&given)?, variant);
                (&found.1.deployment, &found.0, &*given)
            }
        };
        self.with_context(sizes.is_short, |context| {
            let request = Request { context, inputs, outputs, bindings, trace };
            if shares_buffers { in_output::run(deployment, request) } else { deployment.run(request) }
        })
    }

    fn variant_for(&self, variants: &Specializations, inputs: &[Input<'_>]) -> Result<Arc<Variant>> {
        variants.variant_for(inputs, &self.host).map_err(|error| match error.kind() {
            // The model was sound as it is declared, so the inputs are at fault.
            ErrorKind::InvalidModel if self.compiled.declared.is_some() => error!(MismatchingShape, "{error}"),
            _ => error,
        })
    }

    /// `inputs` as a variant takes them: without the overridable ones that keep their defaults.
    fn given<'a, 'data>(&self, inputs: &'a [Input<'data>]) -> Cow<'a, [Input<'data>]> {
        let (required, overridable) = inputs.split_at(self.signature().inputs.len());
        if overridable.iter().all(Input::is_given) {
            return Cow::Borrowed(inputs);
        }
        required.iter().chain(overridable.iter().filter(|input| input.is_given())).cloned().collect()
    }

    /// Adds what the inputs' sizes may have to do with the failure of a run.
    #[cold]
    fn explained(&self, error: Error, inputs: &[Input<'_>]) -> Error {
        let signature = self.signature();
        let cause = match (error.kind(), signature.bind(&inputs[..signature.inputs.len()])) {
            (ErrorKind::MismatchingShape, Err(contradiction)) if contradiction.message() != error.message() => {
                format!("; by the model's declarations, {contradiction}")
            }
            // Such as a position beyond its table.
            (ErrorKind::InvalidData, Ok(bindings)) => signature
                .input_sizes()
                .explain(signature.inputs.iter().flat_map(|port| port.ty.dims()), Some(&bindings)),
            _ => return error,
        };
        Error::new(error.kind(), format!("{error}{cause}"))
    }

    /// Makes the context of one run.
    #[inline]
    fn with_context<T>(&self, is_short: bool, run: impl FnOnce(&RunContext<'_>) -> T) -> T {
        let (options, session) = (self.host.options(), self.host.context());
        let own = (options.max_run_memory > 0).then(|| MemoryAccount::for_run(options.max_run_memory, session.memory));
        let context = RunContext { memory: own.as_ref().or(session.memory), ..session };
        // A short run has no loops, and ends before anyone could stop it or would miss its cores.
        if is_short {
            return run(&context);
        }
        let limits = RunLimits::begin(options, &self.cancellation);
        // Once the session's own requests occupy every core, dividing their work would only add to it.
        let threads = if self.host.queue().active() >= self.host.pool.saturating_runs() { 1 } else { session.threads };
        let context = RunContext { threads, limits: Some(&limits), ..context };
        // A run on a GPU mostly waits, and leaves the cores to others.
        if options.backend.is_host() { pool::count_run(&context, run) } else { run(&context) }
    }

    #[inline]
    fn admit(&self, inputs: &[Input<'_>]) -> Result<InputSizes> {
        if self.compiled.variants.is_none() {
            return Ok(self.sizes(self.signature().bind(inputs)?, Route::Declared));
        }
        Ok(match self.signature().admit(inputs)?.filter(|_| self.compiled.declared.is_some()) {
            Some(bindings) => self.sizes(bindings, Route::Declared),
            None => self.sizes(Bindings::default(), Route::Undecided),
        })
    }

    fn sizes(&self, bindings: Bindings, route: Route) -> InputSizes {
        let estimate = self.deployment(&route).and_then(|deployment| deployment.estimate(&bindings));
        InputSizes { bindings, route, is_short: estimate.is_some_and(|estimate| estimate <= SHORT_RUN) }
    }

    fn deployment<'a>(&'a self, route: &'a Route) -> Option<&'a Deployment> {
        match route {
            Route::Declared => self.compiled.declared.as_ref(),
            Route::Variant(variant) => Some(&variant.deployment),
            Route::Undecided => None,
        }
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.host.statistics.remove_network(&self.name);
        if let Some(Err(error)) = self.host.recorder.as_ref().map(|recorder| recorder.write()) {
            log::error!("{error}");
        }
    }
}
