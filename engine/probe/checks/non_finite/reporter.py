"""Sends what was found, and tells a new fault from the fallout of the last one."""

import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ....records.autograd import NonFinite, Outcome
from ....records.base import Place
from ...compat import features
from ...compat.features import Feature
from ...compat.nodes import Node
from ...graph.layouts import Layout
from ...script.frames import Frames, live_frames
from ...training.context import Context
from ...training.guard import describe_failure
from ...training.parameters import Param
from .search import OriginSearch
from .trace_window import TraceWindow

MAX_SEARCHES = 25  # in a run, or in a test; later faults add to the count of the last one
RECENT_TENSORS = 16
REPEAT = NonFinite(phase="forward", certainty="unknown", repeat=True)


class RecentStorages(deque[weakref.ref[Any]]):
    """It refers to storages, since a weak reference to a tensor would block `swap_tensors`."""

    def __init__(self) -> None:
        super().__init__(maxlen=RECENT_TENSORS)

    def note(self, value: Any) -> None:
        if type(value) is Tensor and not value.requires_grad and value.layout is torch.strided:
            try:
                self.append(weakref.ref(value.untyped_storage()))
            except RuntimeError:  # it has none, as under vmap
                return

    def addresses(self) -> set[int]:
        return {id(storage) for held in self if (storage := held()) is not None}


class Reporter:
    def __init__(self, context: Context) -> None:
        self.context, self.loop = context, context.loop
        self.can_search = features.has(Feature.ORIGINS) and features.has(Feature.SAVED_TENSORS)
        self.window: TraceWindow | None = None
        self.ongoing = False  # no backward has been healthy since the last report
        self.tainted: set[int] = set()  # parameters whose weights are bad
        self.overflowed = False  # the last backward did, under a loss scale
        self.overflow_cause: NonFinite | None = None  # where, in case no step is skipped for it
        self.harms = 0  # how many records have told of harm
        self.is_harmed = False  # and the script has not undone it
        self._outcome: Outcome = "harmless"  # of the latest record
        self.backward_place: Place | None = None  # of the last one
        self.backward_step = 0
        self.model_inputs, self.model_outputs = RecentStorages(), RecentStorages()
        self._searches = 0
        self._test: str | None = None

    def failed(self, error: Exception) -> None:
        """The fault is still reported, with its origin unknown."""
        text = f"the origin of a NaN or Inf, in part ({describe_failure(error)})"
        self.context.unchecked("check origin", text)

    def is_traced(self, step: int) -> bool:
        return self.window is not None and self.window.step == step

    def start_search(
        self,
        graph: Sequence[Node] = (),
        layout: Layout | None = None,
        frames: Frames | None = None,
        thread: int | None = None,
    ) -> OriginSearch:
        window = self.window
        is_fresh = window is not None and abs(self.loop.step - window.step) <= 1
        inputs = self.model_inputs.addresses() - self.model_outputs.addresses()
        trace = window.trace if window and is_fresh else None
        sites = self.loop.sites_in(graph, layout)
        return OriginSearch(self.loop, sites, frames or live_frames(thread), trace, inputs)

    def is_fallout(self, params: Iterable[Param]) -> bool:
        """Whatever is bad here follows from what has been reported."""
        if self._test != self.loop.test:  # each test has faults of its own
            self._test, self._searches, self.ongoing = self.loop.test, 0, False
            self.tainted.clear()
        return self.ongoing or self._searches >= MAX_SEARCHES or self.is_spoilt(params)

    def is_spoilt(self, params: Iterable[Param]) -> bool:
        return bool(self.tainted) and any(param.id in self.tainted for param in params)

    def now(self) -> tuple[int, int]:
        """The step and microbatch to which what happens outside a backward or update belongs."""
        loop = self.loop
        return (loop.step + 1, 0) if loop.step_looks_complete else (loop.step, loop.microbatch)

    def report(
        self,
        cause: NonFinite | None,
        step: int,
        microbatch: int,
        reached: str,
        params: list[int],
        outcome: Outcome = "harm",
    ) -> None:
        """With no cause, it is a repeat. So is what another model's bad weights could explain."""
        self._searches += cause is not None
        if cause is None or (self.tainted and cause.certainty == "unknown"):
            cause = REPEAT
        self.ongoing = True
        self.send(cause, step, microbatch, reached, params, outcome)

    def send(
        self,
        cause: NonFinite,
        step: int,
        microbatch: int,
        reached: str,
        params: list[int],
        outcome: Outcome = "harm",
    ) -> None:
        when: dict[str, Any] = {
            "step": step,
            "microbatch": microbatch,
            "traced": self.is_traced(step),
        }
        self.context.emit(replace(cause, reached=reached, params=params, outcome=outcome, **when))
        if not cause.scaled:
            if outcome == "harm" and not (cause.repeat and self._outcome == "harm"):
                self.context.alarm()
            self.harms += outcome == "harm"
            self.is_harmed = outcome == "harm" or (self.is_harmed and outcome != "undone")
            self._outcome = outcome
