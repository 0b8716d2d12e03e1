"""The folder of model files, which are exported or fetched on first use."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def folder() -> Path:
    """Returns the folder that `BENCH_MODELS` names, by default `models/` in the checkout."""
    path = Path(os.environ.get("BENCH_MODELS", ROOT / "models")).resolve()
    path.mkdir(parents=True, exist_ok=True)
    return path


def model_path(name: str) -> Path:
    return folder() / f"{name}.onnx"


def ensure(names: list[str]) -> None:
    """Makes the missing files in a child process, so that PyTorch's memory and threads are gone afterwards."""
    missing = [name for name in dict.fromkeys(names) if not model_path(name).exists()]
    if missing:
        subprocess.run([sys.executable, "-m", "benches.exports", *missing], cwd=ROOT, check=True)
