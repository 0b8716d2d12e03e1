"""What is measured, and the files that the processes of the benchmark share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .. import store
from ..samples import Array, Feed

MODELS = ("resnet50", "minilm", "dlrm")
# Our options for each precision, and how far a result may lie from float32, as a share of the largest value.
PRECISIONS: dict[str, tuple[dict[str, Any], float]] = {
    "float32": ({}, 1e-4),
    "tf32": ({"allow_tf32": True}, 3e-2),
    "float16": ({"global_fp16": True}, 5e-2),
}


@dataclass(frozen=True)
class Model:
    name: str
    # Shrunk until a CPU runs it at once, for trying the benchmark itself.
    tiny: bool

    @property
    def label(self) -> str:
        return self.name + "-tiny" * self.tiny

    @property
    def path(self) -> Path:
        return store.model_path(f"seeded-{self.label}")

    def sample_path(self, batch: int) -> Path:
        return store.folder() / f"seeded-{self.label}-{batch}.npz"

    def sample(self, batch: int) -> tuple[Feed, Array]:
        """Returns the inputs, and PyTorch's output in float32."""
        with np.load(self.sample_path(batch)) as saved:
            return {name: saved[name] for name in saved if name != "expected"}, saved["expected"]


@dataclass(frozen=True)
class Case:
    model: Model
    batch: int
    precision: str

    @property
    def label(self) -> str:
        return f"{self.model.label} {self.batch} {self.precision}"
