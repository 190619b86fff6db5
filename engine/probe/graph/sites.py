"""Finds out which line and module made each node of a graph.

Stamping a node costs about as much as making it, and training builds the same graph again and
again. So nodes are stamped only while graphs are new. A later graph of the same layout takes its
lines from the first, node for node.
"""

import sys
from collections.abc import Hashable, Iterable, Sequence
from types import FrameType
from typing import Any

from ..compat import anomaly, compiler, modules
from ..compat.nodes import Node
from ..script.frames import is_user_file
from .layouts import Layout, ModuleNamer, SiteMap, Stamp
from .walk import walk

MAX_LAYOUTS = 1024
MAX_LAYOUT_NODES = 200_000  # of all layouts together, as long as `FEWEST_LAYOUTS` are left
FEWEST_LAYOUTS = 32
MAX_ATTEMPTS = 3  # at one layout; some of its nodes may have been made before the probe came
# A layout first met unstamped may not come again at once: a penalty every 16 steps, say.
PATIENCE_BACKWARDS = 64
# Stamping goes on at first, for about 0.1 s in all: a loss term that starts late then has lines.
FIRST_NODES = 20_000
MAX_UNUSED_NODES = 500_000  # stamped with no backward, as by a script that only runs forwards
MAX_FRAMES = 200  # or else a deeply recursive model would cost the square of its depth


def current_stamp() -> Stamp:
    frame: FrameType | None = sys._getframe(1)
    user, called = None, []
    for _ in range(MAX_FRAMES):
        if frame is None:
            break
        if (module := modules.called_in(frame)) is not None:
            called.append(id(module))
        elif user is None and is_user_file(frame.f_code.co_filename):
            user = frame
        frame = frame.f_back
    stack = tuple(reversed(called))
    if user is None:
        return Stamp(None, 0, False, stack)
    code = user.f_code
    if compiler.is_generated(code):
        return Stamp(code.co_filename, code.co_firstlineno, True, stack)
    return Stamp(code.co_filename, user.f_lineno or 0, False, stack)


class Sites:
    def __init__(self, namer: ModuleNamer) -> None:
        self.stamper = anomaly.Stamper(self._stamp)
        self.is_stamping = self._is_closed = False
        self._namer = namer
        self._layouts: dict[Hashable, Layout] = {}  # the one met longest ago comes first
        self._layout_nodes = 0
        self._incomplete: set[Layout] = set()
        self._patience = PATIENCE_BACKWARDS
        self._stamped = self._stamped_at_backward = 0
        self._first_nodes_end: int | None = None

    def set_stamping(self, on: bool) -> None:
        self.is_stamping = on and not self._is_closed
        self.stamper.want(self.is_stamping)

    def close(self) -> None:
        self._is_closed = True
        self.set_stamping(False)

    def _stamp(self) -> Stamp | None:
        self._stamped += 1
        if self._stamped - self._stamped_at_backward > MAX_UNUSED_NODES:
            self.set_stamping(False)
        try:
            return current_stamp()
        except RecursionError:  # the script is at the very end of its stack
            return None

    def learn(self, call: Hashable, graph: Sequence[Node]) -> Layout:
        """The layout of a graph whose pass is about to run."""
        self.stamper.hide_from_script(graph)
        key = (call, hash(tuple(map(type, graph))))
        known = self._layouts.pop(key, None)
        layout = self._layouts[key] = known or Layout.of(call, graph)
        layout.meetings += 1
        if layout.meetings == 1:
            self._layout_nodes += len(graph)
            self._forget_old()
        if not layout.is_complete and layout.meetings <= MAX_ATTEMPTS:
            layout.take_stamps(graph)
            if layout.is_complete or layout.meetings == MAX_ATTEMPTS:
                self._incomplete.discard(layout)
            else:
                self._incomplete.add(layout)
                self._patience = PATIENCE_BACKWARDS
        return layout

    def backward_ended(self, layout: Layout, is_traced: bool) -> None:
        """Decides whether the next graph is stamped."""
        self._stamped_at_backward = self._stamped
        if self._first_nodes_end is None:
            self._first_nodes_end = self._stamped + FIRST_NODES
        self._patience -= 1
        if self._patience <= 0:
            self._incomplete.clear()
        is_early = 0 < self._stamped < self._first_nodes_end
        self.set_stamping(is_traced or is_early or bool(self._incomplete) or layout.meetings == 1)

    def stamp_gradients(self, gradients: Iterable[Any]) -> None:
        """A pass with `create_graph` has made nodes, which get the line that asked for it."""
        if self.is_stamping:
            here = current_stamp()
            for node in walk(gradient for gradient in gradients if gradient is not None).nodes:
                if anomaly.stamp_of(node) is None:
                    anomaly.stamp(node, here)

    def map_of(self, graph: Sequence[Node] = (), layout: Layout | None = None) -> SiteMap:
        return SiteMap(graph, layout, list(self._layouts.values()), self._namer)

    def _forget_old(self) -> None:
        layouts = self._layouts
        while len(layouts) > MAX_LAYOUTS or (
            len(layouts) > FEWEST_LAYOUTS and self._layout_nodes > MAX_LAYOUT_NODES
        ):
            oldest = layouts.pop(next(iter(layouts)))
            self._layout_nodes -= len(oldest.classes)
            self._incomplete.discard(oldest)
