"""Counts the past steps whose autograd graphs are still alive."""

import functools
import itertools
from typing import Any

from ....records.evidence import LiveGraphs
from ...compat import nodes
from ...compat.compiler import never_compiled
from ...compat.features import Feature
from ...training.check import Check
from ...training.context import Context
from ...training.events import Exit, LiveBackward, ModuleCall
from .holders import collect_garbage, holders_of
from .unused import UnusedGraphWatch

LIVE_STEPS = 10  # a script that keeps its last few losses on purpose stays under this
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
        self._unused = UnusedGraphWatch(context)

    def forward_ended(self, call: ModuleCall, output: Any) -> None:
        if call.grad_enabled:
            unused = self._unused
            unused.free_calls -= 1
            if unused.free_calls < 0 or not call.module.training:
                unused.watch(call, output)

    def script_ended(self, ending: Exit) -> None:
        self._unused.script_ended(is_cut_short=ending.was_stopped or bool(ending.traceback))

    def backward_began(self, backward: LiveBackward) -> None:
        self._unused.backward_began(backward)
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
        collects = collect_garbage()
        live, holders = sorted(self._live), {}
        if len(live) >= LIVE_STEPS:
            holders = dict(holders_of(functools.partial(_is_from, live[-LIVE_STEPS // 2])))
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


def _is_from(old_step: int, node: nodes.Node) -> bool:
    token = node.metadata.get(_KEY)
    return token is not None and token.step <= old_step
