//! Fused attention.

use crate::backend::cpu::kernel::{Binding, Call, Kernel, Site};
use crate::error::Result;
use crate::ir::ops::Attention;
use crate::kernels::attention::{self, Heads, Mask};
use crate::kernels::copy::{self, Layout};
use crate::kernels::walk::{broadcast_strides, contiguous_strides};
use crate::pool;

pub(super) const BINDINGS: &[Binding] = &[Binding { accepts, prepare }];

fn accepts(site: &Site<'_>) -> bool {
    site.is_f32::<Attention>()
        && site.accepted::<Attention>().views.iter().all(|view| {
            let runs_forward = view.strides.iter().all(|stride| stride.bounds().1 >= 0);
            runs_forward && (view.strides[3].is_one() || view.dims[3].is_one())
        })
}

fn prepare(site: &Site<'_>) -> Result<Kernel> {
    let op = site.accepted::<Attention>().clone();
    Ok(Kernel::new(move |call| {
        let keys = call.bindings.size(&op.views[1].dims[2])?;
        let Some(&mask) = call.inputs.get(3) else { return attend(&op, call, None) };
        if mask.shape()[3] == keys {
            return attend(&op, call, Some((mask.shape(), mask.as_slice())));
        }
        // The kernel wants a value for every key.
        let shape = [mask.shape()[0], mask.shape()[1], mask.shape()[2], keys];
        pool::with_scratch(shape.iter().product(), |repeated: &mut [f32]| {
            let (from, to) = (broadcast_strides(mask.shape(), 4), contiguous_strides(&shape));
            let (from, to) = (Layout { offset: 0, strides: &from }, Layout { offset: 0, strides: &to });
            copy::copy(&shape, size_of::<f32>(), mask.bytes(), from, bytemuck::cast_slice_mut(repeated), to);
            attend(&op, call, Some((&shape, repeated)))
        })
    }))
}

fn attend(op: &Attention, call: Call<'_, '_>, mask: Option<(&[usize], &[f32])>) -> Result<()> {
    let leading = |strides: &[isize]| [0, 1, 2].map(|axis| strides[axis] as usize);
    let operand = |index: usize| -> Result<Heads<'_>> {
        let (offset, strides) = op.views[index].resolve(call.bindings)?;
        let values = call.inputs[index].as_slice().get(offset as usize..).unwrap_or_default();
        Ok(Heads { values, strides: leading(&strides) })
    };
    let size = |axis: usize| call.bindings.size(&op.views[1].dims[axis]);
    let &[batch, queries, heads, value_depth] = call.outputs[0].shape() else { unreachable!("the result has rank 4") };
    let keys = size(2)?;
    let job = attention::Attention {
        batch,
        heads,
        group: heads / size(1)?,
        queries,
        keys,
        depth: size(3)?,
        value_depth,
        scale: op.scale,
        causal: op
            .causal_offset
            .as_ref()
            .map(|offset| call.bindings.integer(offset))
            .transpose()?
            .map(|past| past as isize),
        unattended: if op.zero_masked_rows || keys == 0 { 0.0 } else { f32::NAN },
        query: operand(0)?,
        key: operand(1)?,
        value: operand(2)?,
        mask: mask.map(|(shape, values)| Mask { values, strides: leading(&broadcast_strides(shape, 4)) }),
    };
    job.run(call.outputs[0].as_mut_slice(), [queries * heads * value_depth, value_depth, heads * value_depth]);
    Ok(())
}
