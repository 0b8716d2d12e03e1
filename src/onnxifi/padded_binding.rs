//! A binding as the Caffe2 host makes them: inputs at their true sizes, outputs at their largest.
//!
//! A result lies in its buffer as if it had the buffer's shape. Where only trailing rows of floats are missing they
//! are left as they are, since clearing them would cost time in proportion to the largest batch. All other padding is
//! zeroed, because the host's own operators might take it for indices.

use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::binding::{Bound, overlaps, written_memory};
use super::{Descriptor, Descriptors, HostTensor, Outcome};
use crate::backend::OperatorTime;
use crate::error::{Context, Result};
use crate::ir::Port;
use crate::loader::SCALING_PORTS;
use crate::runtime::{Network, Sizes};
use crate::tensor::{DType, Input, Output, Shape, Tensor, TensorView, TensorViewMut, strides};
use crate::{check, error};

pub(super) struct PaddedBinding {
    sizes: Sizes,
    sources: Vec<Source>,
    /// Locked for a run, since kernels may keep partial results in an output.
    targets: Mutex<Vec<Target>>,
}

enum Source {
    Borrowed(HostTensor),
    /// Each run makes a copy of this type, because the buffer has another or an output shares its memory.
    Copied(HostTensor, DType),
    Fixed(Tensor),
}

enum Target {
    /// The result, of this type and shape, is the start of the buffer.
    Leading(HostTensor, DType, Shape),
    /// The run allocates the result, which is then spread over the buffer.
    Spread(HostTensor),
    /// A scale that the host has not asked for.
    Nowhere,
}

impl PaddedBinding {
    /// Takes descriptors that are in the order of the network's ports.
    pub fn bind(network: &Network, Descriptors { inputs, outputs }: Descriptors<'_>) -> Outcome<Arc<dyn Bound>> {
        inputs.iter().chain(&outputs).try_for_each(Descriptor::check_usable)?;
        let (signature, written) = (network.signature(), written_memory(&outputs)?);

        let (mut sources, mut scalings) = (Vec::with_capacity(signature.inputs.len()), Vec::new());
        for (descriptor, port) in inputs.into_iter().zip(&signature.inputs) {
            if let Some(declared) = port.quantization {
                let pair = descriptor.quantization()?.first().copied().unwrap_or(declared);
                scalings.push(Source::Fixed(Tensor::from_slice(&[], &[pair.scale])?));
                scalings.push(Source::Fixed(Tensor::from_slice(&[], &[pair.zero_point])?));
            }
            // The host only guesses the width of indices.
            sources.push(match (descriptor.tensor.dtype(), port.ty.dtype()) {
                (DType::I32, to @ DType::I64) | (DType::I64, to @ DType::I32) => Source::Copied(descriptor.tensor, to),
                (dtype, _) if overlaps(&written, descriptor.tensor.addresses()) => {
                    Source::Copied(descriptor.tensor, dtype)
                }
                _ => Source::Borrowed(descriptor.tensor),
            });
        }
        sources.append(&mut scalings);
        let sizes = network.check_inputs(sources.iter().map(Source::layout))?;

        let mut shapes = network.output_shapes(&sizes).into_iter().flatten();
        let (mut targets, mut scalings) = (Vec::with_capacity(signature.outputs.len()), Vec::new());
        for (descriptor, port) in outputs.into_iter().zip(&signature.outputs) {
            if port.quantization.is_some() {
                match descriptor.scaling_buffers()? {
                    Some(buffers) => scalings.extend(buffers.map(Target::Spread)),
                    None => scalings.extend(SCALING_PORTS.map(|_| Target::Nowhere)),
                }
            }
            targets.push(
                Target::new(descriptor.tensor, port, shapes.next()).within(|| format!("output {:?}", port.name))?,
            );
        }
        targets.append(&mut scalings);
        Ok(Arc::new(Self { sizes, sources, targets: Mutex::new(targets) }))
    }
}

impl Bound for PaddedBinding {
    /// Requests differ in their sizes, and scales may change behind the same descriptors.
    fn is_idle_on(&self, _: &Descriptors<'_>) -> bool {
        false
    }

    fn is_short(&self) -> bool {
        self.sizes.is_short()
    }

    fn run(&self, network: &Network, trace: Option<&mut Vec<OperatorTime>>) -> Result<()> {
        let (mut targets, signature) = (self.targets.lock(), network.signature());
        let mut inputs = Vec::with_capacity(self.sources.len());
        for (source, port) in self.sources.iter().zip(&signature.inputs) {
            inputs.push(source.input().within(|| format!("input {:?}", port.name))?);
        }
        let mut outputs: SmallVec<[_; 4]> = targets.iter_mut().map(Target::output).collect();
        network.compute(&self.sizes, &inputs, &mut outputs, trace)?;
        let results: SmallVec<[_; 4]> = outputs.into_iter().map(Output::into_value).collect();
        for ((target, result), port) in targets.iter_mut().zip(results).zip(&signature.outputs) {
            if let (Target::Spread(buffer), Some(result)) = (target, result) {
                spread(result.tensor()?.view()?, buffer.view_mut()).within(|| format!("output {:?}", port.name))?;
            }
        }
        Ok(())
    }
}

impl Source {
    fn layout(&self) -> (DType, &[usize]) {
        match self {
            Self::Borrowed(tensor) => (tensor.dtype(), tensor.shape()),
            Self::Copied(tensor, dtype) => (*dtype, tensor.shape()),
            Self::Fixed(tensor) => (tensor.dtype(), tensor.shape()),
        }
    }

    fn input(&self) -> Result<Input<'_>> {
        match self {
            Self::Borrowed(tensor) => Ok(Input::Borrowed(tensor.view())),
            Self::Copied(tensor, dtype) => Ok(Input::Owned(convert(tensor.view(), *dtype)?.into())),
            Self::Fixed(tensor) => Ok(Input::Borrowed(tensor.view()?)),
        }
    }
}

/// A copy, between int32 and int64 or in the same type.
fn convert(from: TensorView<'_>, to: DType) -> Result<Tensor> {
    Tensor::build(to, from.shape(), |mut copy| {
        match (from.dtype(), to) {
            (DType::I32, DType::I64) => {
                let pairs = copy.as_mut_slice::<i64>().iter_mut().zip(from.as_slice::<i32>());
                pairs.for_each(|(wide, &narrow)| *wide = narrow.into());
            }
            (DType::I64, DType::I32) => {
                for (narrow, &wide) in copy.as_mut_slice::<i32>().iter_mut().zip(from.as_slice::<i64>()) {
                    *narrow = wide.try_into().map_err(|_| error!(InvalidData, "expected int32, found {wide}"))?;
                }
            }
            _ => copy.bytes_mut().copy_from_slice(from.bytes()),
        }
        Ok(())
    })
}

impl Target {
    /// `shape` is the result's, unless it takes a run to know it.
    fn new(buffer: HostTensor, port: &Port, shape: Option<Shape>) -> Result<Self> {
        let (dtype, found) = (port.ty.dtype(), buffer.dtype());
        // Quantized results are signed bytes, whichever way the descriptor names them.
        let fits = found == dtype || (port.quantization.is_some() && found == DType::I8);
        check!(fits, MismatchingDataType, "the result is {dtype}, its buffer is {found}")?;
        let Some(shape) = shape else { return Ok(Self::Spread(buffer)) };
        check_fits(&shape, buffer.shape())?;
        Ok(if shape.get(1..) == buffer.shape().get(1..) {
            Self::Leading(buffer, dtype, shape)
        } else {
            Self::Spread(buffer)
        })
    }

    fn output(&mut self) -> Output<'_> {
        let Self::Leading(buffer, dtype, shape) = self else { return Output::Owned(None) };
        let (rows, padding) = buffer.bytes_mut().split_at_mut(shape.iter().product::<usize>() * dtype.size());
        if !dtype.is_float() {
            padding.fill(0);
        }
        Output::Borrowed(TensorViewMut::trusted(*dtype, shape, rows))
    }
}

fn check_fits(shape: &[usize], room: &[usize]) -> Result<()> {
    let fits = shape.len() == room.len() && shape.iter().zip(room).all(|(size, room)| size <= room);
    check!(fits, MismatchingShape, "the result has shape {shape:?}, its buffer only {room:?}")
}

/// Writes each element of `result` to the same position in `buffer`, and zeros elsewhere.
fn spread(result: TensorView<'_>, mut buffer: TensorViewMut<'_>) -> Result<()> {
    let (shape, room, size) = (result.shape(), buffer.shape(), result.dtype().size());
    check!(size == buffer.dtype().size(), MismatchingDataType, "the result is {}", result.dtype())?;
    check_fits(shape, room)?;
    // The axes from the last one that differs on make runs that are contiguous in both.
    let outer = (0..shape.len()).rfind(|&axis| shape[axis] != room[axis]).unwrap_or(0);
    let (run, steps, bytes) = (shape[outer..].iter().product::<usize>() * size, strides(room), buffer.bytes_mut());
    let mut written = 0;
    for (index, elements) in result.bytes().chunks(run.max(1)).enumerate() {
        let position = crate::ir::unravel(index, &shape[..outer]);
        let start = position.iter().zip(&steps).map(|(at, step)| at * step).sum::<usize>() * size;
        bytes[written..start].fill(0);
        written = start + run;
        bytes[start..written].copy_from_slice(elements);
    }
    bytes[written..].fill(0);
    Ok(())
}
