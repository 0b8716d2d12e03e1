//! Products and convolutions of bytes.

use super::product::{RightSide, Stacks, result_rows};
use super::quantize::codes;
use super::window::{axes_of, in_three_axes, output_size};
use crate::backend::cpu::kernel::{Binding, Kernel, Site};
use crate::error::Result;
use crate::ir::ops::{Product, ProductForm, WeightFormat, Window};
use crate::kernels::integer::{IntegerAlgorithms, IntegerConvolution, IntegerFilters};
use crate::kernels::product::{Destination, Microkernel, Workload};
use crate::kernels::window::WindowAxis;
use crate::limits::memory;
use crate::machine::Tuned;
use crate::plan::nominal;
use crate::tensor::{DType, TensorView, Tenure};

pub(super) const BINDINGS: &[Binding] = &[Binding::new(accepts, prepare).with(result_rows)];

/// Rounding a sum to its byte costs about as much as this many more terms.
const STORING_STEPS: usize = 32;

fn accepts(site: &Site<'_>) -> bool {
    // The kernel writes the padding out, so it must be of a sensible size.
    const WIDEST_PAD: usize = 1 << 12;
    let has_modest_pads = |(window, _): (&Window, _)| {
        window.pads.iter().flat_map(|(before, after)| [before, after]).all(|pad| nominal(pad) <= WIDEST_PAD)
    };
    site.product().is_some_and(|op| op.format == WeightFormat::Int8 && op.form.window().is_none_or(has_modest_pads))
}

/// For one matrix of a stack or one set of filters, still without their bytes.
fn filters(form: &ProductForm, dtype: DType, shape: &[usize]) -> IntegerFilters<'static> {
    let (RightSide { depth, columns, transposed, .. }, single) = (RightSide::of(form, shape), Window::plain(&[1]));
    let (window, groups) = form.window().unwrap_or((&single, 1));
    let strides = if transposed { [depth * window.taps(), window.taps()] } else { [1, columns] };
    let (signed, kernel, dilations) =
        (dtype == DType::I8, in_three_axes(&window.kernel), in_three_axes(&window.dilations));
    IntegerFilters { bytes: &[], strides, signed, zero_points: &[], depth, groups, kernel, dilations }
}

/// Packs one matrix of a stack for a direct algorithm.
fn pack(
    form: &ProductForm,
    weights: TensorView<'_>,
    zero_points: &[u8],
    matrix: usize,
    tenure: Tenure,
) -> Result<IntegerConvolution> {
    let (filters, bytes) = (filters(form, weights.dtype(), weights.shape()), weights.bytes());
    let bytes = &bytes[bytes.len() / matrix_count(form, weights.shape()) * matrix..];
    IntegerConvolution::new(Microkernel::fastest(1), &IntegerFilters { bytes, zero_points, ..filters }, tenure)
}

fn pack_all(
    form: &ProductForm,
    weights: TensorView<'_>,
    zero_points: &[u8],
    tenure: Tenure,
) -> Result<Vec<IntegerConvolution>> {
    (0..matrix_count(form, weights.shape())).map(|matrix| pack(form, weights, zero_points, matrix, tenure)).collect()
}

fn matrix_count(form: &ProductForm, shape: &[usize]) -> usize {
    RightSide::of(form, shape).stack.iter().product()
}

fn prepare(site: &Site<'_>) -> Result<Kernel> {
    let ((Product { form, .. }, steps), mut tuned, mut packed) = (site.accepted_product(), None, None);
    if let Some(zero_points) = site.constant(Product::WEIGHT_ZERO_POINTS) {
        let key = (
            form.window().map(|(window, groups)| (&window.strides, &window.dilations, groups)),
            site.identity(zero_points),
        );
        match &form {
            ProductForm::Conv(op) => {
                tuned = site.pack(Product::WEIGHTS, key, |weights| {
                    let (filters, tensors) =
                        (filters(&form, weights.dtype(), weights.shape()), [weights.clone(), zero_points.clone()]);
                    let is_unstrided_image = op.window.strides == [1, 1];
                    Tuned::new(IntegerAlgorithms { filters, tensors, is_unstrided_image }, site.expected_size())
                })?;
            }
            _ => {
                packed = site.pack(Product::WEIGHTS, (&form, key), |weights| {
                    pack_all(&form, weights.view()?, zero_points.bytes(), Tenure::Lasting)
                })?
            }
        }
    }
    Ok(Kernel::new(move |mut call| {
        let (&[x, weights, zero_point, zero_points, offsets, ..], size) = (call.inputs, call.output_size()) else {
            unreachable!("the format has these inputs")
        };
        let (right, count) = (RightSide::of(&form, weights.shape()), matrix_count(&form, weights.shape()));
        let stacks = (count > 1).then(|| Stacks::of(&call, right));
        let is_broadcast = stacks.as_ref().is_some_and(|stacks| size[0] > count * stacks.rows);
        // A matrix that varies and serves one product is packed by the thread that multiplies it.
        let ready: &[IntegerConvolution] = match (&tuned, &packed) {
            (Some(tuned), _) => std::slice::from_ref(tuned.get(output_size(call.outputs[0].shape()))?),
            (_, Some(packed)) => packed,
            _ if is_broadcast => &pack_all(&form, weights, zero_points.bytes(), Tenure::OneCall)?,
            _ => &[],
        };
        let axes = match form.window() {
            Some((window, _)) => axes_of(window, x.shape(), call.outputs[0].shape(), call.bindings)?,
            None => [WindowAxis::UNIT; 3],
        };
        let multiply = |left: &[u8], matrix: usize, out: Destination<'_>| {
            let weights = match ready.get(matrix) {
                Some(weights) => weights,
                None => &pack(&form, weights, zero_points.bytes(), matrix, Tenure::OneCall)?,
            };
            weights.run(&axes, codes(left, &zero_point), offsets.as_slice(), out);
            Ok(weights.algorithm())
        };
        let (list, algorithm) = (steps.of(&call, size), call.algorithm);
        let out = call.destination(size, steps.outcome).with_steps(&list, 0);
        // Under a single matrix, the whole stack on the left is one product.
        let Some(stacks) = stacks else { return multiply(x.bytes(), 0, out).map(|name| algorithm.set(Some(name))) };
        let kernel = Microkernel::fastest(1);
        algorithm.set(Some(kernel.name));
        let workload = Workload::of(kernel, stacks.rows, right.depth + STORING_STEPS, right.columns);
        workload.run_stack(out, |index, rows, out| {
            let [first, matrix] = stacks.operands_of(index);
            let left = &x.bytes()[(first + rows.start) * right.depth..][..rows.len() * right.depth];
            multiply(left, matrix, out).unwrap_or_else(|error| memory::abandon_run(error));
        });
        Ok(())
    }))
}
