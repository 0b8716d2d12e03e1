//! Tries the vendor libraries' plans for a problem, and remembers the fastest that works.

use std::collections::VecDeque;
use std::sync::Arc;

use once_cell::sync::OnceCell;
use parking_lot::{Mutex, MutexGuard};

use super::Device;
use super::context::{Context, Object};
use super::cublas::CublasLt;
use super::cudnn::Cudnn;
use super::loading::{Raw, written};
use super::nvrtc::Nvrtc;
use crate::backend::gpu::driver::{Convolution, Problem, Product, Routine};
use crate::check;
use crate::error::Result;

/// What the libraries are told of every buffer's address.
pub(super) const ALIGNMENT: usize = 16;
/// Repeated, this byte makes small normal numbers in every floating-point type.
const FILLER: u8 = 0x2b;
const REMEMBERED_PROBLEMS: usize = 1024;
/// A call of up to this many microseconds is timed as several in a row.
const SHORT_CALL: f32 = 200.0;
const TIMED_CALLS: usize = 4;
/// A library's earlier suggestion is kept unless a later one takes less than this share of its time, so that noise
/// seldom changes the choice and with it the rounding of results.
const CLEAR_WIN: f32 = 0.95;

/// One way to solve one problem.
pub(super) trait Plan: Send + Sync {
    fn library(&self) -> &'static str;

    fn workspace_bytes(&self) -> usize;

    /// # Safety
    /// The context is current, it is this thread's turn, and the buffers are those that the problem lists.
    unsafe fn call(&self, stream: Raw, buffers: &[Raw], workspace: Raw) -> Result<()>;
}

pub(super) struct Chosen {
    plan: Box<dyn Plan>,
    buffer_count: usize,
}

impl Routine for Chosen {
    fn library(&self) -> &'static str {
        self.plan.library()
    }

    fn workspace_bytes(&self) -> usize {
        self.plan.workspace_bytes()
    }
}

impl Chosen {
    /// # Safety
    /// As for [`Plan::call`].
    pub unsafe fn call(&self, stream: Raw, buffers: &[Raw], workspace: Raw) -> Result<()> {
        // A misaligned access would poison the context.
        let fits = buffers.len() == self.buffer_count && buffers.iter().all(|at| at.is_multiple_of(ALIGNMENT));
        check!(fits, Internal, "{} needs {} aligned buffers, found {buffers:x?}", self.library(), self.buffer_count)?;
        // SAFETY: the caller's promise.
        unsafe { self.plan.call(stream, buffers, workspace) }
    }
}

/// The latest used last.
type Choices = VecDeque<(Problem, Option<Arc<Chosen>>)>;

/// One device's cuBLASLt and cuDNN, each loaded when a problem first needs it.
pub(super) struct Libraries {
    context: Arc<Context>,
    nvrtc: &'static Nvrtc,
    device: Device,
    cublas: OnceCell<Option<Arc<CublasLt>>>,
    cudnn: OnceCell<Option<Arc<Cudnn>>>,
    choices: Mutex<Choices>,
}

impl Libraries {
    pub fn new(context: &Arc<Context>, nvrtc: &'static Nvrtc, device: &Device) -> Self {
        let (context, device) = (Arc::clone(context), device.clone());
        Self { context, nvrtc, device, cublas: OnceCell::new(), cudnn: OnceCell::new(), choices: Mutex::default() }
    }

    /// Handles and plans hold the stream and the buffers of the call at hand, so one thread at a time uses them.
    pub fn take_turn(&self) -> MutexGuard<'_, Choices> {
        self.choices.lock()
    }

    pub fn routine(&self, problem: &Problem) -> Option<Arc<dyn Routine>> {
        let _current = self.context.enter().ok()?;
        let mut choices = self.take_turn();
        let known = choices.iter().rposition(|(known, _)| known == problem).and_then(|index| choices.remove(index));
        let (problem, choice) = match known {
            Some(entry) => entry,
            None => match self.choose(problem) {
                Ok(choice) => (problem.clone(), choice.map(Arc::new)),
                // Not remembered, since memory may be free next time.
                Err(error) => {
                    log::info!("no library routine for {problem:?}: {error}");
                    return None;
                }
            },
        };
        if choices.len() == REMEMBERED_PROBLEMS {
            choices.pop_front();
        }
        choices.push_back((problem, choice.clone()));
        Some(choice?)
    }

    fn choose(&self, problem: &Problem) -> Result<Option<Chosen>> {
        let sizes = problem.buffer_bytes();
        if sizes.contains(&0) {
            return Ok(None);
        }
        let plans = self.plans(problem);
        let Some(workspace) = plans.iter().map(|plan| plan.workspace_bytes()).max() else { return Ok(None) };
        let trial = Trial::new(&self.context, &sizes, workspace)?;
        let has_relu = matches!(
            problem,
            Problem::Product(Product { relu: true, .. }) | Problem::Convolution(Convolution { relu: true, .. })
        );
        let mut best: Option<(f32, Box<dyn Plan>)> = None;
        for plan in plans {
            let checked = if has_relu { trial.check_keeps_nan(&*plan, sizes[1]) } else { Ok(()) };
            let time = checked.and_then(|()| trial.time(&*plan));
            log::debug!("{problem:?}: {} takes {time:?} us", plan.library());
            if let Ok(time) = time
                && best.as_ref().is_none_or(|(best, _)| time < best * CLEAR_WIN)
            {
                best = Some((time, plan));
            }
        }
        Ok(best.map(|(_, plan)| Chosen { plan, buffer_count: sizes.len() }))
    }

    fn plans(&self, problem: &Problem) -> Vec<Box<dyn Plan>> {
        fn optional<T>(library: Result<T>) -> Option<Arc<T>> {
            library.inspect_err(|error| log::info!("using our own kernels: {error}")).ok().map(Arc::new)
        }
        let cublas = || self.cublas.get_or_init(|| optional(CublasLt::new(&self.context, &self.device))).as_ref();
        let cudnn =
            || self.cudnn.get_or_init(|| optional(Cudnn::new(&self.context, &self.device, self.nvrtc))).as_ref();
        let plans = match problem {
            Problem::Product(product) => cublas().map(|library| library.plans(product)),
            Problem::Convolution(convolution) => cudnn().map(|library| library.convolution_plans(convolution)),
            Problem::Attention(attention) => {
                cudnn().map(|library| library.attention_plan(attention).map(Vec::from_iter))
            }
        };
        plans.and_then(|plans| plans.inspect_err(|error| log::debug!("{problem:?}: {error}")).ok()).unwrap_or_default()
    }
}

/// Scratch buffers on which plans are timed. That also loads their kernels, which a capture could not do.
struct Trial {
    context: Arc<Context>,
    stream: Object,
    events: [Object; 2],
    buffers: Vec<Raw>,
    workspace: Raw,
    _memory: Object,
}

impl Trial {
    fn new(context: &Arc<Context>, sizes: &[usize], workspace: usize) -> Result<Self> {
        let mut total = 0;
        let mut place = |bytes: usize| {
            total += bytes.next_multiple_of(256);
            total - bytes.next_multiple_of(256)
        };
        let offsets: Vec<_> = sizes.iter().map(|&bytes| place(bytes)).collect();
        let workspace = place(workspace);
        let (memory, stream) = (context.allocate(total)?, context.new_stream()?);
        let events = [context.new_event(0)?, context.new_event(0)?];
        // SAFETY: the range is the allocation.
        unsafe { context.api.cuMemsetD8Async(memory.raw, FILLER, total, stream.raw) }?;
        let buffers = offsets.into_iter().map(|offset| memory.raw + offset).collect();
        let workspace = memory.raw + workspace;
        Ok(Self { context: Arc::clone(context), stream, events, buffers, workspace, _memory: memory })
    }

    /// Some of the libraries' kernels let their ReLU turn a NaN into 0, which would hide a fault in the user's data.
    fn check_keeps_nan(&self, plan: &dyn Plan, weight_bytes: usize) -> Result<()> {
        let (api, stream, weights, result) = (self.context.api, self.stream.raw, self.buffers[1], self.buffers[2]);
        let mut first = [0; 4];
        // SAFETY: as in `time`. A copy to memory that is not pinned has ended when its call returns.
        unsafe {
            api.cuMemsetD8Async(weights, 0xff, weight_bytes, stream)?;
            let called = plan.call(stream, &self.buffers, self.workspace);
            api.cuMemsetD8Async(weights, FILLER, weight_bytes, stream).and(called)?;
            api.cuMemcpyDtoHAsync_v2(first.as_mut_ptr(), result, first.len(), stream)?;
            api.cuStreamSynchronize(stream)?;
        }
        check!(f32::from_ne_bytes(first).is_nan(), UnsupportedAttribute, "its ReLU loses NaNs")
    }

    /// Microseconds for one call. Short ones are measured in a graph, since a library's host code can outlast them.
    fn time(&self, plan: &dyn Plan) -> Result<f32> {
        let (api, stream) = (self.context.api, self.stream.raw);
        // SAFETY: the buffers have the problem's sizes, and `Libraries::routine` holds the context and the turn.
        let call = || unsafe { plan.call(stream, &self.buffers, self.workspace) };
        let alone = self.second_time(&call)?;
        if alone > SHORT_CALL {
            return Ok(alone);
        }
        // SAFETY: the stream is this trial's own, and the graph's buffers outlive it.
        unsafe {
            let graph = self.context.capture(stream, || (0..TIMED_CALLS).try_for_each(|_| call()))?;
            Ok(self.second_time(&|| api.cuGraphLaunch(graph.raw, stream))? / TIMED_CALLS as f32)
        }
    }

    /// Puts work on the stream twice, and returns the microseconds that the second took.
    fn second_time(&self, enqueue: &dyn Fn() -> Result<()>) -> Result<f32> {
        let (api, stream) = (self.context.api, self.stream.raw);
        let [start, end] = self.events.each_ref().map(|event| event.raw);
        enqueue()?;
        // SAFETY: the stream and the events are alive.
        unsafe {
            api.cuEventRecord(start, stream)?;
            enqueue()?;
            api.cuEventRecord(end, stream)?;
            api.cuEventSynchronize(end)?;
            Ok(written(|elapsed| api.cuEventElapsedTime(elapsed, start, end))? * 1000.0)
        }
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        // SAFETY: the stream is alive. A plan that failed halfway may still be using the memory.
        let _ = unsafe { self.context.api.cuStreamSynchronize(self.stream.raw) };
    }
}
