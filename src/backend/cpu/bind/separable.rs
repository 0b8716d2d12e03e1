//! Depthwise convolutions fused with their pointwise neighbours.

use super::epilogue::{self, PostOps};
use super::window::{axes_of, output_size};
use crate::backend::cpu::kernel::{Binding, Kernel, Site, as_matrix};
use crate::error::Result;
use crate::ir::ops::{Epilogue, SeparableConv};
use crate::kernels::product::OutType;
use crate::kernels::separable::SeparableAlgorithms;
use crate::machine::{Machine, Tuned};
use crate::plan::{Access, Side};
use crate::tensor::DType;

pub(super) const BINDINGS: &[Binding] = &[Binding::new(|site| site.is_f32::<SeparableConv>(), prepare).with(access)];

fn access(site: &Site<'_>, side: Side) -> Access {
    let stages = site.accepted::<SeparableConv>().stages().into_iter().flatten();
    let steps = stages.flat_map(|(conv, at)| conv.epilogue.with_inputs(at + 1));
    if side == Side::Input(0) { site.rows(side) } else { epilogue::access(site, side, steps) }
}

fn prepare(site: &Site<'_>) -> Result<Kernel> {
    let (op, none) = (site.accepted::<SeparableConv>(), Epilogue::default());
    let weights = |(_, at)| site.absorb(at).expect("only convolutions with constant weights are fused").clone();
    let [expand, Some(depthwise), project] = op.stages().map(|stage| stage.map(weights)) else {
        unreachable!("the middle stage is there")
    };
    let algorithms =
        SeparableAlgorithms { expand, depthwise, project, machine: Machine::current(), order: site.order() };
    let (tuned, window) = (Tuned::new(algorithms, site.expected_size())?, op.window().clone());
    let steps = op.stages().map(|stage| stage.map_or((&none, 0), |(conv, at)| (&conv.epilogue, at + 1)));
    let (steps, last) = (
        steps.map(|(epilogue, first)| PostOps::new(epilogue, first, DType::F32)),
        1 + usize::from(op.project.is_some()),
    );
    Ok(Kernel::new(move |mut call| {
        let (input, shape, size) = (call.inputs[0].shape(), call.outputs[0].shape(), call.output_size());
        let (axes, steps) =
            (axes_of(&window, input, shape, call.bindings)?, steps.each_ref().map(|steps| steps.of(&call, size)));
        let pixels = call.matrix(0, as_matrix(input));
        let out = call.destination(size, OutType::Real).with_steps(&steps[last], 0);
        tuned.get(output_size(shape))?.run(&axes, pixels, [&steps[0], &steps[1]], out);
        Ok(())
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::bind::testing::{Case, fused, random_tensor, window_of};
    use crate::ir::ops::{Conv, FusedStep, ProductForm, Unary, Window};
    use crate::kernels::testing::{any_axis, axis_with, sweep};
    use crate::tensor::DType::F32;

    #[test]
    fn blocks_match_their_separate_convolutions() {
        sweep(5, |random| {
            // Many channels on a small image are split into parts; a larger image is cut into bands.
            let (wide, longest) = random.pick(&[(135, 3), (18, 9)]);
            let (stride, is_common) = (random.size(1, 2), random.flag());
            let axes = [0; 2]
                .map(|_| if is_common { axis_with(random, longest, 3, stride, 1) } else { any_axis(random, longest) });
            let (expands, projects) = random.pick(&[(true, true), (true, true), (true, false), (false, true)]);
            let (mut case, batch) = (Case::default(), random.size(1, 2));
            let mut inputs = vec![case.random(
                random,
                F32,
                &[batch, axes[0].input, axes[1].input, if expands { 3 } else { wide }],
                1.0,
            )];
            let has_residual = projects && random.flag();
            let mut conv = |window: Window, [outputs, depth]: [usize; 2], residual| {
                let activation = random.pick(&[None, Some(Unary::Relu), Some(Unary::HardSwish)]);
                let has_bias = random.flag();
                let weights = random_tensor(random, F32, &[&[outputs, depth], &window.kernel[..]].concat(), 0.5);
                inputs.push(case.b.constant(weights));
                inputs.extend(has_bias.then(|| case.b.constant(random_tensor(random, F32, &[outputs], 1.0))));
                let steps = [
                    has_bias.then_some(FusedStep::Shift),
                    bool::then_some(residual, FusedStep::Add),
                    activation.map(FusedStep::Activate),
                ];
                let conv = Conv { window, groups: if depth == 1 { outputs } else { 1 } };
                fused(ProductForm::Conv(conv), &Vec::from_iter(steps.into_iter().flatten()))
            };
            let block = SeparableConv {
                expand: expands.then(|| conv(Window::plain(&[1, 1]), [wide, 3], false)),
                depthwise: conv(window_of(&axes), [wide, 1], false),
                project: projects.then(|| conv(Window::plain(&[1, 1]), [5, wide], has_residual)),
            };
            inputs.extend(
                has_residual.then(|| case.random(random, F32, &[batch, axes[0].output, axes[1].output, 5], 1.0)),
            );
            let result = case.b.apply(block, &inputs).unwrap();
            case.check(&[result], 1e-5);
        });
    }
}
