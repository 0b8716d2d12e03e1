"""Quantized operators beyond the cases of ONNX's suite."""

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from glow_onnxifi import errors
from peer import MICROSOFT, Draws, Weight, assert_gives, assert_matches_peer, one_node, run


def check(op, inputs, domain=MICROSOFT, **attributes):
    assert_matches_peer(*one_node(op, inputs, 1, domain, **attributes), tolerance=1e-4, steps=1)


def parameters(draws, scale=None):
    scale = draws.scales() if scale is None else Weight(np.float32(scale))
    return [scale, Weight(draws.integers(np.uint8, low=100, high=150))]


def activations(draws, *shape):
    return [draws.integers(np.uint8, *shape), *parameters(draws)]


def weights(draws, *shape, axis):
    """Of seven bits, since ONNX Runtime saturates wider products on some processors."""
    return [
        Weight(draws.integers(np.int8, *shape, low=-64, high=63)),
        draws.scales(shape[axis]),
        Weight(np.zeros(shape[axis], np.int8)),
    ]


def test_halves_go_to_the_even_neighbour_before_the_zero_point_is_added():
    x = np.array([0.5, 1.5, 2.5, -0.5, -1.5, 1e9, -np.inf], np.float32)
    model, feed = one_node("QuantizeLinear", [x, np.float32(1), np.int8(1)])
    assert_gives(model, feed, [np.array([1, 3, 3, 1, -1, 127, -128], np.int8)])


def test_the_last_block_may_be_short():
    draws = Draws()
    blocked = [draws.scales(3, 3), Weight(draws.integers(np.int8, 3, 3))]
    check("QuantizeLinear", [draws.floats(3, 10), *blocked], "", axis=1, block_size=4)
    check("DequantizeLinear", [draws.integers(np.int8, 3, 10), *blocked], "", axis=1, block_size=4)


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((), {}),
        ((70,), {"axis": 1}),
        ((33,), {"axis": -1}),
        ((40, 18, 33), {"axis": 1, "block_size": 4}),
        ((40, 70, 3), {"axis": 2, "block_size": 16}),
    ],
)
def test_constant_weights_at_each_granularity(shape, attributes):
    draws = Draws()
    inputs = [
        Weight(draws.integers(np.int8, 40, 70, 33)),
        draws.scales(*shape),
        Weight(draws.integers(np.int8, *shape)),
    ]
    check("DequantizeLinear", inputs, "", **attributes)


def test_integer_products_with_a_zero_point_for_each_row_and_column():
    draws = Draws()
    inputs = [
        draws.integers(np.uint8, 3, 70),
        draws.integers(np.int8, 70, 4),
        draws.integers(np.uint8, 3),
        draws.integers(np.int8, 4),
    ]
    left, right, rows, columns = (array.astype(np.int32) for array in inputs)
    assert_gives(*one_node("MatMulInteger", inputs), [(left - rows[:, None]) @ (right - columns)])


def test_convolution_with_scales_for_each_filter():
    draws = Draws()
    inputs = [*activations(draws, 2, 4, 7, 6), *weights(draws, 6, 2, 3, 3, axis=0), *parameters(draws, 0.1)]
    check(
        "QLinearConv",
        [*inputs, Weight(draws.integers(np.int32, 6, low=-9000, high=9000))],
        "",
        group=2,
        pads=[1, 0, 2, 1],
        strides=[2, 1],
    )


def test_products():
    draws = Draws()
    (x, x_scale, x_zero), (w, w_scale, w_zero), bias = (
        activations(draws, 2, 9, 20),
        weights(draws, 20, 6, axis=1),
        draws.weights(6),
    )
    check("QLinearMatMul", [x, x_scale, x_zero, w, w_scale, w_zero, *parameters(draws, 0.1)], "")
    check("MatMulIntegerToFloat", [x, w, x_scale, w_scale, x_zero, w_zero, bias])
    check("DynamicQuantizeMatMul", [draws.floats(2, 9, 20), w, w_scale, w_zero, bias])
    check("QAttention", [x, w, bias, x_scale, w_scale, np.array([9, 4], np.int32), x_zero, w_zero], num_heads=2)
    inputs = [
        *activations(draws, 9, 20),
        *weights(draws, 6, 20, axis=0),
        Weight(draws.integers(np.int32, 6, low=-900, high=900)),
    ]
    check("QGemm", inputs, transB=1, alpha=0.5)
    check("QGemm", inputs + parameters(draws, 0.1), transB=1)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("QLinearSigmoid", {}),
        ("QLinearLeakyRelu", {"alpha": 0.2}),
        ("QLinearGlobalAveragePool", {"channels_last": 0}),
        ("QLinearGlobalAveragePool", {"channels_last": 1}),
        ("QLinearAveragePool", {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [2, 2]}),
        ("QLinearAveragePool", {"kernel_shape": [2, 3], "channels_last": 1}),
    ],
    ids=str,
)
def test_operators_of_one_tensor(op, attributes):
    check(op, [*activations(Draws(), 2, 5, 6, 7), *parameters(Draws(1))], **attributes)


@pytest.mark.parametrize("opset", [11, 13])
def test_softmax(opset):
    model, feed = one_node(
        "QLinearSoftmax",
        [*activations(Draws(), 4, 3, 2), Weight(np.float32(1 / 256)), Weight(np.uint8(0))],
        1,
        MICROSOFT,
        axis=1,
    )
    model.graph.node[0].attribute.add(name="opset", i=opset, type=2)
    assert_matches_peer(model, feed, steps=1)


def test_operators_of_several_tensors():
    draws = Draws()
    first, second, result = activations(draws, 9, 8), activations(draws, 9, 8), parameters(draws, 0.04)
    check("QLinearAdd", first + activations(draws, 8) + result)
    check("QLinearMul", first + second + result)
    check("QLinearConcat", result + first + second, axis=-1)
    check("QLinearWhere", [draws.floats(9, 8) > 0, *first, *second, *result])


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("depth", [96, 70])
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_products_with_packed_weights(bits, depth, has_zero_points):
    draws, blocks = Draws(), 3
    zero_points = Weight(draws.integers(np.uint8, 5, -(-blocks * bits // 8))) if has_zero_points else None
    inputs = [
        draws.floats(2, 3, depth),
        Weight(draws.integers(np.uint8, 5, blocks, 4 * bits)),
        draws.scales(5, blocks),
        zero_points,
    ]
    check("MatMulNBits", [*inputs, None, draws.weights(5)], K=depth, N=5, bits=bits, block_size=32)


def test_packed_weights_with_real_zero_points():
    draws = Draws()
    inputs = [
        draws.floats(3, 64),
        Weight(draws.integers(np.uint8, 5, 2, 16)),
        draws.scales(10),
        draws.weights(10, scale=4),
    ]
    check("MatMulNBits", inputs, K=64, N=5, bits=4, block_size=32)


@pytest.mark.parametrize("has_zero_points", [False, True])
def test_lookups_in_packed_tables(has_zero_points):
    draws, indices = Draws(), np.array([[3, 0], [-1, 3]])
    zero_points = [Weight(draws.integers(np.uint8, 6, 2))] * has_zero_points
    check(
        "GatherBlockQuantized",
        [Weight(draws.integers(np.uint8, 6, 32)), indices, draws.scales(6, 4), *zero_points],
        block_size=16,
    )
    nibbles = [Weight(draws.integers(np.int8, 6, width, low=-8, high=7).astype(ml_dtypes.int4)) for width in (32, 2)]
    check(
        "GatherBlockQuantized", [nibbles[0], indices, draws.scales(6, 2), *nibbles[1:] * has_zero_points], block_size=16
    )


# The elements and the bytes in a block.
GGUF = {
    **{"q4_0": (32, 18), "q4_1": (32, 20), "q5_0": (32, 22), "q5_1": (32, 24), "q8_0": (32, 34), "q8_1": (32, 36)},
    **{"q2_k": (256, 84), "q3_k": (256, 110), "q4_k": (256, 144), "q5_k": (256, 176), "q6_k": (256, 210)},
    **{"q8_k": (256, 292), "iq4_nl": (32, 18), "iq4_xs": (256, 136), "tq2_0": (256, 66), "mxfp4": (32, 17)},
}


@pytest.mark.parametrize("name", GGUF)
def test_gguf_blocks(name):
    elements, size = GGUF[name]
    model, feed = one_node(
        "DequantizePacked",
        [Draws().integers(np.uint8, 8 * size)],
        opset=29,
        format=f"gguf:{name}",
        shape=[4, 2 * elements],
    )
    with np.errstate(all="ignore"):
        assert_gives(model, feed, ReferenceEvaluator(model).run(None, feed), tolerance=0)


def test_a_gguf_format_with_a_codebook_is_refused_by_name():
    with pytest.raises(errors.UnsupportedError, match="iq2_xxs"):
        run(*one_node("DequantizePacked", [np.zeros(66, np.uint8)], opset=29, format="gguf:iq2_xxs", shape=[256]))
