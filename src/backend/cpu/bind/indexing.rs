//! Gathering and scattering.

use crate::backend::cpu::kernel::{Binding, Call, Kernel, Site};
use crate::error::Result;
use crate::ir::ops::{Binary, Gather, GatherElements, GatherND, OverlapAdd, ScatterElements, ScatterND};
use crate::kernels::places::{self, Places};
use crate::kernels::product::OutType;
use crate::kernels::scalar::{Scalar, is_scalar, with_ring, with_scalar};
use crate::kernels::walk::{Axis, Walk};
use crate::kernels::{copy, gather, overlap_add};
use crate::plan::{Access, Side};
use crate::pool;
use crate::tensor::{DType, Dim, TensorView};

pub(super) const BINDINGS: &[Binding] = &[
    Binding::new(|site| site.op::<Gather>().is_some() && has_plain_indices(site), gather_slices).with(rows_of_result),
    Binding::new(|site| gathering(site).is_some() && has_plain_indices(site), gather_places),
    Binding::new(|site| scattering(site).is_some() && has_plain_indices(site), scatter),
    Binding::new(|site| site.op::<OverlapAdd>().is_some() && is_scalar(site.dtype(0)), add_pieces),
];

#[derive(Clone, Copy)]
enum Indexing {
    Elements { axis: usize },
    Tuples { batch_axes: usize },
}

/// Merges the updates into the output.
type Merge = fn(&Places<'_>, Call<'_, '_>) -> Result<()>;

fn has_plain_indices(site: &Site<'_>) -> bool {
    matches!(site.dtype(1), DType::I64 | DType::I32)
}

pub(super) fn with_indices(indices: TensorView<'_>, work: impl FnOnce(&[i64]) -> Result<()>) -> Result<()> {
    if indices.dtype() == DType::I64 {
        return work(indices.as_slice());
    }
    let narrow = indices.as_slice::<i32>();
    pool::with_scratch(narrow.len(), |wide: &mut [i64]| {
        wide.iter_mut().zip(narrow).for_each(|(wide, &index)| *wide = index.into());
        work(wide)
    })
}

/// Rows of floats can go straight into their part of a Concat.
fn rows_of_result(site: &Site<'_>, side: Side) -> Access {
    let (dims, axis) = (site.dims(0), site.accepted::<Gather>().axis);
    let is_table = dims.len() == axis + 2 && dims[..axis].iter().all(Dim::is_one) && site.dtype(0) == DType::F32;
    if is_table && side == Side::Output { site.rows(side) } else { Access::Dense }
}

fn gather_slices(site: &Site<'_>) -> Result<Kernel> {
    let axis = site.accepted::<Gather>().axis;
    Ok(Kernel::new(move |mut call| {
        let (data, len) = (&call.inputs[0], call.inputs[0].shape()[axis]);
        let slice_bytes = data.shape()[axis + 1..].iter().product::<usize>() * data.dtype().size();
        with_indices(call.inputs[1], |indices| {
            pool::with_scratch(indices.len(), |positions| {
                places::resolve(indices, len, positions)?;
                let size = call.output_size();
                match call.strided_output().into_bytes() {
                    Ok(out) => gather::gather(data.bytes(), len, slice_bytes, positions, out),
                    Err(out) => {
                        gather::gather_rows(data.as_slice(), positions, out.into_destination(size, OutType::Real))
                    }
                }
                Ok(())
            })
        })
    }))
}

impl Indexing {
    fn with_places(self, inputs: &[TensorView<'_>], work: impl FnOnce(&Places<'_>) -> Result<()>) -> Result<()> {
        let (shape, index_shape) = (inputs[0].shape(), inputs[1].shape());
        with_indices(inputs[1], |indices| {
            work(&match self {
                Self::Elements { axis } => Places::of_elements(shape, axis, index_shape, indices),
                Self::Tuples { batch_axes } => Places::of_tuples(shape, batch_axes, index_shape, indices),
            })
        })
    }
}

fn gathering(site: &Site<'_>) -> Option<Indexing> {
    let elements = site.op().map(|&GatherElements { axis }| Indexing::Elements { axis });
    elements.or_else(|| site.op().map(|&GatherND { batch_axes }| Indexing::Tuples { batch_axes }))
}

fn gather_places(site: &Site<'_>) -> Result<Kernel> {
    let indexing = gathering(site).expect("the binding accepted this node");
    Ok(Kernel::new(move |call| {
        indexing.with_places(call.inputs, |places| places.gather(call.inputs[0].bytes(), call.outputs[0].bytes_mut()))
    }))
}

fn scattering(site: &Site<'_>) -> Option<(Indexing, Merge)> {
    macro_rules! merge {
        ($function:expr) => {
            (|places, call| places.scatter(call.inputs[2].as_slice(), call.outputs[0].as_mut_slice(), $function))
                as Merge
        };
    }
    let elements = site.op().map(|&ScatterElements { axis, combine }| (Indexing::Elements { axis }, combine));
    let tuples = || site.op().map(|&ScatterND { combine }| (Indexing::Tuples { batch_axes: 0 }, combine));
    let (indexing, combine) = elements.or_else(tuples)?;
    let merge = match (combine, site.dtype(0)) {
        (None, dtype) if dtype.size() == 1 => merge!(|_, new: u8| new),
        (None, dtype) if dtype.size() == 2 => merge!(|_, new: u16| new),
        (None, dtype) if dtype.size() == 4 => merge!(|_, new: u32| new),
        (None, DType::I64 | DType::U64 | DType::F64) => merge!(|_, new: u64| new),
        (Some(Binary::Add | Binary::Max), DType::Bool) => merge!(|old: u8, new| u8::from(old | new != 0)),
        (Some(Binary::Mul | Binary::Min), DType::Bool) => merge!(|old: u8, new| u8::from(old != 0 && new != 0)),
        (Some(Binary::Add), dtype) => with_ring!(dtype, |T| merge!(T::plus))?,
        (Some(Binary::Mul), dtype) => with_ring!(dtype, |T| merge!(T::times))?,
        (Some(Binary::Max), dtype) => with_scalar!(dtype, |T| merge!(T::greater))?,
        (Some(Binary::Min), dtype) => with_scalar!(dtype, |T| merge!(T::lesser))?,
        _ => return None,
    };
    Some((indexing, merge))
}

fn scatter(site: &Site<'_>) -> Result<Kernel> {
    let (indexing, merge) = scattering(site).expect("the binding accepted this node");
    let kernel = Kernel::new(move |call| {
        if call.in_place.is_empty() {
            copy::copy_all(call.inputs[0].bytes(), call.outputs[0].bytes_mut());
        }
        indexing.with_places(call.inputs, |places| merge(places, call))
    });
    // Updates of empty data have no place.
    Ok(kernel.checking(2))
}

fn add_pieces(site: &Site<'_>) -> Result<Kernel> {
    let steps = site.accepted::<OverlapAdd>().steps.clone();
    Ok(Kernel::new(move |call| {
        let (input, output, mut walk) = (&call.inputs[0], &mut call.outputs[0], Walk::default());
        for (&len, step) in input.shape()[1..].iter().zip(&steps) {
            walk.push(Axis { len, strides: [call.bindings.integer(step)? as isize] });
        }
        let len = output.shape()[1];
        with_ring!(input.dtype(), |T| overlap_add::overlap_add::<T>(
            walk,
            len,
            input.as_slice(),
            output.as_mut_slice()
        ));
        Ok(())
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::bind::testing::{Case, any_scalar, random_shape};
    use crate::kernels::testing::sweep;

    const TYPES: [DType; 7] = [DType::F32, DType::U8, DType::F16, DType::I64, DType::F64, DType::I16, DType::Bool];

    #[test]
    fn indexing_along_an_axis_and_its_errors_match_the_reference() {
        sweep(70, |random| {
            let (mut case, dtype, shape) = (Case::default(), random.pick(&TYPES), random_shape(random, 300));
            let (axis, index_type) = (random.size(0, shape.len() - 1), random.pick(&[DType::I32, DType::I64]));
            let mut index_shape: Vec<usize> = shape.iter().map(|&len| random.pick(&[len, len.div_ceil(2)])).collect();
            index_shape[axis] = random.size(1, 9);
            let (x, updates) =
                (case.random(random, dtype, &shape, 99.0), case.random(random, dtype, &index_shape, 99.0));
            let reach = shape[axis] as f32 * random.pick(&[1.0, 1.0, 1.0, 2.0]);
            let list = case.random(random, index_type, &[11], reach);
            let indices = case.random(random, index_type, &index_shape, shape[axis] as f32);
            let combine = random.pick(&[Binary::Add, Binary::Mul, Binary::Min, Binary::Max]);
            let combine = Some(combine).filter(|_| dtype != DType::F16 && random.flag());
            let outputs = [
                case.b.gather(x, list, axis),
                case.b.apply(GatherElements { axis }, &[x, indices]),
                case.b.apply(ScatterElements { axis, combine }, &[x, indices, updates]),
            ];
            case.check(&outputs.map(Result::unwrap), 1e-4);
        });
    }

    #[test]
    fn threads_that_share_a_scatter_keep_the_order_of_its_updates() {
        sweep(12, |random| {
            let (mut case, axis, shape) = (Case::default(), random.size(0, 2), [2, 3, 420]);
            let mut index_shape = [2, random.size(1, 3), random.size(390, 420)];
            index_shape[axis] += 4;
            let [x, updates] = [shape, index_shape].map(|shape| case.random(random, DType::I32, &shape, 1e6));
            let indices = case.random(random, DType::I64, &index_shape, shape[axis] as f32);
            let y = case.b.apply(ScatterElements { axis, combine: None }, &[x, indices, updates]).unwrap();
            case.check(&[y], 0.0);
        });
    }

    #[test]
    fn a_scatter_into_nothing_fails_unless_it_has_no_updates() {
        sweep(12, |random| {
            let (mut case, count, by_tuples) = (Case::default(), random.size(0, 1), random.flag());
            let x = case.random(random, DType::F32, &[0, 3], 1.0);
            let indices = case.random(random, DType::I64, &[count, if by_tuples { 1 } else { 3 }], 0.5);
            let inputs = [x, indices, case.random(random, DType::F32, &[count, 3], 1.0)];
            let y = match by_tuples {
                true => case.b.apply(ScatterND { combine: None }, &inputs),
                false => case.b.apply(ScatterElements { axis: 0, combine: None }, &inputs),
            };
            case.check(&[y.unwrap()], 0.0);
        });
    }

    #[test]
    fn overlapping_pieces_add_up_like_their_decomposition() {
        sweep(40, |random| {
            let (mut case, dtype) = (Case::default(), any_scalar(random));
            let axes = Vec::from_iter((0..random.size(1, 3)).map(|_| (random.pick(&[1, 2, 3, 21]), random.size(0, 4))));
            let len = axes.iter().map(|(size, step)| (size - 1) * step).sum::<usize>() + random.size(1, 3);
            let shape = Vec::from_iter([random.size(1, 3)].into_iter().chain(axes.iter().map(|axis| axis.0)));
            let op = OverlapAdd { len: len.into(), steps: axes.iter().map(|axis| axis.1.into()).collect() };
            let x = case.random(random, dtype, &shape, if dtype.is_float() { 1.0 } else { 99.0 });
            let sums = case.b.apply(op, &[x]).unwrap();
            case.check(&[sums], 1e-4);
        });
    }

    #[test]
    fn rows_are_gathered_into_their_part_of_a_join() {
        sweep(8, |random| {
            let (mut case, shape) = (Case::default(), [1, 9, random.size(1, 40)]);
            let table = case.random(random, DType::F32, &shape, 9.0);
            let lists = [0; 2].map(|_| case.random(random, DType::I64, &[3, 11], 9.0));
            let parts = lists.map(|list| case.b.gather(table, list, 1).unwrap());
            let joined = case.b.concat(&parts, random.size(1, 3)).unwrap();
            case.check(&[joined], 0.0);
        });
    }

    #[test]
    fn indexing_by_tuples_and_its_errors_match_the_reference() {
        sweep(20, |random| {
            let (mut case, dtype, shape) = (Case::default(), random.pick(&TYPES), random_shape(random, 30));
            let batch_axes = random.size(0, 1).min(shape.len() - 1);
            let (length, count) = (random.size(1, shape.len() - batch_axes), random.size(1, 9));
            let reach = *shape[batch_axes..][..length].iter().min().unwrap() as f32 * random.pick(&[1.0, 1.0, 2.0]);
            let x = case.random(random, dtype, &shape, 99.0);
            let indices = case.random(random, DType::I64, &[&shape[..batch_axes], &[count, length]].concat(), reach);
            let mut outputs = vec![case.b.apply(GatherND { batch_axes }, &[x, indices]).unwrap()];
            if batch_axes == 0 {
                let updates = case.random(random, dtype, &[&[count], &shape[length..]].concat(), 99.0);
                outputs.push(case.b.apply(ScatterND { combine: None }, &[x, indices, updates]).unwrap());
            }
            case.check(&outputs, 0.0);
        });
    }
}
