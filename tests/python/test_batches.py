"""Ways of running that the size of a batch or the environment selects, against ONNX Runtime."""

import os
import subprocess
import sys

import numpy as np
import pytest
from onnx import numpy_helper

import glow_onnxifi
from models import DIGITS, parse
from peer import Draws, Weight, assert_close, one_node, run, run_peer


def perceptron():
    model = parse("""
        g (float[batch, 96] x) => (float[batch, 200] y, float[batch, 128] hidden) {
            product = MatMul(x, first)
            hidden = Relu(product)
            scores = MatMul(hidden, second)
            y = Softmax(scores)
        }
    """)
    shapes = {"first": (96, 128), "second": (128, 200)}
    model.graph.initializer.extend(
        numpy_helper.from_array(Draws().floats(*shape, scale=0.1), name) for name, shape in shapes.items()
    )
    return model


def test_one_session_serves_batches_that_threads_share_and_those_that_they_do_not():
    model = perceptron()
    session = glow_onnxifi.InferenceSession(model.SerializeToString(), num_threads=3)
    for batch in (64, 1, 0, 65, 5001, 2, 64):
        feed = {"x": Draws(batch).floats(batch, 96)}
        assert_close(session.run(None, feed), run_peer(model, feed), 2e-5, steps=0)
    profiles = [session.profile({"x": np.ones((batch, 96), np.float32)}, runs=1) for batch in (1, 5001)]
    assert [step.node for step in profiles[0]] == [step.node for step in profiles[1]]


@pytest.mark.parametrize("zero_point", [0, 77])
@pytest.mark.parametrize(("side", "channels"), [(30, 64), (7, 40)])
def test_integer_convolutions_of_large_and_small_images_are_exact(side, channels, zero_point):
    draws = Draws()
    image = draws.integers(np.uint8, 2, channels, side, side + 1)
    filters = Weight(draws.integers(np.uint8, 64, channels, 3, 3, low=60, high=200))
    zero_points = [Weight(np.uint8(value)) for value in (zero_point, 128)]
    model, feed = one_node("ConvInteger", [image, filters, *zero_points], pads=[1] * 4)
    np.testing.assert_array_equal(run(model, feed)[0], run_peer(model, feed)[0])


def digit_scores(instruction_set):
    script = f"""
import numpy as np, glow_onnxifi
image = np.linspace(0, 1, 64, dtype=np.float32).reshape(1, 1, 8, 8)
print(*glow_onnxifi.InferenceSession({str(DIGITS)!r}).run(None, {{"image": image}})[0][0])
"""
    environment = os.environ | {"GLOW_INSTRUCTION_SET": instruction_set}
    return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=False)


def test_the_environment_chooses_the_instruction_set():
    fastest, portable = (np.array(digit_scores(name).stdout.split(), float) for name in ("", "Portable"))
    assert len(fastest) == 10
    np.testing.assert_allclose(portable, fastest, atol=1e-5)
    refusal = digit_scores("sse9").stderr
    assert "GLOW_INSTRUCTION_SET: expected one of" in refusal
    assert '"sse9"' in refusal
