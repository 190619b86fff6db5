"""Counts the past steps whose autograd graphs are still alive."""

import collections
import gc
import itertools
import linecache
import re
from collections.abc import Iterator
from types import FrameType

from ...records.base import Place
from ...records.evidence import LiveGraphs
from ..compat import nodes
from ..compat.compiler import never_compiled
from ..compat.features import Feature
from ..graph.walk import walk
from ..script.frames import place_at, user_frames
from ..script.variables import tensors_in, variables
from ..training.check import Check
from ..training.context import Context
from ..training.events import LiveBackward

LIVE_STEPS = 10  # a script that keeps its last few losses on purpose stays under this
MAX_SEARCHED_NODES = 20_000
MAX_SEARCHED_ITEMS = 64
SEARCH_DEPTH = 3  # such as `self.history`, a list of dicts of tensors
_KEY = "torch_tui_step"


class _Token:
    """Lives in one node's metadata, and so exactly as long as that part of the graph."""

    __slots__ = ("live", "step")

    def __init__(self, live: set[int], step: int) -> None:
        self.live, self.step = live, step
        live.add(step)

    @never_compiled
    def __del__(self) -> None:
        self.live.discard(self.step)


class GraphLeakCheck(Check):
    name = "graph-leak"
    needs = (Feature.NODE_ORDER,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._live: set[int] = set()
        self._limit = LIVE_STEPS
        self._first_new = 0  # the sequence number at the last backward
        self._marked_step = -1

    def backward_began(self, backward: LiveBackward) -> None:
        first_new, self._first_new = self._first_new, nodes.next_number()
        if backward.facts.step == self._marked_step:
            return
        self._marked_step = backward.facts.step
        if len(self._live) >= self._limit:
            self._confirm(backward)
        # Whatever the script keeps of a graph, it keeps the nodes farthest from the root.
        for node in reversed(backward.graph.nodes):
            if first_new <= nodes.number(node) <= self._first_new:
                node.metadata[_KEY] = _Token(self._live, backward.facts.step)
                break

    def _confirm(self, backward: LiveBackward) -> None:
        """A graph in a reference cycle is garbage, not a leak. If the script has switched the
        collector off, only a variable that holds the graphs can tell the two apart."""
        collects = gc.isenabled() and gc.get_threshold()[0] > 0
        if collects:
            gc.collect()
        live = sorted(self._live)
        holders = dict(_holders(live[-LIVE_STEPS // 2])) if len(live) >= LIVE_STEPS else {}
        if holders or (len(live) >= LIVE_STEPS and collects):
            place = next(filter(None, holders.values()), backward.facts.place)
            self.context.emit(
                LiveGraphs(
                    step=backward.facts.step,
                    first_step=_start_of_growth(live),
                    steps=len(live),
                    holders=list(holders),
                    place=place,
                )
            )
        # Each look costs a collection.
        self._limit += self._limit if len(live) >= LIVE_STEPS else self._limit // 4


def _start_of_growth(live: list[int]) -> int:
    """A graph or two that were kept long before are no part of the leak."""
    gaps = [later - earlier for earlier, later in itertools.pairwise(live)]
    usual = sorted(gaps)[len(gaps) // 2]
    return next(step for step, gap in zip(live, gaps, strict=False) if gap <= usual)


def _holders(old_step: int) -> Iterator[tuple[str, Place | None]]:
    for frame in user_frames():
        held = collections.defaultdict(list)
        for name, tensor in tensors_in(variables(frame), SEARCH_DEPTH):
            if tensor.grad_fn is not None:
                held[name].append(tensor)
        for name, tensors in held.items():
            graph = walk(tensors[-MAX_SEARCHED_ITEMS:], MAX_SEARCHED_NODES)
            tokens = filter(None, (node.metadata.get(_KEY) for node in graph.nodes))
            if any(token.step <= old_step for token in tokens):
                yield name, _written_at(frame, name)


def _written_at(frame: FrameType, name: str) -> Place | None:
    """The line of that function that adds to the variable."""
    word = re.escape(name)
    adds = re.compile(rf"\b{word}(\[.*\])?\s*(\+=|\.append|\.extend)|\b{word}\b.*=.*\b{word}\b")
    file = frame.f_code.co_filename
    lines = sorted({line for _, _, line in frame.f_code.co_lines() if line})
    found = next((line for line in lines if adds.search(linecache.getline(file, line))), None)
    return place_at(file, found) if found else None
