"""Past a limit, a model is refused by name. Each runs in a process with caps on its memory, time and stack."""

import json
import subprocess
import sys

import numpy as np
import onnx.parser
import pytest
from onnx import TensorProto, helper, numpy_helper

from glow_onnxifi import InferenceSession
from models import parse, serialized

# Runs a model without inputs, on a thread with a small stack, and prints the outcome.
CHILD = """
import json, resource, sys, threading
import glow_onnxifi

def attempt():
    try:
        session = glow_onnxifi.InferenceSession(sys.argv[1], num_threads=2, **json.loads(sys.argv[2]))
        print("computed", session.run(None, {})[0])
    except glow_onnxifi.Error as error:
        print(type(error).__name__, error)

mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (3 << 30),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
threading.stack_size(1 << 20)
threading.Thread(target=attempt).start()
"""


@pytest.fixture
def outcome(tmp_path):
    def run(model, backend="CPU", mebibytes=64, **options):
        path = tmp_path / "model.onnx"
        path.write_bytes(model) if isinstance(model, bytes) else model(path)
        options |= {"backend": backend, "max_memory": mebibytes << 10}
        command = [sys.executable, "-c", CHILD, path, json.dumps(options)]
        child = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
        assert (child.returncode, child.stderr) == (0, "")
        return child.stdout

    return run


def field(number, contents):
    """A length-delimited protobuf field."""
    size, header = len(contents), [number << 3 | 2]
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size]) + contents


def functions(levels, calls):
    """Each function calls the next `calls` times, and the last negates."""
    text = "g () => (float y) <float x = {1}> { y = test.F0(x) }"
    for level in range(levels):
        callee = f"test.F{level + 1}" if level + 1 < levels else "Neg"
        body = " ".join(f"v{call + 1} = {callee}(v{call})" for call in range(calls))
        text += f'<domain: "test", opset_import: ["" : 21, "test" : 1]> F{level} (v0) => (v{calls}) {{ {body} }}'
    return serialized(text)


def branches(levels):
    """Ifs within Ifs, each in a function, on a condition that only the run knows."""
    text = """g () => (float y) <float x = {1}> {
        noise = RandomUniformLike(x) c = LessOrEqual(noise, x) y = test.F0(x, c) }"""
    for level in range(levels):
        inner = f"test.F{level + 1}(x, c)" if level + 1 < levels else "Neg(x)"
        text += f"""<domain: "test", opset_import: ["" : 21, "test" : 1]> F{level} (x, c) => (y) {{
            y = If(c) <then_branch = t () => (float a) {{ a = {inner} }},
                       else_branch = e () => (float b) {{ b = Abs(x) }}> }}"""
    return serialized(text)


def doubling(start, step, count, last="y = Identity(%s)"):
    steps = " ".join(f"v{i + 1} = " + step.replace("%s", f"v{i}") for i in range(count))
    return serialized(f"g () => (y) <{start}> {{ {steps} {last % f'v{count}'} }}")


def test_a_model_past_protobufs_size(outcome):
    def write_holes(path):
        with path.open("wb") as file:
            file.truncate(1 << 31)

    assert "the limit is 2147483647" in outcome(write_holes)


def test_a_few_bytes_that_decode_to_many(outcome):
    attributes = field(5, b"") * 3_000_000
    assert "1073741824 bytes once decoded" in outcome(field(7, field(1, attributes)))


def test_functions_that_multiply(outcome):
    assert "expands to more than 1048576 nodes" in outcome(functions(levels=30, calls=10))


def test_nesting_up_to_the_limit_fits_a_small_stack(outcome):
    assert outcome(functions(levels=32, calls=1)) == outcome(branches(levels=16)) == "computed -1.0\n"
    assert "nest deeper than 32" in outcome(functions(levels=33, calls=1))
    assert "nest deeper than 32" in outcome(branches(levels=17))


def test_ranks_that_grow(outcome):
    assert "at most 64 axes" in outcome(doubling("float v0 = {1}, int64[1] axes = {0}", "Unsqueeze(%s, axes)", 65))


def test_folding_leaves_to_the_run_what_is_past_its_allowance(outcome):
    model = doubling("double[1] v0 = {1}", "Concat<axis = 0>(%s, %s)", 40, last="y = Size(%s)")
    assert outcome(model, mebibytes=0) == f"computed {1 << 40}\n"


def many_large_results():
    """Each tensor fits, and all together do not."""
    names = [f"part{i}" for i in range(64)]
    parts = " ".join(f"{name} = RandomNormal<shape = [1048576]>()" for name in names)
    return serialized(f"g () => (y) {{ {parts} y = Concat<axis = 0>({', '.join(names)}) }}")


def endless_stack():
    return serialized("""g () => (y) <bool yes = {1}> { y = Loop("", yes) <body = b (int64 i, bool c) =>
        (bool d, float[0] nothing) { d = Equal(i, i) nothing = Constant<value = float[0] {}>() }> }""")


def repeated_text():
    model = parse("g () => (y) <int64[1] shape = {1000000}> { y = Expand(text, shape) }")
    model.graph.initializer.append(numpy_helper.from_array(np.array(["x" * 100_000], object), "text"))
    return model.SerializeToString()


def sparse_weight():
    model = parse("g () => (y) { y = Neg(w) }")
    values, indices = helper.make_tensor("w", TensorProto.FLOAT, [1], [1]), numpy_helper.from_array(np.array([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [1 << 40]))
    return model.SerializeToString()


GREEDY = {
    "one result": serialized("g () => (y) <int64[1] shape = {1099511627776}> { y = ConstantOfShape(shape) }"),
    "many results": many_large_results(),
    "a loop's stack": endless_stack(),
    "repeated text": repeated_text(),
    "doubled text": doubling('string v0 = {"ab"}', "StringConcat(%s, %s)", 40),
    "a sparse weight": sparse_weight(),
    "a transform's tables": serialized("""g () => (y) <float[1, 1, 1] x = {1}, int64 length = {2000003}> {
        y = DFT(x, length) }"""),
    "empty pieces": serialized("g () => (y) <float[16000000, 0] x = {}> { y = SplitToSequence(x) }"),
    "a resize's taps": serialized("""g () => (y) <float[2] x = {1, 2}, int64[1] sizes = {8000000}> {
        y = Resize<mode = "cubic">(x, "", "", sizes) }"""),
}


@pytest.mark.parametrize("backend", ["CPU", "Interpreter"])
@pytest.mark.parametrize("name", GREEDY)
def test_memory_past_the_ceiling(outcome, name, backend):
    message = outcome(GREEDY[name], backend)
    assert message.startswith("OutOfMemoryError")
    assert "max_memory allows 67108864" in message


def test_the_default_ceiling_follows_the_limits_of_the_process(outcome):
    model = serialized("g () => (y) <int64[1] shape = {4294967296}> { y = ConstantOfShape(shape) }")
    assert int(outcome(model, mebibytes=0).split("the machine allows ")[1]) < 8 << 30


IDLE_SESSIONS = """
import resource, sys
import glow_onnxifi, numpy

mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (128 << 20),) * 2)
sessions = [glow_onnxifi.InferenceSession(sys.argv[1], num_threads=1) for _ in range(6)]
print(*(session.run(None, {"x": numpy.ones(1, "float32")})[0] for session in sessions))
"""


def test_idle_sessions_give_their_buffers_back_before_another_fails(tmp_path):
    """Each session keeps at least 32 MiB for its next run, and the process has room for 128."""
    path = tmp_path / "model.onnx"
    path.write_bytes(
        serialized("""g (float[1] x) => (y) <int64[1] shape = {8388608}> {
            many = Expand(x, shape)  shares = Softmax(many)  y = ReduceSum<keepdims = 0>(shares) }""")
    )
    child = subprocess.run([sys.executable, "-c", IDLE_SESSIONS, path], capture_output=True, text=True, check=False)
    assert (child.stderr, child.stdout.split()) == ("", ["1.0"] * 6)


@pytest.mark.parametrize("backend", ["CPU", "Interpreter"])
@pytest.mark.parametrize("name", ["many results", "a loop's stack", "doubled text"])
def test_memory_past_a_runs_limit(outcome, name, backend):
    assert "max_run_memory allows 8388608" in outcome(GREEDY[name], backend, mebibytes=0, max_run_memory=8192)


@pytest.mark.parametrize("backend", ["CPU", "Interpreter"])
@pytest.mark.parametrize(
    ("operator", "expected"),
    [("MaxPool<", 3.0), ("AveragePool<", 2.0), ("AveragePool<count_include_pad = 1,", 4 / 8e12)],
)
def test_a_window_of_trillions_of_taps_costs_only_those_on_its_input(outcome, operator, expected, backend):
    model = serialized(f"""g () => (y) <float[1, 1, 1, 2] x = {{1, 3}}> {{
        pooled = {operator} kernel_shape = [4000000, 2000000], pads = [3999999, 1999998, 0, 0]>(x)
        y = Squeeze(pooled) }}""")
    assert float(outcome(model, backend).removeprefix("computed")) == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize("sides", [(1, 7, 14, 28), (28, 14, 7, 1)])
def test_copies_of_weights_for_other_sizes_leave_room_for_runs(sides):
    net = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        wide (float[n,512,h,w] x) => (float[n,512,h,w] y) { y = Conv<pads=[1,1,1,1]>(x, weights) }""")
    weights = np.random.default_rng(0).standard_normal((512, 512, 3, 3), np.float32)
    net.graph.initializer.append(numpy_helper.from_array(weights, "weights"))
    session = InferenceSession(net.SerializeToString(), backend="CPU", max_memory=48 << 10)
    for side in sides:
        x = np.zeros((1, 512, side, side), np.float32)
        x[0, 5, 0, 0] = 1
        np.testing.assert_allclose(session.run(None, {"x": x})[0][0, :, 0, 0], weights[:, 5, 1, 1], 2e-5)


@pytest.mark.parametrize("limit", [{"max_memory": 16000}, {"max_run_memory": 10000}, {"max_run_memory": 16000}])
def test_fed_filters_take_a_faster_algorithm_only_if_it_leaves_room(limit):
    net = serialized("""g (float[1,256,56,56] x, float[256,256,3,3] w) => (y) { y = Conv<pads=[1,1,1,1]>(x, w) }""")
    weights = np.random.default_rng(0).standard_normal((256, 256, 3, 3), np.float32)
    feed = {"x": np.ones((1, 256, 56, 56), np.float32), "w": weights}
    (y,) = InferenceSession(net, num_threads=2, **limit).run(None, feed)
    np.testing.assert_allclose(y[0, :, 9, 9], weights.sum((1, 2, 3), np.float64), atol=1e-3)


def test_larger_weights_of_earlier_runs_leave_room_for_a_stack():
    net = serialized("g (uint8[s,4,k] a, uint8[s,k,n] b) => (y) { y = MatMulInteger(a, b) }")
    session = InferenceSession(net, num_threads=2, max_memory=40000)
    for count, side in [(1, 4096), (4, 2048), (16, 1024)]:
        feed = {"a": np.ones((count, 4, side), np.uint8), "b": np.ones((count, side, side), np.uint8)}
        assert (session.run(None, feed)[0] == side).all()
