//! Convolutions of seeded shapes against their definitions in double precision.

use super::winograd::{Plan, Variant};
use super::*;
use crate::kernels::gemm::Addend;
use crate::kernels::testing::{ACTIVATIONS, Guarded, Random, activate, sweep};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Direct,
    Narrow,
    Tapwise,
    Winograd(Variant),
    LateWinograd,
    Transposed,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    kind: Kind,
    batch: usize,
    groups: usize,
    /// Channels per group.
    inputs: usize,
    outputs: usize,
    slides: [Slide; 3],
}

fn slide(random: &mut Random, kind: Kind, kernel: usize, stride: usize, longest: usize) -> Slide {
    let (dilation, pad_before, pad_after) = (random.pick(&[1, 1, 2, 3]), random.size(0, 3), random.size(0, 2));
    let (span, pads) = ((kernel - 1) * dilation + 1, pad_before + pad_after);
    let mut input = random.size(1, longest);
    let output = if kind == Kind::Transposed {
        ((input - 1) * stride + span + random.size(0, stride - 1)).saturating_sub(pads)
    } else {
        input += span.saturating_sub(pads + 1);
        (input + pads - span) / stride + 1
    };
    Slide { input, output, kernel, stride, dilation, pad_before, pad_after }
}

fn same(size: usize, kernel: usize) -> Slide {
    Slide { input: size, output: size, kernel, stride: 1, dilation: 1, pad_before: kernel / 2, pad_after: kernel / 2 }
}

/// Every `(input, tap, output)` that the definition connects, as indices within one image.
fn connections(case: &Case) -> Vec<[usize; 3]> {
    case.slides.iter().fold(vec![[0; 3]], |outer, slide| {
        let transposed = case.kind == Kind::Transposed;
        let (windows, positions) = if transposed { (slide.input, slide.output) } else { (slide.output, slide.input) };
        let mut all = Vec::new();
        for (window, tap) in (0..windows).flat_map(|window| (0..slide.kernel).map(move |tap| (window, tap))) {
            let position = (window * slide.stride + tap * slide.dilation).wrapping_sub(slide.pad_before);
            if position < positions {
                let (input, output) = if transposed { (window, position) } else { (position, window) };
                let nest = |[i, t, o]: &[usize; 3]| {
                    [i * slide.input + input, t * slide.kernel + tap, o * slide.output + output]
                };
                all.extend(outer.iter().map(nest));
            }
        }
        all
    })
}

fn check(random: &mut Random, case: Case) {
    check_with(random, case, None);
}

/// Puts `outlier` at one place of the input.
fn check_with(random: &mut Random, case: Case, outlier: Option<f32>) {
    let Case { kind, batch, groups, slides, .. } = case;
    let (inputs, outputs) = (groups * case.inputs, groups * case.outputs);
    let product = |size: fn(&Slide) -> usize| slides.iter().map(size).product::<usize>();
    let (input_pixels, taps, output_pixels) = (product(|s| s.input), product(|s| s.kernel), product(|s| s.output));
    let mut input = random.floats(batch * input_pixels * inputs, 1.0);
    if let Some(outlier) = outlier {
        let at = random.size(0, input.len() - 1);
        input[at] = outlier;
    }
    let weights = random.floats(outputs * case.inputs * taps, 2.0 / ((case.inputs * taps) as f32).sqrt());
    let (bias, residual) = (random.floats(outputs, 1.0), random.floats(batch * output_pixels * outputs, 1.0));
    let epilogue = Epilogue {
        bias: random.flag().then_some(&bias[..]),
        addend: random.pick(&[Addend::None, Addend::Values(&residual)]),
        activation: random.pick(&ACTIVATIONS[..if outlier.is_some() { 3 } else { ACTIVATIONS.len() }]),
    };

    let filters = Filters {
        bytes: bytemuck::cast_slice(&weights),
        inputs,
        outputs,
        groups,
        kernel: slides.map(|slide| slide.kernel),
        strides: slides.map(|slide| slide.stride),
        dilations: slides.map(|slide| slide.dilation),
        pads: slides.map(|slide| [slide.pad_before, slide.pad_after]),
    };
    let mut out = Guarded::holding(&residual);
    let algorithm = match kind {
        Kind::Direct => Some(Algorithm::Direct(Direct::new(&filters, Usage::Often(None)).unwrap())),
        Kind::Narrow => Some(Algorithm::Narrow(Narrow::new(&filters, narrow::Slabs::of(&filters).unwrap()).unwrap())),
        Kind::Tapwise => Some(Algorithm::Tapwise(Tapwise::new(&filters, Usage::Often(None)).unwrap())),
        Kind::Winograd(variant) => Some(Algorithm::Winograd(
            Winograd::new(&filters, Plan::new(&filters, variant).unwrap(), None).unwrap().into(),
        )),
        Kind::LateWinograd => {
            let Some(plan) = Plan::late(&filters) else { return };
            Some(Algorithm::Winograd(Winograd::new(&filters, plan, None).unwrap().into()))
        }
        Kind::Transposed => None,
    };
    match algorithm {
        Some(algorithm) => Convolution(algorithm).run(&slides, &input, out.slice(), &epilogue).unwrap(),
        None => TransposedConvolution::new(&filters, Usage::Often(None)).unwrap().run(
            &slides.map(Axis::from),
            &input,
            out.slice(),
            &epilogue,
        ),
    }

    let mut sums = vec![0.0; residual.len()];
    for [from, tap, to] in connections(&case) {
        for (image, output) in (0..batch).flat_map(|image| (0..outputs).map(move |output| (image, output))) {
            for channel in 0..case.inputs {
                let input_channel = output / case.outputs * case.inputs + channel;
                let filter = match kind {
                    Kind::Transposed => input_channel * case.outputs + output % case.outputs,
                    _ => output * case.inputs + channel,
                };
                sums[(image * output_pixels + to) * outputs + output] += f64::from(weights[filter * taps + tap])
                    * f64::from(input[(image * input_pixels + from) * inputs + input_channel]);
            }
        }
    }
    let expected = sums.iter().enumerate().map(|(at, sum)| {
        let addend = if matches!(epilogue.addend, Addend::None) { 0.0 } else { residual[at] };
        activate(epilogue.activation, sum + f64::from(epilogue.bias.map_or(0.0, |bias| bias[at % outputs]) + addend))
    });
    out.assert_close(expected, if matches!(kind, Kind::Winograd(_) | Kind::LateWinograd) { 3e-5 } else { 1e-5 }, &case);
}

fn check_any_shape(random: &mut Random, kind: Kind) {
    let rank = random.size(1, 3);
    let mut slides = [Slide::UNIT; 3];
    for slot in &mut slides[3 - rank..] {
        let (kernel, stride) = (random.size(1, 5 - rank), random.size(1, 4 - rank / 2));
        *slot = slide(random, kind, kernel, stride, [40, 6, 3][rank - 1]);
    }
    let (inputs, outputs) = (random.pick(&[0, 1, 3, 4, 8, 17]), random.pick(&[1, 2, 4, 8, 19]));
    let case = Case { kind, batch: random.size(1, 2), groups: random.pick(&[1, 1, 2, 5]), inputs, outputs, slides };
    check(random, case);
}

#[test]
fn direct_convolutions_match() {
    sweep(40, |random| check_any_shape(random, Kind::Direct));
}

#[test]
fn narrow_convolutions_match() {
    sweep(40, |random| {
        let (kind, rank) = (Kind::Narrow, random.size(1, 3));
        let mut slides = [Slide::UNIT; 3];
        for (axis, slot) in slides.iter_mut().enumerate().skip(3 - rank) {
            let (kernel, stride) = (if axis == 0 { 1 } else { random.size(1, 6 - rank) }, random.pick(&[1, 1, 2, 3]));
            *slot = slide(random, kind, kernel, stride, [70, 9, 3][rank - 1]);
        }
        let groups = random.pick(&[1, 1, 2, 6]);
        let outputs = if groups == 1 { random.size(1, 70) } else { random.pick(&[1, 2, 4, 5, 8, 19]) };
        let case =
            Case { kind, batch: random.size(1, 3), groups, inputs: random.pick(&[1, 2, 3, 4, 8, 17]), outputs, slides };
        let outlier = random.pick(&[None, None, Some(f32::NAN)]);
        check_with(random, case, outlier);
    });
}

#[test]
fn convolutions_by_taps_match() {
    sweep(20, |random| {
        let (kind, rank) = (Kind::Tapwise, random.size(1, 3));
        let mut slides = [Slide::UNIT; 3];
        for slot in &mut slides[3 - rank..] {
            let (input, stride, dilation) = (random.size(1, 12 / rank), random.size(1, 2), random.size(1, 7));
            let output = input.div_ceil(stride);
            *slot = Slide { input, output, kernel: 3, stride, dilation, pad_before: dilation, pad_after: dilation };
        }
        let (inputs, outputs) = (random.pick(&[1, 3, 17]), random.pick(&[1, 4, 37]));
        let case = Case { kind, batch: random.size(1, 2), groups: 1, inputs, outputs, slides };
        check(random, case);
    });
}

#[test]
fn transposed_convolutions_match() {
    sweep(40, |random| check_any_shape(random, Kind::Transposed));
}

#[test]
fn winograd_convolutions_match() {
    sweep(8, |random| {
        for variant in Variant::ALL {
            let (kind, groups) = (Kind::Winograd(variant), random.pick(&[1, 1, 1, 3, 4]));
            let is_line = matches!(variant, Variant::Line4Of3 | Variant::Line3Of4);
            let mut slides = [Slide::UNIT; 3];
            for slot in &mut slides[if is_line && groups > 1 { 2 } else { 1 }..] {
                // Groups are limited to one piece.
                let (kernel, stride) = if groups > 1 { (3, 1) } else { (random.size(1, 5), random.pick(&[1, 1, 2])) };
                *slot = std::iter::repeat_with(|| slide(random, kind, kernel, stride, 8))
                    .find(|slide| slide.stride == 1 || slide.dilation == 1)
                    .unwrap();
            }
            if groups == 1 && random.size(0, 3) == 0 {
                slides[0] = slide(random, kind, 2, 1, 2);
            }
            let channels: &[usize] = if groups > 1 { &[2, 4, 9] } else { &[3, 8, 17] };
            let (inputs, outputs) = (random.pick(channels), random.pick(channels));
            let case = Case { kind, batch: random.size(1, 2), groups, inputs, outputs, slides };
            check(random, case);
        }
    });
}

#[test]
fn an_outlier_reaches_only_the_outputs_that_depend_on_it() {
    sweep(2, |random| {
        for kind in Variant::ALL.map(Kind::Winograd).into_iter().chain([Kind::LateWinograd]) {
            for outlier in [f32::NAN, f32::NEG_INFINITY, -1e30] {
                let slides = [Slide::UNIT, same(6, 3), same(6, 3)];
                check_with(random, Case { kind, batch: 1, groups: 1, inputs: 3, outputs: 4, slides }, Some(outlier));
            }
        }
    });
}

#[test]
fn strided_stems_match() {
    let halving = Slide { input: 25, output: 13, kernel: 7, stride: 2, dilation: 1, pad_before: 3, pad_after: 3 };
    sweep(1, |random| {
        for kind in [Kind::Direct, Kind::Winograd(Variant::Square3Of4)] {
            check(
                random,
                Case { kind, batch: 1, groups: 1, inputs: 3, outputs: 5, slides: [Slide::UNIT, halving, halving] },
            );
        }
    });
}

#[test]
fn blocked_and_threaded_convolutions_match() {
    let cases = [
        (Kind::Direct, 1, 130, 70, 3, 3),
        (Kind::Direct, 4, 8, 8, 17, 3),
        (Kind::Direct, 3, 5, 7, 12, 1),
        (Kind::Narrow, 8, 4, 4, 21, 3),
        (Kind::Narrow, 6, 16, 16, 5, 3),
        (Kind::Tapwise, 1, 40, 70, 9, 3),
        (Kind::Winograd(Variant::Square4Of3), 1, 80, 96, 5, 3),
        (Kind::Winograd(Variant::Square4Of3), 8, 8, 8, 15, 3),
        (Kind::LateWinograd, 1, 37, 21, 9, 3),
        (Kind::Winograd(Variant::Square2Of3), 1, 16, 16, 23, 3),
    ];
    sweep(1, |random| {
        for (kind, groups, inputs, outputs, size, kernel) in cases {
            let slides = [Slide::UNIT, same(size, kernel), same(size, kernel)];
            check(random, Case { kind, batch: 1, groups, inputs, outputs, slides });
        }
    });
}
