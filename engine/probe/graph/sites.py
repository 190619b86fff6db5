"""The line and module behind each node of a graph.

Training builds the same graph again and again. So lines are traced only while graphs are new, and
a later graph of the same layout takes its lines from the first, node for node.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from ..compat import nodes
from ..compat.imports import after_import
from ..compat.nodes import Node
from ..compat.state import in_backward, sequence_nr
from ..training.check import BackwardPass, Check, Update
from .layouts import Layout, SiteMap
from .lines import LineLog
from .spans import Spans
from .walk import Graph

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
        self._layout_nodes = 0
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
        if sys.gettrace() and not in_backward():
            self.thread.lines.stop()

    def after_update(self, update: Update) -> None:
        if (self._learning or self._forced) and not in_backward():
            self.resume()

    def can_rest(self) -> bool:
        layout = self.thread.layout
        return not (self._learning or self._forced or not layout or layout.hooked)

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
            self._layout_nodes += len(kinds)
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
            self._layout_nodes > MAX_LAYOUT_NODES or len(layouts) > MAX_LAYOUTS**2
        ):
            oldest = layouts.pop(next(iter(layouts)))
            self._layout_nodes -= len(oldest.kinds)
            self._missing.discard(oldest)

    def _copy_spans(self, layout: Layout, graph: Sequence[Node]) -> None:
        layout.numbers = [node._sequence_nr() for node in graph]
        made = [number for number in layout.numbers if number != _LEAF_NUMBER]
        first = min(made, default=sequence_nr())
        layout.lines = self.thread.lines.spans.since(first)
        layout.modules = self.thread.modules.since(first)
        layout.complete = all(map(layout.lines.at, made))

    def map_of(self, graph: Sequence[Node], layout: Layout | None) -> SiteMap:
        self._absorb_modules()
        traced = self.thread.lines.spans, self.thread.modules
        return SiteMap(self.probe.catalog, graph, layout, list(self._layouts.values()), traced)
