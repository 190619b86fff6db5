"""Counts the past steps whose autograd graphs are still alive."""

import collections
import gc
import itertools
import linecache
import re
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import Tensor

from ...records.base import Place
from ...records.evidence import LiveGraphs
from ..compat.state import sequence_nr
from ..script.frames import place_at, user_frames, variables
from ..training.check import BackwardPass, Check

LIVE_STEPS = 10  # a script that keeps its last few losses on purpose stays under this
MAX_SEARCHED_NODES = 20_000
MAX_SEARCHED_ITEMS = 64
_KEY = "torch_tui_step"


class _Token:
    """Lives in one node's metadata, and so exactly as long as that part of the graph."""

    __slots__ = ("live", "step")

    def __init__(self, live: set[int], step: int) -> None:
        self.live, self.step = live, step
        live.add(step)

    def __del__(self) -> None:
        self.live.discard(self.step)


class GraphLeaks(Check):
    name = "graph-leak"

    def install(self) -> None:
        self._live: set[int] = set()
        self._limit = LIVE_STEPS
        self._first_new = 0  # the sequence number at the last backward
        self._marked_step = -1
        self._live_at_rest = 0

    def before_backward(self, backward: BackwardPass) -> None:
        first_new, self._first_new = self._first_new, sequence_nr()
        if backward.step == self._marked_step:
            return
        self._marked_step = backward.step
        if len(self._live) >= self._limit:
            self._confirm(backward)
        # Whatever the script keeps of a graph, it keeps the nodes farthest from the root.
        for node in reversed(backward.graph.nodes):
            if first_new <= node._sequence_nr() <= self._first_new:
                node.metadata[_KEY] = _Token(self._live, backward.step)
                break

    def can_rest(self) -> bool:
        """A graph that has outlived a whole stretch of rest may be the first of many."""
        grew, self._live_at_rest = len(self._live) > self._live_at_rest, len(self._live)
        return not grew

    def _confirm(self, backward: BackwardPass) -> None:
        gc.collect()  # a graph in a reference cycle is garbage, not a leak
        live = sorted(self._live)
        if len(live) >= LIVE_STEPS:
            holders = dict(_holders(live[-2]))
            place = next(filter(None, holders.values()), backward.place)
            self.probe.emit(
                LiveGraphs(
                    step=backward.step,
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
        scope = variables(frame)
        owner = scope.get("self")
        if owner is not None:
            scope.update({f"self.{k}": v for k, v in getattr(owner, "__dict__", {}).items()})
        for name, value in scope.items():
            if _reaches(list(_tensors(value, 2)), old_step):
                yield name, _written_at(frame, name)


def _tensors(value: Any, depth: int) -> Iterator[Tensor]:
    if issubclass(type(value), Tensor):
        yield value
    elif depth and issubclass(type(value), list | tuple | dict | collections.deque):
        items = value.values() if isinstance(value, dict) else value
        for item in itertools.islice(reversed(items), MAX_SEARCHED_ITEMS):
            yield from _tensors(item, depth - 1)


def _reaches(tensors: list[Tensor], old_step: int) -> bool:
    nodes: list[Any] = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
    seen = {None, *nodes}
    for node in itertools.islice(nodes, MAX_SEARCHED_NODES):
        if (token := node.metadata.get(_KEY)) and token.step <= old_step:
            return True
        fresh = {child for child, _ in node.next_functions} - seen
        seen |= fresh
        nodes += fresh
    return False


def _written_at(frame: FrameType, name: str) -> Place | None:
    """The line of that function that adds to the variable."""
    word = re.escape(name)
    adds = re.compile(rf"\b{word}(\[.*\])?\s*(\+=|\.append|\.extend)|\b{word}\b.*=.*\b{word}\b")
    file = frame.f_code.co_filename
    lines = sorted({line for _, _, line in frame.f_code.co_lines() if line})
    found = next((line for line in lines if adds.search(linecache.getline(file, line))), None)
    return place_at(file, found) if found else None
