//! Quantized graphs reach the CPU's integer kernels, near misses do not, and both keep their results.

use std::sync::Arc;

use crate::backend::{self, Backend, interpreter};
use crate::error::Result;
use crate::ir::ops::{Binary, Granularity, Pool, PoolKind, QuantizeByRange, SubtractZeroPoint, Unary, Window};
use crate::ir::{Graph, ValueId};
use crate::options::{DeviceKind, Options};
use crate::tensor::{DType, Dim, Tensor, TensorType};
use crate::tests::sketch::{Sketch, check_within, inputs_for, open, run};

const SIZES: &[&[i64]] = &[&[2, 5, 6], &[1, 14, 3]];

/// Bounds would allow a step wherever a sum lies on a half, so each element is held to the interpreter's instead.
#[track_caller]
fn check_equal(backend: &dyn Backend, graph: &Graph) {
    let compiled = backend.compile(graph.clone()).unwrap();
    for sizes in SIZES {
        let (inputs, bindings) = inputs_for(graph, sizes);
        let results = [run(&*compiled, &inputs, &bindings, 1), interpreter::evaluate(graph, &inputs)];
        let [found, expected] = results.map(|outputs| outputs.unwrap()[0].tensor().unwrap().clone());
        assert_eq!((found.dtype(), found.shape()), (expected.dtype(), expected.shape()));
        for (x, y) in found.floats().unwrap().into_iter().zip(expected.floats().unwrap()) {
            assert!((x - y).abs() <= 1e-6 * y.abs().max(1.0), "{x} is not {y}:\n{}", compiled.describe());
        }
    }
}

/// Checks the sketched graph, and gives the operators that it was compiled to. Products may be off by `sum_error` of
/// their terms, if that is given.
#[track_caller]
fn steps_on(
    backend: &dyn Backend,
    sum_error: Option<f64>,
    sketch: impl FnOnce(&mut Sketch) -> Result<ValueId>,
) -> String {
    let mut s = Sketch::new(1);
    let output = sketch(&mut s).unwrap();
    let graph = s.b.finish(&[output]);
    match sum_error {
        Some(sum_error) => check_within(sum_error, backend, &graph, SIZES, "a quantized graph"),
        None => check_equal(backend, &graph),
    }
    let text = backend.compile(graph).unwrap().describe();
    let operators = text.lines().filter_map(|line| line.split_once("] = ")?.1.split([' ', '(']).next());
    operators.filter(|&name| name != "Reshape").collect::<Vec<_>>().join(" ")
}

/// Scales are powers of two, so that float arithmetic is exact too and no rounding can differ.
#[track_caller]
fn steps(sketch: impl FnOnce(&mut Sketch) -> Result<ValueId>) -> String {
    steps_on(&*open(DeviceKind::Cpu), None, sketch)
}

/// Integers over the whole range of their type.
fn codes(s: &mut Sketch, dtype: DType, shape: &[usize]) -> ValueId {
    let (least, greatest) = dtype.integer_range().unwrap();
    let code = |_| s.dice.between(0, (greatest - least) as usize) as i64 + least as i64;
    let values: Vec<i64> = (0..shape.iter().product()).map(code).collect();
    s.b.constant(Tensor::from_ints(dtype, shape, &values).unwrap())
}

fn scales(s: &mut Sketch, shape: &[usize]) -> ValueId {
    let values: Vec<f64> = (0..shape.iter().product()).map(|_| s.dice.pick(&[1.0, 0.5]) / 256.0).collect();
    s.b.constant(Tensor::from_floats(DType::F32, shape, &values).unwrap())
}

fn round_trip(s: &mut Sketch, x: ValueId, scale: f64, zero_point: f64) -> Result<ValueId> {
    let (scale, zero_point) = (s.b.scalar(DType::F32, scale)?, s.b.scalar(DType::I8, zero_point)?);
    let stored = s.b.quantize(x, scale, zero_point, Granularity::Tensor)?;
    s.b.dequantize(stored, scale, zero_point, Granularity::Tensor)
}

fn real_weights(s: &mut Sketch, shape: &[usize], axis: usize) -> Result<ValueId> {
    let [stored, zero_points] = [shape, &[shape[axis]]].map(|shape| codes(s, DType::I8, shape));
    let scales = scales(s, &[shape[axis]]);
    s.b.dequantize(stored, scales, zero_points, Granularity::Axis(axis))
}

fn image(s: &mut Sketch) -> Result<ValueId> {
    let dims = [s.size(), 4.into(), s.size(), s.size()];
    let x = s.input(dims);
    round_trip(s, x, 1.0 / 64.0, -3.0)
}

fn padded() -> Window {
    Window { pads: vec![(Dim::ONE, Dim::ONE); 2], ..Window::plain(&[3, 3]) }
}

fn conv(s: &mut Sketch, x: ValueId, groups: usize) -> Result<ValueId> {
    let (weights, bias) = (real_weights(s, &[4, 4 / groups, 3, 3], 0)?, scales(s, &[4, 1, 1]));
    let y = s.conv(x, weights, padded(), groups)?;
    let y = s.b.add(y, bias)?;
    round_trip(s, y, 1.0 / 32.0, 7.0)
}

#[test]
fn a_residual_block_stays_in_bytes() {
    let block = |s: &mut Sketch| {
        let x = image(s)?;
        let x = conv(s, x, 1)?;
        let y = conv(s, x, 4)?;
        let y = conv(s, y, 2)?;
        let sum = s.b.add(y, x)?;
        let y = s.b.unary(Unary::Relu, sum)?;
        round_trip(s, y, 1.0 / 16.0, -128.0)
    };
    assert_eq!(steps(block), "Quantize Transpose IntegerConv IntegerConv IntegerConv Dequantize Transpose");
}

#[test]
fn pools_and_joins_stay_in_bytes_on_one_grid() {
    let joined = |scale| {
        move |s: &mut Sketch| {
            let x = image(s)?;
            let x = conv(s, x, 1)?;
            let last = s.b.channels_last(x)?;
            let pooled = s.b.apply(Pool { kind: PoolKind::Max, window: padded(), ceil_mode: false }, &[last])?;
            let both = s.b.concat(&[last, pooled], 3)?;
            round_trip(s, both, scale, 7.0)
        }
    };
    assert_eq!(steps(joined(1.0 / 32.0)), "Quantize Transpose IntegerConv Pool Concat Dequantize");
    assert_eq!(steps(joined(1.0 / 16.0)), "Quantize Transpose IntegerConv Dequantize Pool Concat Quantize Dequantize");
}

#[test]
fn weights_need_their_scales_along_the_output() {
    let dense = |axis| {
        move |s: &mut Sketch| {
            let (x, weights) = (s.input([3, 6]), real_weights(s, &[5, 6], axis)?);
            let (x, weights) = (round_trip(s, x, 1.0 / 64.0, 0.0)?, s.b.transpose(weights, &[1, 0])?);
            s.b.matmul(x, weights)
        }
    };
    assert_eq!(steps(dense(0)), "Quantize IntegerMatMul");
    assert_eq!(steps(dense(1)), "Quantize Dequantize MatMul");
}

#[test]
fn a_result_that_others_read_takes_no_more_steps() {
    let both = |s: &mut Sketch| {
        let x = image(s)?;
        let y = conv(s, x, 1)?;
        let relu = s.b.unary(Unary::Relu, y)?;
        let relu = round_trip(s, relu, 1.0 / 8.0, 0.0)?;
        s.b.mul(y, relu)
    };
    assert_eq!(steps(both), "Quantize Transpose IntegerConv Dequantize Requantize Dequantize Mul Transpose");
}

#[test]
fn a_sum_of_bytes_is_one_pass_unless_it_broadcasts() {
    let sum = |rows: usize| {
        move |s: &mut Sketch| {
            let (x, y) = (s.input([3, 70]), s.input([rows, 70]));
            let (x, y) = (round_trip(s, x, 1.0 / 64.0, 1.0)?, round_trip(s, y, 1.0 / 32.0, 2.0)?);
            let sum = s.b.add(x, y)?;
            round_trip(s, sum, 1.0 / 16.0, 3.0)
        }
    };
    assert_eq!(steps(sum(3)), "Quantize Quantize Requantize Dequantize");
    assert_eq!(steps(sum(1)), "Quantize Dequantize Quantize Dequantize Add Quantize Dequantize");
}

#[test]
fn dynamic_quantization_is_two_steps() {
    let dense = |s: &mut Sketch| {
        let dims = [s.size(), s.size(), 8.into()];
        let x = s.input(dims);
        let [bytes, scale, zero_point] = s.b.add_node(Arc::new(QuantizeByRange), &[x])?[..] else { unreachable!() };
        let (weights, weights_zero) = (codes(s, DType::U8, &[8, 8]), codes(s, DType::U8, &[]));
        let left = s.b.apply(SubtractZeroPoint, &[bytes, zero_point])?;
        let right = s.b.apply(SubtractZeroPoint, &[weights, weights_zero])?;
        let (sums, offsets, scales) = (s.b.matmul(left, right)?, codes(s, DType::I16, &[8]), scales(s, &[8]));
        let offsets = s.b.cast(offsets, DType::I32)?;
        let sums = s.b.add(sums, offsets)?;
        let (real, scales) = (s.b.cast(sums, DType::F32)?, s.b.mul(scale, scales)?);
        let y = s.b.mul(real, scales)?;
        let y = s.b.add(y, x)?;
        s.b.unary(Unary::Gelu, y)
    };
    assert_eq!(steps(dense), "QuantizeByRange Mul IntegerMatMul");
}

#[test]
fn stacks_of_varying_weights_are_exact_too() {
    let product = |left_zero_points: &'static [usize]| {
        move |s: &mut Sketch| {
            let [left, right] = [(DType::I8, [2, 1, 4, 5], left_zero_points), (DType::U8, [1, 3, 5, 6], &[6])].map(
                |(dtype, dims, zero_points)| {
                    let inputs = [s.b.input(TensorType::new(dtype, dims)), codes(s, dtype, zero_points)];
                    s.b.apply(SubtractZeroPoint, &inputs)
                },
            );
            s.b.matmul(left?, right?)
        }
    };
    assert_eq!(steps(product(&[])), "IntegerMatMul");
    assert!(steps(product(&[4, 1])).ends_with(" MatMul"));
}

#[test]
fn a_product_of_two_activations_takes_integers_if_its_result_is_quantized() {
    let scores = |columns: Option<usize>, is_quantized: bool| {
        steps(|s| {
            let (rows, columns) = (s.size(), columns.map_or_else(|| s.size(), Dim::from));
            let [q, k] = [[3.into(), rows, 35.into()], [3.into(), 35.into(), columns]].map(|dims| s.input(dims));
            let (q, k) = (round_trip(s, q, 1.0 / 64.0, -3.0)?, round_trip(s, k, 1.0 / 32.0, 9.0)?);
            let y = s.b.matmul(q, k)?;
            if is_quantized { round_trip(s, y, 1.0 / 16.0, 5.0) } else { Ok(y) }
        })
    };
    for columns in [None, Some(77)] {
        assert!(scores(columns, true).contains("IntegerMatMul") && !scores(columns, false).contains("IntegerMatMul"));
    }
    assert!(!scores(Some(3), true).contains("IntegerMatMul"));
}

#[test]
fn block_weights_stay_packed_if_their_blocks_are_whole_words() {
    let dense = |dtype, size: usize| {
        move |s: &mut Sketch| {
            let (dims, blocks) = ([s.size(), s.size(), 48.into()], [5, 48usize.div_ceil(size)]);
            let (stored, scales, zero_points) =
                (codes(s, dtype, &[5, 48]), scales(s, &blocks), codes(s, dtype, &blocks));
            let (x, weights) =
                (s.input(dims), s.b.dequantize(stored, scales, zero_points, Granularity::Blocks { axis: 1, size })?);
            s.b.matmul_transposed(x, weights)
        }
    };
    for dtype in [DType::U4, DType::I4, DType::I8] {
        assert_eq!(steps(dense(dtype, 32)), "BlockMatMul");
    }
    assert_eq!(steps(dense(DType::U4, 6)), "MatMul");
}

#[test]
fn large_products_round_to_16_bits_only_when_allowed() {
    let dense = |width: usize, factor: f64| {
        move |s: &mut Sketch| {
            let (dims, weights) = ([s.size(), width.into()], s.weights(&[width, width]));
            let (x, weights) = (s.input(dims), s.b.with_scalar(Binary::Mul, weights, factor)?);
            let y = s.b.matmul(x, weights)?;
            let y = s.b.add(y, x)?;
            s.b.unary(Unary::Relu, y)
        }
    };
    let rounding = backend::open(DeviceKind::Cpu, &Options { convert_to_fp16: true, ..Options::default() }).unwrap();
    let expected = if cfg!(target_arch = "x86_64") { "RoundedMatMul" } else { "MatMul" };
    assert_eq!(steps_on(&*rounding, Some(2e-4), dense(64, 1.0)), expected);
    assert_eq!(steps_on(&*rounding, Some(1e-6), dense(64, f64::INFINITY)), expected);
    assert_eq!(steps_on(&*rounding, Some(1e-6), dense(8, 1.0)), "MatMul");
    assert_eq!(steps(dense(64, 1.0)), "MatMul");
}
