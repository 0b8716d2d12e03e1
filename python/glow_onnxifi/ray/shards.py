"""The parts of a sharded model, and the actor that holds some of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import FileError
from ..session import InferenceSession

Values = Mapping[str, Any]

# A shard is a compiled model, which has these built in and refuses them.
APPLIED_BY_CUTTING = dict.fromkeys(("clip_fp16", "clip_quant_range_to_fp16", "clip_zero_scale_fp16"), False)


@dataclass(frozen=True)
class Shard:
    """One partition as a model of its own."""

    name: str
    # The positions of the actors that each hold a copy.
    actors: list[int]
    model: bytes = field(repr=False)
    # The inputs that only give a shape, each with the whole model's input that has it.
    shapes: list[tuple[str, str]] = field(repr=False)
    inputs: list[str]
    outputs: list[str]
    weights: list[str]


@dataclass(frozen=True)
class WeightFiles:
    """Where the weights are, and the state of those files when the model was cut."""

    path: Path
    stamps: dict[str, tuple[int, int]]

    @classmethod
    def at(cls, path: Path) -> "WeightFiles":
        """External data and the pieces of a checkpoint are by custom named like the file that lists them."""
        folder, stem = (path, "") if path.is_dir() else (path.parent, path.name.split(".")[0])
        try:
            states = {file.name: file.stat() for file in folder.iterdir() if file.name.startswith(stem)}
        except OSError as cause:
            raise FileError(f"every node must be able to read the weights at {path}: {cause}") from cause
        return cls(path, {name: (state.st_size, state.st_mtime_ns) for name, state in states.items()})

    def check(self) -> None:
        """An actor that restarts must not mix newer weights with those that the others hold."""
        stamps = self.at(self.path).stamps
        if changed := [name for name, stamp in self.stamps.items() if stamps.get(name) != stamp]:
            raise FileError(f"{changed} at {self.path} are missing or have changed since the model was cut")


class ShardHolder:
    """The actor. It keeps nothing between requests, so Ray may restart it and repeat any of them."""

    def __init__(self, shards: Mapping[int, Shard], files: WeightFiles, options: Mapping[str, Any]) -> None:
        self.shards, self.sessions = shards, {}
        files.check()
        for index, shard in shards.items():
            weights = files.path if shard.weights else None
            settings = {**options, **APPLIED_BY_CUTTING, "allow_compiled": True}
            self.sessions[index] = InferenceSession(shard.model, weights=weights, **settings)
        files.check()

    def weight_bytes(self) -> int:
        return sum(part.weight_bytes for session in self.sessions.values() for part in session.layout())

    def run(self, index: int, shapes: Mapping[str, tuple[int, ...]], *sources: Values) -> Values:
        shard, values = self.shards[index], {name: value for source in sources for name, value in source.items()}
        feed: dict[str, Any] = {port: np.empty((*shapes[name], 0), np.uint8) for port, name in shard.shapes}
        feed |= {name: values.get(name) for name in shard.inputs}
        return dict(zip(shard.outputs, self.sessions[index].run(None, feed), strict=True))
