//! Resizing, and sampling on a grid.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::backend::cpu::kernel::{Binding, Kernel, Site};
use crate::error::Result;
use crate::ir::ops::{Alignment, Filter, GridSample, GridUnits, Resize, Surround};
use crate::kernels::copy::copy_all;
use crate::kernels::resample::{self, Blended, GridAxis, Neighbours, Taps};
use crate::kernels::scalar::{Scalar, is_scalar, with_scalar};
use crate::tensor::{DType, Shape};
use crate::{machine, pool, simd};

pub(super) const BINDINGS: &[Binding] =
    &[Binding::new(is_plain_resize, resize), Binding::new(is_plain_grid, grid_sample)];

/// The axes with their tables, in the order in which they are resampled.
type Passes = Vec<(usize, Taps)>;

fn is_plain_resize(site: &Site<'_>) -> bool {
    site.op::<Resize>().is_some_and(|op| {
        let can_blend = is_scalar(site.dtype(0)) || matches!(op.filter, Filter::Nearest(_));
        can_blend && !matches!(op.alignment, Alignment::Crop { .. })
    })
}

fn resize(site: &Site<'_>) -> Result<Kernel> {
    let (op, last_used) = (site.accepted::<Resize>().clone(), Mutex::new(None));
    Ok(Kernel::new(move |call| {
        let (input, output) = (&call.inputs[0], &mut call.outputs[0]);
        let (from, to, settings) =
            (input.shape(), output.shape(), call.inputs.get(1).map_or(&[][..], |own| own.as_slice()));
        let key = (Shape::from(from), Shape::from(to), SmallVec::<[f32; 12]>::from(settings));
        let known = last_used.lock().clone().filter(|(last, _)| *last == key);
        let passes: Arc<Passes> =
            known.map_or_else(|| plan(&op, settings, from, to).map(Arc::new), |last| Ok(last.1))?;
        *last_used.lock() = Some((key, passes.clone()));
        if input.dtype() == DType::F32 || matches!(op.filter, Filter::Nearest(_)) {
            resample(&passes, from.into(), input.dtype().size(), Taps::apply, input.bytes(), output.bytes_mut());
        } else {
            with_scalar!(input.dtype(), |T| resample_as_doubles::<T>(
                &passes,
                from,
                input.as_slice(),
                output.as_mut_slice()
            ));
        }
        Ok(())
    }))
}

/// Axes shrink before any grows, and the inner ones, whose slices are short, are resampled on the smaller tensors.
fn plan(op: &Resize, settings: &[f32], from: &[usize], to: &[usize]) -> Result<Passes> {
    let mut passes = Passes::new();
    for resized in op.axes_in_run(settings)?.iter().filter(|own| !own.is_idle(from[own.axis], to[own.axis])) {
        let (size, len) = (from[resized.axis], to[resized.axis]);
        op.check_room_for_taps(resized, size, len)?;
        passes.push((resized.axis, Taps::new(size, (0..len).map(|at| op.taps(resized, size, len, at)))));
    }
    passes.sort_by_key(|&(axis, _)| if to[axis] < from[axis] { axis } else { 2 * from.len() - axis });
    Ok(passes)
}

/// `apply` makes one pass over slices of so many `T`, of which an element takes `width`.
fn resample<T: Scalar>(
    passes: &[(usize, Taps)],
    mut shape: Shape,
    width: usize,
    apply: fn(&Taps, usize, &[T], &mut [T]),
    input: &[T],
    out: &mut [T],
) {
    let [(axis, taps), later @ ..] = passes else { return copy_all(cast_slice(input), cast_slice_mut(out)) };
    let slice_len = shape[axis + 1..].iter().product::<usize>() * width;
    if later.is_empty() {
        return apply(taps, slice_len, input, out);
    }
    shape[*axis] = taps.output_len();
    pool::with_scratch(shape.iter().product::<usize>() * width, |between| {
        apply(taps, slice_len, input, between);
        resample(later, shape, width, apply, between, out);
    });
}

fn resample_as_doubles<T: Scalar>(passes: &Passes, shape: &[usize], input: &[T], out: &mut [T]) {
    fn convert<A: Scalar, B: Scalar>(from: &[A], to: &mut [B]) {
        let level = simd::level();
        pool::for_each_rows(to, 1, machine::grain(1.0), |range, to| {
            simd::dispatch!(level, |_isa| for (to, from) in to.iter_mut().zip(&from[range]) {
                *to = B::nearest(from.to_f64());
            });
        });
    }
    pool::with_scratch(input.len() + out.len(), |scratch: &mut [f64]| {
        let (wide, result) = scratch.split_at_mut(input.len());
        convert(input, wide);
        resample(passes, shape.into(), 1, Taps::apply_to_doubles, wide, result);
        convert(result, out);
    });
}

fn is_plain_grid(site: &Site<'_>) -> bool {
    site.op::<GridSample>().is_some() && site.dtype(0) == site.dtype(1) && is_scalar(site.dtype(0))
}

fn grid_sample(site: &Site<'_>) -> Result<Kernel> {
    let op = *site.accepted::<GridSample>();
    Ok(Kernel::new(move |call| {
        let (x, grid, out) = (&call.inputs[0], &call.inputs[1], &mut call.outputs[0]);
        match x.dtype() {
            DType::F64 => sample_grid::<f64>(op, x.shape(), x.as_slice(), grid.as_slice(), out.as_mut_slice()),
            _ => sample_grid::<f32>(op, x.shape(), x.as_slice(), grid.as_slice(), out.as_mut_slice()),
        }
        Ok(())
    }))
}

fn sample_grid<T: Blended>(op: GridSample, shape: &[usize], x: &[T], grid: &[T], out: &mut [T]) {
    let &[batch, ref sizes @ .., channels] = shape else { unreachable!("the type rule asks for an image") };
    let (points_per_image, level) = (out.len() / channels / batch, simd::level());
    if let (&[height, width], Filter::Linear, Surround::Zeros | Surround::Border) = (sizes, op.filter, op.surround) {
        let axes = [width, height].map(|len| {
            let (slope, middle) = match op.units {
                GridUnits::Edges => (len as f64 / 2.0, (len - 1) as f64 / 2.0),
                GridUnits::Centres => ((len - 1) as f64 / 2.0, (len - 1) as f64 / 2.0),
                GridUnits::Pixels => (1.0, 0.0),
            };
            GridAxis { len, slope, middle, clamps: op.surround == Surround::Border }
        });
        return resample::bilinear(axes, x, grid, points_per_image, out);
    }
    resample::sample(channels, out, |point, neighbours, out| {
        find_neighbours(op, sizes, point / points_per_image, &grid[point * sizes.len()..], neighbours);
        neighbours.add_up(level, x, out);
    });
}

/// For the point whose coordinates come first in `grid`.
fn find_neighbours<T: Scalar>(op: GridSample, sizes: &[usize], image: usize, grid: &[T], found: &mut Neighbours<T>) {
    let Neighbours { positions, weights } = found;
    positions.clear();
    weights.clear();
    positions.push(image);
    weights.push(T::ONE);
    for (&size, &coordinate) in sizes.iter().zip(grid[..sizes.len()].iter().rev()) {
        let taps: SmallVec<[(usize, f64); 4]> = op.taps(coordinate.to_f64(), size).collect();
        let known = positions.len();
        positions.resize(known * taps.len(), 0);
        weights.resize(known * taps.len(), T::default());
        // The first run is the source of all, so it is overwritten last.
        for (run, &(at, share)) in taps.iter().enumerate().rev() {
            for index in 0..known {
                positions[run * known + index] = positions[index] * size + at;
                weights[run * known + index] = weights[index].times(T::nearest(share));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::bind::testing::{Case, random_shape};
    use crate::ir::ops::{ResizedAxis, Rounding};
    use crate::kernels::testing::sweep;
    use crate::tensor::Tensor;

    #[test]
    fn grids_match_the_reference() {
        sweep(36, |random| {
            let (mut case, rank) = (Case::default(), random.pick(&[1, 2, 2, 3]));
            let sizes: Vec<usize> = (0..rank).map(|_| random.size(1, 4)).collect();
            let shape = [&[2], &sizes[..], &[random.size(1, 18)]].concat();
            let (dtype, tolerance) = random.pick(&[(DType::F32, 1e-5), (DType::F32, 1e-5), (DType::F64, 1e-13)]);
            let inputs = [case.random(random, dtype, &shape, 2.0), case.random(random, dtype, &[2, 3, rank], 1.6)];
            let op = GridSample {
                filter: random.pick(&[Filter::Nearest(Rounding::Down), Filter::Linear, Filter::Cubic { a: -0.75 }]),
                units: random.pick(&[GridUnits::Edges, GridUnits::Centres]),
                surround: random.pick(&[Surround::Zeros, Surround::Border, Surround::Reflection]),
            };
            let result = case.b.apply(op, &inputs).unwrap();
            case.check(&[result], tolerance);
        });
    }

    #[test]
    fn an_infinite_pixel_reaches_only_the_points_that_read_it() {
        sweep(8, |random| {
            let (mut case, dtype) = (Case::default(), random.pick(&[DType::F32, DType::F64]));
            let image = Tensor::from_floats(dtype, &[1, 2, 2, 1], &[1.0, f64::INFINITY, 3.0, 4.0]).unwrap();
            let inputs = [case.feed(image), case.random(random, dtype, &[1, 60, 2], 9.0)];
            let surround = random.pick(&[Surround::Zeros, Surround::Border]);
            let op = GridSample { filter: Filter::Linear, units: GridUnits::Centres, surround };
            let result = case.b.apply(op, &inputs).unwrap();
            case.check(&[result], 1e-6);
        });
    }

    #[test]
    fn doubled_integers_round_and_saturate_like_the_reference() {
        sweep(12, |random| {
            let (mut case, dtype) = (Case::default(), random.pick(&[DType::U8, DType::I8, DType::I32]));
            let doubled = |axis| ResizedAxis { axis, len: 14.into(), scale: None, window: (0.0, 1.0) };
            let (axes, filter) =
                (vec![doubled(1), doubled(2)], random.pick(&[Filter::Linear, Filter::Cubic { a: -0.75 }]));
            let op = Resize { axes, filter, alignment: Alignment::HalfPixel, antialias: false, exclude_outside: false };
            let shape = [2, 7, 7, random.pick(&[1, 3])];
            let x = case.random(random, dtype, &shape, 2e9);
            let result = case.b.apply(op, &[x]).unwrap();
            case.check(&[result], 0.0);
        });
    }

    #[test]
    fn any_axes_and_filter_match_the_reference() {
        sweep(32, |random| {
            let (mut case, shape) = (Case::default(), random_shape(random, 120));
            let (filter, dtype) = random.pick(&[
                (Filter::Nearest(Rounding::Down), DType::I64),
                (Filter::Linear, DType::F32),
                (Filter::Linear, DType::F64),
                (Filter::Cubic { a: -0.75 }, DType::F32),
            ]);
            let first = random.size(0, shape.len() - 1);
            let resized = |axis| ResizedAxis { axis, len: random.size(1, 9).into(), scale: None, window: (0.0, 1.0) };
            let resize = Resize {
                axes: (first..shape.len()).take(2).map(resized).collect(),
                filter,
                alignment: random.pick(&[Alignment::HalfPixel, Alignment::AlignCorners, Alignment::Asymmetric]),
                antialias: random.flag(),
                exclude_outside: random.flag(),
            };
            let x = case.random(random, dtype, &shape, 9.0);
            let result = case.b.apply(resize, &[x]).unwrap();
            case.check(&[result], 1e-5);
        });
    }
}
