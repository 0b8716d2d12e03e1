"""Life inside someone else's program: forked workers, and names from a model in other formats."""

import json
import multiprocessing
import re

import numpy as np

import glow_onnxifi
from models import parse, serialized

# Large enough for the queue and the pool.
SQUARE = serialized("square (float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }")
SIDE = 200
inherited = {}


def square_in_child(mark):
    feed = {"x": np.eye(SIDE, dtype=np.float32) * mark}
    sessions = [inherited["session"], glow_onnxifi.InferenceSession(SQUARE, num_threads=3)]
    return [float(session.run(None, feed)[0].trace()) for session in sessions]


def test_forked_workers_load_and_run():
    inherited["session"] = glow_onnxifi.InferenceSession(SQUARE, num_threads=3)
    expected = [square_in_child(mark) for mark in range(6)]
    assert expected[2] == [4 * SIDE] * 2
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as workers:
        assert workers.map_async(square_in_child, range(6), chunksize=1).get(timeout=300) == expected
    inherited.clear()


NAME = '../"]; p9 [label="\\"}\n- {a: */ <b>&amp;'


def named_model():
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    model.graph.name = model.graph.node[0].name = NAME
    return model.SerializeToString()


def test_names_stay_text_in_graphviz():
    dot = glow_onnxifi.InferenceSession(named_model()).layout().to_dot()
    assert "p9" in dot
    without_strings = re.sub(r'"(?:[^"\\\n]|\\.)*"', '""', dot)
    assert without_strings == 'digraph partitions {\n  node [shape=box];\n  p0 [label=""];\n}\n'


def test_names_stay_text_in_traces_and_out_of_file_names(tmp_path):
    options = glow_onnxifi.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = glow_onnxifi.InferenceSession(named_model(), options)
    session.run(None, {"x": np.ones(2, np.float32)})
    session.end_profiling()
    [path] = tmp_path.iterdir()
    assert re.fullmatch(r"trace_[-_\d]+\.json", path.name)
    assert any("p9" in event["name"] for event in json.loads(path.read_text()))


def test_names_stay_text_in_profiles_and_out_of_their_file_names(tmp_path):
    model = parse("g (float[1, 2] x) => (float[1, 2] y) <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }")
    name = NAME + "'\n  Min: 7\n...\n"
    model.graph.name = model.graph.node[0].name = model.graph.node[0].input[0] = model.graph.input[0].name = name
    feed = {name: np.ones((1, 2), np.float32)}
    glow_onnxifi.InferenceSession(model.SerializeToString(), dump_profile=str(tmp_path)).run(None, feed)
    [path] = tmp_path.iterdir()
    assert re.fullmatch(r"glow-profile-[0-9a-f]+\.yaml", path.name)
    assert "Min: 7" not in path.read_text()
    quantized = glow_onnxifi.InferenceSession(model.SerializeToString(), load_profile=str(tmp_path))
    np.testing.assert_allclose(quantized.run(None, feed)[0], [[4, 6]], atol=0.1)
