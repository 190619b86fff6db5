"""Looks up the line and module of a node, in what was traced now or for an earlier graph."""

import inspect
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.nn import Module

from ...records.base import Place
from ..compat import nodes
from ..compat.nodes import Node
from ..script.frames import place_at
from ..script.naming import class_name
from ..training.catalog import Catalog
from .lines import Line
from .spans import Spans


@dataclass(frozen=True)
class Site:
    place: Place | None = None
    module: str | None = None
    modules: tuple[int, ...] = ()  # the ids of those being called, outermost first
    compiled: Place | None = None  # the start of the compiled function that made the node


@dataclass(eq=False)
class Layout:
    """One graph's shape, with what was running as its nodes were made."""

    call: Hashable  # the backward call that it belongs to
    kinds: tuple[type, ...]
    numbers: list[int] = field(default_factory=list)
    lines: Spans[Line] = field(default_factory=Spans)
    modules: Spans[tuple[int, ...]] = field(default_factory=Spans)
    attempts: int = 0
    complete: bool = False
    checkpoints: bool = False  # it has reentrant ones, which build their graphs during backward
    hooked: list[int] | None = None  # the positions of the nodes to watch


class SiteMap:
    """For one graph."""

    def __init__(
        self,
        catalog: Catalog,
        graph: Sequence[Node],
        layout: Layout | None,
        known: list[Layout],
        traced: tuple[Spans[Line], Spans[tuple[int, ...]]],
    ) -> None:
        self._catalog, self._graph, self._layout, self._known = catalog, graph, layout, known
        self._lines, self._modules = traced
        self._positions: dict[Node, int] | None = None
        self._aligned: dict[Node, tuple[Layout, int]] | None = None

    def site(self, node: Node) -> Site:
        number = node._sequence_nr()
        line, modules = self._lines.at(number), self._modules.at(number)
        if line is None and (twin := self._twin(node)):
            layout, number = twin
            line, modules = layout.lines.at(number), modules or layout.modules.at(number)
        return self._site(line, modules)

    def site_at(self, position: int) -> Site:
        """By the layout alone, for a graph that has gone."""
        if self._layout is None:
            return Site()
        number = self._layout.numbers[position]
        return self._site(self._layout.lines.at(number), self._layout.modules.at(number))

    def _site(self, line: Line | None, modules: Sequence[int] | None) -> Site:
        module = self.label(modules or ())
        if line is not None and line[1] < 0:
            return Site(None, module, tuple(modules or ()), place_at(line[0], -line[1]))
        return Site(line and place_at(*line), module, tuple(modules or ()))

    def label(self, modules: Sequence[int]) -> str | None:
        """The path of the innermost module that has one, or else the outermost one's class."""
        catalog = self._catalog
        path = next(filter(None, map(catalog.module_path, reversed(modules))), None)
        root = catalog.roots.get(modules[0]) if modules else None
        return path or (None if root is None else class_name(root))

    def modules(self, site: Site) -> list[Module]:
        root = self._catalog.roots.get(site.modules[0]) if site.modules else None
        return [m for m in (root.modules() if root is not None else ()) if id(m) in site.modules]

    def compiled_code(self, site: Site, functions: Iterable[Any]) -> Any:
        """The module, or the one of these functions, that was compiled to make a node."""
        wrapped = self.modules(site)
        if site.compiled is None:  # a library's module, such as Sequential
            return next((m for m in reversed(wrapped) if "_orig_mod" in m._modules), None)
        candidates = [(m, type(m).forward) for w in wrapped[::-1] for m in w.modules()]
        for callee, function in (*candidates, *((f, f) for f in functions)):
            code = getattr(inspect.unwrap(function), "__code__", None)
            if code and place_at(code.co_filename, code.co_firstlineno) == site.compiled:
                return callee
        return None

    def _twin(self, node: Node) -> tuple[Layout, int] | None:
        layout = self._layout
        if layout is None or (layout.attempts == 1 and not layout.complete):
            if self._aligned is None:
                self._aligned = self._align()
            return self._aligned.get(node)
        if self._positions is None:
            self._positions = {each: position for position, each in enumerate(self._graph)}
        position = self._positions.get(node)
        return None if position is None else (layout, layout.numbers[position])

    def _align(self) -> dict[Node, tuple[Layout, int]]:
        """A graph of no known layout may begin as a known one does, in the order of its making."""
        made = sorted(
            (n for n in self._graph if not nodes.is_leaf(n)), key=lambda n: n._sequence_nr()
        )
        best: dict[Node, tuple[Layout, int]] = {}
        for layout in reversed(self._known):
            if layout is self._layout or (self._layout and layout.call != self._layout.call):
                continue
            shared = {}
            earlier = sorted(
                zip(layout.numbers, layout.kinds, strict=True), key=lambda pair: pair[0]
            )
            for node, (number, kind) in zip(made, earlier, strict=False):
                if type(node) is not kind:
                    break
                shared[node] = (layout, number)
            best = max(best, shared, key=len)
        return best
