"""A pytest plugin that saves the small ONNX models which the tests make, as seeds. See `docs/limits.md`."""

import hashlib
from pathlib import Path
from typing import Any

from glow_onnxifi import InferenceSession

LARGEST_SEED = 16384
FOLDER = Path(__file__).parent / "corpus" / "onnx"


def pytest_configure() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    load = InferenceSession.__init__

    def save_and_load(session: InferenceSession, path_or_bytes: Any, *arguments: Any, **options: Any) -> None:
        if isinstance(path_or_bytes, bytes) and len(path_or_bytes) <= LARGEST_SEED:
            (FOLDER / f"{hashlib.sha1(path_or_bytes).hexdigest()}.onnx").write_bytes(path_or_bytes)
        load(session, path_or_bytes, *arguments, **options)

    InferenceSession.__init__ = save_and_load  # type: ignore[method-assign, assignment]
