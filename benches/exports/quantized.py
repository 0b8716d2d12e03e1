"""Int8 models, made by ONNX Runtime's quantizer."""

from pathlib import Path

from onnxruntime.quantization import CalibrationDataReader, QuantFormat, quantize_static

from .. import samples, store


class Photographs(CalibrationDataReader):
    def __init__(self) -> None:
        self.feeds = iter({"image": samples.photograph(224, 224, name)} for name in samples.PHOTOGRAPHS)

    def get_next(self) -> samples.Feed | None:
        return next(self.feeds, None)


def resnet50_qdq(path: Path) -> None:
    store.ensure(["resnet50"])
    quantize_static(store.model_path("resnet50"), path, Photographs(), quant_format=QuantFormat.QDQ, per_channel=True)
