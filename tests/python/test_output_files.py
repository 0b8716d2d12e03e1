"""What becomes of a file that stands where the library is told to write."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from glow_onnxifi import InferenceSession, InvalidArgumentError, compile_model
from glow_onnxifi.quantization import calibrate, save_qdq
from models import DIGITS

FEED = {"image": np.ones((1, 1, 8, 8), np.float32)}


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: compile_model(path, path, weights="omitted"), "the model itself"),
        (lambda path: save_qdq(path, DIGITS.with_name("digits-profile.yaml"), path), "the model itself"),
        (lambda path: calibrate(path, [FEED], path), "is no profile"),
    ],
    ids=["compiled", "quantized", "profile"],
)
def test_the_model_is_never_overwritten(tmp_path, write, message):
    model = tmp_path / "model.onnx"
    shutil.copy(DIGITS, model)
    with pytest.raises(InvalidArgumentError, match=message):
        write(model)
    assert model.read_bytes() == DIGITS.read_bytes()


def test_a_link_stays_and_a_private_file_stays_private(tmp_path):
    target, link = tmp_path / "target.onnx", tmp_path / "link.onnx"
    target.touch(0o600)
    link.symlink_to(target)
    compile_model(DIGITS, link)
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o600
    assert InferenceSession(target, allow_compiled=True).run(None, FEED)[0].shape == (1, 10)


def test_a_pipe_is_written_to():
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe, ThreadPoolExecutor(1) as thread:
        contents = thread.submit(pipe.read)
        with open(writing, "wb"):
            compile_model(DIGITS, f"/dev/fd/{writing}")
        assert InferenceSession(contents.result(), allow_compiled=True).run(None, FEED)[0].shape == (1, 10)


def test_sessions_share_a_trace_file(tmp_path):
    sessions = [InferenceSession(DIGITS, trace_file=tmp_path / "trace.json") for _ in range(3)]
    while sessions:
        sessions.pop().run(None, FEED)
    assert [event["cat"] for event in json.loads((tmp_path / "trace.json").read_text())].count("Request") == 3
