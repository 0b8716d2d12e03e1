//! Resizing.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::backend::cpu::kernel::{Binding, Kernel, Site};
use crate::error::Result;
use crate::ir::ops::{Alignment, Filter, Resize, ResizedAxis};
use crate::kernels::resample::Taps;
use crate::pool;
use crate::tensor::{DType, Shape};

pub(super) const BINDINGS: &[Binding] = &[Binding { accepts, prepare }];

/// The axes with their tables, in the order in which they are resampled.
type Passes = Vec<(usize, Taps)>;

fn accepts(site: &Site<'_>) -> bool {
    site.op::<Resize>().is_some_and(|op| {
        let can_blend = site.dtype(0) == DType::F32 || matches!(op.filter, Filter::Nearest(_));
        can_blend && !op.axes.is_empty() && !matches!(op.alignment, Alignment::Crop { .. })
    })
}

fn prepare(site: &Site<'_>) -> Result<Kernel> {
    let (op, last_used) = (site.accepted::<Resize>().clone(), Mutex::new(None::<Arc<Passes>>));
    Ok(Kernel::new(move |call| {
        let (input, output) = (&call.inputs[0], &mut call.outputs[0]);
        let (from, to) = (input.shape(), output.shape());
        let fits = |(axis, taps): &(usize, Taps)| (taps.input_len, taps.output_len()) == (from[*axis], to[*axis]);
        let known = last_used.lock().clone().filter(|passes| passes.iter().all(fits));
        let passes = known.unwrap_or_else(|| {
            let passes = Arc::new(plan(&op, from, to));
            last_used.lock().insert(passes).clone()
        });
        resample(&passes, from.into(), input.dtype().size(), input.bytes(), output.bytes_mut());
        Ok(())
    }))
}

/// Axes shrink before any grows, and the inner ones, whose slices are short, are resampled on the smaller tensors.
fn plan(op: &Resize, from: &[usize], to: &[usize]) -> Passes {
    let pass = |resized: &ResizedAxis| {
        let (size, len) = (from[resized.axis], to[resized.axis]);
        (resized.axis, Taps::new(size, (0..len).map(|at| op.taps(resized, size, len, at))))
    };
    let mut passes: Passes = op.axes.iter().map(pass).collect();
    passes.sort_by_key(|&(axis, _)| if to[axis] < from[axis] { axis } else { 2 * from.len() - axis });
    passes
}

fn resample(passes: &[(usize, Taps)], mut shape: Shape, element_size: usize, input: &[u8], out: &mut [u8]) {
    let [(axis, taps), later @ ..] = passes else { return };
    let slice_bytes = shape[axis + 1..].iter().product::<usize>() * element_size;
    if later.is_empty() {
        return taps.apply(slice_bytes, input, out);
    }
    shape[*axis] = taps.output_len();
    pool::with_scratch(shape.iter().product::<usize>() * element_size, |between| {
        taps.apply(slice_bytes, input, between);
        resample(later, shape, element_size, between, out);
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::bind::testing::{Case, random_shape};
    use crate::ir::ops::Rounding;
    use crate::kernels::testing::sweep;

    #[test]
    fn any_axes_and_filter_match_the_reference() {
        sweep(20, |random| {
            let (mut case, shape) = (Case::default(), random_shape(random, 120));
            let (filter, dtype) = random.pick(&[
                (Filter::Nearest(Rounding::Down), DType::I64),
                (Filter::Linear, DType::F32),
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
