"""Profile-guided quantization, checked against NumPy and ONNX Runtime."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import glow_onnxifi
from glow_onnxifi import InferenceSession
from glow_onnxifi.quantization import calibrate, error_report, save_qdq
from models import serialized

DIGITS = Path(__file__).parents[2] / "c-examples/digits/digits.onnx"
SCHEMAS = ["asymmetric", "symmetric", "symmetric_with_uint8", "symmetric_with_power2_scale"]
node = helper.make_node


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def model_of(nodes, shape, result, weights, opset=21, dtype=TensorProto.FLOAT):
    x, y = (
        helper.make_tensor_value_info("x", dtype, shape),
        helper.make_tensor_value_info("y", TensorProto.FLOAT, result),
    )
    initializers = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "test", [x], [y], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10).SerializeToString()


def linear(weights, shape=("n", 16)):
    return model_of([node("MatMul", ["x", "w"], ["y"], "fc")], shape, ["n", weights.shape[1]], {"w": weights})


def residual_net(opset=21):
    nodes = [
        node("Conv", ["x", "w1", "b1"], ["c1"], "stem", pads=[1] * 4),
        node("Relu", ["c1"], ["r1"]),
        node("MaxPool", ["r1"], ["p"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", ["p", "w2"], ["c2"], "block", pads=[1] * 4),
        node("Add", ["c2", "p"], ["sum"]),
        node("Relu", ["sum"], ["r2"]),
        node("Flatten", ["r2"], ["flat"]),
        node("Gemm", ["flat", "w3"], ["hidden"], "dense", transB=1),
        node("Transpose", ["w4"], ["w4t"]),
        node("MatMul", ["hidden", "w4t"], ["y"], "head"),
    ]
    shapes = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 8, 3, 3), "w3": (12, 128), "w4": (5, 12)}
    weights = {name: 0.2 * noise(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    return model_of(nodes, ["n", 3, 8, 8], ["n", 5], weights, opset)


def run(model, x, **options):
    return InferenceSession(model, **options).run(None, {"x": x})[0]


def distance(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.fixture
def profile(tmp_path):
    return tmp_path / "profile.yaml"


@pytest.mark.parametrize("backend", ["CPU", "Interpreter"])
@pytest.mark.parametrize("rowwise", [True, False])
def test_a_product_follows_the_formulas(profile, backend, rowwise):
    x, w = noise(32, 16), noise(16, 6, seed=1) * np.float32([0.01, 0.1, 1, 1, 10, 0])
    calibrate(linear(w), [{"x": x[:9]}, {"x": x[9:]}], profile, backend=backend)
    step = (x.max() - x.min()) / 255
    zero = np.round(-x.min() / step)
    steps = np.abs(w).max(axis=0 if rowwise else None).clip(1e-30) / 127
    want = ((np.round(x / step) + zero).clip(0, 255) - zero) * step @ (np.round(w / steps) * steps)
    got = run(linear(w), x, load_profile=profile, backend=backend, enable_rowwise=rowwise)
    np.testing.assert_allclose(got, want, atol=1e-4)


@pytest.mark.parametrize(
    ("opset", "options", "limit"),
    [
        *((21, {"quantization_schema": schema}, 0.06) for schema in SCHEMAS),
        (21, {"quantization_precision": "Int16"}, 2e-4),
        (21, {"quantization_calibration": "KL"}, 0.1),
        (11, {"enable_channelwise": False, "enable_rowwise": False}, 0.06),
        (11, {}, 0.06),
    ],
)
def test_onnx_runtime_gets_our_result_from_the_saved_model(profile, tmp_path, opset, options, limit):
    model, x, saved = residual_net(opset), noise(64, 3, 8, 8), tmp_path / "qdq.onnx"
    calibrate(model, [{"x": x}], profile)
    ours = run(model, x, load_profile=profile, **options)
    error = distance(ours, run(model, x))
    assert limit / 20 < error < limit

    save_qdq(model, profile, saved, **options)
    onnx.checker.check_model(saved, full_check=True)
    graph = onnx.load(saved).graph
    assert {own.domain for own in graph.node} == ({"", "com.microsoft"} if (opset, options) == (11, {}) else {""})
    assert not {"w1", "w2", "w3", "w4"} & {own.name for own in graph.initializer}
    settings = onnxruntime.SessionOptions()
    # Its fused kernels saturate on AVX2.
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    assert distance(onnxruntime.InferenceSession(saved, settings).run(None, {"x": x})[0], ours) < error / 4
    assert distance(run(saved, x), ours) < error / 4


def test_kl_calibration_ignores_an_outlier(profile):
    model, x = linear(noise(16, 8)), noise(4096, 16, seed=1)
    calibrate(model, [{"x": x}, {"x": np.eye(1, 16, dtype=np.float32) * 60}], profile)
    plain = run(model, x, load_profile=profile, smooth_outlier_channels=False)
    kl = run(model, x, load_profile=profile, quantization_calibration="KL")
    assert distance(kl, run(model, x)) < distance(plain, run(model, x)) / 3
    calibrate(model, [{"x": x}], profile, num_histogram_bins=10)
    with pytest.raises(glow_onnxifi.Error, match="num_histogram_bins of 512, found 10"):
        run(model, x, load_profile=profile, quantization_calibration="KL")


@pytest.mark.parametrize("transposed", [0, 1])
def test_an_outlying_channel_is_smoothed(profile, tmp_path, transposed):
    x, w = noise(200, 16), noise(16, 4, seed=1)
    x[:, 3], w[3] = x[:, 3] * 100, w[3] / 100
    want, x, w = x @ w, x.T.copy() if transposed else x, w.T.copy() if transposed else w
    model = model_of(
        [node("Gemm", ["x", "w"], ["y"], transA=transposed, transB=transposed)], x.shape, [200, 4], {"w": w}
    )
    calibrate(model, [{"x": x}], profile)
    assert distance(run(model, x, load_profile=profile, smooth_outlier_channels=False), want) > 0.3
    assert distance(run(model, x, load_profile=profile), want) < 0.02
    save_qdq(model, profile, tmp_path / "qdq.onnx")
    assert distance(run(tmp_path / "qdq.onnx", x), want) < 0.02


def test_the_report_names_the_layer_to_keep_in_float(profile):
    # The second layer's weights ignore the larger part of its input.
    first, second = noise(16, 16), noise(16, 4, seed=1)
    first[:, :10], second[:10] = first[:, :10] * 100, 0
    nodes = [node("MatMul", ["x", "a"], ["h"], "good"), node("MatMul", ["h", "b"], ["y"], "bad")]
    model, x = model_of(nodes, ["n", 16], ["n", 4], {"a": first, "b": second}), noise(200, 16, seed=2)
    calibrate(model, [{"x": x}], profile)
    report = error_report(model, profile, [{"x": x[:50]}, {"x": x[50:]}])
    assert [name for name, _ in report.layers] == ['MatMul "bad"', 'MatMul "good"']
    assert report.outputs == [("y", pytest.approx(distance(run(model, x, load_profile=profile), run(model, x)), 1e-3))]
    assert report.layers[0][1] > 0.2 and re.search(r'\d%  MatMul "bad"', str(report))

    assert distance(run(model, x, load_profile=profile, keep_original_precision_for_nodes="bad"), run(model, x)) < 0.02
    assert np.array_equal(
        run(model, x, load_profile=profile, keep_original_precision_for_nodes="MatMul"), run(model, x)
    )
    with pytest.raises(glow_onnxifi.Error, match='type or name "bda"'):
        run(model, x, load_profile=profile, keep_original_precision_for_nodes="bda")


def test_tables_become_rows_of_bytes(profile, tmp_path):
    table, x = noise(50, 32), np.random.default_rng(0).integers(50, size=(7, 5))
    nodes = [node("Gather", ["table", "x"], ["rows"]), node("ReduceSum", ["rows"], ["y"], axes=[1], keepdims=0)]
    model = model_of(nodes, ["n", 5], ["n", 32], {"table": table}, 11, TensorProto.INT64)
    calibrate(model, [{"x": x}], profile)
    least, step = table.min(1, keepdims=True), np.ptp(table, axis=1, keepdims=True) / 255
    want = (np.round((table - least) / step) * step + least)[x].sum(1)
    np.testing.assert_allclose(run(model, x, load_profile=profile), want, atol=1e-5)
    np.testing.assert_allclose(run(model, x, load_profile=profile, enable_rowwise=False), table[x].sum(1), atol=1e-5)
    with pytest.warns(UserWarning, match="stays in float: it has no QDQ form"):
        save_qdq(model, profile, tmp_path / "qdq.onnx")


def test_a_layer_that_stays_in_float_is_announced(profile):
    nodes = [node("Conv", ["x", "w"], ["h"]), node("ConvTranspose", ["h", "w"], ["y"], "up")]
    model, x = model_of(nodes, [1, 4, 6], [1, 4, 6], {"w": noise(4, 4, 3)}), noise(1, 4, 6)
    calibrate(model, [{"x": x}], profile)
    line = 'ConvTranspose "up" stays in float: the operator has no integer kernel'
    assert error_report(model, profile, [{"x": x}]).left_in_float == [line]
    with pytest.warns(UserWarning, match=line):
        run(model, x, load_profile=profile)
    with pytest.warns(UserWarning, match=line):
        glow_onnxifi.compile_model(model, Path(profile).with_name("compiled.onnx"), load_profile=profile)
    with pytest.raises(glow_onnxifi.UnsupportedError, match=line):
        run(model, x, load_profile=profile, assert_all_nodes_quantized=True)


def test_a_model_that_is_compiled_for_each_rank_has_one_profile(profile):
    model, x = linear(noise(16, 4), shape=None), noise(6, 5, 16)
    calibrate(model, [{"x": x[0]}, {"x": x}], profile)
    assert 1e-3 < distance(run(model, x, load_profile=profile), run(model, x)) < 0.02


def test_external_data_goes_into_the_saved_file(profile, tmp_path):
    source, x = tmp_path / "source/model.onnx", noise(4, 3, 8, 8)
    source.parent.mkdir()
    onnx.save(onnx.load_from_string(residual_net()), source, save_as_external_data=True, size_threshold=0)
    calibrate(source, [{"x": x}], profile)
    save_qdq(source, profile, tmp_path / "qdq.onnx")
    assert distance(run((tmp_path / "qdq.onnx").read_bytes(), x), run(source, x)) < 0.05


def test_a_compiled_file_keeps_the_quantization(profile, tmp_path):
    model, x = residual_net(), noise(4, 3, 8, 8)
    calibrate(model, [{"x": x}], profile)
    glow_onnxifi.compile_model(model, tmp_path / "compiled.onnx", load_profile=profile)
    found = run(tmp_path / "compiled.onnx", x, allow_compiled=True)
    np.testing.assert_allclose(found, run(model, x, load_profile=profile), atol=1e-5)
    with pytest.raises(glow_onnxifi.Error, match="give its source"):
        run(tmp_path / "compiled.onnx", x, allow_compiled=True, load_profile=profile)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "it is damaged"),
        (lambda text: "", "expected three YAML documents"),
        (lambda text: text + text, "expected three YAML documents"),
        (lambda text: re.sub("  Max: .*\n", "", text), "missing field `Max`"),
        (lambda text: re.sub("Min: .*", "Min: 99", text), "Min of 99 is above"),
        (lambda text: text.replace("'x:0'", "'z:0'"), '"x:0" is missing'),
        (lambda text: text.replace("Histogram: [", "Histogram: [ -1,"), "not negative"),
        (lambda text: text.replace("FormatVersion: 1", "FormatVersion: 2"), "expected format 1, found 2"),
        (lambda text: text.replace("FormatVersion: 1", ""), "do not carry over"),
    ],
)
def test_a_damaged_profile_is_refused(profile, damage, cause):
    model = linear(noise(16, 4))
    calibrate(model, [{"x": noise(2, 16)}], profile)
    profile.write_text(damage(profile.read_text()))
    with pytest.raises(glow_onnxifi.Error, match=f"profile.yaml: .*{cause}"):
        InferenceSession(model, load_profile=profile)


@pytest.mark.parametrize(
    ("x", "cause"),
    [(np.full((1, 16), np.nan), "saw NaN"), (np.full((1, 16), np.inf), "an infinity"), (np.ones((0, 16)), "no data")],
)
def test_a_profile_without_a_range_is_refused(profile, x, cause):
    model = linear(noise(16, 4))
    calibrate(model, [{"x": x.astype(np.float32)}, {"x": noise(len(x), 16)}], profile)
    with pytest.raises(glow_onnxifi.Error, match=f'"x:0": it .*{cause}'):
        InferenceSession(model, load_profile=profile)


def test_a_profile_serves_only_its_own_model_and_outlives_an_idle_session(profile):
    model, x = linear(noise(16, 4)), noise(2, 16)
    calibrate(model, [{"x": x}], profile)
    with pytest.raises(glow_onnxifi.Error, match="of another model or of other weights"):
        InferenceSession(linear(noise(16, 4, seed=1)), load_profile=profile)
    InferenceSession(model, dump_profile=profile)
    assert distance(run(model, x, load_profile=profile), run(model, x)) < 0.02


def test_the_committed_profile_still_opens(profile):
    sample = DIGITS.with_name("digits-profile.yaml")
    pixels = np.frombuffer(DIGITS.with_name("sample-7.pgm").read_bytes()[-64:], np.uint8)
    feed = {"image": pixels.reshape(1, 1, 8, 8) / np.float32(255)}
    assert InferenceSession(DIGITS, load_profile=sample).run(None, feed)[0].argmax() == 7
    # As a Windows editor saves it.
    profile.write_text(sample.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert InferenceSession(DIGITS, load_profile=profile).run(None, feed)[0].argmax() == 7


def test_clipping_saturates_what_float16_cannot_hold():
    x, eighth = np.float32([[1e6, -1e6, 1] + [0] * 13]), np.eye(16, dtype=np.float32) / 8
    half = {"convert_to_fp16": True, "clip_fp16": True}
    squared = model_of([node("Mul", ["x", "x"], ["y"])], [1, 16], [1, 16], {})
    assert run(squared, x, convert_to_fp16=True)[0, 0] == np.float32(1e12)
    assert run(squared, x, **half)[0, :3].tolist() == [65504, 65504, 1]
    assert run(squared, x, **half, fp16_format="bfloat16")[0, 0] == np.float32(1e12)

    negated = model_of([node("Neg", ["x"], ["h"]), node("MatMul", ["h", "w"], ["y"])], [1, 16], [1, 16], {"w": eighth})
    assert run(negated, x, **half)[0, 0] == pytest.approx(-65504 / 8, 1e-3)
    assert run(linear(eighth), x, **half)[0, 0] == 65504
    assert run(linear(eighth), x, **half, clip_fp16_skip_inputs=False)[0, 0] == pytest.approx(65504 / 8, 1e-3)
    with pytest.raises(glow_onnxifi.Error, match="clip_fp16 needs convert_to_fp16"):
        run(squared, x, clip_fp16=True)


def test_clipping_reaches_into_control_flow():
    model = serialized("""
        scale (float[1, 2] x, bool go) => (float[1, 2] y) <float[2, 2] w = {0.125, 0, 0, 0.125}> {
            y = If(go) <
                then_branch = product () => (float[1, 2] p) { h = Neg(x) p = MatMul(h, w) },
                else_branch = nothing () => (float[1, 2] q) { q = Identity(x) }
            >
        }
    """)
    session = InferenceSession(model, convert_to_fp16=True, clip_fp16=True)
    (y,) = session.run(None, {"x": np.float32([[1e6, 0]]), "go": np.array(True)})
    assert y[0, 0] == pytest.approx(-65504 / 8, 1e-3)


@pytest.mark.parametrize("option", ["clip_fp16", "clip_quant_range_to_fp16", "clip_zero_scale_fp16"])
def test_a_compiled_file_refuses_to_be_clipped_afterwards(tmp_path, option):
    glow_onnxifi.compile_model(DIGITS, tmp_path / "compiled.onnx")
    with pytest.raises(glow_onnxifi.InvalidArgumentError, match="give them when compiling"):
        InferenceSession(tmp_path / "compiled.onnx", allow_compiled=True, convert_to_fp16=True, **{option: True})


def test_an_onnx_model_takes_its_real_scales_from_its_metadata():
    nodes = [node("QuantizeLinear", ["x", "s", "z"], ["q"]), node("DequantizeLinear", ["q", "s", "z"], ["y"])]
    dummy = {"s": np.array(0.123456813395023345947265625, np.float32), "z": np.array(3, np.uint8)}
    model, x = onnx.load_from_string(model_of(nodes, [3], [3], dummy)), np.float32([-9, 1.2, 200])
    model.metadata_props.add(key="originNameToUniqueOffsetMapping", value="q@3@@")
    with pytest.raises(glow_onnxifi.Error, match='"q" has a dummy scale'):
        run(model.SerializeToString(), x)
    net = 'op { type: "Int8Quantize" output: "q" arg { name: "Y_scale" f: 0.5 } arg { name: "Y_zero_point" i: 10 } }'
    model.metadata_props.add(key="C2_with_q_params", value=net)
    assert run(model.SerializeToString(), x).tolist() == [-5, 1, 122.5]
