"""The source models of the compiled samples in `tests/stored/operators/`.

Between them they make every operator that a compiled file can hold, in each of its forms. A model must not change once
it has a sample: add another instead.
"""

import zlib
from dataclasses import dataclass, field

import numpy as np
import onnx

CAFFE2 = "org.pytorch._caffe2"
DOMAINS = {"ai.onnx.ml": 3, "com.microsoft": 1, CAFFE2: 1}
OPEN_SIZES = {"n": 2, "t": 5}


@dataclass
class Sample:
    """Values whose names start with `y` are the outputs. Inputs and weights are random unless `values` has them."""

    inputs: str
    weights: str
    nodes: str
    values: dict = field(default_factory=dict)
    opset: int = 23
    # Who gives the expected results: "onnxruntime", or where that lacks an operator "onnx", "caffe2" or a function.
    judge: object = "onnxruntime"
    # The other ways in which it was compiled to format 1: for another kind of device, or with its weights "omitted".
    variants: tuple = ()
    first_format: int = 1
    # The inputs that are maps, with their values.
    maps: dict = field(default_factory=dict)

    def tensors(self, declarations):
        tensors = {}
        for declared in onnx.parser.parse_graph(f"g ({declarations}) => () {{}}").input:
            name, tensor = declared.name, declared.type.tensor_type
            if name in self.maps:
                continue
            shape = [OPEN_SIZES.get(size.dim_param, size.dim_value) for size in tensor.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            # NumPy promises that this generator's streams never change.
            random = np.random.RandomState(zlib.crc32(name.encode()))
            if name in self.values:
                values = np.array(self.values[name]).reshape(shape)
            elif dtype.kind == "f":
                values = random.uniform(-1, 1, shape)
            else:
                values = random.randint(*{"b": (0, 2), "u": (0, 256), "i": (-60, 60)}[dtype.kind], shape)
            tensors[name] = np.array(values, dtype)
        return tensors

    def feed(self):
        return self.tensors(self.inputs) | self.maps

    def model(self):
        imports = {"": self.opset} | {domain: version for domain, version in DOMAINS.items() if domain in self.nodes}
        opsets = ", ".join(f'"{domain}" : {version}' for domain, version in imports.items())
        model = onnx.parser.parse_model(
            f"<ir_version: 10, opset_import: [{opsets}]> g ({self.inputs}) => () {{{self.nodes}}}"
        )
        graph = model.graph
        graph.output.extend(
            onnx.ValueInfoProto(name=name) for node in graph.node for name in node.output if name.startswith("y")
        )
        graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in self.tensors(self.weights).items())
        return model


def each(template, *rows):
    """The template for each row, whose number is `{0}`."""
    return "\n".join(template.format(at, *([row] if isinstance(row, str) else row)) for at, row in enumerate(rows))


def ints(name, *values):
    return f"{name} = Constant<value_ints = {list(values)}>()"


def floats(name, *values):
    return f"{name} = Constant<value_floats = {[float(value) for value in values]}>()"


def scalars(dtype, **values):
    return "\n".join(f"{name} = Constant<value = {dtype} {{{value}}}>()" for name, value in values.items())


def rounded(result, value, scale="step", zero="middle"):
    return f"""{result}_bytes = QuantizeLinear({value}, {scale}, {zero})
        {result} = DequantizeLinear({result}_bytes, {scale}, {zero})"""


ACTIVATIONS = ["Relu", "LeakyRelu<alpha = 0.2>", "Gelu", 'Gelu<approximate = "tanh">', "Sigmoid", "Tanh", "HardSwish"]
ACTIVATIONS += ["HardSigmoid<alpha = 0.3, beta = 0.4>"]
SAME = "pads = [1, 1, 1, 1]"
GRIDS = scalars("float", step=0.01, coarse=0.06, fine=0.004) + scalars("uint8", middle=128, low=20)
GRIDS += scalars("int8", signed=-3, none=0)

SAMPLES = {}

SAMPLES["products"] = Sample(
    "float[n, 3, 4] x, float[n, 3, 4] r, float[n, 4, 3] other, float[3, 4] rows, int32[2, 3] whole",
    "float[4, 4] w0, float[4, 4] w1, float[4, 4] w2, float[4, 4] w3, float[4, 4] w4, float[4, 4] w5, float[4, 4] w6,"
    "float[4, 4] w7, float[4, 4] wa, float[4, 4] wb, float[4, 4] wc, float[4, 4] wd, float[4, 4] we, float[4] bias,"
    "int32[3, 2] counts",
    # Bias, residual and activation occur in all eight combinations.
    each("p{0} = MatMul(x, w{0}) s{0} = Sum(p{0}{1})", *2 * ["", ", bias", ", r", ", bias, r"])
    + each(" y{0} = {1}(s{0})", *ACTIVATIONS)
    + f"""
    {scalars("float", least=-0.5, most=0.25)} {ints("flat", -1, 12)}
    y_plain = MatMul(x, other)
    a = MatMul(x, wa) y_bias = Add(a, bias)
    b = MatMul(x, wb) b_flat = Reshape(b, flat) r_flat = Reshape(other, flat) y_residual = Add(b_flat, r_flat)
    c = MatMul(x, wc) y_both = Sum(c, bias, r)
    d = Gemm<transB = 1>(rows, wd, bias) y_clip = Clip(d, least, most)
    e = MatMul(x, we) gate = Sigmoid(e) y_silu = Mul(e, gate)
    y_whole = MatMul(whole, counts)""",
    variants=("omitted",),
)

SAMPLES["convolutions"] = Sample(
    "float[n, 2, 4, 4] x, float[n, 2, 7] line, float[1, 2, 3, 3, 3] cube",
    "float[4, 2, 3, 3] wa, float[4, 2, 3, 3] wb, float[4, 4, 2, 2] wc, float[4, 2, 2, 2] wd, float[4, 1, 3] we,"
    "float[2, 2, 2, 2, 2] wf, float[4, 2, 2, 2] wg, float[4] bias, float[2] short, float[4] scale, float[4] variance",
    f"""
    [stem] a = Conv<{SAME}>(x, wa) normal = BatchNormalization(a, scale, bias, bias, variance) b = Relu(normal)
    c = Conv<{SAME}, group = 2>(b, wb, bias) d = Add(c, b) e = Tanh(d)
    y_strided = Conv<strides = [2, 1], dilations = [1, 2], pads = [1, 0, 0, 1]>(e, wc)
    up = ConvTranspose<strides = [2, 2]>(e, wd)
    f = ConvTranspose<strides = [2, 2]>(b, wg, short) g = Add(f, up) y_up = LeakyRelu(g)
    y_line = Conv<group = 2, strides = [2], auto_pad = "SAME_UPPER">(line, we, bias)
    y_cube = Conv(cube, wf)
    y_max, y_where = MaxPool<kernel_shape = [2, 2], storage_order = 1>(x)
    y_pool = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(e)
    y_mean = AveragePool<kernel_shape = [3, 3], {SAME}>(x)
    y_padded = AveragePool<kernel_shape = [3, 3], {SAME}, count_include_pad = 1>(x)""",
    {"variance": [0.5, 1, 1.5, 2]},
    variants=("omitted", "OpenCL", "Interpreter"),
)

SAMPLES["mobile"] = Sample(
    "float[n, 4, 4, 4] x",
    "float[8, 4, 1, 1] wa, float[8, 1, 3, 3] wb, float[4, 8, 1, 1] wc, float[4, 1, 3, 3] wd, float[4, 4, 1, 1] we,"
    "float[8, 4, 1, 1] wf, float[8, 1, 3, 3] wg, float[8, 8, 1, 1] wh, float[4, 8, 1, 1] wi, float[4, 4, 1, 1] wj,"
    "float[8] wide, float[4] narrow",
    f"""
    {scalars("float", zero=0, six=6)}
    a = Conv(x, wa, wide) b = Clip(a, zero, six) c = Conv<{SAME}, group = 8>(b, wb, wide) d = HardSwish(c)
    e = Conv(d, wc, narrow) block = Add(e, x)
    f = Conv<{SAME}, group = 4>(block, wd) g = Conv(f, we) y_projected = Relu(g)
    h = Conv(block, wf) expanded = Conv<{SAME}, group = 8, strides = [2, 2]>(h, wg, wide)
    i = GlobalAveragePool(expanded) j = Conv(i, wh) gates = Sigmoid(j) k = Mul(expanded, gates)
    l = Conv(k, wi, narrow) excited = Tanh(l)
    m = GlobalMaxPool(excited) o = Mul(m, excited) p = Conv(o, wj) y_gated = Add(p, excited)""",
    variants=("omitted", "OpenCL"),
)

SAMPLES["norms"] = Sample(
    "float[n, 2, 3, 3] x, float[n, t, 4] rows",
    "float[4, 2, 1, 1] w, float[4] scale, float[4] shift",
    """
    a = Conv(x, w) b = InstanceNormalization(a, scale, shift) y_instance = Relu(b)
    y_group = GroupNormalization<num_groups = 2, epsilon = 0.01>(a, scale, shift)
    y_layer = LayerNormalization(rows, scale, shift)
    y_rms = RMSNormalization(rows, scale)
    y_soft = Softmax<axis = 1>(rows) y_log = LogSoftmax(rows)""",
)

SAMPLES["attention"] = Sample(
    "float[n, t, 8] x, float[n, 4, t, 2] q, float[n, 2, t, 2] k, float[n, 2, t, 2] v, bool[t, t] seen,"
    "float[n, 1, 1, t] added",
    "float[8, 8] wq, float[8, 8] wk, float[8, 8] wv, float[8] bq",
    f"""
    {ints("heads", 0, 0, 2, 4)} {ints("joined", 0, 0, 8)} {scalars("float", half=0.5, zero=0, hidden="-inf")}
    pq = MatMul(x, wq) aq = Add(pq, bq) ak = MatMul(x, wk) av = MatMul(x, wv)
    rq = Reshape(aq, heads) rk = Reshape(ak, heads) rv = Reshape(av, heads)
    tq = Transpose<perm = [0, 2, 1, 3]>(rq) tk = Transpose<perm = [0, 2, 3, 1]>(rk)
    tv = Transpose<perm = [0, 2, 1, 3]>(rv)
    a = MatMul(tq, tk) b = Mul(a, half) c = Add(b, added) d = Softmax(c) e = MatMul(d, tv)
    f = Transpose<perm = [0, 2, 1, 3]>(e) y_projected = Reshape(f, joined)
    y_causal = Attention<is_causal = 1>(q, k, v)
    y_masked = Attention<scale = 0.3>(q, k, v, seen)
    g = Transpose<perm = [0, 1, 3, 2]>(v) h = MatMul(k, g) i = Where(seen, h, hidden) j = Softmax(i)
    undefined = IsNaN(j) l = Where(undefined, zero, j) y_blind = MatMul(l, v)""",
    # The second query sees no key.
    {"seen": np.tri(5) * [[1], [0], [1], [1], [1]]},
    variants=("omitted", "OpenCL", "Interpreter"),
)

SAMPLES["integers"] = Sample(
    "uint8[n, 3, 8] a, uint8[n, 8, 2] b, uint8[n, 2, 4, 4] image, int8[1, 2, 6] line, float[n, 8] x",
    "int8[8, 4] w, uint8[8, 4] u, uint8[4] zeros, int32[4] offsets, int8[4, 2, 3, 3] filters, uint8[4, 1, 3] taps,"
    "float[4] scales, int8[4] nones, float[4] bias",
    f"""
    {GRIDS} {scalars("float", wide=0.11)}
    y_sums = MatMulInteger(a, u, middle, zeros)
    p = MatMulInteger(a, w, low) y_offset = Add(p, offsets)
    y_batched = MatMulInteger(a, b, middle, low)
    y_convolved = ConvInteger<group = 2, strides = [2]>(line, taps, signed, middle)
    y_matrix = QLinearMatMul(a, step, middle, w, step, none, coarse, low)
    y_image = QLinearConv<{SAME}>(image, step, middle, filters, scales, nones, wide, middle, offsets)
    codes, scale, zero = DynamicQuantizeLinear(x)
    c = MatMulInteger(codes, w, zero) d = Cast<to = 1>(c) both = Mul(scale, step) e = Mul(d, both)
    y_dynamic = Add(e, bias)""",
    {"scales": [0.011, 0.021, 0.013, 0.017], "nones": [0] * 4},
    variants=("omitted", "OpenCL", "Interpreter"),
)

SAMPLES["qdq"] = Sample(
    "float[n, 2, 4, 4] x, float[3, 8] rows, float[3, 4] r, int8[3, 4] stored, uint8[3, 4] more",
    "int8[4, 2, 3, 3] wa, int8[4, 1, 3, 3] wb, int8[4, 4, 1, 1] wc, int8[4, 8] wd, int8[8, 4] we, float[4] scales,"
    "int8[4] nones, float[4] bias",
    f"""
    {GRIDS} {scalars("float", wide=0.0237, least=-0.3, most=0.7)} {rounded("a", "x")}
    fa = DequantizeLinear<axis = 0>(wa, scales, nones) fb = DequantizeLinear(wb, step, none)
    fc = DequantizeLinear(wc, step, none) fd = DequantizeLinear<axis = 0>(wd, scales, nones)
    fe = DequantizeLinear(we, step, signed)
    b = Conv<{SAME}>(a, fa, bias) c = Relu(b) {rounded("d", "c", "wide", "low")}
    e = Conv<{SAME}, group = 4>(d, fb) {rounded("f", "e", "coarse")}
    g = Conv(f, fc, bias) {rounded("h", "g", "coarse")} i = Add(h, d) j = HardSwish(i)
    y_block = QuantizeLinear(j, wide, low)
    {rounded("k", "rows", "step", "signed")}
    l = Gemm<transB = 1>(k, fd, bias) m = Add(l, r) y_real = Gelu(m)
    o = MatMul(k, fe) p = Clip(o, least, most) y_signed = QuantizeLinear(p, wide, signed)
    s = DequantizeLinear(stored, step, signed) u = DequantizeLinear(more, fine, low)
    v = Add(s, u) w = Relu(v) y_sum = QuantizeLinear(w, wide, low)
    z = Sigmoid(u) y_activated = QuantizeLinear(z, fine, signed)
    mixed = Add(s, r) y_mixed = QuantizeLinear(mixed, wide, middle)
    y_channels = QuantizeLinear<axis = 1>(r, scales, nones)""",
    {"scales": [0.011, 0.021, 0.013, 0.017], "nones": [0] * 4},
    variants=("omitted", "OpenCL"),
)

SAMPLES["blocks"] = Sample(
    "float[n, 64] x",
    "uint8[4, 2, 16] nibbles, uint8[4, 2, 32] bytes, float[8] scales, uint8[4] zeros, float[4] bias,"
    "int8[64, 4] codes, float[2, 4] steps, int8[2, 4] points",
    """
    y_symmetric = com.microsoft.MatMulNBits<K = 64, N = 4, bits = 4, block_size = 32>(x, nibbles, scales)
    y_biased = com.microsoft.MatMulNBits<K = 64, N = 4, bits = 4, block_size = 32>(x, nibbles, scales, zeros, , bias)
    y_bytes = com.microsoft.MatMulNBits<K = 64, N = 4, bits = 8, block_size = 32>(x, bytes, scales)
    w = DequantizeLinear<axis = 0, block_size = 32>(codes, steps, points) y_spelled = MatMul(x, w)""",
    {"scales": np.arange(1, 9) / 300, "steps": np.arange(1, 9) / 700},
    variants=("omitted",),
)

SAMPLES["packed"] = Sample(
    "uint8[2, 5] codes, uint8[34] block, float[2, 3] x",
    "",
    f"""
    {scalars("int64", five=5, one=1)}
    y_bits = Pack<bits = 3>(codes) y_back = Unpack<bits = 3>(y_bits, five)
    y_digits = Pack<radix = 5, group_size = 3>(codes)
    y_decoded = DequantizePacked<format = "gguf:q8_0", shape = [32]>(block)
    y_cast = BitCast<to = 6>(x) y_product = CumProd(x, one) y_log = LogCumSumExp<axis = 1>(x) y_log1p = Log1p(x)
    half = Cast<to = 10, saturate = 0>(x) single = Cast<to = 1>(half) y_lost = Sub(x, single)""",
    {"codes": np.arange(10) % 5, "block": [0, 48, *range(0, 256, 8)]},
    opset=29,
    judge="onnx",
)

# A block format is stored as its position in a list, and this was the last.
SAMPLES["mxfp4"] = Sample(
    "uint8[17] block",
    "",
    'y = DequantizePacked<format = "gguf:mxfp4", shape = [32]>(block)',
    {"block": [126, *range(3, 256, 16)]},
    opset=29,
    judge="onnx",
)

SAMPLES["recommender"] = Sample(
    "float[n, 4] dense, int64[n, 3] first, int32[n, 2] second, float[n, 3, 1] shares",
    "float[6, 4] ta, float16[5, 4] tb, float[6, 4] tc",
    f"""
    {ints("one", 1)} {ints("features", 0, 4, 4)} {ints("flat", 0, 16)} {ints("triangle", 4, 8, 9, 12, 13, 14)}
    ra = Gather(ta, first) a = ReduceSum<keepdims = 0>(ra, one)
    hb = Gather(tb, second) rb = Cast<to = 1>(hb) b = ReduceMean<keepdims = 0>(rb, one)
    rc = Gather(tc, first) wc = Mul(rc, shares) c = ReduceSum<keepdims = 0>(wc, one)
    joined = Concat<axis = 1>(a, dense, b, c) f = Reshape(joined, features) ft = Transpose<perm = [0, 2, 1]>(f)
    dots = MatMul(f, ft) all = Reshape(dots, flat) y = Gather<axis = 1>(all, triangle)""",
    {"first": [0, 5, -1, 2, 2, 3], "second": [4, 0, 1, 3]},
    variants=("omitted", "OpenCL"),
)

FUNCTIONS = "Abs Neg Sign Relu Floor Ceil Round Reciprocal Exp Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Atanh"
SAMPLES["elementwise"] = Sample(
    "float[n, 3] x, float[3] line, float[n, 3] large, int32[4] i, int32[4] j, uint8[4] u, uint8[4] by, bool[3] flags",
    "",
    each("y{0} = {1}(x)", *FUNCTIONS.split(), "Erf", "Softplus", "Elu<alpha = 0.7>", "IsNaN")
    + each(" y_large{0} = {1}(large)", "Sqrt", "Log", "Acosh")
    + each(" y_pair{0} = {1}(large, line)", "Sub", "Div", "Pow", "Min", "Max", "Less", "LessOrEqual", "Mod<fmod = 1>")
    + each(" y_whole{0} = {1}(i, j)", "Mod", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Equal")
    + each(' y_shift{0} = BitShift<direction = "{1}">(u, by)', "LEFT", "RIGHT")
    + f"""
    {scalars("float", floor=-0.25)}
    a = Mul(x, line) b = Add(a, large) c = Greater(b, line) d = Not(flags) e = And(c, d) f = Where(e, a, b)
    g = Max(f, floor) y_chain = Cast<to = 11>(g)
    tiny = Cast<to = 17, saturate = 0>(large) y_tiny = Cast<to = 1>(tiny)""",
    {"large": [1.5, 2, 3.25, 7, 1.125, 40], "j": [7, -3, 5, 2], "by": [0, 1, 2, 3]},
)

SAMPLES["halves"] = Sample(
    "float16[n, 4] x",
    "float16[4, 4] w, float16[4] bias",
    "a = MatMul(x, w) b = Add(a, bias) y = Relu(b) c = Transpose(y) y_moved = Sigmoid(c)",
    variants=("Interpreter",),
)

SAMPLES["movement"] = Sample(
    "float[n, 3, 4] x, int64[2] picks, int64[2, 3, 2] places, float[2, 3, 2] updates, int64[2, 2] points,"
    "float[2, 4] lines, float[3, 3] square, int64[2] shape",
    "",
    ints("pads", 1, 0, 0, 2)
    + ints("one", 1)
    + each(' y_pad{0} = Pad<mode = "{1}">(square, pads)', "constant", "edge", "reflect", "wrap")
    + each(" y_reduced{0} = Reduce{1}(x, one)", "Sum", "Mean", "Prod", "Max", "Min")
    + f"""
    {ints("from", 3)} {ints("to", 0)} {ints("back", -2)} {ints("two", 2)} {ints("many", 2, 1, 1, 1)}
    {scalars("int64", zero=0, unit=1)}
    y_sliced = Slice(x, from, to, two, back)
    a = Transpose<perm = [2, 0, 1]>(x) b = Slice(a, from, to, to, back) y_strided = Expand(b, many)
    y_spread = Expand(square, many) y_turned = Transpose(square) y_diagonal = Einsum<equation = "ii->i">(square)
    y_joined = Concat<axis = 1>(x, x) y_picked = Gather<axis = 2>(x, picks)
    y_elements = GatherElements<axis = 2>(x, places) y_points = GatherND(x, points)
    y_put = ScatterElements<axis = 2, reduction = "add">(x, places, updates) y_set = ScatterND(x, points, lines)
    y_best, y_which = TopK(x, two) y_last = ArgMin<axis = 1, select_last_index = 1>(x)
    y_running = CumSum<exclusive = 1, reverse = 1>(x, unit) y_det = Det(square)
    y_nonzero = NonZero(places) y_unique, y_first, y_inverse, y_counts = Unique(places)
    y_shape = Shape(x) count = Gather(y_shape, zero) y_range = Range(zero, count, unit)
    y_reshaped = Reshape(lines, shape)""",
    {"picks": [3, -4], "places": np.arange(12) * 3 % 4, "points": [0, 2, 1, 1], "shape": [4, 2]},
)

SAMPLES["images"] = Sample(
    "float[1, 1, 3, 4] x, float[1, 2, 2, 2] grid, float[2, 4] regions, float[1, 5] region, float[1, 3, 4] boxes,"
    "float[1, 1, 3] scores, float[1, 8, 2, 3] moves",
    "float[1, 1, 2, 2] w",
    floats("scales", 1, 1, 1.7, 0.8)
    + floats("window", 0, 0, 0.1, 0.2, 1, 1, 0.9, 1.3)
    + each(
        ' y_resized{0} = Resize<mode = "{1}", coordinate_transformation_mode = "{2}"{3}>(x, window, scales)',
        ("nearest", "half_pixel", ""),
        ("nearest", "asymmetric", ', nearest_mode = "round_prefer_ceil"'),
        ("nearest", "pytorch_half_pixel", ', nearest_mode = "floor"'),
        ("nearest", "half_pixel", ', nearest_mode = "ceil"'),
        ("linear", "half_pixel_symmetric", ""),
        ("linear", "half_pixel", ", antialias = 1"),
        ("cubic", "asymmetric", ", cubic_coeff_a = -0.5, exclude_outside = 1"),
    )
    + each(
        ' y_sampled{0} = GridSample<mode = "{1}", padding_mode = "{2}", align_corners = {3}>(x, grid)',
        ("linear", "zeros", 0),
        ("nearest", "border", 1),
        ("cubic", "reflection", 0),
    )
    + f"""
    {ints("images", 0, 0)} {ints("most", 3)} {floats("overlap", 0.4)} {ints("sizes", 1, 1, 5, 3)}
    y_corners = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(x, , , sizes)
    y_cropped = Resize<mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize",
                       extrapolation_value = 9.0>(x, window, , sizes)
    y_deformed = DeformConv(x, w, moves)
    y_aligned = RoiAlign<output_height = 2, output_width = 2, sampling_ratio = 2>(x, regions, images)
    y_pooled = MaxRoiPool<pooled_shape = [2, 2]>(x, region)
    y_kept = NonMaxSuppression(boxes, scores, most, overlap)""",
    {
        "regions": [0, 0, 2, 2, 1, 0.5, 3, 2],
        "region": [0, 0, 0, 3, 2],
        "boxes": [0, 0, 1, 1, 0, 0.1, 1, 1.1, 2, 2, 3, 3],
    },
    opset=21,
)

SAMPLES["old-resizing"] = Sample(
    "float[1, 1, 3, 4] x", "", floats("scales", 1, 1, 1.7, 0.8) + " y = Resize(x, scales)", opset=10
)

SAMPLES["tensorflow-resizing"] = Sample(
    "float[1, 1, 3, 4] x",
    "",
    floats("scales", 1, 1, 1.7, 0.8)
    + ' y = Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn">(x, scales, scales)',
    opset=11,
)

SAMPLES["signals"] = Sample(
    "float[1, 8, 1] x, float[t, n, 2] steps, int32[n] lengths",
    "float[2, 8, 2] wl, float[2, 8, 2] rl, float[2, 16] bl, float[2, 6] peepholes, float[1, 6, 2] wg,"
    "float[1, 6, 2] rg, float[1, 12] bg, float[2, 2, 2] wr, float[2, 2, 2] rr",
    f"""
    {scalars("int64", hop=2, frame=4)} {scalars("float", one=1, far=100)}
    y_spectrum = DFT<onesided = 1>(x) y_inverse = DFT<inverse = 1>(x) y_frames = STFT(x, hop, , frame)
    y_lstm, y_hidden, y_cell = LSTM<hidden_size = 2, direction = "bidirectional", clip = 0.9>(
        steps, wl, rl, bl, lengths, , , peepholes)
    y_gru = GRU<hidden_size = 2, linear_before_reset = 1, activations = ["Sigmoid", "Softsign"]>(steps, wg, rg, bg)
    y_rnn = RNN<hidden_size = 2, direction = "bidirectional", activations = ["Affine", "ScaledTanh"],
                activation_alpha = [0.5, 0.7], activation_beta = [0.1, 1.2]>(steps, wr, rr)
    y_cut = GRU<hidden_size = 2, activations = ["Sigmoid", "ThresholdedRelu"], activation_alpha = [0.1]>(steps, wg, rg)
    uniform = RandomUniformLike<seed = 1.0>(steps) y_below = Less(uniform, one)
    normal = RandomNormal<shape = [3]>() y_near = Less(normal, far)""",
    {"lengths": [5, 3]},
    opset=21,
    variants=("Interpreter",),
)

SAMPLES["control"] = Sample(
    "float[n, 4] x, bool go, int64 trips, int64 at",
    "float[4, 4] w, float[4] bias",
    f"""
    y_chosen = If(go) <
        then_branch = then () => (float[n, 4] a) {{ p = MatMul(x, w) s = Add(p, bias) a = Relu(s) }},
        else_branch = else () => (float[n, 4] b) {{ b = Neg(x) }}>
    y_possible = If(go) <
        then_branch = then () => (float[?] c) {{ c = Abs(bias) }},
        else_branch = else () => (float[?] d) {{ {ints("seven", 7)} d = Reshape(bias, seven) }}>
    y_final, y_all = Loop(trips, go, x) <body = body (int64 i, bool on, float[n, 4] old)
        => (bool still, float[n, 4] new, float[n, 4] shown) {{
            still = Identity(on) q = MatMul(old, w) r = Add(q, x) new = Tanh(r) shown = Neg(new) }}>
    pair = SequenceConstruct(x, y_chosen) three = SequenceInsert(pair, y_final, at) two = SequenceErase(three, at)
    y_at = SequenceAt(two, at) y_length = SequenceLength(three)
    y_stacked = ConcatFromSequence<axis = 0, new_axis = 1>(two)
    rows = SplitToSequence<keepdims = 0>(x) y_rows = ConcatFromSequence<axis = 0>(rows)
    maybe = If(go) <
        then_branch = then () => (optional(float[n, 4]) e) {{ e = Optional(x) }},
        else_branch = else () => (optional(float[n, 4]) f) {{ f = Optional<type = float[n, 4]>() }}>
    y_has = OptionalHasElement(maybe) y_content = OptionalGetElement(maybe)""",
    {"go": True, "trips": 3, "at": 1},
    opset=21,
    variants=("omitted", "OpenCL"),
)

SAMPLES["text"] = Sample(
    "string[3] words, string[2] digits, int64[6] tokens",
    "",
    """
    y_joined = StringConcat(words, words) y_matches = RegexFullMatch<pattern = "[a-z]+">(words)
    y_pieces, y_counts = StringSplit(words) y_parts, y_part_counts = StringSplit<delimiter = "a", maxsplit = 1>(words)
    y_upper = StringNormalizer<case_change_action = "UPPER", stopwords = ["the"], locale = "C">(words)
    y_kept = StringNormalizer<is_case_sensitive = 1, stopwords = ["cat"], locale = "C">(words)
    y_found = com.microsoft.Tokenizer<mark = 0, mincharnum = 1, pad_value = "#", tokenexp = "[a-z]+">(words)
    y_between = com.microsoft.Tokenizer<mark = 0, mincharnum = 2, pad_value = "#", separators = [" ", "n"]>(words)
    y_parsed = Cast<to = 1>(digits) y_printed = Cast<to = 8>(tokens)
    y_codes = ai.onnx.ml.LabelEncoder<keys_strings = ["cat", "The"], values_int64s = [4, 5]>(words)
    y_shares = ai.onnx.ml.LabelEncoder<keys_int64s = [2, -9], values_floats = [0.5, 1.5]>(tokens)
    y_grams = TfIdfVectorizer<mode = "TF", min_gram_length = 1, max_gram_length = 2, max_skip_count = 1,
        ngram_counts = [0, 2], ngram_indexes = [0, 1, 2, 3], pool_int64s = [2, 3, 2, 3, 3, 3]>(tokens)""",
    {"words": ["The", "cat", "a banana split"], "digits": ["1.5", "-20"], "tokens": [2, 3, -9, 3, 2, 3]},
    opset=21,
)

SAMPLES["classical"] = Sample(
    "float[4, 2] x",
    "",
    """
    y_score = ai.onnx.ml.TreeEnsembleRegressor<n_targets = 1, aggregate_function = "AVERAGE",
        nodes_treeids = [0, 0, 0, 1, 1, 1, 1, 1], nodes_nodeids = [0, 1, 2, 0, 1, 2, 3, 4],
        nodes_featureids = [0, 0, 0, 1, 0, 0, 0, 0], nodes_values = [0.1, 0.0, 0.0, 0.5, 0.0, -0.2, 0.0, 0.0],
        nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF", "BRANCH_EQ", "LEAF", "BRANCH_GT", "LEAF", "LEAF"],
        nodes_truenodeids = [1, 0, 0, 1, 0, 3, 0, 0], nodes_falsenodeids = [2, 0, 0, 2, 0, 4, 0, 0],
        target_treeids = [0, 0, 1, 1, 1], target_nodeids = [1, 2, 1, 3, 4], target_ids = [0, 0, 0, 0, 0],
        target_weights = [1.0, 2.0, 4.0, 8.0, 16.0]>(x)
    y_label, y_chances = ai.onnx.ml.SVMClassifier<classlabels_ints = [0, 1, 2], kernel_type = "RBF",
        kernel_params = [0.5, 0.0, 3.0], vectors_per_class = [1, 1, 1],
        support_vectors = [0.5, 0.5, -0.5, 0.2, 0.1, -0.8], coefficients = [1.0, -1.0, -0.7, 0.8, 0.9, -1.0],
        rho = [0.1, -0.2, 0.05], prob_a = [-2.0, -1.5, -1.8], prob_b = [0.1, 0.0, -0.1]>(x)""",
    {"x": [0, 0.5, 0.3, 0.1, -0.6, -0.9, 0.9, 0.5]},
    opset=21,
)


def fused_rows(bits):
    """Five rows of four bytes of codes, each followed by its scale and bias."""
    codes = (np.arange(20).reshape(5, 4) * 37 % 256).astype(np.uint8)
    return np.hstack([codes, ROW_SCALES.astype(np.float32 if bits == 8 else np.float16).view(np.uint8)])


ROW_SCALES = np.arange(1, 11).reshape(5, 2) / 64
SAMPLES["sparse"] = Sample(
    "int64[t] ids, int32[n] lengths, float[t] shares, int32[n, 1, 2] ranges",
    "float[5, 4] plain, uint8[5, 4] codes, float[5, 2] scales, uint8[5, 12] eights, uint8[5, 8] fours,"
    "uint8[5, 8] twos, float[5] by_position",
    f"""
    a = {CAFFE2}.SparseLengthsSum(plain, ids, lengths)
    b = {CAFFE2}.SparseLengthsWeightedSum8BitsRowwise(codes, shares, ids, lengths, scales)
    c = {CAFFE2}.SparseLengthsMeanFused8BitRowwise(eights, ids, lengths)
    d = {CAFFE2}.SparseLengthsWeightedSumFused4BitRowwise(fours, shares, ids, lengths)
    y_joined = Concat<axis = 1>(a, b, c, d)
    y_twos = {CAFFE2}.SparseLengthsSumFused2BitRowwise(twos, ids, lengths)
    y_positional = {CAFFE2}.SparseLengthsPositionalWeightedSum(plain, by_position, ids, lengths)
    y_buckets = {CAFFE2}.Bucketize<boundaries = [-0.5, 0.0, 0.5]>(shares)
    y_ranges, y_totals = {CAFFE2}.GatherRanges(shares, ranges)""",
    {"ids": [4, 0, 2, 2, 1], "lengths": [3, 2], "ranges": [1, 2, 0, 4], "scales": ROW_SCALES}
    | {"eights": fused_rows(8), "fours": fused_rows(4), "twos": fused_rows(2)},
    judge="caffe2",
)

# In format 1, a convolution from Caffe2 has its bias built in even where the graph is not optimized.
SAMPLES["caffe2-layers"] = Sample(
    "float[n, 2, 3, 3] x",
    "float[2, 2, 2, 2] wa, float[2, 2, 2, 2] wb, float[2] bias",
    f"""
    a = {CAFFE2}.Conv<kernel = 2>(x, wa, bias)
    y = {CAFFE2}.ConvTranspose<kernel = 2, stride = 2, adj = 1>(a, wb, bias)""",
    judge="caffe2",
    variants=("Interpreter",),
)

# No peer has Glow's EmbeddingBag.
SAMPLES["offsets"] = Sample(
    "int64[3] ids, float[3] shares, int64[2] starts",
    "float[5, 4] table",
    "y = EmbeddingBag(table, shares, ids, starts)",
    {"ids": [4, 0, 2], "starts": [0, 2]},
    judge=lambda ids, shares, starts, table: [np.add.reduceat(table[ids] * shares[:, None], starts)],
)

SAMPLES["contributed"] = Sample(
    "float[n, 3, 3] matrices, float[t, 4] costs, int64[t] source, int64[n] tokens, int64[1] start, int64[3] predicted,"
    "float[t, 4] x, float[t, 3] scores",
    "float[3, 6, 4] up, float[3, 4, 6] down, uint8[2, 18] table",
    """
    y_inverse = com.microsoft.Inverse(matrices)
    y_path = com.microsoft.DynamicTimeWarping(costs)
    y_hashes = com.microsoft.MurmurHash3<seed = 5, positive = 0>(source)
    y_tokens, y_next = com.microsoft.BifurcationDetector(source, tokens, start, predicted)
    y_mixed = com.microsoft.MoE<k = 2>(x, scores, up, , down)
    y_rows = com.microsoft.GatherPacked<K = 64, packed_type = 42, output_dtype = 1>(table, start)""",
    {"source": [4, 7, 1, 8, 2], "start": [3], "predicted": [8, 7, 1], "table": np.arange(36) + 20},
    first_format=2,
    opset=21,
)

SAMPLES["decoder"] = Sample(
    "float[1, 1, 32] x, float[1, 1, 3, 16] keys, float[1, 1, 3, 16] values, int32[1] last, int32 total",
    "uint8[64, 1, 16] codes, float[64] scales, float[8, 8] cos, float[8, 8] sin",
    """
    all = com.microsoft.MatMulNBits<K = 32, N = 64, bits = 4, block_size = 32>(x, codes, scales)
    y, y_keys, y_values = com.microsoft.GroupQueryAttention<
        num_heads = 2, kv_num_heads = 1, do_rotary = 1, local_window_size = 3
    >(all, , , keys, values, last, total, cos, sin)""",
    {"last": [3], "total": 4, "scales": np.linspace(-0.1, 0.1, 64)},
    first_format=2,
    opset=21,
)

SAMPLES["quantized_lstm"] = Sample(
    "float[4, 1, 5] x",
    "int8[1, 5, 12] w, int8[1, 3, 12] r, float[1] scale, int8[1] zero",
    """
    y, y_hidden, y_cell = com.microsoft.DynamicQuantizeLSTM<hidden_size = 3>(
        x, w, r, , , , , , scale, zero, scale, zero
    )""",
    {"scale": [0.01], "zero": [0]},
    first_format=2,
    opset=21,
)

SAMPLES["maps"] = Sample(
    "map(int64, float) scores",
    "",
    """
    y_text = ai.onnx.ml.CastMap<cast_to = "TO_STRING">(scores)
    y_row = ai.onnx.ml.DictVectorizer<int64_vocabulary = [7, 1, 2]>(scores)""",
    maps={"scores": {2: 0.5, 7: -3.25}},
    first_format=2,
    opset=21,
)

SAMPLES["folding"] = Sample(
    "float[n, 12, 12] x",
    "int64[2] image, int64[2] block",
    "y = Col2Im<strides = [1, 2], pads = [0, 1, 1, 1]>(x, image, block)",
    {"image": [4, 5], "block": [2, 3]},
    first_format=2,
    opset=21,
)
