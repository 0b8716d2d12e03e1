"""Products and convolutions, and the arithmetic that is moved into them."""

from functools import partial

import numpy as np

from plain import Within, conv, exactly, model, normal, product, rng, softmax

MATMUL = "(float[n,k] x) => (float[] y) { y = MatMul(x, w) }"
CONV = "(float[1,c,64,64] x) => (float[] y) { y = Conv<pads=[1,1,1,1]>(x, w) }"
padded_conv = partial(conv, pad=1)


def large_feature_that_outputs_ignore():
    """One feature is an amount or a Unix time, and some outputs have the weight 0 for it."""
    w = normal(128, 128)
    w[6, :12] = 0
    inputs = [np.where(np.arange(128) == 6, np.float32(large), normal(64, 128)) for large in (1e4, 1e6, 1.7e9)]
    yield model(MATMUL, w=w), [({"x": x}, [product(x, w)]) for x in inputs]


def large_weight_times_zero():
    """A mask is folded into the weights, and the input that switches it on is 0."""
    x, w = normal(64, 128), normal(128, 128)
    w[7, 9], x[:, 7] = -1e9, 0
    yield model(MATMUL, w=w), [({"x": x}, [product(x, w)])]


def largest_float_as_input():
    """nan_to_num turns an infinity into the largest float, and small weights keep the result finite."""
    x, w = normal(64, 256), normal(256, 256) / 16
    x[3, 6] = np.finfo(np.float32).max
    yield model(MATMUL, w=w), [({"x": x}, [product(x, w)])]


def whole_numbers_stay_whole():
    """A lookup is written as a product with one-hot rows."""
    x, ids = np.eye(256)[rng.randint(0, 256, 64)], rng.randint(1, 50000, (256, 256))
    net = model("(float[n,k] x) => (int64[] y) { found = MatMul(x, w) y = Cast<to=7>(found) }", w=np.float32(ids))
    yield net, [({"x": x}, [exactly(x @ ids)])]


def no_data_pixel():
    """A raster marks a missing pixel with a large value. Windows that do not hold it must not feel it."""
    w, runs = normal(32, 12, 3, 3) / 10, []
    for mark in -9999, 65535, -(2.0**31):
        x = np.abs(normal(1, 12, 64, 64))
        x[..., 10, 10] = mark
        runs.append(({"x": x}, [product(x, w, padded_conv)]))
    yield model(CONV, w=w), runs


def holes_stay_zero():
    """Inpainting convolves a mask, and asks where the result is 0."""
    x = np.ones((1, 64, 64, 64), np.float32)
    x[..., 18:47, 21:50] = 0
    for w in np.ones((64, 64, 3, 3), np.float32), normal(64, 64, 3, 3):
        yield model(CONV, w=w), [({"x": x}, [product(x, w, padded_conv)])]


def constant_added_to_stacked_products():
    """Each sample's product gets a bias of its own."""
    a, b, bias = normal(8, 64, 64) / 3, normal(8, 64, 64) / 3, 3 * normal(8, 64, 64)
    text = """(float[8,64,64] a, float[8,64,64] b) => (float[] y) {
        scores = MatMul(a, b)
        biased = Add(scores, bias)
        y = Softmax<axis=-1>(biased) }"""
    shares = softmax(np.float64(a) @ b + bias)
    yield model(text, bias=bias), [({"a": a, "b": b}, [Within(shares, 1e-4 * shares)])]


def unread_text_input():
    """A table's key column is an input that nothing reads."""
    w, runs = normal(64, 64) / 8, []
    for x in normal(4, 64), normal(256, 64):
        first = product(x, w)
        second = product(np.maximum(first.truth, 0), w)
        expected = Within(second.truth, second.error + first.error @ np.abs(w))
        runs.append(({"x": x, "key": np.full(len(x), "a", object)}, [expected]))
    text = "(float[n,64] x, string[n] key) => (float[] y) { a = MatMul(x, w) b = Relu(a) y = MatMul(b, w) }"
    yield model(text, w=w), runs


def division_before_floor():
    """Sums of whole numbers are put into bins."""
    x = np.float32(rng.randint(0, 256, (4000, 4)))
    sums = x.sum(1, keepdims=True)
    steps = {
        "Floor(scaled)": np.floor,
        "Ceil(scaled)": np.ceil,
        "Round(scaled)": np.round,
        "Cast<to=6>(scaled)": np.trunc,
        "Less(scaled, limit)": lambda scaled: scaled < 51,
    }
    nodes = " ".join(f"step{at} = {step} y{at} = Cast<to=1>(step{at})" for at, step in enumerate(steps))
    outputs = ", ".join(f"float[] y{at}" for at in range(len(steps)))
    for operator, by, scale in ("Div", 10, np.divide), ("Div", 6, np.divide), ("Mul", 0.1, np.multiply):
        text = f"(float[n,4] x) => ({outputs}) {{ sum = MatMul(x, w) scaled = {operator}(sum, by) {nodes} }}"
        net, scaled = model(text, w=np.ones((4, 1)), by=float(by), limit=51.0), scale(sums, np.float32(by))
        yield net, [({"x": x}, [exactly(step(scaled)) for step in steps.values()])]


def box_filter_of_white():
    """A blur is written as a sum and a division."""
    for weight in 1, 0.25:
        text = "(float[1,4,20,20] x) => (float[] y) { sum = Conv<group=4>(x, w) y = Div(sum, total) }"
        net = model(text, w=np.full((4, 1, 7, 7), weight, np.float32), total=49.0 * weight)
        yield net, [({"x": np.full((1, 4, 20, 20), 255.0)}, [exactly(np.full((1, 4, 14, 14), 255))])]


def scaled_weights_that_would_overflow():
    """The least float is a mask among the weights, and a scale follows."""
    x, w = normal(3, 8), normal(8, 8)
    w[2, 3], x[:, 2] = np.finfo(np.float32).min, 0
    net = model("(float[n,8] x) => (float[] y) { sum = MatMul(x, w) y = Mul(sum, gain) }", w=w, gain=4.0)
    yield net, [({"x": x}, [product(x, 4 * np.float64(w))])]


def rounding_by_a_large_addend():
    """Adding 1.5 * 2^23 and taking it away again rounds to whole numbers."""
    x, w = np.float32(rng.randint(-99, 99, (5, 8))), np.float32(rng.randint(-99, 99, (8, 8))) / 16
    text = "(float[n,8] x) => (float[] y) { sum = MatMul(x, w) raised = Add(sum, large) y = Sub(raised, large) }"
    yield model(text, w=w, large=1.5 * 2**23), [({"x": x}, [exactly(np.round(x @ w))])]


def filters_that_come_with_each_run():
    """Nothing that was learnt or packed for one run's filters may reach the next."""
    for inputs, outputs, size in (24, 40, 3), (3, 7, 5), (40, 3, 1):
        pad, runs = size // 2, []
        for fault in "none", "NaN weight", "whole numbers", "outlier", "unused tap":
            x, w = normal(1, inputs, 64, 64), normal(outputs, inputs, size, size)
            if fault == "NaN weight":
                w[1, 2, pad, pad] = np.nan
            elif fault == "whole numbers":
                x, w = np.round(9 * x), np.round(9 * w)
            elif fault == "outlier":
                x[0, 1, 30, 30] = 1e9
            elif fault == "unused tap":
                w[:, :, 0, 0], x[0, :, 20, 20] = 0, 1e6
            expected = product(x, w, partial(conv, pad=pad))
            runs.append(({"x": x, "w": w}, [exactly(expected.truth) if fault == "whole numbers" else expected]))
        operands = f"float[1,{inputs},64,64] x, float[{outputs},{inputs},{size},{size}] w"
        yield model(f"({operands}) => (float[] y) {{ y = Conv<pads={[pad] * 4}>(x, w) }}"), runs


def batch_norm_and_relu_before_a_pointwise_convolution():
    """As in DenseNet, on a joined image. What the Relu cuts off is exactly 0, and a NaN stays."""
    x, w, scale, shift = normal(2, 21, 9, 11), normal(70, 42, 1, 1), normal(42, 1, 1), normal(42, 1, 1)
    x[0, 3, 4, 5], x[1, :, 2, 2], scale[3::21] = np.nan, -1e6, 1
    text = """(float[n,21,9,11] x) => (float[] y) { both = Concat<axis=1>(x, x)
        scaled = Mul(both, scale) shifted = Add(scaled, shift) active = Relu(shifted) y = Conv(active, w) }"""
    active = np.maximum(np.concatenate([x, x], 1) * scale + shift, 0)
    yield model(text, w=w, scale=scale, shift=shift), [({"x": x}, [product(active, w, conv)])]
