//! Runs a compiled program's steps.

#![allow(unsafe_code, reason = "the operands of a step may be interleaved parts of one buffer")]

use std::time::Instant;

use smallvec::SmallVec;

use super::kernel::{Call, Kernel};
use super::program::{Action, Method, Program};
use super::regions::RegionRuns;
use super::workspace::{MicroBatch, Workspace};
use crate::backend::OperatorTime;
use crate::error;
use crate::error::{Context, ErrorKind, Result};
use crate::ir::Evaluation;
use crate::ir::ops::If;
use crate::kernels::copy::copy_all;
use crate::kernels::strided::{Spacing, StridedView, StridedViewMut};
use crate::limits::RunContext;
use crate::plan::{Operand, Place, Step};
use crate::tensor::{Bindings, DType, Input, Output, TensorView, TensorViewMut, Value};

/// Reading the clock costs half as much as the shortest step.
const STEPS_PER_CHECKPOINT: usize = 16;

impl Program {
    pub(super) fn execute(
        &self,
        context: &RunContext<'_>,
        inputs: &[Input<'_>],
        outputs: &mut [Output<'_>],
        bindings: &mut Bindings,
        trace: Option<&mut Vec<OperatorTime>>,
    ) -> Result<()> {
        if let Some(cut) = self.splitter.as_ref().and_then(|splitter| splitter.cut(bindings))
            && !inputs.iter().any(Input::is_in_output)
        {
            return self.execute_in_micro_batches(context, cut, inputs, outputs, bindings, trace);
        }
        let mut workspace = self.take_workspace();
        let result = workspace.prepare(&self.plan, bindings, MicroBatch::WHOLE).and_then(|()| {
            Run { program: self, context, workspace: &mut workspace, inputs, outputs }.all_steps(bindings, trace)
        });
        self.return_workspace(workspace, &result);
        result
    }

    pub(super) fn take_workspace(&self) -> Box<Workspace> {
        self.workspaces.take().unwrap_or_else(|| Workspace::new(&self.plan).into())
    }

    pub(super) fn return_workspace(&self, mut workspace: Box<Workspace>, result: &Result<()>) {
        // What a refused run took would starve the others.
        if !result.as_ref().is_err_and(|error| error.kind() == ErrorKind::NoSystemMemory) {
            workspace.clear();
            self.workspaces.put(workspace);
        }
    }
}

/// One pass through the steps, in a workspace that has been prepared.
pub(super) struct Run<'a, 'input, 'output> {
    pub program: &'a Program,
    pub context: &'a RunContext<'a>,
    pub workspace: &'a mut Workspace,
    pub inputs: &'a [Input<'input>],
    pub outputs: &'a mut [Output<'output>],
}

impl Run<'_, '_, '_> {
    pub fn all_steps(mut self, bindings: &mut Bindings, mut trace: Option<&mut Vec<OperatorTime>>) -> Result<()> {
        let Program { plan, actions, .. } = self.program;
        for (number, (step, action)) in (1..).zip(plan.steps.iter().zip(actions)) {
            if number % STEPS_PER_CHECKPOINT == 0 {
                self.context.checkpoint()?;
            }
            let mut start = trace.is_some().then(Instant::now);
            self.step(step, action, bindings, start.as_mut().zip(trace.as_deref_mut())).within(|| &action.origin)?;
            step.releases.iter().for_each(|&owned| self.workspace.owned[owned] = Value::None);
            if let Some(stage) = step.next_stage {
                plan.begin_stage(stage, bindings, &mut self.workspace.sizes)?;
            }
            if let (Some(trace), Some(start)) = (&mut trace, start) {
                let mut time = OperatorTime::since(start, &action.name, &action.origin, &action.work, bindings);
                if let Some(algorithm) = self.workspace.algorithm.take() {
                    time.name = format!("{} ({algorithm})", action.name).into();
                }
                trace.push(time);
            }
        }
        self.deliver()
    }

    /// In a trace, the steps of its regions come first, and its own start moves on by their time.
    fn step(
        &mut self,
        step: &Step,
        action: &Action,
        bindings: &mut Bindings,
        trace: Option<(&mut Instant, &mut Vec<OperatorTime>)>,
    ) -> Result<()> {
        match &action.method {
            Method::Kernel(kernel) => self.call(kernel, step, bindings),
            Method::Reference { op, output_types, regions } => {
                // An If only hands its captures on, so its branch can read them where they lie.
                let (read, handed_on) = step.inputs.split_at(op.downcast::<If>().map_or(step.inputs.len(), |_| 1));
                let mut inputs = read.iter().map(|input| self.value(input)).collect::<Result<Vec<_>>>()?;
                inputs.resize(step.inputs.len(), Value::None);
                let captures = handed_on.iter().map(|input| self.lend(input)).collect::<Result<Vec<_>>>()?;
                let passes = trace.is_some().then(Default::default);
                let (runs, context) = (RegionRuns { programs: regions, captures: &captures, passes }, self.context);
                let results =
                    Evaluation { context, inputs: &inputs, output_types, bindings, regions: &runs }.apply(&**op)?;
                if let (Some((start, trace)), Some(passes)) = (trace, runs.passes) {
                    *start += passes.into_inner().report(*start, trace);
                }
                for (output, result) in step.outputs.iter().zip(results) {
                    if let Place::Owned(owned) = output.place {
                        self.workspace.owned[owned] = result;
                    }
                }
                Ok(())
            }
        }
    }

    fn call(&mut self, kernel: &Kernel, step: &Step, bindings: &Bindings) -> Result<()> {
        step.claims.iter().try_for_each(|buffer| self.claim(buffer))?;
        let is_empty = |operand| self.shape(operand).contains(&0);
        if step.outputs.iter().all(is_empty) && kernel.checked_input.is_none_or(|input| is_empty(&step.inputs[input])) {
            return Ok(());
        }
        let mut targets = SmallVec::<[*mut [u8]; 2]>::new();
        for output in &step.outputs {
            targets.push(match output.place {
                Place::Slot(index) => self.workspace.slots[index].bytes_mut(),
                Place::Output(index) => self.outputs[index].bytes_mut()?,
                place => return Err(error!(Internal, "a kernel cannot write to {place:?}")),
            });
        }
        let (mut inputs, mut strided_inputs) = (SmallVec::<[_; 8]>::new(), SmallVec::<[_; 4]>::new());
        let is_given =
            |&&at: &&usize| matches!(step.inputs[at].place, Place::Input(index) if self.inputs[index].is_in_output());
        let in_place = step.updatable.as_ref().filter(is_given).map_or(&step.in_place[..], std::slice::from_ref);
        let sizes = &self.workspace.sizes;
        for (at, input) in step.inputs.iter().enumerate() {
            let (shape, mut bytes) = (sizes.shape(input), &[][..]);
            if in_place.binary_search(&at).is_ok() {
                // The kernel finds it in the output.
            } else if input.view.is_none() && input.place != step.outputs[0].place {
                bytes = self.bytes(input)?;
            } else {
                // A buffer that the step also writes is reached through the one pointer to it.
                let buffer = if input.place == step.outputs[0].place {
                    targets[0].cast_const()
                } else {
                    self.buffer(input.place)?
                };
                // SAFETY: by the plan, a step writes no element that it reads.
                let view = unsafe { StridedView::within(buffer, self.spacing(input)) };
                bytes = view.bytes().unwrap_or_else(|| {
                    strided_inputs.resize(at, None);
                    strided_inputs.push(Some(view));
                    &[]
                });
            }
            // Not through `view`: unpacking that result costs a tiny model a tenth of its time.
            inputs.push(TensorView::trusted(input.dtype, shape, bytes));
        }
        let (mut outputs, mut strided_output) = (SmallVec::<[TensorViewMut<'_>; 2]>::new(), None);
        for (output, buffer) in step.outputs.iter().zip(targets) {
            let bytes = if output.view.is_none() {
                // SAFETY: it is all of its place, so no other operand that was borrowed here lies there.
                unsafe { &mut (&mut *buffer)[..sizes.byte_count(output)] }
            } else {
                // SAFETY: by the plan, the outputs overlap neither each other nor any input that was borrowed above.
                let view = unsafe { StridedViewMut::within(buffer, self.spacing(output)) };
                view.into_bytes().unwrap_or_else(|view| {
                    strided_output = Some(view);
                    &mut []
                })
            };
            outputs.push(TensorViewMut::trusted(output.dtype, sizes.shape(output), bytes));
        }
        let (inputs, outputs, strided_inputs, algorithm) =
            (&inputs[..], &mut outputs[..], &strided_inputs[..], &self.workspace.algorithm);
        (kernel.run)(Call { inputs, outputs, in_place, bindings, algorithm, strided_inputs, strided_output })
    }

    /// Gets the memory for a whole buffer.
    #[inline]
    fn claim(&mut self, buffer: &Operand) -> Result<()> {
        let Workspace { slots, sizes, .. } = &mut *self.workspace;
        match buffer.place {
            Place::Slot(index) => slots[index].reserve(index, sizes.byte_count(buffer)),
            Place::Output(index) => {
                let shape = sizes.shape(&self.program.plan.outputs[index]);
                self.outputs[index]
                    .allocate(buffer.dtype, shape, Some(&self.program.results))
                    .within(|| format!("output {index}"))
            }
            _ => Ok(()),
        }
    }

    /// Copies the outputs that were not written in place.
    fn deliver(&mut self) -> Result<()> {
        let operands = self.program.plan.outputs.iter().enumerate();
        for (index, operand) in operands.filter(|&(index, operand)| operand.place != Place::Output(index)) {
            let is_kept = matches!(self.outputs[index], Output::Owned(_)) && self.has_owner(operand);
            let stored = if is_kept || operand.shape.is_none() || operand.dtype == DType::String {
                let value = self.value(operand)?;
                self.outputs[index].store(value)
            } else {
                // Taken out meanwhile, since the source may be another output.
                let mut output = std::mem::take(&mut self.outputs[index]);
                let copied = self.copy_to(operand, &mut output);
                self.outputs[index] = output;
                copied
            };
            stored.within(|| format!("output {index}"))?;
        }
        Ok(())
    }

    fn copy_to(&self, operand: &Operand, output: &mut Output<'_>) -> Result<()> {
        output.allocate(operand.dtype, self.shape(operand), Some(&self.program.results))?;
        copy_all(self.bytes(operand)?, output.bytes_mut()?);
        Ok(())
    }

    #[inline]
    fn shape(&self, operand: &Operand) -> &[usize] {
        self.workspace.sizes.shape(operand)
    }

    #[inline(always)]
    fn spacing(&self, operand: &Operand) -> Spacing<'_> {
        let view = operand.view.map(|view| (&self.workspace.sizes.views[view], self.program.plan.views[view].1));
        let (offset, strides) =
            view.map_or((0, None), |((at, strides), is_dense)| (*at, (!is_dense).then_some(&strides[..])));
        Spacing { element_size: operand.dtype.size(), shape: self.shape(operand), offset, strides }
    }

    /// A dense operand.
    #[inline(always)]
    fn view(&self, operand: &Operand) -> Result<TensorView<'_>> {
        Ok(TensorView::trusted(operand.dtype, self.shape(operand), self.bytes(operand)?))
    }

    /// Those of a dense operand; none for a constant that only packed forms remain of.
    #[inline(always)]
    fn bytes(&self, operand: &Operand) -> Result<&[u8]> {
        let (buffer, sizes) = (self.buffer(operand.place)?, &self.workspace.sizes);
        let is_all = operand.view.is_none() && !matches!(operand.place, Place::Slot(_));
        Ok(if is_all { buffer } else { &buffer[sizes.byte_offset(operand)..][..sizes.byte_count(operand)] })
    }

    #[inline(always)]
    fn buffer(&self, place: Place) -> Result<&[u8]> {
        Ok(match place {
            Place::Slot(index) => self.workspace.slots[index].bytes(),
            Place::Constant(value) => match &self.program.constants[value.index()] {
                Some(tensor) => tensor.bytes(),
                None => &[],
            },
            Place::Input(index) => match &self.inputs[index] {
                Input::InOutput { output, .. } => self.outputs[*output].bytes()?,
                input => input.view()?.bytes(),
            },
            Place::Owned(index) => self.workspace.owned[index].tensor()?.view()?.bytes(),
            Place::Output(index) => self.outputs[index].bytes()?,
        })
    }

    /// An operand as the input of a region, without a copy.
    fn lend(&self, operand: &Operand) -> Result<Input<'_>> {
        if self.has_owner(operand) {
            self.value(operand).map(Input::Owned)
        } else {
            self.view(operand).map(Input::Borrowed)
        }
    }

    fn has_owner(&self, operand: &Operand) -> bool {
        match operand.place {
            _ if operand.view.is_some() => false,
            Place::Owned(_) | Place::Constant(_) => true,
            Place::Input(index) => operand.shape.is_none() || matches!(self.inputs[index], Input::Owned(_)),
            _ => false,
        }
    }

    /// An operand in owned form, which copies it unless it has an owner already.
    fn value(&self, operand: &Operand) -> Result<Value> {
        let owned = match operand.place {
            _ if operand.view.is_some() => None,
            Place::Owned(index) => Some(self.workspace.owned[index].clone()),
            Place::Constant(value) => self.program.constants[value.index()].as_deref().cloned().map(Value::from),
            Place::Input(index) if operand.shape.is_none() || matches!(self.inputs[index], Input::Owned(_)) => {
                Some(self.inputs[index].to_value()?)
            }
            _ => None,
        };
        match owned {
            Some(Value::Tensor(tensor)) if operand.shape.is_some() => Ok(tensor.reshaped(self.shape(operand))?.into()),
            Some(other) => Ok(other),
            None => Ok(self.view(operand)?.to_tensor()?.into()),
        }
    }
}
