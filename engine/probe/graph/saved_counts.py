"""Spares the count of saved bytes where earlier passes show what it would be.

The count takes a good part of the pass itself if a graph has many nodes that each save little. Such
a graph mostly repeats, or repeats one block more or less often, as over the steps of a sequence.
Its bytes then lie on a line through its numbers of nodes.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from ...bounded import BoundedDict
from ..compat.nodes import Node
from .layouts import Layout
from .saved_bytes import Held, SavedBytes, count_saved

MANY_NODES = 256
LITTLE_BYTES = 1 << 16  # for each node
TRUSTED_AFTER = 5  # counts in a row that came out exactly as foreseen
COUNTED_EVERY = 16  # passes, from then on
MAX_LINES = 64


@dataclass(slots=True)
class _Line:
    shapes: Any  # of the data for which it holds
    nodes: int
    first: SavedBytes
    slope: tuple[int, int] | None = None  # bytes and nodes
    foreseen: int = 0  # passes, counted or not
    is_broken: bool = False  # the bytes depend on something else too

    def at(self, nodes: int) -> SavedBytes | None:
        if nodes == self.nodes or self.slope is None:
            return self.first if nodes == self.nodes else None
        more = (nodes - self.nodes) * self.slope[0] // self.slope[1]
        return SavedBytes((self.first.total or 0) + more, self.first.blind_spots)

    def take(self, nodes: int, counted: SavedBytes) -> None:
        if expected := self.at(nodes):
            self.foreseen, self.is_broken = self.foreseen + 1, expected != counted
        else:
            self.slope = (counted.total or 0) - (self.first.total or 0), nodes - self.nodes
            self.foreseen = 0


class SavedCounts:
    def __init__(self) -> None:
        self._lines: BoundedDict[Hashable, _Line] = BoundedDict(MAX_LINES)

    def count(
        self, graph: Sequence[Node], layout: Layout, data: Callable[[], Any], holds: bool
    ) -> tuple[SavedBytes, Held]:
        """As `count_saved`. `data` gives the shapes of the model's data, if they are known."""
        if holds or len(graph) < MANY_NODES or not (shapes := data()):
            return count_saved(graph, holds)
        line = self._lines.get(key := (layout.call, frozenset(layout.by_class)))
        if line and line.is_broken:
            return count_saved(graph, holds)
        line = line if line and line.shapes == shapes else None
        if line and line.foreseen >= TRUSTED_AFTER and line.foreseen % COUNTED_EVERY:
            if expected := line.at(len(graph)):
                line.foreseen += 1
                return SavedBytes(expected.total, expected.blind_spots, is_estimate=True), Held()
        counted, held = count_saved(graph, holds)
        if line:
            line.take(len(graph), counted)
        elif counted.total and counted.total < LITTLE_BYTES * len(graph):
            self._lines[key] = _Line(shapes, len(graph), counted)
        return counted, held
