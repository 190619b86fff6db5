"""Sends what was found, and tells a new fault from the fallout of the last one."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace
from torch import Tensor

from ....records.autograd import NonFinite
from ....records.base import Place
from ...compat.nodes import Node
from ...graph.layouts import Layout
from ...graph.sites import Sites
from ...tensors.non_finite import readable
from ...training.catalog import Param
from .search import Inquiry
from .source.no_graph import Frames, address, live_frames
from .window import TraceWindow

if TYPE_CHECKING:
    from ...session import Probe

MAX_INQUIRIES = 25  # in a run; later faults add to the count of the last one
RECENT_TENSORS = 16


class Reporter:
    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.sites = Sites(probe)  # one that knows no lines, until the running one is put here
        self.window: TraceWindow | None = None
        self.ongoing = False  # no backward has been healthy since the last report
        self.tainted: set[int] = set()  # parameters whose weights are bad
        self.overflowed = False  # the last backward did, under a GradScaler
        self.backward_place: Place | None = None  # of the last one
        self.model_inputs: deque[weakref.ref[Tensor]] = deque(maxlen=RECENT_TENSORS)
        self.model_outputs: deque[weakref.ref[Tensor]] = deque(maxlen=RECENT_TENSORS)
        self._inquiries = 0

    def failed(self, error: Exception) -> None:
        """The fault is still reported, with its origin unknown."""
        text = f"the origin of a NaN or Inf, in part ({type(error).__name__}: {error})"
        self.probe.unchecked("check origin", text)

    def is_traced(self, step: int) -> bool:
        return self.window is not None and self.window.step == step

    def inquire(
        self, graph: Sequence[Node] = (), layout: Layout | None = None, frames: Frames | None = None
    ) -> Inquiry:
        window = self.window
        is_fresh = window is not None and abs(self.probe.clock.step - window.step) <= 1
        inputs = _addresses(self.model_inputs) - _addresses(self.model_outputs)
        trace = window.trace if window and is_fresh else None
        sites = self.sites.map_of(graph, layout)
        return Inquiry(self.probe, sites, frames or live_frames(), trace, inputs)

    def is_fallout(self, params: Iterable[Param]) -> bool:
        """Whatever is bad here follows from what has been reported."""
        if self.ongoing or self._inquiries >= MAX_INQUIRIES:
            return True
        return bool(self.tainted) and any(param.id in self.tainted for param in params)

    def report(
        self, cause: NonFinite | None, step: int, microbatch: int, reached: str, params: list[int]
    ) -> None:
        """With no cause, it is a repeat. So is what another model's bad weights could explain."""
        self._inquiries += cause is not None
        if cause is None or (self.tainted and cause.certainty == "unknown"):
            cause = NonFinite(phase="forward", certainty="unknown", repeat=True)
        self.ongoing = True
        self.send(cause, step, microbatch, reached, params)
        if not cause.repeat:
            self.probe.alarm()

    def send(
        self, cause: NonFinite, step: int, microbatch: int, reached: str, params: list[int]
    ) -> None:
        when = {"step": step, "microbatch": microbatch, "traced": self.is_traced(step)}
        self.probe.emit(replace(cause, reached=reached, params=params, **when))


def _addresses(tensors: Iterable[weakref.ref[Tensor]]) -> set[int]:
    return {address(values) for held in tensors if (values := readable(held())) is not None}
