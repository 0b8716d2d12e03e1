"""The usual script for classifying a folder, with Pillow and ONNX Runtime: `classify_script.py MODEL FOLDER`."""

import os
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def main() -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(sys.argv[1], options)
    name = session.get_inputs()[0].name
    for path in sorted(Path(sys.argv[2]).iterdir()):
        image = Image.open(path).convert("RGB")
        scale = 256 / min(image.size)
        image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BILINEAR)
        left, top = (image.width - 224) // 2, (image.height - 224) // 2
        pixels = np.asarray(image.crop((left, top, left + 224, top + 224)), np.float32)
        tensor = ((pixels / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)[None]
        print(f"{path}\t{session.run(None, {name: tensor})[0].argmax()}")


if __name__ == "__main__":
    main()
