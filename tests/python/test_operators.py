"""Operators with seeded random attributes, at old and new opsets, against ONNX Runtime.

ONNX's suite has fixed sizes and the newest opset only. Here each model also runs with symbolic sizes, and with its
lists of sizes as inputs, which take other ways through the loader.
"""

import re
import zlib

import numpy as np
import onnxruntime
import pytest
from onnx import defs, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import glow_onnxifi
from models import serialized
from onnx_suite import ROOT

ROUNDS = 30
INT64 = np.iinfo(np.int64)


class Draw:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def int(self, low, high):
        return int(self.random.integers(low, high + 1))

    def ints(self, count, low, high):
        return [self.int(low, high) for _ in range(count)]

    def pick(self, *choices):
        return choices[self.int(0, len(choices) - 1)]

    def shape(self, least_rank=1, most_rank=4, low=1):
        return self.ints(self.int(least_rank, most_rank), low, 5)

    def floats(self, shape, scale=1.0):
        return np.asarray(self.random.uniform(-scale, scale, shape), np.float32)

    def axis(self, rank):
        return self.int(-rank, rank - 1)

    def axes(self, rank):
        return [int(axis) - self.pick(0, rank) for axis in self.random.permutation(rank)[: self.int(1, rank)]]


class Parameter:
    """An input that models usually give as a constant."""

    def __init__(self, values, dtype=np.int64):
        self.array = np.asarray(values, dtype)


def node(op, opset, *inputs, outputs=1, **attributes):
    return op, opset, inputs, outputs, attributes


def slices(d):
    shape = d.shape(low=0)
    axes = d.axes(len(shape))
    starts = [d.pick(d.int(-7, 7), d.int(-2, 2), INT64.min, INT64.max) for _ in axes]
    if d.pick(False, False, True):
        return node("Slice", 9, d.floats(shape), starts=starts, ends=d.ints(len(axes), -7, 7), axes=axes)
    steps = [d.pick(1, 1, 2, 3, -1, -2) for _ in axes]
    ends = [d.pick(d.int(-7, 7), INT64.max if step > 0 else INT64.min) for step in steps]
    return node("Slice", 13, d.floats(shape), *map(Parameter, (starts, ends, axes, steps)))


def reshapes(d):
    shape = d.shape(2)
    target = [d.pick(0, shape[0]), *map(int, d.random.permutation(shape[1:])), 1]
    target[d.int(0, len(target) - 1)] = d.pick(-1, None)
    known = np.prod([shape[0] if size == 0 else size for size in target if size not in (-1, None)])
    target = [np.prod(shape) // known if size is None else size for size in target]
    return node("Reshape", d.pick(7, 14), d.floats(shape), Parameter(target))


def pads(d):
    shape, mode = d.ints(d.int(1, 4), 4, 6), d.pick("constant", "edge", "reflect", "wrap")
    amounts = d.ints(2 * len(shape), -1, 1) if d.pick(True, False) else d.ints(2 * len(shape), 0, 3)
    if mode != "wrap" and d.pick(True, False):
        return node("Pad", 7, d.floats(shape), pads=amounts, mode=mode, value=1.5)
    return node("Pad", 19, d.floats(shape), Parameter(amounts), Parameter(2, np.float32), mode=mode)


def repeats(d):
    shape = d.shape()
    if d.pick(True, False):
        return node("Tile", 13, d.floats(shape), Parameter(d.ints(len(shape), 0, 3)))
    own, target = ([d.pick(size, 1) for size in shape[d.int(0, len(shape) - 1) :]] for _ in range(2))
    return node("Expand", 13, d.floats(own), Parameter(target))


def splits(d):
    shape, sizes = d.shape(), d.ints(d.int(1, 3), 1, 3)
    axis = d.axis(len(shape))
    shape[axis] = sum(sizes)
    if d.pick(True, False):
        return node("Split", 11, d.floats(shape), outputs=len(sizes), axis=axis, split=sizes)
    return node("Split", 18, d.floats(shape), Parameter(sizes), outputs=len(sizes), axis=axis)


def unit_axes(d):
    x = d.floats(d.ints(3, 1, 2))
    return d.pick(
        node("Squeeze", d.pick(7, 13), x),
        node("Unsqueeze", 11, x, axes=d.axes(4)[:1]),
        node("Unsqueeze", 13, x, Parameter([4, -4])),
        node("Flatten", 13, x, axis=d.int(-3, 3)),
    )


def window(d, rank, dilated=True):
    kernel, attributes = d.ints(rank, 1, 3), {"strides": d.ints(rank, 1, 3)}
    if d.pick(True, False):
        attributes["pads"] = [d.int(0, size - 1) for size in kernel * 2]
        attributes["dilations"] = d.ints(rank, 1, 2 if dilated else 1)
    else:
        # With a stride beyond the kernel, runtimes disagree on whether "same" padding may be negative.
        attributes["strides"] = list(map(min, attributes["strides"], kernel))
        attributes["auto_pad"] = d.pick("SAME_UPPER", "SAME_LOWER", "VALID")
    return {"kernel_shape": kernel, **attributes}


def convolutions(d):
    rank, groups, depth, filters = d.int(1, 3), d.int(1, 2), d.int(1, 3), d.int(1, 3)
    attributes, op = window(d, rank), d.pick("Conv", "ConvTranspose")
    x = d.floats([d.int(1, 2), groups * depth, *d.ints(rank, 5, 7)])
    leading = [groups * filters, depth] if op == "Conv" else [groups * depth, filters]
    weights = Parameter(d.floats([*leading, *attributes["kernel_shape"]]), np.float32)
    if op == "ConvTranspose" and "pads" in attributes:
        attributes["output_padding"] = [d.int(0, stride - 1) for stride in attributes["strides"]]
    return node(op, 11, x, weights, d.floats([groups * filters]), group=groups, **attributes)


def pools(d):
    rank, op = d.int(1, 3), d.pick("MaxPool", "AveragePool", "LpPool")
    x, attributes = d.floats([2, 2, *d.ints(rank, 5, 8)]), window(d, rank, dilated=op != "AveragePool")
    attributes["ceil_mode"] = d.int(0, 1) if "pads" in attributes else 0
    if op == "MaxPool":
        return node(op, 22, x, outputs=2, storage_order=d.int(0, 1), **attributes)
    return node(
        op, 22, x, **attributes, **({"p": d.int(1, 3)} if op == "LpPool" else {"count_include_pad": d.int(0, 1)})
    )


def resizes(d):
    x, scales = d.floats([1, 2, *d.ints(2, 4, 9)]), [1, 1, *(d.pick(0.5, 0.7, 1, 1.5, 2, 3) for _ in range(2))]
    if d.pick(False, False, True):
        mode, larger = d.pick("nearest", "linear"), [max(1.0, float(scale)) for scale in scales]
        old = node("Upsample", 7, x, scales=larger, mode=mode)
        return d.pick(old, node("Resize", 10, x, Parameter(scales, np.float32), mode=mode))
    modes = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
    attributes = {"mode": d.pick("nearest", "linear", "cubic"), "coordinate_transformation_mode": d.pick(*modes)}
    if attributes["mode"] == "nearest":
        # Where a position falls exactly between two pixels, the last bit of a quotient would decide.
        attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": d.pick("floor", "ceil")}
        return node("Resize", 19, x, None, Parameter(scales, np.float32), **attributes)
    attributes["exclude_outside"] = d.int(0, 1) if attributes["mode"] == "cubic" else 0
    target = d.pick([Parameter(scales, np.float32)], [None, Parameter([1, 2, *d.ints(2, 2, 12)])])
    return node("Resize", 19, x, None, *target, **attributes)


def reductions(d):
    names = ("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
    op, x = "Reduce" + d.pick(*names), d.floats(d.shape())
    axes, keep = d.axes(x.ndim), d.int(0, 1)
    return d.pick(
        node(op, 11, x, axes=axes, keepdims=keep), node(op, 18, x, Parameter(axes), keepdims=keep), node(op, 18, x)
    )


def lines(d):
    x = d.floats(d.shape(2), 4)
    axis = d.axis(x.ndim)
    return d.pick(
        node(d.pick("Softmax", "LogSoftmax", "Hardmax"), d.pick(11, 13), x, axis=axis),
        node(d.pick("ArgMax", "ArgMin"), 13, x.round(), axis=axis, select_last_index=d.int(0, 1), keepdims=d.int(0, 1)),
        node("CumSum", 14, x, Parameter(axis), exclusive=d.int(0, 1), reverse=d.int(0, 1)),
        node("TopK", 11, x.round(), Parameter([d.int(1, x.shape[axis])]), outputs=2, axis=axis, largest=d.int(0, 1)),
        node("LpNormalization", 13, x, axis=axis, p=d.int(1, 2)),
        node("Unique", 11, x.round() + 0, outputs=4, sorted=d.int(0, 1), **d.pick({}, {"axis": axis})),
        node("Compress", 11, x, d.floats([x.shape[axis]]) > 0, axis=axis),
        node("NonZero", 13, x.round()),
    )


def normalizations(d):
    x = d.floats([2, 6, *d.ints(2, 2, 4)])
    scale, bias, mean = (d.floats([6]) for _ in range(3))
    axis = d.axis(4)
    return d.pick(
        node("BatchNormalization", d.pick(7, 9, 15), x, scale, bias, mean, abs(d.floats([6])) + 0.1),
        node("InstanceNormalization", 7, x, scale, bias),
        node("GroupNormalization", 21, x, scale, bias, num_groups=d.pick(1, 2, 3, 6)),
        node("LayerNormalization", 17, x, d.floats(x.shape[axis:]), d.floats(x.shape[axis:]), outputs=3, axis=axis),
        node("LRN", 13, x, size=d.pick(1, 3, 5), alpha=0.5, bias=2.0),
    )


def contractions(d):
    sizes = dict(zip("abcde", d.ints(5, 1, 4), strict=True))
    terms = ["".join(d.pick(*"abcde") for _ in range(d.int(1, 3))) for _ in range(d.int(1, 3))]
    kept = "".join(label for label in d.random.permutation(sorted(set("".join(terms)))) if d.pick(True, False))
    batch = d.pick([], [2, 3])
    dots = "..." if batch else ""
    equation = ",".join(dots + term for term in terms) + d.pick("", f"->{dots}{kept}")
    return node(
        "Einsum", 12, *(d.floats(batch + [sizes[label] for label in term]) for term in terms), equation=equation
    )


def lookups(d):
    x = d.floats(d.shape(2))
    axis, length = d.axis(x.ndim), d.int(1, x.ndim - 1)
    part = [d.int(1, size) for size in x.shape]
    indices = d.random.integers(-x.shape[axis], x.shape[axis], part)
    tuples = np.stack([d.random.integers(-size, size, (x.shape[0], 2)) for size in x.shape[1 : 1 + length]], axis=-1)
    rows, reduction = d.random.integers(0, x.shape[0], (3, 1)), d.pick("add", "mul", "max", "min")
    return d.pick(
        node("Gather", 13, x, indices, axis=axis),
        node("GatherElements", 13, x, indices, axis=axis),
        node("GatherND", 13, x, tuples, batch_dims=1),
        node("ScatterElements", 18, x, indices, d.floats(part), axis=axis, reduction=reduction),
        node("ScatterND", 18, x, rows, d.floats([3, *x.shape[1:]]), reduction=reduction),
        node("OneHot", 11, indices, Parameter(4), Parameter([-1, 2], np.float32), axis=axis),
        node("Trilu", 14, x, Parameter(d.int(-3, 3)), upper=d.int(0, 1)),
    )


def ranges(d):
    dtype, unit = d.pick((np.int64, 1), (np.int32, 1), (np.float32, 1), (np.float32, 0.25))
    bounds = (d.int(-9, 9), d.int(-9, 9), d.pick(-3, -1, 1, 2))
    return node("Range", 11, *(Parameter(bound * unit, dtype) for bound in bounds))


def samplings(d):
    rank = d.int(2, 3)
    x, grid = d.floats([2, 3, *d.ints(rank, 2, 5)]), d.floats([2, *d.ints(rank, 1, 4), rank], 2.5)
    mode, padding = d.pick("linear", "nearest", *(["cubic"] * (rank == 2))), d.pick("zeros", "border", "reflection")
    return node("GridSample", 20, x, grid, mode=mode, padding_mode=padding, align_corners=d.int(0, 1))


def unfoldings(d):
    kernel, strides, dilations, pads, image = d.ints(2, 1, 3), d.ints(2, 1, 2), d.ints(2, 1, 2), d.ints(4, 0, 2), [6, 7]
    stops = [(image[i] + pads[i] + pads[i + 2] - dilations[i] * (kernel[i] - 1) - 1) // strides[i] + 1 for i in (0, 1)]
    taps, attributes = np.prod(kernel), {"strides": strides, "dilations": dilations, "pads": pads}
    if d.pick(True, False):
        return node(
            "Col2Im", 18, d.floats([2, 3 * taps, np.prod(stops)]), Parameter(image), Parameter(kernel), **attributes
        )
    groups, offset_groups = d.int(1, 2), d.pick(1, 2, 4)
    x, weights = d.floats([2, 4, *image]), Parameter(d.floats([6, 4 // groups, *kernel]), np.float32)
    offsets, mask = d.floats([2, offset_groups * taps * 2, *stops], 3), d.floats([2, offset_groups * taps, *stops])
    return node(
        "DeformConv",
        19,
        x,
        weights,
        offsets,
        d.floats([6]),
        mask,
        group=groups,
        offset_group=offset_groups,
        **attributes,
    )


def overlapping_blocks(d, dilated=False):
    rank = d.int(1, 3)
    kernel, strides, pads = d.ints(rank, 1, 4), d.ints(rank, 1, 3), d.ints(2 * rank, 0, 2)
    dilations = d.ints(rank, 1, 1 + (dilated or rank == 2))
    kernel[-1], strides[-1] = d.pick((kernel[-1], strides[-1]), (20, 8), (9, 11))
    extents = [dilation * (size - 1) + 1 for dilation, size in zip(dilations, kernel, strict=True)]
    image = [extent + d.int(0, 3 * stride) for extent, stride in zip(extents, strides, strict=True)]
    stops = [(image[i] + pads[i] + pads[i + rank] - extents[i]) // strides[i] + 1 for i in range(rank)]
    x = d.floats([d.int(1, 2), d.int(1, 3) * np.prod(kernel), np.prod(stops)])
    return node("Col2Im", 18, x, Parameter(image), Parameter(kernel), strides=strides, dilations=dilations, pads=pads)


def detections(d):
    x, corners = d.floats([2, 3, 9, 11]), np.sort(d.floats([4, 2, 2], 9) + 5, axis=1).reshape(4, 4)
    images, count = d.random.integers(0, 2, 4), d.int(1, 60)
    bins = {"output_height": d.int(1, 3), "output_width": 2, "sampling_ratio": d.int(0, 2), "spatial_scale": 0.8}
    limits = Parameter([d.int(0, 40)]), Parameter([d.pick(0, 0.3, 0.6)], np.float32), Parameter([-0.5], np.float32)
    return d.pick(
        node("RoiAlign", d.pick(10, 16), x, corners, images, mode=d.pick("avg", "max"), **bins),
        node("MaxRoiPool", 13, x, np.c_[images, corners].astype(np.float32), pooled_shape=[2, 3], spatial_scale=0.8),
        node(
            "NonMaxSuppression",
            11,
            abs(d.floats([2, count, 4])),
            d.floats([2, 3, count]),
            *limits,
            center_point_box=d.int(0, 1),
        ),
    )


def experiments(d):
    x, factors = d.floats([2, 3, 6, 7]), {"alpha": 1.5, "beta": -0.5}
    return d.pick(
        node(d.pick("Affine", "ParametricSoftplus", "ScaledTanh"), 7, x, **factors),
        node("Scale", 7, x, scale=3.0),
        node("ImageScaler", 7, x, scale=0.5, bias=[1.0, 2.0, 3.0]),
        node("Crop", 7, x, border=d.ints(4, 0, 2), **d.pick({}, {"scale": [2, 3]})),
        node("DynamicSlice", 9, x, *map(Parameter, ([1, -4], [9, -1], [3, 2]))),
        # Caffe, where it comes from, normalizes image by image. ONNX Runtime pools the batch.
        node("MeanVarianceNormalization", 7, x, across_channels=d.int(0, 1), normalize_variance=d.int(0, 1)),
    )


FAMILIES = [
    *(slices, reshapes, pads, repeats, splits, unit_axes, convolutions, pools, resizes, reductions, lines),
    *(normalizations, contractions, lookups, ranges, samplings, unfoldings, overlapping_blocks, detections),
    experiments,
]

# How much the model declares: each input's shape, and whether parameters are constants.
FORMS = {
    "fixed": (lambda name, shape: shape, True),
    "symbolic": (lambda name, shape: [f"{name}_{axis}" for axis in range(len(shape))], True),
    "parameters as inputs": (lambda name, shape: shape, False),
    "no ranks": (lambda name, shape: None, False),
}


def model_and_feed(case, form):
    (op, opset, inputs, output_count, attributes), (declare, has_constants) = case, FORMS[form]
    names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
    feed, constants = {}, []
    for name, value in zip(names, inputs, strict=True):
        if isinstance(value, Parameter) and has_constants:
            constants.append(numpy_helper.from_array(value.array, name))
        elif value is not None:
            feed[name] = value.array if isinstance(value, Parameter) else value
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), declare(name, array.shape))
        for name, array in feed.items()
    ]
    outputs = [f"y{index}" for index in range(output_count)]
    nodes = [helper.make_node(op, names, outputs, **attributes)]
    graph = helper.make_graph(nodes, op, ports, list(map(helper.make_empty_tensor_value_info, outputs)), constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), feed


def cases_of(family):
    return [family(Draw([zlib.crc32(family.__name__.encode()), seed])) for seed in range(ROUNDS)]


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_random_nodes_match_onnx_runtime(family):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    for case in cases_of(family):
        model, feed = model_and_feed(case, "fixed")
        expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)
        for form in FORMS:
            model, feed = model_and_feed(case, form)
            for backend in ("Interpreter", "CPU"):
                found = glow_onnxifi.InferenceSession(model.SerializeToString(), backend=backend).run(None, feed)
                place = f"{form} on {backend}: {helper.printable_node(model.graph.node[0])} at opset {case[1]}"
                for got, want in zip(found, expected, strict=True):
                    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, err_msg=place, strict=True)


def test_dilated_blocks_match_the_reference_in_any_rank():
    """ONNX Runtime's Col2Im is wrong with dilations, unless it has two axes."""
    for seed in range(10):
        model, feed = model_and_feed(overlapping_blocks(Draw([seed]), dilated=True), "fixed")
        found = glow_onnxifi.InferenceSession(model.SerializeToString()).run(None, feed)[0]
        np.testing.assert_allclose(found, ReferenceEvaluator(model).run(None, feed)[0], rtol=1e-4, atol=1e-5)


def test_every_standard_operator_loads_from_its_first_opset():
    listed, domain = {}, None
    for line in (ROOT / "docs" / "operators.md").read_text().splitlines():
        if line.startswith("### "):
            domain = line.removeprefix("### ")
        elif row := re.fullmatch(r"\| (\w+) \| (\d+) \|", line):
            listed[domain, row[1]] = int(row[2])
    schemas = [schema for schema in defs.get_all_schemas_with_history() if schema.domain == ""]
    missing = {schema.name for schema in schemas if listed.get(("ai.onnx", schema.name), 99) > schema.since_version}
    assert missing == {"ImageDecoder"}


def test_sizes_that_outgrow_their_expressions_still_give_one_graph():
    step = """
        size{0} = Shape(v{0})  half{0} = Div(size{0}, two)  cut{0} = Sub(half{0}, one)
        head{0} = Slice(v{0}, zero, half{0})  tail{0} = Slice(v{0}, cut{0}, size{0})
        v{1} = Concat<axis = 0>(tail{0}, head{0})
    """
    steps = "".join(step.format(index, index + 1) for index in range(12))
    constants = "<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}>"
    session = glow_onnxifi.InferenceSession(
        serialized(f"rolls (float[n] v0) => (float[m] v12) {constants} {{{steps}}}")
    )
    assert session.describe(), "the graph should be built before the first run"
    for length in (2, 7):
        expected = x = np.arange(length, dtype=np.float32)
        for _ in range(12):
            expected = np.r_[expected[len(expected) // 2 - 1 :], expected[: len(expected) // 2]]
        np.testing.assert_array_equal(session.run(None, {"v0": x})[0], expected, strict=True)
