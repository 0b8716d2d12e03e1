//! Products of seeded sizes around the tiles' against plain loops in double precision.

use super::*;
use crate::kernels::testing::{ACTIVATIONS, Guarded, Random, activate, sweep};

#[derive(Clone, Copy, Debug)]
struct Sizes {
    rows: usize,
    depth: usize,
    columns: usize,
}

fn check(random: &mut Random, sizes: Sizes, packed: bool) {
    let Sizes { rows, depth, columns } = sizes;
    let transposed = random.flag();
    let left_stride = depth + random.size(0, 3);
    let right_stride = if transposed { depth } else { columns } + random.size(0, 1);
    let out_stride = columns + random.size(0, 2);
    let left = random.floats(extent(rows, depth, left_stride), 1.0);
    let right_len =
        if transposed { extent(columns, depth, right_stride) } else { extent(depth, columns, right_stride) };
    let right = random.floats(right_len, 2.0 / (depth as f32).sqrt());
    let (bias, before) = (random.floats(columns, 1.0), random.floats(extent(rows, columns, out_stride), 1.0));
    let epilogue = Epilogue {
        bias: random.flag().then_some(&bias[..]),
        addend: random.pick(&[Addend::None, Addend::Values(&before), Addend::Output]),
        activation: random.pick(&ACTIVATIONS),
    };
    let misalignment = if packed { random.size(0, 3) } else { 0 };
    let bytes = [&[0; 3][..misalignment], bytemuck::cast_slice(&right)].concat();
    let describe = if transposed { Unpacked::transposed } else { Unpacked::row_major };
    let source = describe(&bytes[misalignment..], depth, columns, right_stride);

    let mut out = Guarded::holding(&before);
    let matrix = Matrix { values: &left, rows, stride: left_stride };
    if packed {
        multiply(matrix, PackedMatrices::new(source, None).unwrap().panels(0), out.slice(), out_stride, &epilogue);
    } else {
        multiply_unpacked(matrix, source, out.slice(), out_stride, &epilogue);
    }
    let expected = before.iter().enumerate().map(|(at, &before)| {
        let (row, column) = (at / out_stride, at % out_stride);
        if column >= columns {
            return before.into();
        }
        let weight = |k: usize| right[if transposed { column * right_stride + k } else { k * right_stride + column }];
        let sum: f64 = (0..depth).map(|k| f64::from(left[row * left_stride + k]) * f64::from(weight(k))).sum();
        let addend = if matches!(epilogue.addend, Addend::None) { 0.0 } else { before };
        activate(epilogue.activation, sum + f64::from(epilogue.bias.map_or(0.0, |bias| bias[column]) + addend))
    });
    out.assert_close(expected, 1e-5, &(sizes, packed, transposed));
}

#[test]
fn small_products_match() {
    sweep(150, |random| {
        let sizes = Sizes {
            rows: random.pick(&[0, 1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 23]),
            depth: random.pick(&[0, 1, 2, 3, 4, 15, 16, 17, 35]),
            columns: random.pick(&[0, 1, 1, 3, 4, 8, 12, 15, 16, 17, 32, 33, 50, 67]),
        };
        let packed = random.flag();
        check(random, sizes, packed);
    });
}

#[test]
fn paired_blocked_and_threaded_products_match() {
    let cases =
        [(9, 97, 130), (4, 98, 112), (1, 1100, 150), (13, 1111, 81), (340, 40, 50), (2, 20, 2100), (70, 1100, 2)];
    sweep(1, |random| {
        for (rows, depth, columns) in cases {
            check(random, Sizes { rows, depth, columns }, true);
            check(random, Sizes { rows, depth, columns }, false);
        }
    });
}

/// Checks each output against the size of its own terms, as a plain product would pass.
fn assert_as_accurate_as_plain(left: &[f32], right: &[f32], depth: usize) {
    let (rows, columns) = (left.len() / depth, right.len() / depth);
    let packed = PackedMatrices::new(Unpacked::row_major(right, depth, columns, columns), None).unwrap();
    let mut out = vec![0.0; rows * columns];
    multiply(Matrix { values: left, rows, stride: depth }, packed.panels(0), &mut out, columns, &Epilogue::default());
    for (at, &found) in out.iter().enumerate() {
        let terms = (0..depth)
            .map(|k| f64::from(left[at / columns * depth + k]) * f64::from(right[k * columns + at % columns]));
        let (expected, size) = terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
        let found = f64::from(found);
        let same = found == expected || (found.is_nan() && expected.is_nan());
        assert!(
            same || (size.is_finite() && (found - expected).abs() <= 2e-6 * size),
            "{found} for {expected} at {at}"
        );
    }
}

#[test]
fn badly_scaled_operands_stay_accurate() {
    let (rows, depth, columns) = (8, 96, 128);
    sweep(1, |random| {
        let mut sizes = |count| -> Vec<f32> { random.floats(count, 6.0).iter().map(|&x| 10f32.powf(x)).collect() };
        let (row_sizes, feature_sizes, column_sizes) = (sizes(rows), sizes(depth), sizes(columns));
        let (mut left, mut right) = (random.floats(rows * depth, 1.0), random.floats(depth * columns, 1.0));
        left.iter_mut().enumerate().for_each(|(at, x)| *x *= row_sizes[at / depth] * feature_sizes[at % depth]);
        right.iter_mut().enumerate().for_each(|(at, x)| *x *= column_sizes[at % columns] / feature_sizes[at / columns]);
        left[..depth].fill(0.0);
        right[columns..2 * columns].fill(0.0);
        right.iter_mut().step_by(columns).for_each(|x| *x = 0.0);
        assert_as_accurate_as_plain(&left, &right, depth);

        for special in [f32::NEG_INFINITY, f32::NAN, 1e24] {
            let mut left = left.clone();
            left[3 * depth + 7] = special;
            assert_as_accurate_as_plain(&left, &right, depth);
        }
        let selection: Vec<f32> = (0..depth * columns).map(|at| f32::from(at / columns == at % columns)).collect();
        assert_as_accurate_as_plain(&left, &selection, depth);
        right[5] = f32::INFINITY;
        assert_as_accurate_as_plain(&left, &right, depth);
    });
}
