"""Builds Caffe2 nets, lets the host offload them, and compares the results with native ones."""

import collections
import itertools

import numpy as np
from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace
from caffe2.python.onnx import onnxifi

workspace.GlobalInit(["caffe2", "--caffe2_log_level=2"])

# The largest float error, as a share of the tensor's largest magnitude. Native Caffe2 is within 1e-6 of summing in
# float64 on these nets, so any order of float32 sums fits. Half precision (5e-4 for each rounding) does not.
FLOAT_TOLERANCE = 1e-4

# Int8 errors, in quantization steps. Correct kernels may round a near-tie differently and later layers spread that:
# exact arithmetic is one step from native on about a sixth of the outputs of a three-layer net. The bound on the mean
# rejects truncation and wrong offsets, which make half a step or more.
INT8_MAX_STEPS = 2
INT8_MEAN_STEPS = 0.35


def compare(label, got, want, step=None):
    """`step` is the quantization step of a dequantized Int8 result."""
    if isinstance(want, workspace.Int8Tensor):
        assert isinstance(got, workspace.Int8Tensor), f"{label}: not an Int8 tensor"
        assert got.zero_point == want.zero_point, f"{label}: zero point {got.zero_point}, not {want.zero_point}"
        assert abs(got.scale - want.scale) <= 1e-6 * want.scale, f"{label}: scale {got.scale}, not {want.scale}"
        got, want, step = got.data, want.data, 1
    assert (got.dtype, got.shape) == (want.dtype, want.shape), (
        f"{label}: {got.dtype}{list(got.shape)}, native has {want.dtype}{list(want.shape)}"
    )
    if not want.size:
        return
    error = np.abs(got.astype(np.float64) - want)
    assert np.isfinite(error).all(), f"{label}: NaN or infinity in the result"
    if step:
        steps = np.round(error / step, 2)
        assert steps.max() <= INT8_MAX_STEPS, f"{label}: differs from native by {steps.max():g} steps"
        # The mean of a handful of elements says nothing.
        assert steps.size < 100 or steps.mean() <= INT8_MEAN_STEPS, f"{label}: {steps.mean():.2f} steps on average"
    else:
        allowed = FLOAT_TOLERANCE * np.abs(want).max() if want.dtype.kind == "f" else 0
        assert error.max() <= allowed, f"{label}: differs from native by {error.max():.3g}, allowed {allowed:.3g}"


def argument(op, name):
    return next(arg for arg in op.arg if arg.name == name)


class Instance:
    """One created net, in a child workspace that shares the model's weights."""

    def __init__(self, model, net):
        self.outputs = list(model.outputs)
        self.space = workspace.C.Workspace(model.space)
        for name in model.inputs:
            self.space.create_blob(name)
        self.net = self.space.create_net(net)

    def feed(self, request):
        for name, value in request.items():
            self.space.create_blob(name).feed(value)

    def fetch(self, name):
        value = self.space.fetch_blob(name)
        return workspace.Int8Tensor(*value) if isinstance(value, tuple) else value

    def run(self, request):
        self.feed(request)
        self.net.run()
        return {name: self.fetch(name) for name in self.outputs}


Bag = collections.namedtuple("Bag", "indices lengths scores rows index_type")


class Model:
    """A Caffe2 net under construction. Its weights live in a workspace of its own."""

    numbers = itertools.count(1)

    def __init__(self, seed, max_batch, max_seq=1):
        self.name = f"model{next(Model.numbers)}"
        self.rng = np.random.RandomState(seed)
        self.max_batch, self.max_seq = max_batch, max_seq
        self.ops, self.weights, self.inputs, self.outputs, self.bags = [], [], [], [], []
        self.shapes = {}  # Of each dense input, at the largest batch.
        self.steps = {}  # The quantization step of each dequantized output.
        self.blobs = itertools.count(1)
        self.select()
        self.space = workspace.C.Workspace.current

    def select(self):
        workspace.SwitchWorkspace(self.name, True)

    def fresh(self, stem):
        return f"{stem}/{next(self.blobs)}"

    def normal(self, *shape, std=1.0):
        return np.array(self.rng.standard_normal(shape) * std, np.float32)

    def input(self, name, *sample_shape):
        self.inputs.append(name)
        self.shapes[name] = [self.max_batch, *sample_shape]
        return name

    def weight(self, value):
        name = self.fresh("weight")
        self.space.create_blob(name).feed(value)
        self.weights.append(name)
        return name

    def derived_weight(self, kind, inputs=(), **args):
        """A weight made by running one operator now, as an init net would."""
        name = self.fresh("weight")
        self.space.run(core.CreateOperator(kind, list(inputs), [name], **args))
        self.weights.append(name)
        return name

    def op(self, kind, inputs, out=None, extra=0, **args):
        """Appends an operator with `extra` side outputs, and returns its first output."""
        outputs = [out or self.fresh(kind.lower())] + [self.fresh("side") for _ in range(extra)]
        self.ops.append(core.CreateOperator(kind, inputs, outputs, **args))
        return outputs[0]

    def fc(self, x, fan_in, fan_out, **args):
        w = self.weight(self.normal(fan_out, fan_in, std=(2 / fan_in) ** 0.5))
        return self.op("FC", [x, w, self.weight(self.normal(fan_out, std=0.1))], **args)

    def mlp(self, x, widths):
        for fan_in, fan_out in zip(widths, widths[1:]):
            x = self.fc(x, fan_in, fan_out)
            self.op("Relu", x, out=x)
        return x

    def conv(self, x, fan_in, fan_out, kernel, bias=False, **args):
        depth = fan_in // args.get("group", 1)
        w = self.normal(fan_out, depth, kernel, kernel, std=(2 / depth) ** 0.5 / kernel)
        if args.setdefault("order", "NCHW") == "NHWC":
            w = np.ascontiguousarray(w.transpose(0, 2, 3, 1))
        inputs = [x, self.weight(w)] + ([self.weight(self.normal(fan_out, std=0.1))] if bias else [])
        if "pads" not in args:
            args.setdefault("pad", kernel // 2)
        return self.op("Conv", inputs, kernel=kernel, **args)

    def batch_norm(self, x, channels, gain=1.0):
        def around(centre):
            return (centre * self.rng.uniform(0.5, 1.5, channels)).astype(np.float32)

        values = around(gain), self.normal(channels, std=0.1), self.normal(channels, std=0.1), around(1)
        return self.op("SpatialBN", [x] + [self.weight(v) for v in values], is_test=1, epsilon=1e-3, order="NCHW")

    def embedding(self, storage, rows, width, weighted=False, index_type="int64"):
        """A pooled lookup. `storage` is float32, float16, 8bit or 4bit."""
        table = self.normal(rows, width, std=0.2)
        suffix = {"8bit": "Fused8BitRowwise", "4bit": "Fused4BitRowwise"}.get(storage, "")
        if suffix:
            self.space.create_blob("unquantized").feed(table)
            table = self.derived_weight(f"FloatTo{suffix}Quantized", ["unquantized"])
        else:
            table = self.weight(table.astype(storage))
        indices, lengths = self.fresh("indices"), self.fresh("lengths")
        scores = self.fresh("scores") if weighted else None
        self.bags.append(Bag(indices, lengths, scores, rows, index_type))
        inputs = ([scores] if weighted else []) + [indices, lengths]
        self.inputs += inputs
        return self.op(f"SparseLengths{'Weighted' * weighted}Sum{suffix}", [table, *inputs])

    def int8_parameters(self, shape, input_scale):
        """A quantized weight and bias. Weights keep to seven bits, because the host's AVX2 kernels saturate beyond
        that and would be a poor reference."""
        scale = float(np.sqrt(2 / np.prod(shape[1:])) / 20)
        values = (np.clip(np.rint(self.normal(*shape, std=20)), -55, 55) + 123).astype(np.uint8).tobytes()
        w = self.derived_weight(
            "Int8GivenTensorFill", shape=list(shape), Y_scale=scale, Y_zero_point=123, values=values
        )
        bias_scale = scale * input_scale
        bias = [int(value) for value in np.rint(self.normal(shape[0], std=0.2) / bias_scale)]
        return w, self.derived_weight(
            "Int8GivenIntTensorFill", shape=[shape[0]], Y_zero_point=0, Y_scale=bias_scale, values=bias
        )

    def request(self, batch, lengths=None):
        """Random inputs. Bags are ragged unless `lengths` fixes their sizes."""
        request = {name: self.normal(batch, *shape[1:]) for name, shape in self.shapes.items()}
        for bag in self.bags:
            drawn = self.rng.randint(0, self.max_seq + 1, batch) if lengths is None else lengths
            request[bag.lengths] = np.array(drawn, np.int32)
            total = int(request[bag.lengths].sum())
            request[bag.indices] = self.rng.randint(0, bag.rows, total).astype(bag.index_type)
            if bag.scores:
                request[bag.scores] = self.normal(total)
        return request

    def net(self):
        inputs = self.inputs + self.weights
        return caffe2_pb2.NetDef(name=self.name, op=self.ops, external_input=inputs, external_output=self.outputs)

    def cut(self, use_onnx=False, hints=None, **options):
        """Lets the host replace what the library accepts by Onnxifi operators."""
        self.select()
        return onnxifi.onnxifi_caffe2_net(
            self.net(),
            self.shapes if hints is None else hints,
            max_batch_size=self.max_batch,
            max_seq_size=self.max_seq,
            use_onnx=use_onnx,
            weight_names=self.weights,
            **options,
        )

    def offload(self, use_onnx=False, stay=(), parts=1, **options):
        """The cut net. Exactly the operator types in `stay` must remain on the host, and all others must land in
        `parts` Onnxifi operators."""
        cut = self.cut(use_onnx, **options)
        left = collections.Counter(op.type for op in cut.op)
        found = left.pop("Onnxifi", 0)
        assert left == collections.Counter(stay), f"on the host: {dict(left)}, expected {stay}"
        assert found == parts, f"{found} Onnxifi operators, expected {parts}"
        if not use_onnx:
            inner = [
                caffe2_pb2.NetDef.FromString(argument(op, "onnx_model").s) for op in cut.op if op.type == "Onnxifi"
            ]
            seen = left + collections.Counter(op.type for net in inner for op in net.op)
            lost = collections.Counter(op.type for op in self.ops) - seen
            assert not lost, f"missing from the cut net: {', '.join(lost)}"
        return cut

    def native(self, request):
        """The reference result. The net is new each time, since the host's weighted 4-bit lookup ignores its weights
        for good if its first request is empty."""
        return Instance(self, self.net()).run(request)

    def compare(self, label, got, want):
        for name in self.outputs:
            compare(f"{label}, output {name}", got[name], want[name], self.steps.get(name))

    def check(self, cut, requests):
        """Serves the requests in order from one offloaded net, and compares each."""
        offloaded = Instance(self, cut)
        for number, request in enumerate(requests):
            self.compare(f"request {number}", offloaded.run(request), self.native(request))
