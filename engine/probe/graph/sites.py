"""Finds out which line and module made each node of a graph.

Stamping a node costs about as much as making it, and training builds the same graph again and
again. So nodes are stamped only while graphs are new. A later graph of the same layout takes its
lines from the first, node for node. Where graphs keep changing, only a few are stamped, and the
others borrow from those.
"""

import functools
import itertools
import operator
import sys
import weakref
from collections.abc import Hashable, Iterable, MutableMapping, Sequence
from types import FrameType
from typing import Any

from ...bounded import BoundedDict
from ..compat import anomaly, compiler, module_calls
from ..compat.nodes import Node
from ..script.frames import is_user_file
from .layouts import Layout, ModuleNamer, SiteMap, Stamp
from .walk import walk

MAX_LAYOUTS = 1024
MAX_LAYOUT_NODES = 30_000  # of all layouts together, as long as `FEWEST_LAYOUTS` are left
FEWEST_LAYOUTS = 32
MAX_SEARCHED = 64  # for lines to borrow; a loop that builds models has stamped layouts without end
MAX_ATTEMPTS = 3  # at one layout; some of its nodes may have been made before the probe came
# A layout first met unstamped may not come again at once: a penalty every 16 steps, say.
PATIENCE_BACKWARDS = 64
# Stamping goes on at first, for about 0.1 s in all: a loss term that starts late then has lines.
FIRST_NODES = 5_000
FIRST_BACKWARDS = 1_000
# Each stamped variant of a known graph costs one credit, and a wait for one costs a little.
MAX_CREDIT = 16.0
CREDIT_A_BACKWARD = 1 / 64
COST_OF_WAITING = 1 / 8
MAX_UNUSED_NODES = 500_000  # stamped with no backward, as by a script that only runs forwards
MAX_FRAMES = 200  # or else a deeply recursive model would cost the square of its depth

_stamps = operator.attrgetter("stamps")
_shared_stamp = functools.lru_cache(maxsize=64)(Stamp)  # a layer makes many nodes in a row


def current_stamp() -> Stamp:
    frame: FrameType | None = sys._getframe(1)
    user, called = None, []
    for _ in range(MAX_FRAMES):
        if frame is None:
            break
        if frame.f_code is module_calls.CALLER:
            called.append(id(frame.f_locals["self"]))
        elif user is None and is_user_file(frame.f_code.co_filename):
            user = frame
        frame = frame.f_back
    stack = tuple(reversed(called))
    if user is None:
        return _shared_stamp(None, 0, False, stack)
    code = user.f_code
    if compiler.is_generated(code):
        return _shared_stamp(code.co_filename, code.co_firstlineno, True, stack)
    return _shared_stamp(code.co_filename, user.f_lineno or 0, False, stack)


class Sites:
    def __init__(self, namer: ModuleNamer) -> None:
        self.stamper = anomaly.Stamper(self._stamp)
        self.is_stamping = self._is_closed = False
        self._namer = namer
        self._layouts: dict[Hashable, Layout] = {}  # the one met longest ago comes first
        self._layout_nodes = 0
        self._structures: MutableMapping[Hashable, Layout] = weakref.WeakValueDictionary()
        self._incomplete: set[Layout] = set()
        self._lenders: BoundedDict[Hashable, Layout] = BoundedDict(FEWEST_LAYOUTS)  # by call
        self._patience, self._credit, self._backwards = PATIENCE_BACKWARDS, MAX_CREDIT, 0
        self._has_met_new = False  # since the last backward ended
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

    def learn(
        self, call: Hashable, params: Iterable[Hashable], graph: Sequence[Node], part: Hashable = 0
    ) -> Layout:
        """The layout of a graph whose pass is about to run. `part` tells nested passes apart."""
        self.stamper.hide_from_script(graph)
        reached = frozenset(params)
        structure = (call, part, hash(tuple(map(type, graph))))
        key = (structure, hash(reached))
        known = self._layouts.pop(key, None)
        layout = self._layouts[key] = known or self._new_layout(structure, reached, graph)
        if not known:
            self._layout_nodes += len(graph)
            self._forget_old()
        if not layout.is_complete and layout.attempts < MAX_ATTEMPTS:
            self._meet(layout, graph)
        return layout

    def _new_layout(
        self, structure: tuple[Hashable, ...], reached: frozenset[Hashable], graph: Sequence[Node]
    ) -> Layout:
        """The same ops may reach other parameters on each step, as in a mixture of experts."""
        alike = self._structures.get(structure)
        layout = alike.for_other(reached) if alike else Layout.of(structure[0], reached, graph)
        self._structures[structure] = layout
        return layout

    def _meet(self, layout: Layout, graph: Sequence[Node]) -> None:
        lender = self._lenders.get(layout.call)
        is_variant = lender is not None and layout.can_borrow_from(lender)
        is_wanted = self._credit > 0 or not is_variant
        self._has_met_new |= is_wanted
        if self.is_stamping or any(map(anomaly.stamp_of, graph[:1])):
            layout.take_stamps(graph)
            self._lenders[layout.call] = layout
            self._credit = max(self._credit - is_variant, -1.0)
        if layout.is_complete or layout.attempts == MAX_ATTEMPTS:
            self._incomplete.discard(layout)
        elif is_wanted:
            self._incomplete.add(layout)
            self._patience = PATIENCE_BACKWARDS

    def backward_ended(self, is_traced: bool) -> None:
        """Decides whether the next graph is stamped."""
        self._stamped_at_backward = self._stamped
        if self._first_nodes_end is None:
            self._first_nodes_end = self._stamped + FIRST_NODES
        self._backwards += 1
        self._patience -= 1
        self._credit = min(self._credit + CREDIT_A_BACKWARD, MAX_CREDIT)
        if self._patience <= 0 or self._credit <= 0:
            self._incomplete.clear()
        elif self._incomplete:
            self._credit -= COST_OF_WAITING
        is_early = 0 < self._stamped < self._first_nodes_end and self._backwards < FIRST_BACKWARDS
        self.set_stamping(is_traced or is_early or bool(self._incomplete) or self._has_met_new)
        self._has_met_new = False

    def stamp_gradients(self, gradients: Iterable[Any]) -> None:
        """A pass with `create_graph` has made nodes, which get the line that asked for it."""
        if self.is_stamping:
            here = current_stamp()
            for node in walk(gradient for gradient in gradients if gradient is not None).nodes:
                if anomaly.stamp_of(node) is None:
                    anomaly.stamp(node, here)

    def map_of(self, graph: Sequence[Node] = (), layout: Layout | None = None) -> SiteMap:
        return SiteMap(graph, layout, self._stamped_layouts, self._namer)

    def _stamped_layouts(self) -> Iterable[Layout]:
        """The one met latest comes first."""
        recent = filter(_stamps, reversed(self._layouts.values()))
        latest_of_calls = reversed(self._lenders.values())
        return dict.fromkeys((*itertools.islice(recent, MAX_SEARCHED), *latest_of_calls))

    def _forget_old(self) -> None:
        layouts = self._layouts
        while len(layouts) > MAX_LAYOUTS or (
            len(layouts) > FEWEST_LAYOUTS and self._layout_nodes > MAX_LAYOUT_NODES
        ):
            oldest = layouts.pop(next(iter(layouts)))
            self._layout_nodes -= len(oldest.classes)
            self._incomplete.discard(oldest)
