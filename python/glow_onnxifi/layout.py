"""Where the nodes of a loaded model run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class AssignedPartition:
    """Nodes that the user wants to run together. The one partition that lists none takes all the rest."""

    name: str
    nodes: Sequence[str] = ()
    # By default, the session's kind of device.
    kind: str | None = None
    # The logical devices that each get a copy. By default, the one with the partition's own number.
    devices: Sequence[int] = ()


@dataclass(frozen=True)
class Partition:
    """A part of a model that runs on one device."""

    name: str
    # The kind of device, such as "CPU".
    kind: str
    # The devices that each hold a copy, such as "CPU:0".
    devices: list[str]
    weight_bytes: int
    # Each core operator with the node of the model that it came from.
    nodes: list[tuple[str, str]]
    deferred_weights: list[str]
    # The positions of the partitions that must finish first.
    waits_for: list[int]


class Layout(list[Partition]):
    """The partitions of a model, each after those that it waits for. It prints as a table."""

    def __init__(self, partitions: Iterable[Partition], table: str, drawing: str) -> None:
        super().__init__(partitions)
        self._table, self._drawing = table, drawing

    def to_dot(self) -> str:
        """A drawing for Graphviz."""
        return self._drawing

    def __str__(self) -> str:
        return self._table
