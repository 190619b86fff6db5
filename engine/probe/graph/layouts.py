"""Looks up the line and module of a node: in its own stamp, or in an earlier graph like its own."""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from ...records.base import Place
from ..compat import nodes
from ..compat.anomaly import stamp_of
from ..compat.nodes import Node
from ..script.frames import place_at

ModuleNamer = Callable[[Sequence[int]], str | None]  # takes `Stamp.modules`

MAX_LENDERS = 8  # the latest layouts from which an unstamped graph borrows
CONTEXT_NODES = 6  # made before or after a node, by which it is known in another graph
_name = operator.attrgetter("__name__")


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
    params: frozenset[Hashable]  # those that it reaches
    classes: list[str]  # names only: a custom Function's class may close over tensors
    by_class: dict[str, list[int]]
    order: list[int]  # the positions of all but the leaves, in the order of their making
    checkpoints: list[int]  # the reentrant ones, which build their graphs during backward
    opaque: list[int]
    stamps: list[Stamp | None] = field(default_factory=list)
    attempts: int = 0  # at taking them
    is_complete: bool = False
    original: "Layout | None" = None  # an earlier one with the same ops, for other parameters

    @classmethod
    def of(cls, call: Hashable, params: frozenset[Hashable], graph: Sequence[Node]) -> "Layout":
        by_type: dict[type, list[int]] = {}
        kinds = list(map(type, graph))
        for position, kind in enumerate(kinds):
            by_type.setdefault(kind, []).append(position)
        layout = cls(call, params, list(map(_name, kinds)), {}, [], [], [])
        for kind, positions in by_type.items():
            layout.by_class.setdefault(kind.__name__, []).extend(positions)
            example = graph[positions[0]]
            layout.order += () if nodes.is_leaf(example) else positions
            layout.checkpoints += positions if nodes.is_reentrant_checkpoint(example) else ()
            layout.opaque += positions if nodes.is_opaque(example) else ()
        layout.order.sort(key=nodes.numbers(graph).__getitem__)
        return layout

    def for_other(self, params: frozenset[Hashable]) -> "Layout":
        """With no stamps, since other modules will have made its nodes."""
        lists = self.classes, self.by_class, self.order, self.checkpoints, self.opaque
        return Layout(self.call, params, *lists, original=self.original or self)

    def positions_of(self, ops: Set[str]) -> list[int]:
        named = (name for name in self.by_class if nodes.op_of_class(name) in ops)
        return [position for name in named for position in self.by_class[name]]

    def take_stamps(self, graph: Sequence[Node]) -> None:
        self.stamps = list(map(stamp_of, graph))
        self.attempts += 1
        self.is_complete = all(self.stamps[position] for position in self.order)

    def can_borrow_from(self, other: "Layout") -> bool:
        """The same code is likely to have made both. With no call, all is unknown."""
        is_related = self.params == other.params or not self.params.isdisjoint(other.params)
        return bool(other.stamps) and (self.call is None or self.call == other.call and is_related)

    def contexts(self, direction: int) -> Iterator[tuple[int, tuple[str, ...]]]:
        """Each position, with its class and those of the nodes made before it (1) or after (-1)."""
        order = self.order[::direction]
        classes = [self.classes[position] for position in order]
        for at, position in enumerate(order):
            yield position, tuple(classes[max(at - CONTEXT_NODES, 0) : at + 1])

    def lend(self, position: int, borrower: "Layout") -> Stamp | None:
        """With other parameters, as of other experts, the same line runs in other modules."""
        stamp = self.stamps[position]
        is_alike = borrower.call is None or borrower.params == self.params
        return stamp if is_alike or stamp is None else stamp._replace(modules=())


class SiteMap:
    """The sites of one graph's nodes. `known` gives the layouts that it may borrow from."""

    def __init__(
        self,
        graph: Sequence[Node],
        layout: Layout | None,
        known: Callable[[], Iterable[Layout]],
        namer: ModuleNamer,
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
        own = self._layout or Layout.of(None, frozenset(), self._graph)
        taken = {position: stamp for position, stamp in enumerate(own.stamps) if stamp}
        if own.is_complete:
            return {**taken}
        related = (k for k in self._known() if k is not own and own.can_borrow_from(k))
        lenders = list(itertools.islice(related, MAX_LENDERS))
        beginning = max((_shared_beginning(own, lender) for lender in lenders), key=len, default={})
        if own.call is None:
            return beginning
        return _by_context(own, lenders, -1) | _by_context(own, lenders, 1) | beginning | taken


def _shared_beginning(own: Layout, lender: Layout) -> dict[int, Stamp | None]:
    shared = {}
    for mine, theirs in zip(own.order, lender.order, strict=False):
        if own.classes[mine] != lender.classes[theirs]:
            break
        shared[mine] = lender.lend(theirs, own)
    return shared


def _by_context(own: Layout, lenders: list[Layout], direction: int) -> dict[int, Stamp | None]:
    """For a loop that runs longer than before, and for what follows it. A node gets a line only if
    all the lenders' nodes in the same context have that line."""
    seen: dict[tuple[str, ...], set[Stamp | None]] = {}
    for lender in lenders:
        for position, context in lender.contexts(direction):
            seen.setdefault(context, set()).add(lender.lend(position, own))
    agreed = {context: _agreed(stamps) for context, stamps in seen.items()}
    return {at: stamp for at, context in own.contexts(direction) if (stamp := agreed.get(context))}


def _agreed(stamps: set[Stamp | None]) -> Stamp | None:
    if len(stamps) > 1:
        stamps = {stamp and stamp._replace(modules=()) for stamp in stamps}
    return stamps.pop() if len(stamps) == 1 else None
