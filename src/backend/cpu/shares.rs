//! Runs a graph whose samples are independent as one job, in which each thread takes some samples through all steps.
//!
//! Threads then meet once instead of after every step, and what a step writes is read from the same core's cache.
//! In exchange each thread reads all the weights, so this is for batches that use every weight many times.

use std::ops::Range;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::program::Program;
use super::workspace::{Fraction, Workspace};
use crate::backend::OperatorTime;
use crate::error::{Context, Result};
use crate::ir::ops::{
    ArgReduce, Bags, Chain, Concat, Conv, ConvTranspose, EmbeddingBag, Epilogue, Gather, GroupMoments, LayerNorm, MatMul,
    PairwiseDots, Pool, Reduce, Reshape, Resize, SeparableConv, Softmax, view_through,
};
use crate::ir::{Graph, Node, ValueId, View};
use crate::plan::{Place, Plan};
use crate::tensor::{Bindings, Buffer, Dim, Input, Output, Shape, Tensor, TensorView, TensorViewMut};
use crate::{pool, simd};

/// The operations that are worth a thread.
const GRAIN: usize = if cfg!(test) { 1 } else { 1 << 19 };
/// A thread that does fewer operations for each weight than this waits for those that are not in its cache.
const LEAST_USES: usize = 56;
/// With this many, reading the weights once more no longer shows.
const AMPLE_USES: usize = 400;

type PerPort<T> = SmallVec<[T; 4]>;

/// What decides how a graph with independent samples is shared.
pub(super) struct Shares {
    /// The first size of every tensor that is no constant is a multiple of this.
    samples: Dim,
    /// The operations of the steps that have weights, and how many weights those are. Tables do not count.
    work: Dim,
    weights: usize,
    /// The bytes that the steps read and write, on average.
    step_bytes: Dim,
}

impl Shares {
    /// `None` unless every step treats each sample by itself, and the last ones write the outputs.
    pub fn of(graph: &Graph, plan: &Plan) -> Option<Self> {
        let samples = graph.tensor_type(*graph.inputs().first()?).ok()?.dims.first()?.clone();
        let has_whole_rows = |value: ValueId| {
            let rows = graph.tensor_type(value).ok().and_then(|ty| ty.dims.first()?.exact_div(&samples));
            rows.is_some_and(|rows| rows.as_usize().is_some())
        };
        let is_shared = samples.bounds().1 > 1
            && plan.steps.len() > 1
            && plan.outputs.iter().enumerate().all(|(index, output)| output.place == Place::Output(index))
            && graph.values().all(|value| graph.as_constant(value).is_some() || has_whole_rows(value))
            && graph.nodes().iter().all(|node| keeps_rows_apart(graph, node));
        if !is_shared {
            return None;
        }
        let len = |value: &ValueId| graph.dims(*value).iter().product::<Dim>();
        let (mut work, mut weights, mut bytes) = (Dim::ZERO, 0, Dim::ZERO);
        for node in plan.steps.iter().map(|step| &graph.nodes()[step.node]) {
            let (constants, others): (Vec<_>, Vec<_>) =
                node.inputs.iter().chain(&node.outputs).partition(|&&value| graph.as_constant(value).is_some());
            if node.op::<EmbeddingBag>().is_none() && node.op::<Gather>().is_none() && !constants.is_empty() {
                work = work + graph.node_work(node);
                weights += constants.iter().map(len).sum::<Dim>().as_usize()?;
            }
            bytes = bytes + others.iter().map(|value| len(value) * graph.dtype(*value).size()).sum::<Dim>();
        }
        Some(Self { samples, work, weights, step_bytes: bytes.floor_div(plan.steps.len()) })
    }

    /// How a run is to be cut, unless its steps are better shared one by one.
    pub fn cut(&self, bindings: &Bindings) -> Option<Cut> {
        let samples = bindings.size(&self.samples).ok().filter(|&samples| samples > 1)?;
        let work = bindings.size(&self.work).ok().filter(|&work| work >= 2 * GRAIN)?;
        let (threads, cache) = (pool::threads().min(work / GRAIN), simd::caches().l2);
        let uses = work / self.weights.max(1) / threads;
        let is_even = samples.next_multiple_of(threads) <= samples + samples / 8;
        let stay_cached = self.weights * size_of::<f32>() <= cache / 2;
        let to_fit = (bindings.size(&self.step_bytes).ok()? / threads).div_ceil(cache / 2);
        let passes = to_fit.min(uses / AMPLE_USES).min(samples / threads).max(1);
        (is_even && (stay_cached || uses >= LEAST_USES) && threads * passes > 1).then_some(Cut { samples, threads, passes })
    }
}

/// Whether each row of the node's results follows from the same rows of its operands, and its kernel takes their
/// number from the shapes that it is given.
fn keeps_rows_apart(graph: &Graph, node: &Node) -> bool {
    let Some(&result) = node.outputs.first() else { return false };
    let is_constant = |input: usize| graph.as_constant(node.inputs[input]).is_some();
    let dims = |input: usize| graph.dims(node.inputs[input]);
    let has_rows = |input: usize| !is_constant(input) && dims(input).first() == graph.dims(result).first();
    let is_aligned = |input: usize| has_rows(input) && dims(input).len() == graph.rank(result);
    let mut inputs = 0..node.inputs.len();
    let only_with_rows = |own: &[Option<usize>]| {
        (0..node.inputs.len()).all(|input| if own.contains(&Some(input)) { has_rows(input) } else { is_constant(input) })
    };
    let is_layer = |epilogue: &Epilogue| only_with_rows(&[Some(0), epilogue.residual_input()]);

    if node.op::<Reshape>().is_some() {
        !is_constant(0)
    } else if let Some(MatMul { epilogue, .. }) = node.op() {
        let is_stacked = graph.rank(result) > 2 && is_aligned(1);
        is_aligned(0) && (dims(1).len() == 2 && is_layer(epilogue) || is_stacked && only_with_rows(&[Some(0), Some(1)]))
    } else if let Some(Conv { epilogue, .. }) = node.op() {
        is_layer(epilogue)
    } else if let Some(ConvTranspose { epilogue, .. }) = node.op() {
        is_layer(epilogue)
    } else if let Some(SeparableConv { project, .. }) = node.op() {
        let residual = project.as_ref().filter(|project| project.epilogue.residual).map(|_| node.inputs.len() - 1);
        only_with_rows(&[Some(0), residual])
    } else if let Some(bag) = node.op::<EmbeddingBag>() {
        bag.operands().all(|(lookup, at)| match lookup {
            None => has_rows(at.table),
            Some(lookup) => {
                lookup.bags == Bags::Fixed
                    && [Some(at.table), at.scales].into_iter().flatten().all(is_constant)
                    && [Some(at.indices), at.weights].into_iter().flatten().all(has_rows)
            }
        })
    } else if let Some(&Gather { axis }) = node.op() {
        only_with_rows(&[Some(usize::from(axis == 0))])
    } else if let Some(&Concat { axis }) = node.op() {
        axis > 0 && inputs.all(has_rows)
    } else if Chain::of(&*node.op, node.inputs.len(), graph.dtype(result)).is_some() {
        let is_repeated = |input: usize| dims(input).len() < graph.rank(result) || dims(input)[0].is_one();
        inputs.clone().any(is_aligned) && inputs.all(|input| is_aligned(input) || is_constant(input) && is_repeated(input))
    } else if let Some(view) = (node.inputs.len() == 1).then(|| view_through(&*node.op, View::dense(dims(0)))).flatten() {
        // A view that steps evenly through all of its source cannot reach from one step into another.
        !is_constant(0) && &view.dims[0] * &view.strides[0] == dims(0).iter().product()
    } else {
        let spares_rows = node.op::<Reduce>().is_some_and(|op| !op.axes.contains(&0))
            || node.op::<ArgReduce>().is_some_and(|op| op.axis > 0)
            || node.op::<Softmax>().is_some_and(|op| op.axis > 0)
            || node.op::<Resize>().is_some_and(|op| op.axes.iter().all(|resized| resized.axis > 0))
            || node.op::<LayerNorm>().is_some() && graph.rank(result) > 1
            || node.op::<GroupMoments>().is_some()
            || node.op::<Pool>().is_some()
            || node.op::<PairwiseDots>().is_some();
        spares_rows && only_with_rows(&[Some(0)])
    }
}

/// The shares of one run: each thread makes some passes through the graph.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cut {
    samples: usize,
    threads: usize,
    passes: usize,
}

/// One thread's part of a run.
#[repr(align(128))]
struct Share<'a> {
    samples: Range<usize>,
    workspace: Box<Workspace>,
    outputs: PerPort<&'a mut [u8]>,
    trace: Option<Vec<OperatorTime>>,
    outcome: Result<()>,
}

impl Program {
    pub(super) fn execute_in_shares(
        &self,
        cut: Cut,
        inputs: &[Input<'_>],
        outputs: &mut [Output<'_>],
        bindings: &Bindings,
        trace: Option<&mut Vec<OperatorTime>>,
    ) -> Result<()> {
        let (mut shapes, mut results) = (PerPort::new(), PerPort::new());
        for (index, (output, operand)) in outputs.iter().zip(&self.plan.outputs).enumerate() {
            let shape = bindings.shape(&self.output_dims[index])?;
            output.check_fits(operand.dtype, &shape).within(|| format!("output {index}"))?;
            let bytes = shape.iter().product::<usize>() * operand.dtype.size();
            results.push(Buffer::zeroed(if matches!(output, Output::Borrowed(_)) { 0 } else { bytes })?);
            shapes.push(shape);
        }
        let targets = outputs.iter_mut().zip(&mut results).map(|(output, result)| match output {
            Output::Borrowed(view) => view.bytes_mut(),
            _ => result.bytes_mut(),
        });
        let mut rest: PerPort<&mut [u8]> = targets.collect();
        let share = |thread| {
            let samples = pool::split(cut.samples, cut.threads, thread);
            let outputs = take_front(&mut rest, samples.len(), cut.samples - samples.start);
            Share { samples, workspace: self.take_workspace(), outputs, trace: trace.is_some().then(Vec::new), outcome: Ok(()) }
        };
        let mut shares: SmallVec<[Share<'_>; 2]> = (0..cut.threads).map(share).collect();
        drop(rest);
        let start = trace.is_some().then(Instant::now);
        pool::for_each_chunk(&mut shares, 1, |_, share| {
            share[0].outcome = pool::alone(|| self.run_share(cut, &mut share[0], inputs, &shapes, bindings));
        });

        if let (Some(trace), Some(start)) = (trace, start) {
            trace.extend(averaged(&shares, self.plan.steps.len(), start));
        }
        // Last in, first out: each thread gets the same workspace next time.
        let mut outcome = Ok(());
        for share in shares.into_iter().rev() {
            self.return_workspace(share.workspace, &share.outcome);
            outcome = share.outcome.and(outcome);
        }
        outcome?;
        for (index, (output, result)) in outputs.iter_mut().zip(results).enumerate() {
            if !matches!(output, Output::Borrowed(_)) {
                output.store(Tensor::from_buffer(self.plan.outputs[index].dtype, &shapes[index], result)?.into())?;
            }
        }
        Ok(())
    }

    fn run_share(
        &self,
        cut: Cut,
        share: &mut Share<'_>,
        inputs: &[Input<'_>],
        output_shapes: &[Shape],
        bindings: &Bindings,
    ) -> Result<()> {
        let views = inputs.iter().map(Input::view).collect::<Result<SmallVec<[_; 16]>>>()?;
        for pass in (0..cut.passes).map(|pass| pool::split(share.samples.len(), cut.passes, pass)) {
            let fraction = Fraction { part: pass.len(), whole: cut.samples };
            let input_shapes: SmallVec<[Shape; 16]> = views.iter().map(|view| fraction.of(view.shape())).collect();
            let mut inputs = SmallVec::<[_; 16]>::new();
            for (view, shape) in views.iter().zip(&input_shapes) {
                let (first, sample_bytes) = (share.samples.start + pass.start, view.bytes().len() / cut.samples);
                let bytes = &view.bytes()[first * sample_bytes..][..pass.len() * sample_bytes];
                inputs.push(Input::Borrowed(TensorView::trusted(view.dtype(), shape, bytes)));
            }
            let shapes: PerPort<Shape> = output_shapes.iter().map(|shape| fraction.of(shape)).collect();
            let targets = take_front(&mut share.outputs, pass.len(), share.samples.len() - pass.start);
            let mut outputs: PerPort<_> = (targets.into_iter().zip(&shapes).zip(&self.plan.outputs))
                .map(|((bytes, shape), operand)| Output::Borrowed(TensorViewMut::trusted(operand.dtype, shape, bytes)))
                .collect();
            share.workspace.prepare(&self.plan, bindings, fraction)?;
            self.run_steps(&mut share.workspace, &inputs, &mut outputs, &mut bindings.clone(), share.trace.as_mut())?;
        }
        Ok(())
    }
}

/// Splits `part` samples off each of `tensors`, which hold `whole`.
fn take_front<'a>(tensors: &mut [&'a mut [u8]], part: usize, whole: usize) -> PerPort<&'a mut [u8]> {
    tensors.iter_mut().filter_map(|bytes| bytes.split_off_mut(..bytes.len() / whole * part)).collect()
}

/// One entry for each step, with the time that it took a thread on average. They follow each other from `start` on.
fn averaged(shares: &[Share<'_>], steps: usize, mut start: Instant) -> Vec<OperatorTime> {
    let traces = || shares.iter().filter_map(|share| share.trace.as_deref());
    let mut entries: Vec<OperatorTime> = traces().take(1).flatten().take(steps).cloned().collect();
    for (step, entry) in entries.iter_mut().enumerate() {
        let times = traces().flat_map(|trace| trace.iter().skip(step).step_by(steps));
        let duration = times.map(|time| time.duration).sum::<Duration>() / shares.len() as u32;
        (entry.start, entry.duration, start) = (start, duration, start + duration);
    }
    entries
}
