"""How close int8 models stay to float on unseen inputs: `python -m benches.closeness [resnet50] [minilm]`."""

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
from .cases import Run
from .engines import onnxruntime
from .samples import Array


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


def main() -> None:
    names = sys.argv[1:] or list(SEEN)
    store.ensure(names)
    print("| Model | Quantizer | Mean cosine | Worst cosine |\n| --- | --- | --- | --- |")
    for name in names:
        unseen, exact = UNSEEN[name](), onnxruntime(0)(store.model_path(name))
        expected = [exact(feed)[0] for feed in unseen]
        with tempfile.TemporaryDirectory() as scratch:
            for title, run in contenders(name, Path(scratch)):
                cosines = [cosine(run(feed)[0], want) for feed, want in zip(unseen, expected, strict=True)]
                print(f"| {name} | {title} | {np.mean(cosines):.4f} | {min(cosines):.4f} |", flush=True)


if __name__ == "__main__":
    main()
