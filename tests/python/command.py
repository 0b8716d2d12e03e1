"""Runs the built `glow-onnxifi` program, which lies beside the C library."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from models import DIGITS, parse
from onnx_suite import ROOT

PROGRAM = Path(os.environ.get("ONNXIFI_LIBRARY", ROOT / "target/release/libonnxifi.so")).with_name("glow-onnxifi")
THREE, SEVEN = DIGITS.with_name("sample-3.pgm"), DIGITS.with_name("sample-7.pgm")


def glow(*arguments, status=0, stdin=""):
    done = subprocess.run([PROGRAM, *map(str, arguments)], input=stdin, capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stdout + done.stderr
    assert "panicked" not in done.stderr
    return done


def json_lines(*arguments, **keywords):
    return [json.loads(line) for line in glow(*arguments, "--json", **keywords).stdout.splitlines()]


def save(graph, name="model.onnx", opset=21):
    onnx.save(parse(graph, opset), name)
    return name


def echo(shape, dtype="float"):
    """A model that gives its input back, so that `detect` writes what the preprocessing made."""
    return save(f"echo ({dtype}[{shape}] x) => ({dtype}[{shape}] y) {{ y = Identity(x) }}")


def scene(width, height):
    """Smooth colours with no symmetry."""
    x, y = np.meshgrid(np.linspace(0, 1, width), np.linspace(0, 1, height))
    channels = [x, y * y, 0.5 + 0.5 * np.sin(5 * x + 3 * y)]
    return Image.fromarray((255 * np.stack(channels, axis=-1)).round().astype(np.uint8))
