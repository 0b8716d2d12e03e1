"""LSTM, GRU and RNN against ONNX Runtime, at sizes that reach each way of sharing the work."""

import numpy as np
import pytest

from glow_onnxifi import InferenceSession
from peer import Draws, assert_close, assert_gives, assert_matches_peer, one_node, run_peer

CELLS = [("RNN", 1, {}), ("GRU", 3, {}), ("GRU", 3, {"linear_before_reset": 1}), ("LSTM", 4, {})]


def layer(op, gates, steps, batch, units, direction, lengths=None, constant=True, peepholes=False, **attributes):
    draws, count, states = Draws(units), 2 if direction == "bidirectional" else 1, 2 if op == "LSTM" else 1
    weights = [
        draws.weights(count, gates * units, 5),
        draws.weights(count, gates * units, units, scale=units**-0.5),
        draws.weights(count, 2 * gates * units),
    ]
    inputs = [
        draws.floats(steps, batch, 5),
        *(weight if constant else weight.array for weight in weights),
        None if lengths is None else np.array(lengths, np.int32),
        *(draws.floats(count, batch, units) for _ in range(states)),
        *([draws.weights(count, 3 * units)] if peepholes else []),
    ]
    return one_node(op, inputs, 1 + states, open_axes=(0,), hidden_size=units, direction=direction, **attributes)


@pytest.mark.parametrize(("op", "gates", "attributes"), CELLS)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", [None, [4, 1, 3]])
def test_small_layers(op, gates, attributes, direction, lengths):
    assert_matches_peer(*layer(op, gates, 4, 3, 19, direction, lengths, **attributes))


@pytest.mark.parametrize(("op", "gates", "attributes"), CELLS)
@pytest.mark.parametrize(
    ("batch", "units", "direction"), [(1, 300, "forward"), (5, 150, "bidirectional"), (9, 70, "reverse")]
)
@pytest.mark.parametrize("threads", [1, 3])
def test_layers_that_threads_share(op, gates, attributes, batch, units, direction, threads):
    model, feed = layer(op, gates, 5, batch, units, direction, [5 - row % 3 for row in range(batch)], **attributes)
    session = InferenceSession(model.SerializeToString(), num_threads=threads)
    assert "Loop" not in session.describe()
    assert_close(session.run(None, feed), run_peer(model, feed), 2e-5, 0)


@pytest.mark.parametrize(
    "attributes",
    [
        {"constant": False},
        {"peepholes": True},
        {"clip": 0.4},
        {"input_forget": 1},
        {
            "activations": ["HardSigmoid", "Relu", "Tanh"] * 2,
            "activation_alpha": [0.2, 0.3],
            "activation_beta": [0.5, 0.4],
        },
        {
            "activations": ["Sigmoid", "ScaledTanh", "Softsign"] * 2,
            "activation_alpha": [2.0, 3.0],
            "activation_beta": [0.5, 0.4],
        },
    ],
    ids=str,
)
def test_lstm_variants(attributes):
    assert_matches_peer(*layer("LSTM", 4, 3, 2, 6, "bidirectional", [3, 2], **attributes))


@pytest.mark.parametrize("attributes", [{}, {"clip": 1.0}])
def test_no_steps_keep_the_initial_state(attributes):
    model, feed = layer("GRU", 3, 0, 2, 6, "reverse", **attributes)
    assert_gives(model, feed, [np.zeros((0, 1, 2, 6), np.float32), feed["in5"]])
