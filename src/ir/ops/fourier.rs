//! The discrete Fourier transform.

use std::f64::consts::TAU;

use rustfft::num_complex::Complex64;
use rustfft::{FftDirection, FftPlannerScalar};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::ir::{Evaluation, Inference, Operator, Relation};
use crate::limits::memory;
use crate::tensor::{DType, Dim, Element, Tensor, Type, Value};
use crate::{check, pool};

/// The planner's tables are allocated infallibly, and are several times the size of a line.
const MAX_LENGTH: usize = 1 << 25;
const POINTS_PER_TASK: usize = 1 << 11;

/// Transforms each line of a float32 or float64 tensor `[..., length, parts]`, whose last axis holds a real and perhaps
/// an imaginary part, into `[..., bins, 2]`. It computes in float64, and neither direction divides by the length.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fourier {
    pub inverse: bool,
    /// Keeps only the first `length / 2 + 1` bins.
    pub one_sided: bool,
}

impl Fourier {
    fn transform<T: Element + Into<f64>>(self, x: &Tensor, shape: &[usize], round: fn(f64) -> T) -> Result<Tensor> {
        let (input, axis) = (x.as_slice::<T>()?, shape.len() - 2);
        let (length, parts, bins) = (x.shape()[axis], x.shape()[axis + 1], shape[axis]);
        let direction = if self.inverse { FftDirection::Inverse } else { FftDirection::Forward };
        // A prime length takes tables and scratch of up to four times its own.
        memory::check_room(length * (12 + 9 * pool::threads()), size_of::<Complex64>())?;
        // A real line of even length is transformed as a complex one of half the length, and then taken apart.
        let is_halved = parts == 1 && length.is_multiple_of(2) && self.one_sided && !self.inverse;
        let (points, step) = if is_halved { (length / 2, 2) } else { (length, parts) };
        let plan = FftPlannerScalar::<f64>::new().plan_fft(points, direction);
        let turn = |bin: usize| Complex64::from_polar(1.0, -TAU * bin as f64 / length as f64);
        let turns = Vec::from_iter((0..if is_halved { bins } else { 0 }).map(turn));
        Tensor::build(T::DTYPE, shape, |mut view| {
            pool::for_each_rows(view.as_mut_slice::<[T; 2]>(), bins, POINTS_PER_TASK.div_ceil(length), |lines, out| {
                let mut buffer = vec![Complex64::default(); points + plan.get_inplace_scratch_len()];
                let (line, scratch) = buffer.split_at_mut(points);
                for (index, out) in lines.zip(out.chunks_mut(bins)) {
                    for (point, sample) in line.iter_mut().zip(input[index * length * parts..].chunks_exact(step)) {
                        *point = Complex64::new(sample[0].into(), sample.get(1).map_or(0.0, |&part| part.into()));
                    }
                    plan.process_with_scratch(line, scratch);
                    for (at, out) in out.iter_mut().enumerate() {
                        let bin = if is_halved { real_bin(line, at, turns[at]) } else { line[at] };
                        *out = [round(bin.re), round(bin.im)];
                    }
                }
            });
            Ok(())
        })
    }
}

/// A bin of a real signal, from the transform of its even samples plus i times its odd ones.
#[inline]
fn real_bin(halved: &[Complex64], bin: usize, turn: Complex64) -> Complex64 {
    if bin == 0 || bin == halved.len() {
        return (if bin == 0 { halved[0].re + halved[0].im } else { halved[0].re - halved[0].im }).into();
    }
    // A quarter turn is not exact as a number.
    if 2 * bin == halved.len() {
        return halved[bin].conj();
    }
    let (own, mirrored) = (halved[bin] * 0.5, halved[halved.len() - bin].conj() * 0.5);
    let odd = own - mirrored;
    own + mirrored + turn * Complex64::new(odd.im, -odd.re)
}

impl Operator for Fourier {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let x = cx.float(0)?;
        check!(x.rank() >= 2 && x.dtype.bits() >= 32, InvalidModel, "expected lines of wide floats, found {x}")?;
        let (outer, length, parts) = (&x.dims[..x.rank() - 2], &x.dims[x.rank() - 2], &x.dims[x.rank() - 1]);
        cx.require("the size of the last axis", parts, Relation::EqualOrOne, &2.into())?;
        cx.require("the transform's length", length, Relation::AtLeast, &Dim::ONE)?;
        cx.require("the transform's length", length, Relation::AtMost, &MAX_LENGTH.into())?;
        let bins = if self.one_sided { length.floor_div(2) + 1 } else { length.clone() };
        cx.one(x.dtype, [outer, &[bins, 2.into()]].concat())
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let (x, shape) = (cx.tensor(0)?, cx.output_shape(0)?);
        let result = match x.dtype() {
            DType::F32 => self.transform(x, &shape, |part| part as f32),
            _ => self.transform(x, &shape, |part| part),
        };
        Ok(vec![result?.into()])
    }

    fn work(&self, inputs: &[&Type], _: &[&Type]) -> Dim {
        inputs[0].dims().iter().product::<Dim>() * 256
    }
}
