//! Operators that move elements of any type: views, concatenation, padding and gathering.

use smallvec::SmallVec;

use crate::backend::cpu::kernel::{Binding, Kernel, Site};
use crate::error::Result;
use crate::ir::View;
use crate::ir::ops::{Concat, Gather, Pad, PadMode, Reshape, view_through, wrap_index};
use crate::kernels::copy::{self, Layout};
use crate::kernels::walk::contiguous_strides;
use crate::kernels::{gather, join};
use crate::pool;
use crate::tensor::{DType, TensorView};

pub(super) const BINDINGS: &[Binding] = &[
    Binding { accepts: |site| view_of(site).is_some(), prepare: copy_view },
    Binding { accepts: |site| site.op::<Concat>().is_some(), prepare: concat },
    Binding { accepts: |site| site.op::<Pad>().is_some(), prepare: pad },
    Binding { accepts: |site| site.op::<Gather>().is_some() && is_index(site.dtype(1)), prepare: gather },
];

fn view_of(site: &Site<'_>) -> Option<View> {
    let copies = site.node.inputs.len() == 1 && site.op::<Reshape>().is_none();
    copies.then(|| view_through(&*site.node.op, View::dense(site.dims(0))))?
}

fn copy_view(site: &Site<'_>) -> Result<Kernel> {
    let view = view_of(site).expect("the binding accepted this node");
    Ok(Kernel::new(move |call| {
        let (input, output) = (&call.inputs[0], &mut call.outputs[0]);
        let ((offset, strides), dense) = (view.resolve(call.bindings)?, contiguous_strides(output.shape()));
        let (from, to) = (Layout { offset: offset as usize, strides: &strides }, Layout { offset: 0, strides: &dense });
        copy::copy(output.shape(), input.dtype().size(), input.bytes(), from, output.bytes_mut(), to);
        Ok(())
    }))
}

fn concat(site: &Site<'_>) -> Result<Kernel> {
    let axis = site.accepted::<Concat>().axis;
    Ok(Kernel::new(move |call| {
        let parts: SmallVec<[&[u8]; 16]> = call.inputs.iter().map(TensorView::bytes).collect();
        let output = &mut call.outputs[0];
        join::concat(&parts, output.shape()[..axis].iter().product(), output.dtype().size(), output.bytes_mut());
        Ok(())
    }))
}

fn pad(site: &Site<'_>) -> Result<Kernel> {
    let Pad { mode, pads } = site.accepted::<Pad>().clone();
    Ok(Kernel::new(move |call| {
        let (input, output) = (&call.inputs[0], &mut call.outputs[0]);
        let before = pads.iter().map(|(before, _)| call.bindings.integer(before));
        let padding = join::Padding {
            shape: input.shape(),
            padded_shape: output.shape(),
            before: &before.collect::<Result<SmallVec<[_; 8]>>>()?,
            element_size: input.dtype().size(),
            source: &|position, len| mode.source(position, len),
            constant: if mode == PadMode::Constant { call.inputs[1].bytes() } else { &[] },
        };
        padding.run(input.bytes(), output.bytes_mut());
        Ok(())
    }))
}

fn gather(site: &Site<'_>) -> Result<Kernel> {
    let axis = site.accepted::<Gather>().axis;
    Ok(Kernel::new(move |call| {
        let (data, len) = (&call.inputs[0], call.inputs[0].shape()[axis]);
        let slice_bytes = data.shape()[axis + 1..].iter().product::<usize>() * data.dtype().size();
        with_positions(&call.inputs[1], len, |positions| {
            gather::gather(data.bytes(), len, slice_bytes, positions, call.outputs[0].bytes_mut());
        })
    }))
}

pub(super) fn is_index(dtype: DType) -> bool {
    matches!(dtype, DType::I64 | DType::I32)
}

/// Lends `work` the positions that `indices` name on an axis of `len`, or fails on one that lies outside it.
pub(super) fn with_positions(indices: &TensorView<'_>, len: usize, work: impl FnOnce(&[usize])) -> Result<()> {
    fn resolve<T: Copy + Into<i64>>(indices: &[T], len: usize, positions: &mut [usize]) -> Result<()> {
        let mut all_inside = true;
        for (position, &index) in positions.iter_mut().zip(indices) {
            *position = (index.into() as usize).wrapping_add(if index.into() < 0 { len } else { 0 });
            all_inside &= *position < len;
        }
        if all_inside { Ok(()) } else { indices.iter().try_for_each(|&index| wrap_index(index.into(), len).map(drop)) }
    }
    pool::with_scratch(indices.shape().iter().product(), |positions| {
        match indices.dtype() {
            DType::I64 => resolve(indices.as_slice::<i64>(), len, positions)?,
            _ => resolve(indices.as_slice::<i32>(), len, positions)?,
        }
        work(positions);
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::bind::testing::{Case, random_shape};
    use crate::ir::ops::Span;
    use crate::kernels::testing::sweep;
    use crate::tensor::Dim;

    const TYPES: [DType; 4] = [DType::F32, DType::U8, DType::F16, DType::I64];

    #[test]
    fn views_and_concatenation_match_the_reference() {
        sweep(20, |random| {
            let (mut case, dtype, mut shape) = (Case::default(), random.pick(&TYPES), random_shape(random, 1500));
            let (axis, x) = (random.size(0, shape.len() - 1), case.random(random, dtype, &shape, 99.0));
            let backwards =
                Span { axis, start: (shape[axis] - 1).into(), step: -2, len: shape[axis].div_ceil(2).into() };
            let mut outputs = vec![case.b.slice(x, vec![backwards]).unwrap(), case.b.move_axis(x, axis, 0).unwrap()];
            shape[axis] = random.size(0, 3);
            let y = case.random(random, dtype, &shape, 99.0);
            outputs.push(case.b.concat(&[x, y, x], axis).unwrap());
            case.check(&outputs, 0.0);
        });
    }

    #[test]
    fn padding_matches_the_reference() {
        sweep(30, |random| {
            let (mut case, dtype, shape) = (Case::default(), random.pick(&TYPES), random_shape(random, 100));
            let mode = random.pick(&[PadMode::Constant, PadMode::Edge, PadMode::Reflect, PadMode::Wrap]);
            let mut amount = |len: usize| Dim::from(random.pick(&[0, 0, 0, 1, 5, -(len as i64 / 2)]));
            let pads = shape.iter().map(|&len| (amount(len), amount(len))).collect();
            let inputs = [case.random(random, dtype, &shape, 99.0), case.random(random, dtype, &[], 2.0)];
            let padded = case.b.apply(Pad { mode, pads }, &inputs[..if mode == PadMode::Constant { 2 } else { 1 }]);
            case.check(&[padded.unwrap()], 0.0);
        });
    }

    #[test]
    fn gathers_and_their_errors_match_the_reference() {
        sweep(20, |random| {
            let (mut case, dtype, shape) = (Case::default(), random.pick(&TYPES), random_shape(random, 100));
            let (axis, index_type) = (random.size(0, shape.len() - 1), random.pick(&[DType::I32, DType::I64]));
            let (count, reach) = (random.size(1, 40), shape[axis] as f32 * random.pick(&[1.0, 1.0, 1.0, 2.0]));
            let (x, indices) =
                (case.random(random, dtype, &shape, 99.0), case.random(random, index_type, &[count], reach));
            let gathered = case.b.gather(x, indices, axis).unwrap();
            case.check(&[gathered], 0.0);
        });
    }
}
