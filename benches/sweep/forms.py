"""The common forms of each operator. The sweep tries each in all element types."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..operators import WORDS, Operator, Random, families, fed, op, weight

TYPES = [
    "float32",
    "float64",
    "float16",
    "int64",
    "int32",
    "int16",
    "int8",
    "uint64",
    "uint32",
    "uint16",
    "uint8",
    "bool",
    "object",
]

UNARY = """Abs Asinh Atan BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Floor HardSigmoid HardSwish Hardmax IsInf IsNaN
    LeakyRelu LogSoftmax LpNormalization Mish Neg Not Relu Round Selu Shrink Sign Sinh Softplus Softsign Tan Tanh
    ThresholdedRelu Identity Flatten NonZero Trilu EyeLike Dropout RandomNormalLike RandomUniformLike"""
UNARY_ON_FRACTIONS = "Acos Acosh Asin Atanh Log Reciprocal Sqrt"
BINARY = """And BitwiseAnd BitwiseOr BitwiseXor Div Equal GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul Or PRelu
    Sub Sum Xor StringConcat"""
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
CAST_TO = {"float32": 1, "uint8": 2, "int32": 6, "int64": 7, "bool": 9, "float64": 11}


def elementwise(rows: int, width: int) -> dict[str, Operator]:
    matrix, fractions = fed(rows, width), Random((rows, width), is_positive=True)
    return {
        **{name: op(name, matrix) for name in UNARY.split()},
        **{name: op(name, fractions) for name in UNARY_ON_FRACTIONS.split()},
        **{name: op(name, matrix, matrix) for name in BINARY.split()},
        **{f"Cast-to-{name}": op("Cast", fractions, to=code) for name, code in CAST_TO.items()},
        "Pow-tensors": op("Pow", fractions, fractions),
        "Pow-root": op("Pow", fractions, 1.5),
        "Mod-fmod": op("Mod", matrix, matrix, fmod=1),
        "BitShift": op("BitShift", matrix, matrix, direction="LEFT"),
        "Clip": op("Clip", matrix, 1.0, 3.0),
        "Add-row": op("Add", matrix, weight(width)),
        "Where": op("Where", replace(matrix, dtype="bool"), matrix, matrix),
        "QuantizeLinear": op("QuantizeLinear", matrix, 0.1, np.uint8(128)),
        "DequantizeLinear": op("DequantizeLinear", matrix, np.float32(0.1)),
        "DynamicQuantizeLinear": op("DynamicQuantizeLinear", matrix, outputs=3),
    }


def along_axes(rows: int, width: int) -> dict[str, Operator]:
    matrix, fractions, vector = fed(rows, width), Random((rows, width), is_positive=True), weight(width)
    sides = {"rows": [1], "columns": [0], "all": [0, 1]}
    return {
        **{
            f"Reduce{name}-{side}": op(f"Reduce{name}", fractions, axes)
            for name in REDUCTIONS.split()
            for side, axes in sides.items()
        },
        "ArgMax-columns": op("ArgMax", matrix, axis=0),
        "ArgMin": op("ArgMin", matrix, axis=1),
        "CumSum-columns": op("CumSum", matrix, 0),
        "CumProd": op("CumProd", fractions, 1, opset=26),
        "TopK-all": op("TopK", matrix, [width], outputs=2),
        "Unique": op("Unique", fed(rows * width // 8)),
        "RMSNormalization": op("RMSNormalization", matrix, vector, opset=23),
        "DFT": op("DFT", fed(rows, 256, 1), None, 1, onesided=1),
        "STFT": op("STFT", fed(1, rows * 128, 1), 128, weight(512)),
        "Det": op("Det", fed(rows, 8, 8)),
    }


def moving(rows: int, width: int) -> dict[str, Operator]:
    matrix, places = fed(rows, width), fed(rows, width, limit=rows)
    return {
        "Split": op("Split", matrix, axis=1, num_outputs=3, outputs=3),
        "Tile": op("Tile", matrix, [2, 2]),
        "Expand": op("Expand", fed(rows, 1), [rows, width]),
        "Pad": op("Pad", matrix, [1, 1, 1, 1]),
        "Slice-backward": op("Slice", matrix, [-1], [-(1 << 30)], [1], [-1]),
        "Compress": op("Compress", matrix, Random((rows,), dtype="bool"), axis=0),
        "Gather-columns": op("Gather", matrix, fed(width, limit=width), axis=1),
        "GatherND": op("GatherND", matrix, fed(rows, 1, limit=rows)),
        "ScatterND": op("ScatterND", matrix, np.arange(0, rows, 2)[:, None], fed(rows // 2, width)),
        "ScatterElements-add": op("ScatterElements", matrix, places, matrix, reduction="add"),
        "ScatterElements-max": op("ScatterElements", matrix, places, matrix, reduction="max"),
        "OneHot": op("OneHot", fed(rows, limit=width), width, weight(2)),
        "ReverseSequence": op("ReverseSequence", fed(rows, 4, width // 4), fed(4, limit=rows)),
    }


def on_images(c: int, side: int) -> dict[str, Operator]:
    image, volume, line = fed(1, c, side, side), fed(1, c // 2, 6, side // 2, side // 2), weight(c)
    boxes, same = (np.arange(side)[:, None] % 7 + [0.0, 1, 6, 6]), [1] * 4
    grid = np.float32(0.1), np.uint8(3)
    return {
        "BatchNormalization": op("BatchNormalization", image, line, line, line, replace(line, is_positive=True)),
        "GroupNormalization": op("GroupNormalization", image, line, line, num_groups=4, opset=21),
        "MeanVarianceNormalization": op("MeanVarianceNormalization", image),
        "LRN": op("LRN", image, size=5),
        "GlobalMaxPool": op("GlobalMaxPool", image),
        "GlobalLpPool": op("GlobalLpPool", image),
        "LpPool": op("LpPool", image, kernel_shape=[2, 2], strides=[2, 2]),
        "MaxPool-indices": op("MaxPool", image, kernel_shape=[2, 2], strides=[2, 2], outputs=2),
        "MaxPool-3d": op("MaxPool", volume, kernel_shape=[2] * 3, strides=[2] * 3),
        "DepthToSpace": op("DepthToSpace", image, blocksize=2, mode="CRD"),
        "SpaceToDepth": op("SpaceToDepth", image, blocksize=2),
        "Resize-cubic": op("Resize", image, None, [1.0, 1.0, 2.0, 2.0], mode="cubic"),
        "Resize-antialias": op("Resize", image, None, [1.0, 1.0, 0.5, 0.5], mode="linear", antialias=1),
        "RoiAlign": op("RoiAlign", image, boxes, np.zeros(side, np.int64), output_height=7, output_width=7),
        "AffineGrid": op("AffineGrid", fed(4, 2, 3), [4, c, side, side]),
        "Col2Im": op("Col2Im", fed(1, c * 9, side * side), [side, side], [3, 3], pads=same),
        "Conv-depthwise-3d": op("Conv", volume, weight(c // 2, 1, 3, 3, 3), pads=[1] * 6, group=c // 2),
        "ConvTranspose-depthwise": op("ConvTranspose", image, weight(c, 1, 4, 4), strides=[2, 2], group=c, pads=same),
        "DeformConv": op("DeformConv", image, weight(c, c, 3, 3), fed(1, 18, side, side), pads=same),
        "ConvInteger": op("ConvInteger", image, weight(c, c, 3, 3), pads=same),
        "QLinearConv": op("QLinearConv", image, *grid, weight(c, c, 3, 3), *grid, *grid, pads=same),
    }


def products(rows: int, width: int) -> dict[str, Operator]:
    matrix, square, heads, hidden = fed(rows, width), weight(width, width), fed(1, 4, rows, 64), width // 2
    angles, grid = fed(1, rows, 32), (np.float32(0.1), np.uint8(3))
    return {
        "Gemm": op("Gemm", matrix, square, weight(width), transB=1),
        "MatMul-both-fed": op("MatMul", matrix, fed(width, width)),
        "MatMulInteger": op("MatMulInteger", matrix, square),
        "MatMulInteger-both-fed": op("MatMulInteger", matrix, fed(width, width)),
        "QLinearMatMul": op("QLinearMatMul", matrix, *grid, square, *grid, *grid),
        "Attention": op("Attention", heads, heads, heads, is_causal=1, opset=23),
        "RotaryEmbedding": op("RotaryEmbedding", heads, angles, angles, opset=23),
        "RNN": op("RNN", fed(rows // 4, 1, hidden), *[weight(1, hidden, hidden)] * 2, hidden_size=hidden),
    }


def classical(rows: int, width: int) -> dict[str, Operator]:
    matrix, column, words = fed(rows, width), fed(8 * rows, 1), WORDS.tolist()
    numbers, labels = np.random.default_rng(0).normal(size=8 * width).tolist(), list(range(8))
    vectors: dict[str, Any] = {"support_vectors": numbers, "coefficients": numbers[:8], "n_supports": 8, "rho": [0.5]}
    forms = {
        "Scaler": op("Scaler", matrix, offset=numbers[:width], scale=numbers[:width]),
        "Normalizer": op("Normalizer", matrix, norm="L2"),
        "Binarizer": op("Binarizer", matrix),
        "Imputer": op("Imputer", matrix, imputed_value_floats=[0.5], replaced_value_float=1.0),
        "ArrayFeatureExtractor": op("ArrayFeatureExtractor", matrix, list(range(0, width, 3))),
        "LinearRegressor": op("LinearRegressor", matrix, coefficients=numbers[:width], intercepts=[0.5]),
        "LinearClassifier": op(
            "LinearClassifier", matrix, coefficients=numbers, intercepts=numbers[:8], classlabels_ints=labels, outputs=2
        ),
        "SVMRegressor": op("SVMRegressor", matrix, kernel_type="RBF", kernel_params=[0.01, 0.0, 3.0], **vectors),
        "OneHotEncoder": op("OneHotEncoder", column, cats_int64s=list(range(50))),
        "OneHotEncoder-words": op("OneHotEncoder", replace(column, dtype="object"), cats_strings=words),
        "LabelEncoder": op("LabelEncoder", column, keys_int64s=labels, values_int64s=labels),
        "LabelEncoder-words": op("LabelEncoder", column, keys_strings=words, values_int64s=list(range(100))),
    }
    return {name: replace(form, op_type=f"ai.onnx.ml.{form.op_type}") for name, form in forms.items()}


def all_forms(channels: int, side: int, rows: int, width: int) -> dict[str, Operator]:
    forms = families(channels, side, rows, width) | on_images(channels, side)
    for family in (elementwise, along_axes, moving, products, classical):
        forms |= family(rows, width)
    return forms


def in_each_type(form: Operator) -> list[Operator]:
    is_typed = any(isinstance(operand, Random) and not operand.limit and not operand.dtype for operand in form.operands)
    # ONNX defines neither the sum of strings nor a string among numeric categories.
    is_numeric = "reduction" in form.attributes or "cats_int64s" in form.attributes
    types = [dtype for dtype in TYPES if not (is_numeric and dtype == "object")]
    if form.op_type == "ReduceLogSumExp":
        # On integers, ONNX Runtime gives a wrong answer and ONNX's reference none.
        types = [dtype for dtype in types if dtype.startswith("float")]
    # ONNX Runtime refuses these by throwing inside a parallel loop, which can crash its other threads.
    refused = {"add": "float16", "max": "bool"}.get(form.attributes.get("reduction", ""))
    types = [dtype for dtype in types if dtype != refused]
    return [replace(form, dtype=dtype) for dtype in (types if is_typed else types[:1])]
