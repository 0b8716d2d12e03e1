//! Products and convolutions of bytes.

use super::product::{RightSide, Stacks, result_rows};
use super::quantize::codes;
use super::window::{axes_of, in_three_axes, output_size};
use crate::backend::cpu::kernel::{Binding, Kernel, Site};
use crate::error::Result;
use crate::ir::ops::{Product, ProductForm, WeightFormat, Window};
use crate::kernels::integer::{IntegerAlgorithms, IntegerConvolution, IntegerFilters};
use crate::kernels::product::Microkernel;
use crate::kernels::window::WindowAxis;
use crate::machine::Tuned;
use crate::plan::nominal;
use crate::tensor::{DType, TensorView, Tenure};

pub(super) const BINDINGS: &[Binding] = &[Binding::new(accepts, prepare).with(result_rows)];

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

/// Packs each matrix of a stack for a direct algorithm.
fn pack(
    form: &ProductForm,
    weights: TensorView<'_>,
    zero_points: &[u8],
    tenure: Tenure,
) -> Result<Vec<IntegerConvolution>> {
    let (filters, bytes) = (filters(form, weights.dtype(), weights.shape()), weights.bytes());
    let count = RightSide::of(form, weights.shape()).stack.iter().product();
    let one = |index: usize| IntegerFilters { bytes: &bytes[bytes.len() / count * index..], zero_points, ..filters };
    (0..count).map(|index| IntegerConvolution::new(Microkernel::fastest(1), &one(index), tenure)).collect()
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
                    pack(&form, weights.view()?, zero_points.bytes(), Tenure::Lasting)
                })?
            }
        }
    }
    Ok(Kernel::new(move |mut call| {
        let (&[x, weights, zero_point, zero_points, offsets, ..], size) = (call.inputs, call.output_size()) else {
            unreachable!("the format has these inputs")
        };
        let matrices: &[IntegerConvolution] = match (&tuned, &packed) {
            (Some(tuned), _) => std::slice::from_ref(tuned.get(output_size(call.outputs[0].shape()))?),
            (_, Some(packed)) => packed,
            _ => &pack(&form, weights, zero_points.bytes(), Tenure::OneCall)?,
        };
        call.algorithm.set(Some(matrices[0].algorithm()));
        let axes = match form.window() {
            Some((window, _)) => axes_of(window, x.shape(), call.outputs[0].shape(), call.bindings)?,
            None => [WindowAxis::UNIT; 3],
        };
        // Under a single matrix, the whole stack on the left is one product.
        let right = RightSide::of(&form, weights.shape());
        let (stacks, list) = ((matrices.len() > 1).then(|| Stacks::of(&call, right)), steps.of(&call, size));
        let rows = stacks.as_ref().map_or(size[0], |stacks| stacks.rows);
        let mut out = call.destination(size, steps.outcome).with_steps(&list, 0);
        for index in 0..size[0] / rows {
            let (left, matrix) = stacks.as_ref().map_or((x.bytes(), 0), |stacks| {
                let [first, matrix] = stacks.operands_of(index);
                (&x.bytes()[first * right.depth..][..rows * right.depth], matrix)
            });
            let out = out.part(index * rows..(index + 1) * rows, 0..size[1]);
            matrices[matrix].run(&axes, codes(left, &zero_point), offsets.as_slice(), out);
        }
        Ok(())
    }))
}
