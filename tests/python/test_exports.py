"""The files that real exporters write run, from Python and from C, and give ONNX Runtime's answers."""

import contextlib
import zlib

import numpy as np
import onnxruntime
import pytest

import c_host
from export_cases import CASES
from glow_onnxifi import InferenceSession
from gpu_device import KIND
from plain import rng, tensor

# No ONNXIFI descriptor holds a sequence, a map or a string.
BEYOND_C = {"sequence_input_without_shape", "text_without_known_words", "dictionary_of_named_features"}


def assert_same(found, expected, place):
    if isinstance(expected, list):
        assert [sorted(row) for row in found] == [sorted(row) for row in expected], place
        found, expected = (tensor([[row[key] for key in sorted(row)] for row in rows]) for rows in (found, expected))
    found, expected = np.asarray(found), tensor(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), place
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, 3e-3 if expected.dtype == np.float16 else 1e-3, 1e-4, err_msg=place)
    else:
        np.testing.assert_array_equal(found, expected, err_msg=place)


def check(name, load):
    rng.seed(zlib.crc32(name.encode()))
    for number, (net, runs) in enumerate(list(CASES[name]()), 1):
        with load(net) as run:
            for turn, (feed, expected) in enumerate(runs, 1):
                found = run({name: tensor(x) if isinstance(x, np.ndarray) else x for name, x in feed.items()}, expected)
                for index, pair in enumerate(zip(found, expected, strict=True)):
                    assert_same(*pair, f"model {number}, run {turn}, output {index}")


@contextlib.contextmanager
def from_python(net, backend="CPU"):
    session = InferenceSession(net.SerializeToString(), backend=backend, num_threads=2)
    yield lambda feed, _: session.run(None, feed)


@contextlib.contextmanager
def from_c(net):
    names = [output.name for output in net.graph.output]
    with c_host.load(net.SerializeToString(), "CPU") as graph:
        yield lambda feed, expected: graph.run(feed, dict(zip(names, map(tensor, expected), strict=True)))


@contextlib.contextmanager
def on_onnx_runtime(net):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 4
    session = onnxruntime.InferenceSession(net.SerializeToString(), options)
    yield lambda feed, _: session.run(None, feed)


@pytest.mark.parametrize("name", CASES)
def test_an_export_runs_from_python(name):
    check(name, from_python)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_an_export_runs_on_the_gpu(name):
    check(name, lambda net: from_python(net, KIND))


@pytest.mark.parametrize("name", [name for name in CASES if name not in BEYOND_C])
def test_an_export_runs_from_c(name):
    check(name, from_c)


@pytest.mark.parametrize("name", CASES)
def test_the_expected_outputs_are_those_of_onnx_runtime(name):
    check(name, on_onnx_runtime)
