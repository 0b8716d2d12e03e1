"""Int8 models, made by ONNX Runtime's quantizer and by ours."""

import tempfile
from pathlib import Path

from onnxruntime.quantization import QuantFormat, quantize_static

from .. import calibration, samples, store


def resnet50_qdq(path: Path) -> None:
    store.ensure(["resnet50"])
    photographs = calibration.Reader([{"image": samples.photograph(224, 224, name)} for name in samples.PHOTOGRAPHS])
    quantize_static(store.model_path("resnet50"), path, photographs, quant_format=QuantFormat.QDQ, per_channel=True)


def our_own(name: str, path: Path) -> None:
    from glow_onnxifi.quantization import calibrate, save_qdq

    store.ensure([name])
    with tempfile.TemporaryDirectory() as profiles:
        calibrate(store.model_path(name), calibration.SEEN[name](), profiles)
        save_qdq(store.model_path(name), profiles, path)
