"""Looks up the line and module of a node: in its own stamp, or in an earlier graph like its own."""

from collections.abc import Callable, Hashable, Sequence, Set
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
    by_class: dict[str, list[int]]
    order: list[int]  # the positions of all but the leaves, in the order of their making
    checkpoints: list[int]  # the reentrant ones, which build their graphs during backward
    opaque: list[int]
    stamps: list[Stamp | None] = field(default_factory=list)
    meetings: int = 0
    is_complete: bool = False

    @classmethod
    def of(cls, call: Hashable, graph: Sequence[Node]) -> "Layout":
        by_type: dict[type, list[int]] = {}
        for position, kind in enumerate(map(type, graph)):
            by_type.setdefault(kind, []).append(position)
        layout = cls(call, [type(node).__name__ for node in graph], {}, [], [], [])
        for kind, positions in by_type.items():
            layout.by_class.setdefault(kind.__name__, []).extend(positions)
            example = graph[positions[0]]
            layout.order += () if nodes.is_leaf(example) else positions
            layout.checkpoints += positions if nodes.is_reentrant_checkpoint(example) else ()
            layout.opaque += positions if nodes.is_opaque(example) else ()
        layout.order.sort(key=lambda position: nodes.number(graph[position]))
        return layout

    def positions_of(self, ops: Set[str]) -> list[int]:
        named = (name for name in self.by_class if nodes.op_of_class(name) in ops)
        return [position for name in named for position in self.by_class[name]]

    def take_stamps(self, graph: Sequence[Node]) -> None:
        self.stamps = list(map(stamp_of, graph))
        self.is_complete = all(self.stamps[position] for position in self.order)


class SiteMap:
    """The sites of one graph's nodes."""

    def __init__(
        self, graph: Sequence[Node], layout: Layout | None, known: list[Layout], namer: ModuleNamer
    ) -> None:
        self._graph, self._layout, self._known, self._namer = graph, layout, known, namer
        self._positions: dict[Node, int] | None = None
        self._borrowed: dict[int, Stamp | None] | None = None

    def site(self, node: Node) -> Site:
        if self._positions is None:
            self._positions = {known: position for position, known in enumerate(self._graph)}
        position = self._positions.get(node)
        return (
            self.site_of(stamp_of(node))
            if position is None
            else self.site_at(position, stamp_of(node))
        )

    def site_at(self, position: int, stamp: Stamp | None) -> Site:
        """For a node that may have gone. `stamp` is its own, if it had one."""
        if stamp is None and self._borrowed is None:
            self._borrowed = self._borrow()
        return self.site_of(stamp or (self._borrowed or {}).get(position))

    def site_of(self, stamp: Stamp | None) -> Site:
        if stamp is None:
            return Site()
        module = self._namer(stamp.modules)
        place = place_at(stamp.file, stamp.line) if stamp.file else None
        if stamp.is_compiled:
            return Site(None, module, stamp.modules, place)
        return Site(place, module, stamp.modules)

    def _borrow(self) -> dict[int, Stamp | None]:
        """A graph of no known layout may begin as a known one does, in the order of its making."""
        own = self._layout or Layout.of(None, self._graph)
        if own.is_complete or own.meetings > 1:
            return dict(enumerate(own.stamps))
        best: dict[int, Stamp | None] = {}
        for layout in reversed(self._known):
            if layout is own or own.call not in (None, layout.call):
                continue
            shared = {}
            for mine, theirs in zip(own.order, layout.order, strict=False):
                if own.classes[mine] != layout.classes[theirs]:
                    break
                shared[mine] = layout.stamps[theirs]
            best = max(best, shared, key=len)
        return best
