//! Float32 convolutions whose window is more than one pixel, or that have groups.

use super::product::{all_rows, result_rows};
use super::window::{axes_of, in_three_axes, output_size};
use crate::backend::cpu::kernel::{Binding, Call, Kernel, Site, as_matrix};
use crate::backend::cpu::node_options;
use crate::error::Result;
use crate::ir::ops::{Product, ProductForm, WeightFormat};
use crate::kernels::conv::{Filters, FloatAlgorithms, Pin, TransposedConvolution};
use crate::kernels::depthwise::Depthwise;
use crate::kernels::gemm::Usage;
use crate::kernels::product::Matrix;
use crate::kernels::window::WindowAxis;
use crate::machine::Tuned;
use crate::plan::{Access, Side, nominal};
use crate::tensor::DType;

pub(super) const BINDINGS: &[Binding] = &[
    Binding::new(|site| matches!(form_of(site), Some(ProductForm::ConvTranspose(_))), transposed).with(wide_rows),
    Binding::new(is_depthwise, depthwise).with(all_rows),
    Binding::new(is_dense, dense).with(wide_rows),
];

/// Pixels of a few channels are read several to a vector, which repays a copy without gaps.
fn wide_rows(site: &Site<'_>, side: Side) -> Access {
    const LEAST_CHANNELS: usize = 16;
    let is_wide = site.dims(0).last().is_some_and(|channels| nominal(channels) >= LEAST_CHANNELS);
    if is_wide { all_rows(site, side) } else { result_rows(site, side) }
}

/// The first input, with a row for each pixel.
fn pixels<'a>(call: &Call<'a, '_>) -> Matrix<'a> {
    call.matrix(0, as_matrix(call.inputs[0].shape()))
}

fn form_of(site: &Site<'_>) -> Option<ProductForm> {
    let op = site
        .product()
        .filter(|op| op.format == WeightFormat::Plain && op.prologue.is_none() && site.dtype(0) == DType::F32)?;
    (op.form.window()?.0.rank() <= 3).then_some(op.form)
}

fn is_depthwise(site: &Site<'_>) -> bool {
    matches!(form_of(site), Some(ProductForm::Conv(op)) if op.groups > 1 && site.dims(1)[1].is_one())
}

fn is_dense(site: &Site<'_>) -> bool {
    let is_pinned = || node_options::algorithm(site.graph, site.node) == Some(Pin::Winograd);
    form_of(site).is_some_and(|form| !form.is_pointwise() || is_pinned())
}

/// For weights of this shape.
fn filters(form: &ProductForm, shape: &[usize]) -> Filters {
    let (window, groups) = form.window().expect("the binding accepted a convolution");
    let [inputs, outputs] =
        if let ProductForm::Conv(_) = form { [shape[1] * groups, shape[0]] } else { [shape[0], shape[1] * groups] };
    let [kernel, strides, dilations] =
        [&window.kernel, &window.strides, &window.dilations].map(|axes| in_three_axes(axes));
    let mut pads = [[0; 2]; 3];
    for (pads, (before, after)) in pads[3 - window.rank()..].iter_mut().zip(&window.pads) {
        *pads = [before, after].map(nominal);
    }
    Filters { inputs, outputs, groups, kernel, strides, dilations, pads }
}

fn dense(site: &Site<'_>) -> Result<Kernel> {
    let ((Product { form, .. }, steps), order) = (site.accepted_product(), site.order());
    let (window, groups) = form.window().map(|(window, groups)| (window.clone(), groups)).expect("it is a convolution");
    let pin = node_options::algorithm(site.graph, site.node);
    let tuned = site.pack(Product::WEIGHTS, (groups, &window.strides, &window.dilations, pin), |weights| {
        Tuned::new(FloatAlgorithms::new(filters(&form, weights.shape()), weights, pin, order)?, site.expected_size())
    })?;
    Ok(Kernel::new(move |mut call| {
        let (input, weights, shape) = (call.inputs[0], call.inputs[1], call.outputs[0].shape());
        let axes = axes_of(&window, input.shape(), shape, call.bindings)?;
        let convolution = match &tuned {
            Some(tuned) => tuned.get(output_size(shape))?,
            None => &FloatAlgorithms::for_one_call(
                filters(&form, weights.shape()),
                weights.bytes(),
                output_size(shape),
                order,
            )?,
        };
        call.algorithm.set(Some(convolution.algorithm()));
        let input = pixels(&call);
        steps.write(&mut call, |out| convolution.run(&axes, input, out))
    }))
}

fn depthwise(site: &Site<'_>) -> Result<Kernel> {
    let (Product { form: ProductForm::Conv(op), .. }, steps) = site.accepted_product() else {
        unreachable!("it is a convolution")
    };
    let (kernel, groups) = (in_three_axes(&op.window.kernel), op.groups);
    let pack = move |weights: &[f32]| {
        Depthwise::for_volumes(weights, kernel, weights.len() / (groups * kernel.iter().product::<usize>()))
    };
    let packed = site.pack(Product::WEIGHTS, groups, |weights| Ok(pack(&weights.to_vec())))?;
    Ok(Kernel::new(move |mut call| {
        let shape = call.inputs[0].shape();
        let axes @ [depth, height, width] = axes_of(&op.window, shape, call.outputs[0].shape(), call.bindings)?;
        let input = pixels(&call);
        let filter = match &packed {
            Some(packed) => packed,
            None => &pack(call.inputs[1].as_slice()),
        };
        call.algorithm.set(Some("depthwise"));
        steps.write(&mut call, |out| match depth {
            WindowAxis::UNIT => filter.run(&[height, width], input, out),
            _ => filter.run_volumes(&axes, input, out),
        });
        Ok(())
    }))
}

fn transposed(site: &Site<'_>) -> Result<Kernel> {
    let ((Product { form, .. }, steps), order) = (site.accepted_product(), site.order());
    let (window, groups) = form.window().map(|(window, groups)| (window.clone(), groups)).expect("it is a convolution");
    let packed = site.pack(Product::WEIGHTS, (groups, &window.strides, &window.dilations), |weights| {
        TransposedConvolution::new(&filters(&form, weights.shape()), weights.bytes(), Usage::often(None, order))
    })?;
    Ok(Kernel::new(move |mut call| {
        let (input, weights) = (call.inputs[0], call.inputs[1]);
        let axes = axes_of(&window, input.shape(), call.outputs[0].shape(), call.bindings)?;
        let convolution = match &packed {
            Some(packed) => packed,
            None => &TransposedConvolution::new(&filters(&form, weights.shape()), weights.bytes(), Usage::once(order))?,
        };
        let input = pixels(&call);
        steps.write(&mut call, |out| convolution.run(&axes, input, out));
        Ok(())
    }))
}

#[test]
fn convolutions_match_the_reference() {
    use super::testing::{Case, window_of};
    use crate::ir::ops::{Conv, ConvTranspose, Window};
    use crate::kernels::testing::{any_axis, sweep};
    sweep(48, |random| {
        let rank = random.size(1, 3);
        let axes = Vec::from_iter((0..rank).map(|_| any_axis(random, [20, 6, 3][rank - 1])));
        let (window, sizes) = (window_of(&axes), axes.iter().map(|own| own.input).collect());
        // With one channel in each group, it is depthwise.
        let (mut case, [groups, channels, filters]) = (Case::default(), [4, 2, 3].map(|most| random.size(1, most)));
        let [groups, channels, filters] = random.pick(&[[groups, channels, filters], [5 * groups, 1, 1]]);
        let x = case.random(random, DType::F32, &[vec![2], sizes, vec![channels * groups]].concat(), 1.0);
        let weights = case.operand(random, &[&[filters * groups, channels], &window.kernel[..]].concat());
        let plain = case.b.conv(x, weights, window.clone(), groups).unwrap();
        let y = case.with_any_steps(
            random,
            ProductForm::Conv(Conv { window: window.clone(), groups }),
            [x, weights],
            plain,
        );
        // Negative pads extend the result.
        let pads = axes.iter().map(|_| (random.pick(&[-2i64, 0, 1]).into(), (-1i64).into())).collect();
        let back = ConvTranspose { window: Window { pads, ..window }, groups };
        let plain = case.b.apply(back.clone(), &[y, weights]).unwrap();
        let z = case.with_any_steps(random, ProductForm::ConvTranspose(back), [y, weights], plain);
        case.check(&[y, z], 2e-5);
    });
}
