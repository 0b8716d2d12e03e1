//! Each rewrite has a graph on which it fires and a near miss, and both keep their results.

use std::f64::consts::{PI, SQRT_2};

use crate::backend::interpreter;
use crate::error::Result;
use crate::ir::ops::{
    Alignment, Binary, Filter, LayerNorm, Pool, PoolKind, Reduction, Resize, ResizedAxis, Unary, Window,
};
use crate::ir::{Builder, ValueId};
use crate::tensor::{DType, Dim, Tensor, TensorType};
use crate::tests::sketch::{SUM_ERROR, Sketch, Texture, Truth, textured_inputs_for};
use crate::{opt, plan};

/// Optimizes the sketched graph, checks its results on even and on hard data, and gives the names of the steps that remain.
#[track_caller]
pub fn steps(sketch: impl FnOnce(&mut Sketch) -> Result<Vec<ValueId>>) -> String {
    let mut s = Sketch::new(1);
    let outputs = sketch(&mut s).unwrap();
    let graph = s.b.finish(&outputs);
    let widened = opt::widen_half_floats(graph).unwrap();
    let optimized = opt::optimize(widened.clone()).unwrap();
    for texture in [Texture::Even].into_iter().chain(Texture::OF_INPUTS) {
        let (inputs, _) = textured_inputs_for(&widened, &[2, 5, 6], texture);
        let mut truth = Truth::of(&widened, &inputs, SUM_ERROR);
        if texture == Texture::Even {
            truth = truth.capped(if widened.dtype(widened.outputs()[0]).is_half() { 1e-2 } else { 1e-5 });
        }
        let fault = truth.difference(&interpreter::evaluate(&optimized, &inputs));
        assert_eq!(fault, None, "on {texture:?}:\n{widened}\nbecame\n{optimized}");
    }
    let nodes = optimized.nodes().iter().filter(|node| !plan::is_alias(node));
    nodes.map(|node| node.op.name()).collect::<Vec<_>>().join(" ")
}

fn image(s: &mut Sketch) -> ValueId {
    let dims = [s.size(), 4.into(), s.size(), s.size()];
    s.input(dims)
}

fn conv_3x3(s: &mut Sketch, x: ValueId) -> Result<ValueId> {
    let weights = s.weights(&[4, 4, 3, 3]);
    s.conv(x, weights, Window { pads: vec![(Dim::ONE, Dim::ONE); 2], ..Window::plain(&[3, 3]) }, 1)
}

fn batch_norm(s: &mut Sketch, x: ValueId) -> Result<ValueId> {
    let (scale, shift) = (s.weights(&[4, 1, 1]), s.weights(&[4, 1, 1]));
    let scaled = s.b.mul(x, scale)?;
    s.b.add(scaled, shift)
}

#[test]
fn a_residual_block_is_its_convolutions() {
    let block = |s: &mut Sketch| {
        let x = image(s);
        let x = conv_3x3(s, x)?;
        let y = conv_3x3(s, x)?;
        let y = batch_norm(s, y)?;
        let sum = s.b.add(y, x)?;
        let y = s.b.unary(Unary::Relu, sum)?;
        Ok(vec![s.b.reduce(Reduction::Mean, y, &[2, 3])?])
    };
    assert_eq!(steps(block), "Transpose Conv Conv ReduceMean");
}

#[test]
fn a_result_that_others_read_is_not_fused_away() {
    let both = |s: &mut Sketch| {
        let x = s.input([3, 4]);
        let y = s.dense(x, 5)?;
        Ok(vec![y, s.b.unary(Unary::Relu, y)?])
    };
    assert_eq!(steps(both), "MatMul Relu");
}

#[test]
fn zero_padding_folds_into_a_convolution_but_not_into_a_pool() {
    let padded = |s: &mut Sketch, value| {
        let (x, value) = (image(s), s.b.scalar(DType::F32, value)?);
        s.b.pad(x, [0, 0, 1, 2].map(|amount| (amount.into(), amount.into())).to_vec(), value)
    };
    let convolved = |value| move |s: &mut Sketch| padded(s, value).and_then(|x| Ok(vec![conv_3x3(s, x)?]));
    assert_eq!(steps(convolved(0.0)), "Transpose Conv Transpose");
    assert!(steps(convolved(1.0)).contains("Pad"));
    let pooled = |s: &mut Sketch| {
        let x = padded(s, 0.0).and_then(|x| s.b.channels_last(x))?;
        Ok(vec![s.b.apply(Pool { kind: PoolKind::Max, window: Window::plain(&[2, 2]), ceil_mode: false }, &[x])?])
    };
    assert!(steps(pooled).contains("Pad"));
}

#[test]
fn a_channel_shuffle_stays_channels_last() {
    let shuffle = |s: &mut Sketch| {
        let x = image(s);
        let x = conv_3x3(s, x)?;
        let dims = s.b.dims(x).to_vec();
        let grouped = s.b.reshape(x, &[&dims[..1], &[2.into(), 2.into()], &dims[2..]].concat())?;
        let swapped = s.b.move_axis(grouped, 1, 2)?;
        let shuffled = s.b.reshape(swapped, &dims)?;
        Ok(vec![conv_3x3(s, shuffled)?])
    };
    assert_eq!(steps(shuffle), "Transpose Conv Strided Conv Transpose");
}

#[test]
fn gelu_is_found_in_each_spelling() {
    let exact = |divisor, halve_first| {
        move |s: &mut Sketch| {
            let x = s.input([3, 4]);
            let scaled = s.b.with_scalar(Binary::Div, x, divisor)?;
            let erf = s.b.unary(Unary::Erf, scaled)?;
            let gate = s.b.with_scalar(Binary::Add, erf, 1.0)?;
            let linear = s.b.with_scalar(Binary::Mul, x, if halve_first { 0.5 } else { 1.0 })?;
            let product = s.b.mul(linear, gate)?;
            Ok(vec![s.b.with_scalar(Binary::Mul, product, if halve_first { 1.0 } else { 0.5 })?])
        }
    };
    assert_eq!(steps(exact(SQRT_2, true)), "Gelu");
    assert_eq!(steps(exact(SQRT_2, false)), "Gelu");
    assert_eq!(steps(exact(1.5, false)), "Div+Erf+Add+Mul+Mul");

    let approximate = |s: &mut Sketch| {
        let x = s.input([3, 4]);
        let cube = s.b.with_scalar(Binary::Pow, x, 3.0)?;
        let cube = s.b.with_scalar(Binary::Mul, cube, 0.044_715)?;
        let sum = s.b.add(x, cube)?;
        let argument = s.b.with_scalar(Binary::Mul, sum, (2.0 / PI).sqrt())?;
        let tanh = s.b.unary(Unary::Tanh, argument)?;
        let (gate, half) = (s.b.with_scalar(Binary::Add, tanh, 1.0)?, s.b.with_scalar(Binary::Mul, x, 0.5)?);
        Ok(vec![s.b.mul(half, gate)?])
    };
    assert_eq!(steps(approximate), "GeluTanh");
}

#[test]
fn a_hard_swish_is_found_only_with_its_sixth() {
    let swish = |divisor| {
        on_input([1, 2, 3, 4], |b, x| {
            let raised = b.with_scalar(Binary::Add, x, 3.0)?;
            let gate = b.unary(Unary::Clip { min: 0.0, max: 6.0 }, raised)?;
            let product = b.mul(x, gate)?;
            b.with_scalar(Binary::Div, product, divisor)
        })
    };
    assert_eq!(swish(6.0), "HardSwish");
    assert_eq!(swish(5.0), "Add+Clip+Mul+Div");
}

#[test]
fn a_scale_folds_into_weights_unless_they_sum_exactly() {
    let scaled = |weight: f32, divisor| {
        on_input([1, 2, 3, 2], |b, x| {
            let weights = b.constant(Tensor::from_slice(&[2, 2], &[weight, 0.0, 2.0, 0.0])?);
            let product = b.matmul(x, weights)?;
            b.with_scalar(Binary::Div, product, divisor)
        })
    };
    assert_eq!(scaled(0.3, 10.0), "MatMul");
    assert_eq!(scaled(0.25, 10.0), "MatMul Div");
    assert_eq!(scaled(0.25, 8.0), "MatMul");
}

#[test]
fn a_layer_norm_takes_its_scale_and_bias() {
    let norm = |mean_axis| {
        move |s: &mut Sketch| {
            let x = s.input([4, 4]);
            let mean = s.b.reduce(Reduction::Mean, x, &[mean_axis])?;
            let centered = s.b.sub(x, mean)?;
            let squares = s.b.with_scalar(Binary::Pow, centered, 2.0)?;
            let variance = s.b.reduce(Reduction::Mean, squares, &[1])?;
            let variance = s.b.with_scalar(Binary::Add, variance, 1e-5)?;
            let deviation = s.b.unary(Unary::Sqrt, variance)?;
            let (normalized, scale, bias) = (s.b.div(centered, deviation)?, s.weights(&[4]), s.weights(&[4]));
            let scaled = s.b.mul(normalized, scale)?;
            Ok(vec![s.b.add(scaled, bias)?])
        }
    };
    assert_eq!(steps(norm(1)), "LayerNorm");
    assert_eq!(steps(norm(0)), "ReduceMean Sub LayerNorm");
}

/// Self-attention as encoders export it, with the softmax along `axis`.
pub fn attention(s: &mut Sketch, axis: usize, key_heads: usize) -> Result<Vec<ValueId>> {
    let (batch, length) = (s.size(), s.size());
    let x = s.input([batch.clone(), length.clone(), 8.into()]);
    let keep = s.b.input(TensorType::new(DType::Bool, [batch.clone(), Dim::ONE, Dim::ONE, length.clone()]));
    let mut heads = |count: usize| {
        let projected = s.dense(x, count * 2)?;
        let split = s.b.reshape(projected, &[batch.clone(), length.clone(), count.into(), Dim::ONE, 2.into()])?;
        let heads_first = s.b.move_axis(split, 1, 3)?;
        let repeated =
            s.b.broadcast(heads_first, &[batch.clone(), count.into(), (4 / count).into(), length.clone(), 2.into()])?;
        s.b.reshape(repeated, &[batch.clone(), 4.into(), length.clone(), 2.into()])
    };
    let (q, k, v) = (heads(4)?, heads(key_heads)?, heads(key_heads)?);
    let (q, k) = (s.b.with_scalar(Binary::Mul, q, 0.7)?, s.b.move_axis(k, 3, 2)?);
    let k = s.b.with_scalar(Binary::Mul, k, 0.7)?;
    let (scores, least) = (s.b.matmul(q, k)?, s.b.scalar(DType::F32, f32::MIN.into())?);
    let masked = s.b.select(keep, scores, least)?;
    let weights = s.b.softmax(masked, axis)?;
    let mixed = s.b.matmul(weights, v)?;
    let merged = s.b.move_axis(mixed, 1, 2)?;
    Ok(vec![s.b.reshape(merged, &[batch, length, 8.into()])?])
}

#[test]
fn attention_reads_one_joined_projection() {
    assert_eq!(steps(|s| attention(s, 3, 4)), "Select MatMul Strided Strided Strided Attention");
    assert_eq!(steps(|s| attention(s, 3, 2)), "Select MatMul Strided Strided Strided Attention");
    assert!(!steps(|s| attention(s, 2, 4)).contains("Attention"));
}

#[test]
fn a_run_of_movements_is_one_copy() {
    let moved = |s: &mut Sketch| {
        let x = s.input([4, 3, 6]);
        let index = s.b.constant(Tensor::from_slice(&[], &[-1i64])?);
        let picked = s.b.gather(x, index, 1)?;
        let split = s.b.reshape(picked, &[4.into(), 2.into(), 3.into()])?;
        Ok(vec![s.b.move_axis(split, 0, 2)?])
    };
    assert_eq!(steps(moved), "Strided");
}

#[test]
fn only_exact_casts_collapse() {
    let through = |middle| {
        move |s: &mut Sketch| {
            let x = s.input([5]);
            let y = s.b.cast(x, middle)?;
            Ok(vec![s.b.cast(y, DType::F32)?])
        }
    };
    assert_eq!(steps(through(DType::F64)), "");
    assert_eq!(steps(through(DType::F16)), "Cast+Cast");
    assert_eq!(steps(through(DType::I32)), "Cast+Cast");
}

#[test]
fn half_floats_are_widened_once() {
    let half = |s: &mut Sketch| {
        let x = s.b.input(TensorType::new(DType::F16, [3, 4]));
        let weights = s.weights(&[4, 4]);
        let weights = s.b.cast(weights, DType::F16)?;
        let y = s.b.matmul(x, weights)?;
        Ok(vec![s.b.unary(Unary::Tanh, y)?])
    };
    assert_eq!(steps(half), "Cast MatMul Cast");
}

#[test]
fn depthwise_convolutions_join_their_pointwise_neighbours() {
    let block = |first_kernel: usize, shows_wide: bool| {
        steps(|s| {
            let x = image(s);
            let [expand, filter, project] =
                [[8, 4, first_kernel, 1], [8, 1, 3, 3], [4, 8, 1, 1]].map(|shape| s.weights(&shape));
            let wide = s.conv(x, expand, Window::plain(&[first_kernel, 1]), 1)?;
            let filtered = s.conv(wide, filter, Window::plain(&[3, 3]), 8)?;
            let result = s.conv(filtered, project, Window::plain(&[1, 1]), 1)?;
            Ok(if shows_wide { vec![result, filtered] } else { vec![result] })
        })
        .replace("Transpose", "")
    };
    assert_eq!(block(1, false).trim(), "SeparableConv");
    assert_eq!(block(2, false).trim(), "Conv SeparableConv");
    assert_eq!(block(1, true).split_whitespace().collect::<Vec<_>>(), ["SeparableConv", "Conv"]);
}

#[test]
fn gates_join_the_pointwise_convolution_after_them() {
    let block = |axes: &'static [usize]| {
        steps(|s| {
            let x = image(s);
            let x = conv_3x3(s, x)?;
            let (gates, weights) = (s.b.reduce(Reduction::Mean, x, axes)?, s.weights(&[6, 4, 1, 1]));
            let gated = s.b.mul(gates, x)?;
            Ok(vec![s.conv(gated, weights, Window::plain(&[1, 1]), 1)?])
        })
    };
    assert_eq!(block(&[2, 3]), "Transpose Conv ReduceMean GatedConv Transpose");
    assert_eq!(block(&[3]), "Transpose Conv ReduceMean Mul Conv Transpose");
}

#[test]
fn a_batch_norm_and_its_relu_join_the_pointwise_convolution_after_them() {
    let block = |shows_activation: bool| {
        steps(|s| {
            let x = image(s);
            let [scales, shifts, weights] = [[1, 4, 1, 1], [1, 4, 1, 1], [6, 4, 1, 1]].map(|shape| s.weights(&shape));
            let x = s.conv(x, weights, Window::plain(&[1, 1]), 1).and_then(|x| s.b.narrow(x, 1, 1, 4))?;
            let shifted = s.b.mul(x, scales).and_then(|scaled| s.b.add(scaled, shifts))?;
            let active = s.b.unary(Unary::Relu, shifted)?;
            let result = s.conv(active, weights, Window::plain(&[1, 1]), 1)?;
            Ok(if shows_activation { vec![result, active] } else { vec![result] })
        })
    };
    assert!(block(false).contains("PreactivatedConv") && !block(false).contains("Relu"));
    assert!(!block(true).contains("PreactivatedConv"));
}

#[test]
fn the_residuals_of_products_keep_their_layout_after_a_convolution() {
    let block = |s: &mut Sketch| {
        let x = image(s);
        let x = conv_3x3(s, x)?;
        let mut tokens = s.b.transpose(x, &[0, 3, 2, 1])?;
        for _ in 0..3 {
            let weights = s.weights(&[4, 4]);
            let update = s.b.matmul(tokens, weights)?;
            tokens = s.b.add(tokens, update)?;
        }
        Ok(vec![tokens])
    };
    assert_eq!(steps(block), "Transpose Conv Transpose MatMul MatMul MatMul");
}

#[test]
fn a_result_is_transposed_before_it_is_enlarged() {
    let resized = |len: usize| {
        steps(|s| {
            let x = s.input([1, 4, 4, 4].map(Dim::from));
            let x = conv_3x3(s, x)?;
            let axes =
                [2, 3].map(|axis| ResizedAxis { axis, len: (len + axis).into(), scale: None, window: (0.0, 1.0) });
            let (filter, alignment) = (Filter::Linear, Alignment::HalfPixel);
            let resize = Resize { axes: axes.into(), filter, alignment, antialias: false, exclude_outside: false };
            Ok(vec![s.b.apply(resize, &[x])?])
        })
    };
    assert_eq!(resized(8), "Transpose Conv Transpose Resize");
    assert_eq!(resized(1), "Transpose Conv Resize Transpose");
}

/// [`steps`] for one input of a fixed shape.
fn on_input(shape: [usize; 4], build: impl FnOnce(&mut Builder, ValueId) -> Result<ValueId>) -> String {
    steps(|s| {
        let x = s.input(shape.map(Dim::from));
        Ok(vec![build(&mut s.b, x)?])
    })
}

#[test]
fn group_norms_keep_channels_last() {
    let norm = |groups: usize, centered| {
        on_input([2, 3, 5, 6], |b, x| {
            let x = b.channels_first(x)?;
            let (dims, ones) = (b.dims(x).to_vec(), b.constant(Tensor::from_slice(&[groups, 1], &vec![1f32; groups])?));
            let lines = b.reshape(x, &[2.into(), groups.into(), (90 / groups).into()])?;
            let normalized = b.normalize(lines, 2, LayerNorm { epsilon: 0.01, centered })?;
            let scaled = b.mul(normalized, ones)?;
            let image = b.reshape(scaled, &dims)?;
            let image = b.unary(Unary::Relu, image)?;
            b.channels_last(image)
        })
    };
    assert_eq!(norm(6, true), "GroupMoments Sub+Mul+Relu");
    assert_eq!(norm(2, true), "GroupMoments Sub+Mul+Relu");
    assert!(norm(5, true).contains("LayerNorm"), "these groups cut through channels");
    assert!(norm(2, false).contains("LayerNorm"));
}

#[test]
fn a_spelled_out_instance_norm_is_recognized() {
    let norm = |axes: &[usize]| {
        on_input([2, 3, 5, 6], |b, x| {
            let mean = b.reduce(Reduction::Mean, x, axes)?;
            let distances = b.sub(x, mean)?;
            let squares = b.mul(distances, distances)?;
            let variance = b.reduce(Reduction::Mean, squares, axes)?;
            let padded = b.with_scalar(Binary::Add, variance, 0.01)?;
            let deviation = b.unary(Unary::Sqrt, padded)?;
            b.div(distances, deviation)
        })
    };
    assert_eq!(norm(&[1, 2]), "GroupMoments Sub+Mul");
    assert!(norm(&[1]).contains("ReduceMean"));
}

#[test]
fn wide_planes_are_pooled_where_they_lie() {
    let pool = |width| {
        on_input([2, 3, 4, width], |b, x| {
            let x = b.channels_last(x)?;
            let pooled =
                b.apply(Pool { kind: PoolKind::Max, window: Window::plain(&[2, 3]), ceil_mode: false }, &[x])?;
            b.channels_first(pooled)
        })
    };
    assert_eq!(pool(40), "MaxPool");
    assert_eq!(pool(5), "Transpose MaxPool Transpose");
}
