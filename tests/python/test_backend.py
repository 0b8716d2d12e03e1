"""The `onnx.backend` interface. `test_conformance.py` runs the suite's cases through it."""

import numpy as np
import onnx
import pytest

from glow_onnxifi import InvalidArgumentError, backend
from models import AFFINE, parse

MODEL = onnx.load_from_string(AFFINE)
X, SHIFT = np.float32([[1, 1, 1]]), np.float32([0, 0, 1])


@pytest.mark.parametrize("inputs", [[X, SHIFT], (X, SHIFT), {"shift": SHIFT, "x": X}])
def test_outputs_are_found_by_position_and_by_name(inputs):
    outputs = backend.run_model(MODEL, inputs)
    assert outputs[0].tolist() == outputs["y"].tolist() == [[1, 2, 4]]


def test_too_few_inputs_are_refused():
    with pytest.raises(InvalidArgumentError, match="shift"):
        backend.prepare(MODEL).run(X)


def test_one_node_runs_without_a_model():
    node = onnx.helper.make_node("Clip", ["x", "", "limit"], ["y"])
    assert backend.run_node(node, [np.float32([1, 5]), np.float32(2)]).y.tolist() == [1, 2]


def test_a_node_follows_its_opset():
    node = onnx.helper.make_node("Softmax", ["x"], ["y"])
    x = np.zeros((1, 2, 2), np.float32)
    np.testing.assert_allclose(backend.run_node(node, [x], opset_version=11).y, 0.25)
    np.testing.assert_allclose(backend.run_node(node, [x]).y, 0.5)


def test_compatibility():
    assert backend.supports_device("CPU")
    assert not backend.supports_device("Abacus")
    assert backend.is_compatible(MODEL)
    assert not backend.is_compatible(parse("g (float x) => (float y) { y = test.Unknown(x) }"))
