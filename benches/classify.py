"""Times `glow-onnxifi classify` beside the usual script, as whole processes: `python -m benches.classify`."""

import argparse
import os
import random
import subprocess
import sys
import time
from pathlib import Path

from PIL import Image

from . import store


def photographs(count: int, side: int) -> Path:
    """JPEG files with about `side` pixels along their longer side, cut from scikit-learn's two sample photographs."""
    folder = store.folder() / f"photographs-{count}-{side}"
    if not folder.exists():
        from sklearn.datasets import load_sample_images

        originals, generator = [Image.fromarray(pixels) for pixels in load_sample_images().images], random.Random(0)
        unfinished = folder.with_suffix(".part")
        unfinished.mkdir(parents=True, exist_ok=True)
        for index in range(count):
            original = generator.choice(originals)
            width, height = generator.choice([(500, 375), (500, 333), (320, 420), (400, 400)])
            left, top = generator.randint(0, original.width - width), generator.randint(0, original.height - height)
            part = original.crop((left, top, left + width, top + height))
            part.resize((width * side // 500, height * side // 500)).save(unfinished / f"{index:05}.jpg", quality=90)
        unfinished.rename(folder)
    return folder


def measure(title: str, command: list[str | Path]) -> tuple[float, list[str]]:
    """Prints a row. Gives the images a second and the class of each image."""
    began = time.perf_counter()
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        classes = [line.split()[1] for line in process.stdout or []]
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{title} failed")
    rate = len(classes) / (time.perf_counter() - began)
    print(f"{title}: {rate:.1f} images a second, peak {usage.ru_maxrss / 1024:.0f} MiB")
    return rate, classes


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benches.classify", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="your own images, in place of the made ones")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--side", type=int, default=500, help="500 is usual in ImageNet, 4000 from a camera")
    parser.add_argument("--program", type=Path, default=Path("target/release/glow-onnxifi"))
    arguments = parser.parse_args()
    store.ensure(["resnet18"])
    model, folder = store.model_path("resnet18"), arguments.folder or photographs(arguments.count, arguments.side)
    ours, found = measure("glow-onnxifi", [arguments.program, "classify", "-m", model, folder])
    theirs, expected = measure(
        "script", [sys.executable, Path(__file__).with_name("classify_script.py"), model, folder]
    )
    same = sum(a == b for a, b in zip(found, expected, strict=True))
    print(f"{ours / theirs:.2f}x; the same class for {same} of {len(found)} images")


if __name__ == "__main__":
    main()
