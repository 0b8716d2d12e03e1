"""A small DLRM in the forms in which its weights can come."""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save_file

TABLES, ROWS, WIDTH = 8, 20_000, 16
TABLE_BYTES = ROWS * WIDTH * 4
# Two tables and the dense layers fit on each device, and three tables do not.
FOUR_DEVICES = {"num_devices": 4, "cpu_memory": TABLE_BYTES * 5 // 2 // 1024}


def weights_of(seed):
    random = np.random.default_rng(seed)
    shapes = {f"table{table}": (ROWS, WIDTH) for table in range(TABLES)}
    shapes |= {"bottom": (WIDTH, 13), "bottom_bias": (WIDTH,), "top": (1, WIDTH * (TABLES + 1)), "top_bias": (1,)}
    return {name: random.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}


def dlrm(weights, offline=()):
    """The weights named in `offline` are inputs with that mark, and the others initializers."""
    node, declare = helper.make_node, helper.make_tensor_value_info
    inputs = [declare("dense", TensorProto.FLOAT, ["batch", 13])]
    nodes = [
        node("Gemm", ["dense", "bottom", "bottom_bias"], ["hidden"], "bottom", transB=1),
        node("Relu", ["hidden"], ["features"], "relu"),
    ]
    for table in range(TABLES):
        inputs.append(declare(f"indices{table}", TensorProto.INT64, ["batch", 5]))
        nodes.append(node("Gather", [f"table{table}", f"indices{table}"], [f"rows{table}"], f"lookup{table}"))
        nodes.append(node("ReduceSum", [f"rows{table}", "axes"], [f"sum{table}"], f"pool{table}", keepdims=0))
    nodes += [
        node("Concat", ["features", *(f"sum{table}" for table in range(TABLES))], ["all"], "join", axis=1),
        node("Gemm", ["all", "top", "top_bias"], ["logit"], "top", transB=1),
        node("Sigmoid", ["logit"], ["score"], "sigmoid"),
    ]
    inputs += [declare(name, TensorProto.FLOAT, weights[name].shape, doc_string="offline") for name in offline]
    inside = {name: value for name, value in weights.items() if name not in offline} | {"axes": np.array([1])}
    initializers = [numpy_helper.from_array(value, name) for name, value in inside.items()]
    graph = helper.make_graph(nodes, "dlrm", inputs, [declare("score", TensorProto.FLOAT, ["batch", 1])], initializers)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def clicks(batch=6):
    random = np.random.default_rng(batch)
    bags = {f"indices{table}": random.integers(0, ROWS, (batch, 5)) for table in range(TABLES)}
    return {"dense": random.normal(size=(batch, 13)).astype(np.float32), **bags}


def assert_computes(session, model, feed=None):
    """Compares with ONNX Runtime's run of `model`."""
    feed = feed or clicks()
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    for found, wanted in zip(session.run(None, feed), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)


def save_weights(weights, folder, form):
    """Returns the path that a session takes."""
    if form == "onnx":
        onnx.save(dlrm(weights), folder / "source.onnx", save_as_external_data=True, location="source.bin")
        return folder / "source.onnx"
    if form == "safetensors":
        save_file(weights | {"optimizer_state": np.zeros(3)}, folder / "weights.safetensors")
        return folder / "weights.safetensors"
    files = {name: f"shard{position % 3}.safetensors" for position, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in weights if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder / "model.safetensors.index.json" if form == "index" else folder
