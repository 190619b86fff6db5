"""Looks up the line and module of a node: in its own stamp, or in an earlier graph like its own."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...records.base import Place
from ..compat import nodes
from ..compat.anomaly import stamp_of
from ..compat.nodes import Node
from ..script.frames import place_at

ModuleNamer = Callable[[Sequence[int]], str | None]  # takes `Stamp.modules`


class Stamp(NamedTuple):
    """What was running when a node was made."""

    file: str | None  # None if no frame of the user's was on the stack
    line: int
    is_compiled: bool  # the line is then the first of the compiled function
    modules: tuple[int, ...]  # the ids of those being called, outermost first


class Site(NamedTuple):
    place: Place | None = None
    module: str | None = None
    modules: tuple[int, ...] = ()
    compiled: Place | None = None  # the start of the compiled function that made the node


@dataclass(eq=False)
class Layout:
    """The shape that many graphs share, with the stamps of one of them. Lists are by position."""

    call: Hashable  # the backward call that it belongs to
    classes: list[str]  # names only: a custom Function's class may close over tensors
    order: list[int]  # the positions of all but the leaves, in the order of their making
    checkpoints: list[int]  # the reentrant ones, which build their graphs during backward
    stamps: list[Stamp | None] = field(default_factory=list)
    meetings: int = 0
    is_complete: bool = False

    @classmethod
    def of(cls, call: Hashable, graph: Sequence[Node]) -> "Layout":
        classes = [type(node).__name__ for node in graph]
        checkpoints = [at for at, node in enumerate(graph) if nodes.is_reentrant_checkpoint(node)]
        return cls(call, classes, _order_of(graph), checkpoints)

    def take_stamps(self, graph: Sequence[Node]) -> None:
        self.stamps = list(map(stamp_of, graph))
        self.is_complete = all(self.stamps[position] for position in self.order)


def _order_of(graph: Sequence[Node]) -> list[int]:
    made = [(nodes.number(node), at) for at, node in enumerate(graph) if not nodes.is_leaf(node)]
    return [position for _, position in sorted(made)]


class SiteMap:
    """The sites of one graph's nodes."""

    def __init__(
        self, graph: Sequence[Node], layout: Layout | None, known: list[Layout], namer: ModuleNamer
    ) -> None:
        self._graph, self._layout, self._known, self._namer = graph, layout, known, namer
        self._borrowed: dict[Node, Stamp | None] | None = None

    def site(self, node: Node) -> Site:
        if (stamp := stamp_of(node)) is None:
            if self._borrowed is None:
                self._borrowed = self._borrow()
            stamp = self._borrowed.get(node)
        return self.site_of(stamp)

    def site_at(self, position: int) -> Site:
        """By the layout alone, for a graph that has gone."""
        return self.site_of(self._layout.stamps[position] if self._layout else None)

    def site_of(self, stamp: Stamp | None) -> Site:
        if stamp is None:
            return Site()
        module = self._namer(stamp.modules)
        place = place_at(stamp.file, stamp.line) if stamp.file else None
        if stamp.is_compiled:
            return Site(None, module, stamp.modules, place)
        return Site(place, module, stamp.modules)

    def _borrow(self) -> dict[Node, Stamp | None]:
        """A graph of no known layout may begin as a known one does, in the order of its making."""
        own = self._layout
        if own is not None and (own.is_complete or own.meetings > 1):
            return dict(zip(self._graph, own.stamps, strict=False))
        made = [self._graph[position] for position in _order_of(self._graph)]
        best: dict[Node, Stamp | None] = {}
        for layout in reversed(self._known):
            if layout is own or (own and layout.call != own.call):
                continue
            shared = {}
            for node, position in zip(made, layout.order, strict=False):
                if type(node).__name__ != layout.classes[position]:
                    break
                shared[node] = layout.stamps[position]
            best = max(best, shared, key=len)
        return best
