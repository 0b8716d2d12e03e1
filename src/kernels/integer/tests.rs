//! Every engine of every instruction set against plain loops.

use super::*;
use crate::kernels::activation::Activation;
use crate::kernels::product::{Destination, Grid, IntegerDestination, Matrix, Microkernel, OutType, PostOp};
use crate::kernels::testing::{Guarded, Random, any_axis, axis_with, sweep, windows};
use crate::kernels::window::WindowAxis;

/// Often the extremes, on which saturating instructions fail.
fn bytes(random: &mut Random, len: usize) -> Vec<u8> {
    let extreme = random.pick(&[None, None, Some([255, 127]), Some([128, 0])]);
    (0..len)
        .map(|_| extreme.map_or(random.size(0, 255) as u8, |pair| pair[usize::from(random.size(0, 9) == 0)]))
        .collect()
}

/// The bytes that `fill` writes, which has guards on both sides.
fn written(len: usize, fill: impl FnOnce(&mut [u8])) -> Vec<u8> {
    const GUARD: usize = 128;
    let mut words = vec![0xA5A5_A5A5_u32; (len + 2 * GUARD).div_ceil(4)];
    let all: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
    fill(&mut all[GUARD..][..len]);
    assert!(all[..GUARD].iter().chain(&all[GUARD + len..]).all(|&byte| byte == 0xA5), "wrote outside the output");
    all[GUARD..][..len].to_vec()
}

fn number(byte: u8, signed: bool) -> i32 {
    if signed { (byte as i8).into() } else { byte.into() }
}

fn on_grid(steps: f32, zero_point: i32, signed: bool) -> i32 {
    let least = if signed { -128 } else { 0 };
    (steps.round_ties_even() as i32).saturating_add(zero_point).clamp(least, least + 255)
}

fn some_axes(random: &mut Random, rank: usize) -> [WindowAxis; 3] {
    let small = |random: &mut Random| loop {
        let along = any_axis(random, 12 / rank);
        if along.kernel <= 7 / rank {
            break along;
        }
    };
    [3, 2, 1].map(|from| if rank >= from { small(random) } else { WindowAxis::UNIT })
}

/// Checks `run` on a random image against the definition of the sums.
fn check_sums(
    random: &mut Random,
    (batch, axes): (usize, &[WindowAxis; 3]),
    filters: &IntegerFilters<'_>,
    run: impl FnOnce(Codes<'_>, &[i32], Destination<'_>),
) {
    let &IntegerFilters { bytes: weights, strides, signed, zero_points, depth, groups, .. } = filters;
    let image = bytes(random, axes.iter().fold(batch * groups * depth, |len, along| len * along.input));
    let (is_signed, outputs) = (random.flag(), zero_points.len());
    let input = Codes { bytes: &image, signed: is_signed, zero_point: number(bytes(random, 1)[0], is_signed) };
    let offsets: Vec<i32> = (0..outputs).map(|_| random.size(0, 1 << 30) as i32 - (1 << 29)).collect();
    let mut sums = Vec::new();
    for window in windows(batch, axes) {
        for (output, mut sum) in offsets.iter().copied().enumerate() {
            let group = output / (outputs / groups);
            for (&(tap, pixel), channel) in window.iter().flat_map(|tap| (0..depth).map(move |at| (tap, at))) {
                let x = number(image[(pixel * groups + group) * depth + channel], is_signed);
                let weight = number(weights[output * strides[0] + channel * strides[1] + tap], signed);
                sum += (x - input.zero_point) * (weight - number(zero_points[output], signed));
            }
            sums.extend(sum.to_ne_bytes());
        }
    }
    let size = [sums.len() / size_of::<i32>() / outputs, outputs];
    let found =
        written(sums.len(), |out| run(input, &offsets, Destination::new(out, size, outputs, &[], OutType::Sums)));
    assert!(found == sums, "{batch} x {axes:?}, {groups} x {depth} to {outputs}");
}

const SQUARE_FILTERS: IntegerFilters<'_> = IntegerFilters {
    bytes: &[],
    strides: [32 * 9, 9],
    signed: true,
    zero_points: &[],
    depth: 32,
    groups: 1,
    kernel: [1, 3, 3],
    dilations: [1; 3],
};

#[test]
fn winograd_sums_are_exact_or_not_attempted() {
    let (mut taken, mut refused) = (0, 0);
    sweep(8, |random| {
        let (depth, outputs) = random.pick(&[(32, 5), (32, 70), (64, 17), (96, 2), (128, 2)]);
        let longest = if outputs > 20 { 5 } else { 13 };
        let [down, across] = [(); 2].map(|()| axis_with(random, longest, 3, 1, 1));
        let (axes, batch, signed) = ([WindowAxis::UNIT, down, across], random.size(1, 2), random.flag());
        let (bytes, strides) = (&bytes(random, outputs * depth * 9), [depth * 9, 9]);
        let zero_points = &vec![sign_flip(!signed) ^ random.pick(&[0, 0, 9, 100]); outputs];
        let filters = IntegerFilters { bytes, strides, signed, zero_points, depth, ..SQUARE_FILTERS };
        for microkernel in Microkernel::available(2) {
            let Some(layer) = winograd::IntegerWinograd::new(microkernel, &filters).unwrap() else {
                return refused += 1;
            };
            check_sums(random, (batch, &axes), &filters, |x, offsets, out| layer.run(batch, &axes, x, offsets, out));
        }
        taken += 1;
    });
    assert!(taken > refused && refused > 0, "{taken} taken and {refused} refused");
}

#[test]
fn a_layer_without_filters_has_no_winograd_algorithm() {
    assert!(winograd::IntegerWinograd::cost(&SQUARE_FILTERS, [1, 1, 56, 56]).is_none());
}

#[test]
fn sums_are_exact() {
    sweep(40, |random| {
        let rank = random.size(0, 3);
        let (axes, batch) = (some_axes(random, rank), random.size(1, if rank == 0 { 40 } else { 2 }));
        let (groups, depth, group_outputs) = match random.size(0, 3) {
            _ if rank == 0 => (1, random.size(0, 40), random.size(1, 140)),
            0 => (random.size(2, 20), 1, random.size(1, 2)),
            1 => (random.size(2, 4), random.size(2, 4), random.pick(&[2, 4, 9])),
            _ => (1, random.size(1, 8), random.size(1, 70 / rank / rank)),
        };
        let (outputs, taps) = (groups * group_outputs, axes.iter().map(|along| along.kernel).product::<usize>());
        let signed = random.flag();
        let zero_points = &if random.flag() { bytes(random, outputs) } else { vec![sign_flip(!signed); outputs] };
        let strides = if rank == 0 && random.flag() { [1, outputs] } else { [depth * taps, taps] };
        let (kernel, dilations) = (axes.map(|along| along.kernel), axes.map(|along| along.dilation));
        let bytes = &bytes(random, outputs * depth * taps);
        let filters = IntegerFilters { bytes, strides, signed, zero_points, depth, groups, kernel, dilations };
        for microkernel in Microkernel::available(1) {
            let layer = IntegerConvolution::new(microkernel, &filters, crate::tensor::Tenure::OneCall).unwrap();
            check_sums(random, (batch, &axes), &filters, |x, offsets, out| layer.run(&axes, x, offsets, out));
        }
    });
}

#[test]
fn depthwise_bytes_are_those_of_the_exact_sums() {
    sweep(120, |random| {
        let (strides, channels, batch) =
            ([random.size(1, 2), random.size(1, 2)], random.size(14, 50), random.size(1, 2));
        let [down, across] = strides.map(|stride| axis_with(random, 9, 3, stride, 1));
        let (axes, size) = ([WindowAxis::UNIT, down, across], [batch * down.output * across.output, channels]);
        let weights = &bytes(random, channels * 9);
        let symmetric = vec![sign_flip(!SQUARE_FILTERS.signed); channels];
        let zero_points = &if random.flag() { bytes(random, channels) } else { symmetric };
        let filters = IntegerFilters {
            bytes: weights,
            strides: [9, 9],
            zero_points,
            depth: 1,
            groups: channels,
            ..SQUARE_FILTERS
        };
        let layer = IntegerConvolution::new(Microkernel::fastest(1), &filters, crate::tensor::Tenure::OneCall).unwrap();
        let (image, signed) = (bytes(random, batch * down.input * across.input * channels), random.flag());
        let input = Codes { bytes: &image, signed, zero_point: number(bytes(random, 1)[0], signed) };
        let reach = random.pick(&[1 << 14, 1 << 14, 1 << 27]);
        let offsets = Vec::from_iter((0..channels).map(|_| random.size(0, 2 * reach) as i32 - reach as i32));
        let (scales, shifts) = (random.floats(channels, 30.0 / reach as f32), random.floats(channels, 2.0));
        let steps = [PostOp::Scale(&scales), PostOp::Shift(&shifts), PostOp::Activate(Activation::Relu)];
        let (steps, is_signed) = (&steps[..random.size(1, 3)], random.flag());
        let outcome = OutType::Stored(Grid::new(0.5, number(bytes(random, 1)[0], is_signed), is_signed));

        let mut sums = vec![0; size[0] * channels];
        layer.run(&axes, input, &offsets, Destination::new(&mut sums, size, channels, &[], OutType::Sums));
        let expected = written(sums.len(), |out| {
            let out =
                crate::kernels::product::IntegerDestination::new(Destination::new(out, size, channels, steps, outcome));
            // SAFETY: only this thread has the destination.
            unsafe { out.store(crate::simd::level(), 0..size[0], 0..channels, &mut sums, channels) };
        });
        let run =
            |out: &mut [u8]| layer.run(&axes, input, &offsets, Destination::new(out, size, channels, steps, outcome));
        assert_eq!(written(expected.len(), run), expected);
    });
}

/// The product of an unsigned column and a signed row.
fn outer_product(left: &[u8], weights: &[u8], steps: &[PostOp<'_>], outcome: OutType, out: &mut [u8]) {
    let (columns, zero_points) = (weights.len(), &vec![0; weights.len()]);
    let filters =
        IntegerFilters { bytes: weights, strides: [1, 1], zero_points, depth: 1, kernel: [1; 3], ..SQUARE_FILTERS };
    let convolution =
        IntegerConvolution::new(Microkernel::fastest(1), &filters, crate::tensor::Tenure::OneCall).unwrap();
    let input = Codes { bytes: left, signed: false, zero_point: 0 };
    convolution.run(
        &[WindowAxis::UNIT; 3],
        input,
        &vec![0; columns],
        Destination::new(out, [left.len(), columns], columns, steps, outcome),
    );
}

#[test]
fn steps_give_the_same_bytes_everywhere() {
    sweep(25, |random| {
        let (rows, columns, signed) = (random.size(1, 20), random.size(1, 150), random.flag());
        let (left, weights, stored) = (bytes(random, rows), bytes(random, columns), bytes(random, rows * columns));
        let (scales, shifts) = (random.floats(columns, 1e-3), random.floats(columns, 2.0));
        let (row_scales, addend) = (random.floats(rows, 1.0), random.floats(rows * columns, 3.0));
        let (scale, zero_point) = (random.pick(&[0.07, 0.5]), number(bytes(random, 1)[0], signed));
        let (grid, is_stored) = (Grid::new(scale, zero_point, signed), random.flag());
        let choices = [
            PostOp::ScaleRows(&row_scales),
            PostOp::Shift(&shifts),
            PostOp::Add(Matrix::new(&addend, rows, columns, columns)),
            PostOp::AddStored(Matrix::new(&stored, rows, columns, columns), grid),
            PostOp::Round(grid),
            PostOp::Activate(Activation::Relu),
            PostOp::Activate(Activation::LeakyRelu { alpha: 0.1 }),
        ];
        let mut steps = vec![PostOp::Scale(&scales)];
        steps.extend((0..random.size(0, 5)).map(|_| random.pick(&choices)));
        // The folded form rounds at other points, and has a test of its own.
        steps.push(choices[0]);

        let code = |x: f32| on_grid(x * scale.recip(), zero_point, signed);
        let result = |at: usize| {
            let (row, column) = (at / columns, at % columns);
            steps.iter().fold((number(left[row], false) * number(weights[column], true)) as f32, |x, step| match step {
                PostOp::Scale(_) => x * scales[column],
                PostOp::ScaleRows(_) => x * row_scales[row],
                PostOp::Shift(_) => x + shifts[column],
                PostOp::Add(_) => x + addend[at],
                PostOp::AddStored(..) => x + (number(stored[at], signed) - zero_point) as f32 * scale,
                PostOp::Round(_) => (code(x) - zero_point) as f32 * scale,
                PostOp::Activate(Activation::Relu) => x.max(0.0),
                PostOp::Activate(_) => x * if x < 0.0 { 0.1 } else { 1.0 },
            })
        };
        let run = |outcome, out: &mut [u8]| outer_product(&left, &weights, &steps, outcome, out);
        let results = (0..rows * columns).map(result);
        if is_stored {
            let found = written(rows * columns, |out| run(OutType::Stored(grid), out));
            assert_eq!(found, results.map(|x| code(x) as u8).collect::<Vec<_>>());
        } else {
            let mut out = Guarded::new(rows * columns);
            run(OutType::Real, bytemuck::cast_slice_mut(out.slice()));
            out.assert_close(results.map(f64::from), 0.0, &(rows, columns));
        }
    });
}

#[test]
fn folded_steps_give_the_nearest_byte_and_the_same_one_everywhere() {
    let mut random = Random::new(1);
    for _ in 0..60 {
        let (rows, columns) = (random.size(1, 8), random.size(1, 150));
        let (left, weights, stored) =
            (bytes(&mut random, rows), bytes(&mut random, columns), bytes(&mut random, rows * columns));
        let (scales, shifts) = (random.floats(columns, 1e-3), random.floats(columns, 2.0));
        let [own, other, result] = [0.11, 0.05, 0.07].map(|scale| {
            let signed = random.flag();
            Grid::new(scale, number(random.size(0, 255) as u8, signed), signed)
        });
        let clip = PostOp::Activate(Activation::Clip { min: -0.5, max: 6.0 });
        let mut steps = vec![PostOp::Scale(&scales)];
        steps.extend(random.flag().then_some(PostOp::Shift(&shifts)));
        steps.extend(random.flag().then_some(clip));
        if random.flag() {
            steps.extend([PostOp::Round(own), PostOp::AddStored(Matrix::new(&stored, rows, columns, columns), other)]);
            steps.extend(random.flag().then_some(PostOp::Activate(Activation::Relu)));
        }
        let outcome = OutType::Stored(result);
        assert!(IntegerDestination::new(Destination::new(&mut [0u8], [1, 1], 1, &steps, outcome)).is_folded());

        // `nudge` decides the values that are within rounding of a half.
        let expected = |at: usize, nudge: f32| {
            let code = |x: f32, grid: &Grid| on_grid(x / grid.scale + nudge, grid.zero_point, grid.signed);
            let real = |code: i32, grid: &Grid| (code - grid.zero_point) as f32 * grid.scale;
            let sum = number(left[at / columns], false) * number(weights[at % columns], true);
            let x = steps.iter().fold(sum as f32, |x, step| match step {
                PostOp::Scale(line) => x * line[at % columns],
                PostOp::Shift(line) => x + line[at % columns],
                PostOp::Round(grid) => real(code(x, grid), grid),
                PostOp::AddStored(_, grid) => x + real(number(stored[at], grid.signed), grid),
                PostOp::Activate(Activation::Relu) => x.max(0.0),
                _ => x.clamp(-0.5, 6.0),
            });
            code(x, &result)
        };
        let mut results = Vec::new();
        crate::simd::for_each_level(|_| {
            results.push(written(rows * columns, |out| outer_product(&left, &weights, &steps, outcome, out)))
        });
        assert!(results.iter().all(|bytes| *bytes == results[0]));
        for (at, &byte) in results[0].iter().enumerate() {
            assert!((expected(at, -1e-4)..=expected(at, 1e-4)).contains(&number(byte, result.signed)), "{steps:?}");
        }
    }
}

#[test]
fn conversions_round_halves_to_even_and_saturate() {
    sweep(20, |random| {
        let (len, signed, scale) = (random.size(0, 700), random.flag(), random.pick(&[0.5, 0.3]));
        let zero_point = number(bytes(random, 1)[0], signed);
        let mut values: Vec<f32> = random.floats(len, 400.0).iter().map(|x| x.round() / 4.0).collect();
        if len > 0 {
            values[random.size(0, len - 1)] = random.pick(&[0.0, f32::NAN, f32::INFINITY, -1e30]);
        }
        let codes = written(len, |out| quantize(&values, scale, zero_point, signed, out));
        let code = |x: &f32| if x.is_nan() { 0 } else { on_grid(x / scale, zero_point, signed) as u8 };
        assert_eq!(codes, values.iter().map(code).collect::<Vec<_>>());

        let mut out = Guarded::new(len);
        dequantize(Codes { bytes: &codes, signed, zero_point }, scale, out.slice());
        let real = |&code| f64::from((number(code, signed) - zero_point) as f32 * scale);
        out.assert_close(codes.iter().map(real), 0.0, &len);

        let range = super::convert::range_with_zero(&values);
        if values.iter().any(|x| x.is_nan()) {
            assert!(range.iter().all(|x| x.is_nan()));
        } else {
            assert_eq!(range, [f32::min, f32::max].map(|pick| values.iter().copied().fold(0.0, pick)));
        }
    });
}

#[test]
fn the_maximum_pool_ignores_padding() {
    sweep(20, |random| {
        let (rank, channels, signed) = (random.size(1, 3), random.size(1, 45), random.flag());
        let axes = some_axes(random, rank);
        let image = bytes(random, axes.iter().fold(2 * channels, |len, along| len * along.input));
        let mut expected = Vec::new();
        for window in windows(2, &axes) {
            expected.extend((0..channels).map(|channel| {
                let values = window.iter().map(|(_, pixel)| number(image[pixel * channels + channel], signed));
                values.max().unwrap_or(if signed { -128 } else { 0 }) as u8
            }));
        }
        use crate::kernels::max_pool::max_pool;
        let found = written(expected.len(), |out: &mut [u8]| match signed {
            true => max_pool::<i8>(&axes, channels, bytemuck::cast_slice(&image), bytemuck::cast_slice_mut(out)),
            false => max_pool(&axes, channels, &image, out),
        });
        assert_eq!(found, expected);
    });
}
