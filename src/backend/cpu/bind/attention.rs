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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::bind::testing::Case;
    use crate::ir::View;
    use crate::kernels::testing::sweep;
    use crate::tensor::{DType, Dim};

    #[test]
    fn views_of_one_projection_match_the_decomposition() {
        sweep(10, |random| {
            let (mut case, len, width) = (Case::default(), random.pick(&[1, 3, 9]), random.size(2, 5));
            // Four heads of queries, and two each of keys and values.
            let mut inputs = vec![case.random(random, DType::F32, &[2, len, 8, width], 2.0); 3];
            let heads = View::dense(case.b.dims(inputs[0])).transposed(&[0, 2, 1, 3]);
            let part = |(first, count): (usize, usize)| heads.clone().sliced(1, &first.into(), 1, &count.into());
            let mask_shape = [2, 4, len, len].map(|len| random.pick(&[1, len]));
            inputs.extend(random.flag().then(|| case.random(random, DType::F32, &mask_shape, 3.0)));
            let attention = Attention {
                views: [(0, 4), (4, 2), (6, 2)].map(part),
                scale: 0.4,
                causal_offset: random.pick(&[None, Some(0i64), Some(2), Some(-2)]).map(Dim::from),
                zero_masked_rows: random.flag(),
            };
            let mixed = case.b.apply(attention, &inputs).unwrap();
            case.check(&[mixed], 1e-5);
        });
    }
}
