//! The places of a max pool's results.

use super::window::axes_of;
use crate::backend::cpu::kernel::{Binding, Kernel, Site};
use crate::error::Result;
use crate::ir::ops::ArgMaxPool;
use crate::kernels::scalar::Scalar;
use crate::{machine, pool, simd};

pub(super) const BINDINGS: &[Binding] = &[of::<f32>(), of::<f64>(), of::<i8>(), of::<u8>()];

const fn of<T: Scalar>() -> Binding {
    Binding::new(
        |site| site.op::<ArgMaxPool>().is_some_and(|op| op.pool.window.rank() <= 3) && site.dtype(0) == T::DTYPE,
        prepare::<T>,
    )
}

fn prepare<T: Scalar>(site: &Site<'_>) -> Result<Kernel> {
    let op = site.accepted::<ArgMaxPool>().clone();
    Ok(Kernel::new(move |call| {
        let (x, shape, level) = (call.inputs[0].as_slice::<T>(), call.inputs[0].shape(), simd::level());
        let axes = axes_of(&op.pool.window, shape, call.outputs[0].shape(), call.bindings)?;
        let ([planes, lines, pixels], channels) = (axes.map(|along| along.input), shape[shape.len() - 1]);
        let (volume, width) = (planes * lines * pixels, axes[2].output);
        let steps = if op.column_major { [1, planes, planes * lines] } else { [lines * pixels, pixels, 1] };
        let grain = machine::grain(width as f32 * channels as f32 * op.pool.window.taps() as f32 / 2.0);
        pool::for_each_rows(call.outputs[0].as_mut_slice::<i64>(), width * channels, grain, |own, out| {
            let mut best = vec![T::default(); channels];
            simd::dispatch!(level, |_isa| for (line, out) in own.zip(out.chunks_exact_mut(width * channels)) {
                let (plane, line) = (line / axes[1].output, line % axes[1].output);
                let (image, plane) = (plane / axes[0].output, plane % axes[0].output);
                out.fill(-1);
                for (pixel, places) in out.chunks_exact_mut(channels).enumerate() {
                    for z in axes[0].positions(plane) {
                        for y in axes[1].positions(line) {
                            for at in axes[2].positions(pixel) {
                                let values = &x[(((image * planes + z) * lines + y) * pixels + at) * channels..];
                                let first = image * channels * volume + z * steps[0] + y * steps[1] + at * steps[2];
                                keep_greater(values, first, volume, &mut best, places);
                            }
                        }
                    }
                }
            });
        });
        Ok(())
    }))
}

/// The places of `values` are `step` apart from `first` on. It takes no branch, which the data would decide.
#[inline(always)]
fn keep_greater<T: Scalar>(values: &[T], first: usize, step: usize, best: &mut [T], places: &mut [i64]) {
    for (channel, ((best, place), &value)) in best.iter_mut().zip(places).zip(values).enumerate() {
        let wins = (*place < 0) | (!best.is_nan() & ((value > *best) | value.is_nan()));
        *best = std::hint::select_unpredictable(wins, value, *best);
        *place = std::hint::select_unpredictable(wins, (first + channel * step) as i64, *place);
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::Case;
    use super::*;
    use crate::ir::ops::{Pool, PoolKind, Window};
    use crate::kernels::testing::sweep;
    use crate::tensor::DType;

    #[test]
    fn places_match_the_reference() {
        sweep(20, |random| {
            let mut case = Case::default();
            let shape = [2, random.size(3, 9), random.size(3, 9), random.size(1, 20)];
            // Whole numbers make ties.
            let x = case.random(random, DType::I8, &shape, 3.0);
            let x = case.b.cast(x, DType::F32).unwrap();
            let pads = vec![(random.size(0, 3).into(), random.size(0, 1).into()); 2];
            let window = Window { pads, strides: vec![1, 2], ..Window::plain(&[random.size(1, 3), 2]) };
            let pool = Pool { kind: PoolKind::Max, window, ceil_mode: random.flag() };
            let y = case.b.apply(ArgMaxPool { pool, column_major: random.flag() }, &[x]).unwrap();
            case.check(&[y], 0.0);
        });
    }
}
