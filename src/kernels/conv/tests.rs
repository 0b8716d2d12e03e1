//! Convolutions of seeded shapes against their definitions in double precision.

use super::winograd::{Guard, Reliance, Tiling, Variant};
use super::*;
use crate::kernels::Order;
use crate::kernels::gemm::Usage;
use std::sync::Arc;

use crate::kernels::hard_data::{self, Input, KNOWN_TRAPS, Terms, Weights};
use crate::kernels::product::OutType;
use crate::kernels::testing::{ACTIVATIONS, Guarded, Random, activate, steps_of, sweep};

const GAP: f32 = 77.0;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Direct,
    Narrow,
    Tapwise,
    Winograd(Variant),
    OnTheFly,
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
    axes: [WindowAxis; 3],
}

fn any_axis(random: &mut Random, kind: Kind, kernel: usize, stride: usize, longest: usize) -> WindowAxis {
    let (dilation, pad_before, pad_after) = (random.pick(&[1, 1, 2, 3]), random.size(0, 3), random.size(0, 2));
    let (span, pads) = ((kernel - 1) * dilation + 1, pad_before + pad_after);
    let mut input = random.size(1, longest);
    let output = if kind == Kind::Transposed {
        ((input - 1) * stride + span + random.size(0, stride - 1)).saturating_sub(pads)
    } else {
        input += span.saturating_sub(pads + 1);
        (input + pads - span) / stride + 1
    };
    WindowAxis { input, output, kernel, stride, dilation, pad_before: pad_before as isize, pad_after }
}

fn same(size: usize, kernel: usize) -> WindowAxis {
    WindowAxis {
        input: size,
        output: size,
        kernel,
        pad_before: kernel as isize / 2,
        pad_after: kernel / 2,
        ..WindowAxis::UNIT
    }
}

/// Every `(input, tap, output)` that the definition connects, as indices within one image.
fn connections(case: &Case) -> Vec<[usize; 3]> {
    case.axes.iter().fold(vec![[0; 3]], |outer, along| {
        let transposed = case.kind == Kind::Transposed;
        let (windows, positions) = if transposed { (along.input, along.output) } else { (along.output, along.input) };
        let mut all = Vec::new();
        for (window, tap) in (0..windows).flat_map(|window| (0..along.kernel).map(move |tap| (window, tap))) {
            let position = (window * along.stride + tap * along.dilation).wrapping_sub(along.pad_before as usize);
            if position < positions {
                let (input, output) = if transposed { (window, position) } else { (position, window) };
                let nest = |[i, t, o]: &[usize; 3]| {
                    [i * along.input + input, t * along.kernel + tap, o * along.output + output]
                };
                all.extend(outer.iter().map(nest));
            }
        }
        all
    })
}

fn check(random: &mut Random, case: Case) {
    check_with(random, case, Data::Even(None));
}

#[derive(Clone, Copy, Debug)]
enum Data {
    /// Spread evenly, with an outlier at one place of the input if there is one. The error must be the usual one.
    Even(Option<f32>),
    /// Each output must keep the contract.
    Hard((Input, Weights)),
}

fn check_with(random: &mut Random, case: Case, data: Data) {
    let Case { kind, batch, groups, axes, .. } = case;
    let (inputs, outputs) = (groups * case.inputs, groups * case.outputs);
    let product = |size: fn(&WindowAxis) -> usize| axes.iter().map(size).product::<usize>();
    let (input_pixels, taps, output_pixels) = (product(|s| s.input), product(|s| s.kernel), product(|s| s.output));
    let (input, weights) = match data {
        Data::Even(outlier) => {
            let mut input = random.floats(batch * input_pixels * inputs, 1.0);
            if let Some(outlier) = outlier {
                let at = random.size(0, input.len() - 1);
                input[at] = outlier;
            }
            (input, random.floats(outputs * case.inputs * taps, 2.0 / ((case.inputs * taps) as f32).sqrt()))
        }
        Data::Hard(kinds) => {
            hard_data::operands(random, kinds, [batch * input_pixels, groups, case.inputs], [outputs, taps])
        }
    };
    let (bias, residual) = (random.floats(outputs, 1.0), random.floats(batch * output_pixels * outputs, 1.0));
    let (bias, addend, activation) = match data {
        Data::Even(outlier) => (
            random.flag().then_some(&bias[..]),
            random.flag().then_some(&residual[..]),
            random.pick(&ACTIVATIONS[..if outlier.is_some() { 3 } else { ACTIVATIONS.len() }]),
        ),
        // A bias would hide the errors of small outputs.
        Data::Hard(_) => (None, None, ACTIVATIONS[0]),
    };

    let filters = Filters {
        inputs,
        outputs,
        groups,
        kernel: axes.map(|along| along.kernel),
        strides: axes.map(|along| along.stride),
        dilations: axes.map(|along| along.dilation),
        pads: axes.map(|along| [along.pad_before as usize, along.pad_after]),
    };
    // The result has gaps between its pixels, as it has in a concatenation.
    let (bytes, pitch, pixels) = (bytemuck::cast_slice(&weights), outputs + random.size(0, 2), batch * output_pixels);
    let (mut out, steps) = (Guarded::holding(&vec![GAP; pixels * pitch]), steps_of(bias, addend, activation, outputs));
    let mut destination = Destination::new(out.slice(), [pixels, outputs], pitch, &steps, OutType::Real);
    let (usage, plain) =
        (Usage::often(None, Order::Fastest), Arc::new(Direct::new(&filters, bytes, Direct::PLAIN).unwrap()));
    let direct = || PackedFilters::Direct(plain.repacked(usage).unwrap());
    let size = random.flag().then_some([batch, 1, 99, 99]);
    let winograd = |tiling| match Reliance::of(&plain).unwrap().map(|reliance| Guard::new(&filters, &tiling, reliance))
    {
        Some(guard) => PackedFilters::Winograd(Winograd::new(&plain, tiling, guard, size).unwrap().into()),
        None if matches!(data, Data::Hard(_)) => direct(),
        None => panic!("ordinary filters were refused: {case:?}"),
    };
    let algorithm = match kind {
        Kind::Direct => Some(direct()),
        Kind::Narrow => Some(PackedFilters::Narrow(Narrow::new(&plain).unwrap())),
        Kind::Tapwise => Some(PackedFilters::Tapwise(Tapwise::new(&plain, usage).unwrap())),
        Kind::Winograd(variant) => Some(winograd(Tiling::new(&filters, variant).unwrap())),
        Kind::OnTheFly => {
            let Some(tiling) = Tiling::on_the_fly(&filters) else { return };
            Some(winograd(tiling))
        }
        Kind::Transposed => None,
    };
    // So may the input have, and what lies there must not count.
    let gap = random.pick(&[0, 0, 1, 16]);
    let pixel = |at: usize| input[at * inputs..][..inputs].iter().copied().chain(std::iter::repeat_n(f32::NAN, gap));
    let spaced = Vec::from_iter((0..batch * input_pixels).flat_map(pixel));
    let image = Matrix::new(&spaced, batch * input_pixels, inputs, inputs + gap);
    match algorithm {
        // Or else the direct algorithm would take over the small images, which are mostly padding.
        Some(PackedFilters::Winograd(winograd)) if matches!(data, Data::Even(None)) => {
            winograd.run_unguarded(&axes, image, &mut destination);
        }
        Some(algorithm) => Convolution(filters, algorithm).run(&axes, image, destination).unwrap(),
        None => TransposedConvolution::new(&filters, bytes, usage).unwrap().run(&axes, image, destination),
    }
    assert!(out.slice().chunks(pitch).all(|pixel| pixel[outputs..].iter().all(|&x| x == GAP)), "{case:?}");
    let values = Vec::from_iter(out.slice().chunks(pitch).flat_map(|pixel| &pixel[..outputs]).copied());
    let out = out.with_values(&values);

    let mut sums = vec![Terms::default(); residual.len()];
    for [from, tap, to] in connections(&case) {
        for (image, output) in (0..batch).flat_map(|image| (0..outputs).map(move |output| (image, output))) {
            for channel in 0..case.inputs {
                let input_channel = output / case.outputs * case.inputs + channel;
                let filter = match kind {
                    Kind::Transposed => input_channel * case.outputs + output % case.outputs,
                    _ => output * case.inputs + channel,
                };
                sums[(image * output_pixels + to) * outputs + output]
                    .add(input[(image * input_pixels + from) * inputs + input_channel], weights[filter * taps + tap]);
            }
        }
    }
    if let Data::Hard(kinds) = data {
        return out.assert_within(sums.iter().map(|terms| (terms.sum, terms.bound())), &(case, kinds));
    }
    let expected = sums.iter().enumerate().map(|(at, Terms { sum, .. })| {
        let addend = addend.map_or(0.0, |addend| addend[at]);
        activate(activation, sum + f64::from(bias.map_or(0.0, |bias| bias[at % outputs]) + addend))
    });
    out.assert_close(expected, if matches!(kind, Kind::Winograd(_) | Kind::OnTheFly) { 3e-5 } else { 1e-5 }, &case);
}

fn check_any_shape(random: &mut Random, kind: Kind) {
    let rank = random.size(1, 3);
    let mut axes = [WindowAxis::UNIT; 3];
    for slot in &mut axes[3 - rank..] {
        let (kernel, stride) = (random.size(1, 5 - rank), random.size(1, 4 - rank / 2));
        *slot = any_axis(random, kind, kernel, stride, [40, 6, 3][rank - 1]);
    }
    let (inputs, outputs) = (random.pick(&[0, 1, 3, 4, 8, 17]), random.pick(&[1, 2, 4, 8, 19]));
    let case = Case { kind, batch: random.size(1, 2), groups: random.pick(&[1, 1, 2, 5]), inputs, outputs, axes };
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
        let mut axes = [WindowAxis::UNIT; 3];
        for (axis, slot) in axes.iter_mut().enumerate().skip(3 - rank) {
            let (kernel, stride) = (if axis == 0 { 1 } else { random.size(1, 6 - rank) }, random.pick(&[1, 1, 2, 3]));
            *slot = any_axis(random, kind, kernel, stride, [70, 9, 3][rank - 1]);
        }
        let groups = random.pick(&[1, 1, 2, 6]);
        let outputs = if groups == 1 { random.size(1, 70) } else { random.pick(&[1, 2, 4, 5, 8, 19]) };
        let case =
            Case { kind, batch: random.size(1, 3), groups, inputs: random.pick(&[1, 2, 3, 4, 8, 17]), outputs, axes };
        let outlier = random.pick(&[None, None, Some(f32::NAN)]);
        check_with(random, case, Data::Even(outlier));
    });
}

#[test]
fn convolutions_by_taps_match() {
    sweep(20, |random| {
        let (kind, rank) = (Kind::Tapwise, random.size(1, 3));
        let mut axes = [WindowAxis::UNIT; 3];
        for slot in &mut axes[3 - rank..] {
            let (input, stride, dilation) = (random.size(1, 12 / rank), random.size(1, 2), random.size(1, 7));
            let (output, pad_before) = (input.div_ceil(stride), dilation as isize);
            *slot = WindowAxis { input, output, kernel: 3, stride, dilation, pad_before, pad_after: dilation };
        }
        let (inputs, outputs) = (random.pick(&[1, 3, 17]), random.pick(&[1, 4, 37]));
        let case = Case { kind, batch: random.size(1, 2), groups: 1, inputs, outputs, axes };
        check(random, case);
    });
}

#[test]
fn transposed_convolutions_match() {
    sweep(40, |random| check_any_shape(random, Kind::Transposed));
}

fn winograd_case(random: &mut Random, variant: Variant) -> Case {
    let (kind, groups) = (Kind::Winograd(variant), random.pick(&[1, 1, 1, 3, 4]));
    let is_line = matches!(variant, Variant::Line4Of3 | Variant::Line3Of4);
    let mut axes = [WindowAxis::UNIT; 3];
    for slot in &mut axes[if is_line && groups > 1 { 2 } else { 1 }..] {
        // Groups are limited to one piece.
        let (kernel, stride) = if groups > 1 { (3, 1) } else { (random.size(1, 5), random.pick(&[1, 1, 2])) };
        *slot = std::iter::repeat_with(|| any_axis(random, kind, kernel, stride, 8))
            .find(|along| along.stride == 1 || along.dilation == 1)
            .unwrap();
    }
    if groups == 1 && random.size(0, 3) == 0 {
        axes[0] = any_axis(random, kind, 2, 1, 2);
    }
    let channels: &[usize] = if groups > 1 { &[2, 4, 9] } else { &[3, 8, 17] };
    let (inputs, outputs) = (random.pick(channels), random.pick(channels));
    Case { kind, batch: random.size(1, 2), groups, inputs, outputs, axes }
}

#[test]
fn winograd_convolutions_match() {
    sweep(8, |random| {
        for variant in Variant::ALL {
            let case = winograd_case(random, variant);
            check(random, case);
        }
    });
}

#[test]
fn winograd_keeps_the_contract_on_hard_data() {
    sweep(1, |random| {
        for kinds in KNOWN_TRAPS {
            for kind in [Kind::Winograd(random.pick(&Variant::ALL[..4])), Kind::OnTheFly] {
                let axes = [WindowAxis::UNIT, same(12, 3), same(9, 3)];
                check_with(random, Case { kind, batch: 1, groups: 1, inputs: 16, outputs: 5, axes }, Data::Hard(kinds));
            }
        }
        for variant in Variant::ALL.into_iter().cycle().take(36) {
            let (case, kinds) = (winograd_case(random, variant), hard_data::any_kinds(random));
            check_with(random, case, Data::Hard(kinds));
        }
    });
}

/// These patterns show only over many channels.
#[test]
fn winograd_keeps_the_contract_with_patterns_across_channels() {
    let (kind, axes) = (Kind::Winograd(Variant::Square4Of3), [WindowAxis::UNIT, same(8, 3), same(12, 3)]);
    sweep(1, |random| {
        for kinds in [(Input::ChosenOutliers, Weights::IgnoreChosenTap), (Input::Repeated, Weights::Repeated)] {
            check_with(random, Case { kind, batch: 1, groups: 1, inputs: 128, outputs: 4, axes }, Data::Hard(kinds));
        }
    });
}

/// The guard works in blocks, which these shapes cut along each axis and into phases.
#[test]
fn the_guard_finds_outliers_anywhere_in_a_large_image() {
    let dilated = WindowAxis { dilation: 2, pad_before: 2, pad_after: 2, ..same(83, 3) };
    let upright = WindowAxis { kernel: 1, pad_before: 0, pad_after: 0, ..same(3, 3) };
    let cases = [
        (Variant::Square4Of3, [same(5, 3), same(107, 3)]),
        (Variant::Square3Of4, [dilated, same(5, 3)]),
        (Variant::Line4Of3, [same(105, 7), upright]),
    ];
    sweep(1, |random| {
        for (variant, [lines, pixels]) in cases {
            let (kind, axes) = (Kind::Winograd(variant), [WindowAxis::UNIT, lines, pixels]);
            for input in [Input::Extreme, Input::Hole] {
                let case = Case { kind, batch: 1, groups: 1, inputs: 8, outputs: 2, axes };
                check_with(random, case, Data::Hard((input, Weights::Normal)));
            }
        }
    });
}

/// Winograd shows in the last bits, so this holds that only the outputs near an outlier are computed directly.
#[test]
fn only_outputs_at_risk_are_computed_directly() {
    let (side, channels, axes) = (16, 16, [WindowAxis::UNIT, same(16, 3), same(16, 3)]);
    sweep(1, |random| {
        let (mut input, weights) = (random.normals(side * side * channels), random.normals(9 * channels * channels));
        input[(5 * side + 5) * channels] = 1e6;
        let (kernel, bytes) = ([1, 3, 3], bytemuck::cast_slice(&weights));
        let (strides, dilations, pads) = ([1; 3], [1; 3], [[0; 2], [1; 2], [1; 2]]);
        let filters = Filters { inputs: channels, outputs: channels, groups: 1, kernel, strides, dilations, pads };
        let tiling = Tiling::new(&filters, Variant::Square4Of3).unwrap();
        let direct = || Direct::new(&filters, bytes, Direct::PLAIN).unwrap();
        let guard = Guard::new(&filters, &tiling, Reliance::of(&direct()).unwrap().unwrap());
        let winograd = Winograd::new(&direct().into(), tiling, guard, None);
        let [fast, plain] =
            [PackedFilters::Winograd(winograd.unwrap().into()), PackedFilters::Direct(direct())].map(|algorithm| {
                let mut out = vec![0.0; input.len()];
                Convolution(filters, algorithm)
                    .run(
                        &axes,
                        Matrix::new(&input, side * side, channels, channels),
                        Destination::plain(&mut out, channels),
                    )
                    .unwrap();
                out
            });
        let pixels = fast.chunks(channels).zip(plain.chunks(channels)).enumerate();
        let direct: Vec<_> = pixels.filter(|(_, (a, b))| a == b).map(|(at, _)| (at / side, at % side)).collect();
        assert!(direct.iter().all(|(y, x)| (4..8).contains(y) && (4..8).contains(x)), "{direct:?}");
    });
}

#[test]
fn direct_algorithms_keep_the_contract_on_hard_data() {
    sweep(1, |random| {
        for (kind, inputs, outputs) in [(Kind::Direct, 12, 96), (Kind::Narrow, 120, 2), (Kind::Tapwise, 48, 96)] {
            let case =
                Case { kind, batch: 1, groups: 1, inputs, outputs, axes: [WindowAxis::UNIT, same(3, 3), same(4, 3)] };
            for _ in 0..4 {
                let kinds = hard_data::any_kinds(random);
                check_with(random, case, Data::Hard(kinds));
            }
        }
        let case =
            Case { kind: Kind::Narrow, batch: 2, groups: 1, inputs: 1000, outputs: 1, axes: [WindowAxis::UNIT; 3] };
        check_with(random, case, Data::Hard((Input::Swallowing, Weights::Constant)));
    });
}

#[test]
fn an_outlier_reaches_only_the_outputs_that_depend_on_it() {
    sweep(1, |random| {
        for kind in Variant::ALL.map(Kind::Winograd).into_iter().chain([Kind::OnTheFly]) {
            for outlier in [f32::NAN, f32::NEG_INFINITY, -1e30, 1e5] {
                let groups = if kind == Kind::Winograd(Variant::Square4Of3) { 2 } else { 1 };
                let (inputs, axes) = (random.pick(&[4, 7]), [WindowAxis::UNIT, same(8, 3), same(13, 3)]);
                let case = Case { kind, batch: 2, groups, inputs, outputs: 3, axes };
                check_with(random, case, Data::Even(Some(outlier)));
            }
        }
    });
}

/// In so flat an image an outlier spoils few enough outputs for them to be convolved while the weights are at hand.
#[test]
fn winograd_on_the_fly_convolves_a_few_pixels_directly() {
    sweep(3, |random| {
        let (kind, axes) = (Kind::OnTheFly, [WindowAxis::UNIT, same(2, 3), same(14, 3)]);
        let case = Case { kind, batch: 1, groups: 1, inputs: random.pick(&[20, 300]), outputs: 19, axes };
        check_with(random, case, Data::Even(Some(-1e7)));
    });
}

#[test]
fn strided_stems_match() {
    let halving = WindowAxis { input: 25, output: 13, kernel: 7, stride: 2, dilation: 1, pad_before: 3, pad_after: 3 };
    sweep(1, |random| {
        for kind in [Kind::Direct, Kind::Winograd(Variant::Square3Of4)] {
            check(
                random,
                Case { kind, batch: 1, groups: 1, inputs: 3, outputs: 5, axes: [WindowAxis::UNIT, halving, halving] },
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
        (Kind::OnTheFly, 1, 37, 21, 9, 3),
        (Kind::Winograd(Variant::Square2Of3), 1, 16, 16, 23, 3),
    ];
    sweep(1, |random| {
        for (kind, groups, inputs, outputs, size, kernel) in cases {
            let axes = [WindowAxis::UNIT, same(size, kernel), same(size, kernel)];
            check(random, Case { kind, batch: 1, groups, inputs, outputs, axes });
        }
    });
}
