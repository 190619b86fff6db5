"""The line and module behind each node of a graph.

Training builds the same graph again and again. So lines are traced only while graphs are new, and
a later graph of the same layout takes its lines from the first, node for node.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ...records.base import Place
from ..checks import BackwardPass, Check, Update
from ..frames import place_at
from ..graph import Graph
from ..imports import after_import
from ..internals import in_backward, sequence_nr
from ..naming import class_name
from . import nodes
from .lines import Line, LineLog
from .nodes import Node
from .spans import Spans

if TYPE_CHECKING:
    from torch.nn import Module

    from ..session import Probe

MAX_LAYOUTS = 32
MAX_LAYOUT_NODES = 200_000  # of all layouts together
MAX_ATTEMPTS = 3  # at one layout; its lines may never be seen, as under a debugger
# A layout first met while not tracing may not come again at once: a penalty every 16 steps, say.
PATIENCE_BACKWARDS = 64
# Tracing goes on at first, for about 50 ms in all: a loss term that starts late then has lines.
FIRST_EVENTS = 60_000
_LEAF_NUMBER = 2**64 - 1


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


class _Thread(threading.local):
    def __init__(self) -> None:
        self.lines = LineLog()
        self.modules: Spans[tuple[int, ...]] = Spans()  # the ids of the modules being called
        self.layout: Layout | None = None
        self.nested: Layout | None = None


class Sites(Check):
    name = "the lines and modules behind autograd nodes"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self.thread = _Thread()
        self._layouts: dict[Hashable, Layout] = {}
        self._patience = PATIENCE_BACKWARDS
        self._missing: set[Layout] = set()
        self._events_at_first_backward: int | None = None
        self._learning = True
        self._forced = False
        self._stack: tuple[int, ...] = ()
        self._number = 0

    def install(self) -> None:
        self.resume()
        # Building the first optimizer imports Dynamo, during which the line log gives up.
        after_import("torch._dynamo", lambda: self.probe.guarded(self, self.resume))

    def optimizer_built(self, *_: object) -> None:
        self.resume()

    def uninstall(self) -> None:
        self._learning = self._forced = False
        self.probe.modules.log = None
        self.thread.lines.stop()

    def force(self, on: bool) -> None:
        """Trace whether or not the graphs are new."""
        self._forced = on
        self.resume()

    def trace_this_pass(self) -> None:
        """For the blocks that reentrant checkpoints are about to run again."""
        self._learning = True
        self.resume()

    def resume(self) -> None:
        if self._learning or self._forced:
            if self.probe.modules.log is None:
                self.probe.modules.log, self._stack = [], ()
            self.thread.lines.start()
        else:
            self.probe.modules.log = None

    def root_entered(self, module: Module, args: object, kwargs: object) -> None:
        if self._learning:
            self.resume()

    def root_left(self, module: Module, output: object) -> None:
        if self._learning:
            self._absorb_modules()
            self.thread.lines.start()

    def before_backward(self, backward: BackwardPass) -> None:
        thread = self.thread
        thread.lines.stop()
        call = (backward.place, backward.params[0].id if backward.params else None)
        layout = thread.layout = self._learn(call, backward.graph.nodes)
        if self._events_at_first_backward is None:
            self._events_at_first_backward = thread.lines.events
        is_early = 0 < thread.lines.events < self._events_at_first_backward + FIRST_EVENTS
        self._patience -= 1
        if self._patience <= 0:
            self._missing.clear()
        if layout.checkpoints and (self._learning or self._forced):
            self.resume()
        self._learning = bool(self._missing) or is_early or layout.attempts == 1

    def nested_backward(self, backward: BackwardPass, graph: Graph) -> None:
        outer = nodes.running_node()
        thread = self.thread
        was_tracing = thread.lines.tracing
        thread.lines.stop()
        first_number = backward.graph.nodes[0]._sequence_nr()
        call = (thread.layout, None if outer is None else first_number - outer._sequence_nr())
        thread.nested = self._learn(call, graph.nodes)
        if was_tracing:
            thread.lines.start()

    def after_backward(self, backward: BackwardPass) -> None:
        self.thread.lines.stop()
        self.resume()

    def before_update(self, update: Update) -> None:
        if not in_backward():
            self.thread.lines.stop()

    def after_update(self, update: Update) -> None:
        if not in_backward():
            self.resume()

    def script_ending(self, traceback: object) -> None:
        self.thread.lines.stop()

    def _absorb_modules(self) -> None:
        log, spans = self.probe.modules.log, self.thread.modules
        if log is None:
            return
        for number, module, entering in log:
            if self._stack:
                spans.add(self._number, number, self._stack)
            self._number = number
            self._stack = (*self._stack, module) if entering else self._stack[:-1]
        log.clear()
        if self._stack:
            spans.add(self._number, sequence_nr(), self._stack)
            self._number = sequence_nr()

    def _learn(self, call: Hashable, graph: Sequence[Node]) -> Layout:
        self._absorb_modules()
        kinds = tuple(map(type, graph))
        key = (call, hash(kinds))
        layout = self._layouts.pop(key, None) or Layout(call, kinds)
        self._layouts[key] = layout
        layout.attempts += 1
        if layout.attempts == 1:
            layout.checkpoints = any(map(nodes.is_reentrant_checkpoint, graph))
            self._forget_old()
        if not layout.complete and layout.attempts <= MAX_ATTEMPTS:
            self._copy_spans(layout, graph)
            if layout.complete or layout.attempts == MAX_ATTEMPTS:
                self._missing.discard(layout)
            else:
                self._missing.add(layout)
                self._patience = PATIENCE_BACKWARDS
        return layout

    def _forget_old(self) -> None:
        layouts = self._layouts
        while len(layouts) > MAX_LAYOUTS and (
            sum(len(layout.kinds) for layout in layouts.values()) > MAX_LAYOUT_NODES
            or len(layouts) > MAX_LAYOUTS**2
        ):
            self._missing.discard(layouts.pop(next(iter(layouts))))

    def _copy_spans(self, layout: Layout, graph: Sequence[Node]) -> None:
        layout.numbers = [node._sequence_nr() for node in graph]
        made = [number for number in layout.numbers if number != _LEAF_NUMBER]
        first = min(made, default=sequence_nr())
        layout.lines = self.thread.lines.spans.since(first)
        layout.modules = self.thread.modules.since(first)
        layout.complete = all(map(layout.lines.at, made))

    def map_of(self, graph: Sequence[Node], layout: Layout | None) -> SiteMap:
        self._absorb_modules()
        return SiteMap(self, graph, layout, list(self._layouts.values()))

    def label(self, modules: Sequence[int]) -> str | None:
        """The path of the innermost module that has one, or else the outermost one's class."""
        catalog = self.probe.catalog
        path = next(filter(None, map(catalog.module_path, reversed(modules))), None)
        root = catalog.roots.get(modules[0]) if modules else None
        return path or (None if root is None else class_name(root))


class SiteMap:
    """For one graph."""

    def __init__(
        self, sites: Sites, graph: Sequence[Node], layout: Layout | None, known: list[Layout]
    ) -> None:
        self._sites, self._graph, self._layout, self._known = sites, graph, layout, known
        self._lines, self._modules = sites.thread.lines.spans, sites.thread.modules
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
        module = self._sites.label(modules or ())
        if line is not None and line[1] < 0:
            return Site(None, module, tuple(modules or ()), place_at(line[0], -line[1]))
        return Site(line and place_at(*line), module, tuple(modules or ()))

    def modules(self, site: Site) -> list[Module]:
        root = self._sites.probe.catalog.roots.get(site.modules[0]) if site.modules else None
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
