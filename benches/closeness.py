"""How close narrow arithmetic stays to float32: `python -m benches.closeness [resnet50] [minilm] [16-bit]`."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
from onnxruntime import quantization

import glow_onnxifi
from glow_onnxifi.quantization import calibrate

from . import store
from .calibration import SEEN, UNSEEN, Reader
from .cases import SUITES, Run
from .engines import onnxruntime
from .samples import Array, Feed


def ours(path: Path, **options: Any) -> Run:
    return partial(glow_onnxifi.InferenceSession(path, **options).run, None)


def contenders(name: str, scratch: Path) -> Iterator[tuple[str, Run]]:
    """ONNX Runtime's models run on both engines, since its own integer sums saturate on some CPUs."""
    model, seen, profile = store.model_path(name), SEEN[name](), scratch / "profile.yaml"
    calibrate(model, seen, profile)
    yield "ours", ours(model, load_profile=str(profile))
    yield "ours, KL", ours(model, load_profile=str(profile), quantization_calibration="KL")

    def static(path: Path, only: list[str] | None = None) -> None:
        quantization.quantize_static(model, path, Reader(seen), per_channel=True, op_types_to_quantize=only)

    recipes: dict[str, Callable[[Path], None]] = {"static": static}
    if name == "minilm":
        recipes["static, MatMul only"] = partial(static, only=["MatMul"])
        recipes["dynamic"] = partial(quantization.quantize_dynamic, model, per_channel=True)
    for number, (title, recipe) in enumerate(recipes.items()):
        recipe(path := scratch / f"{number}.onnx")
        # For a model of opset 11 its static quantizer writes an axis that the opset lacks, and it refuses the file.
        if name != "minilm" or title == "dynamic":
            yield f"ONNX Runtime's {title}", onnxruntime(0)(path)
        yield f"ONNX Runtime's {title}, on our kernels", ours(path)


def cosine(a: Array, b: Array) -> float:
    return float(np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b))


def print_row(model: str, title: str, run: Run, feeds: list[Feed], expected: list[Array]) -> None:
    cosines = [cosine(run(feed)[0].astype(np.float64), want) for feed, want in zip(feeds, expected, strict=True)]
    print(f"| {model} | {title} | {np.mean(cosines):.7f} | {min(cosines):.7f} |", flush=True)


def float_outputs(model: str, feeds: list[Feed]) -> list[Array]:
    store.ensure([model])
    exact = onnxruntime(0)(store.model_path(model))
    return [exact(feed)[0].astype(np.float64) for feed in feeds]


def compare_quantizers(name: str) -> None:
    unseen = UNSEEN[name]()
    expected = float_outputs(name, unseen)
    with tempfile.TemporaryDirectory() as scratch:
        for title, run in contenders(name, Path(scratch)):
            print_row(name, title, run, unseen, expected)


def check_16_bits() -> None:
    for case in SUITES["16-bit"]:
        feeds = case.feeds()
        expected = float_outputs(case.model, feeds)
        print_row(case.name, "ours", ours(store.model_path(case.model), convert_to_fp16=True), feeds, expected)


def main() -> None:
    print("| Model | Quantizer | Mean cosine | Worst cosine |\n| --- | --- | --- | --- |")
    for name in sys.argv[1:] or [*SEEN, "16-bit"]:
        check_16_bits() if name == "16-bit" else compare_quantizers(name)


if __name__ == "__main__":
    main()
