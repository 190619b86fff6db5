"""Keeps the op trace on for the step of `--trace-step`, from the update before it to its own."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace
from torch.nn import Module

from ....records.autograd import NonFinite
from ...compat import nodes
from ...compat.imports import after_import
from ...compat.state import in_backward
from ...graph.sites import Sites
from ...script.frames import user_place, variables
from .source.no_graph import live_frames, users
from .source.suspects import in_loop
from .tracing import OpTrace

if TYPE_CHECKING:
    from ...session import Probe


class TraceWindow:
    def __init__(self, probe: Probe, sites: Sites, step: int, fail: Callable[[Exception], None]):
        self.step = step
        self.trace = OpTrace(self._locate, lambda: sites.thread.lines.note_op(), fail)
        self._probe, self._sites = probe, sites
        self._thread: int | None = None
        self._ended = False
        after_import("torch._dynamo", self.trace.run_eagerly)

    @property
    def reached(self) -> bool:
        return self._thread is not None

    def advance(self, updated: bool = False) -> None:
        """After a backward or an update. Only the next backward can tell that a step has ended."""
        clock = self._probe.clock
        if clock.step == self.step - 1 and (updated or clock.step_looks_complete):
            self._open()

    def entering(self) -> None:
        """At a module call, or at a step's first backward."""
        clock = self._probe.clock
        is_complete = clock.step_looks_complete
        if clock.step + is_complete == self.step:
            self._open()
        elif clock.step > self.step:
            self.close()
        elif clock.step == self.step and len(list(self._probe.tracks)) <= 1:
            self.close()  # of several tracks, one that seldom steps may yet have its turn

    def _open(self) -> None:
        """Modes belong to a thread, and autograd undoes a change made during its pass."""
        if not self._ended and self._thread != threading.get_ident() and not in_backward():
            self._thread = threading.get_ident()
            self.trace.start()
            self._sites.force(True)

    def close(self) -> None:
        if self._thread is not None and not self._ended and not in_backward():
            self._ended = True
            self.trace.stop()
            self._sites.force(False)

    def _locate(self, cause: NonFinite, in_graph: bool) -> NonFinite:
        frames = live_frames()
        calls = [frame for frame, _ in reversed(frames) if frame.f_code.co_name == "_call_impl"]
        called = (variables(frame).get("self") for frame in calls)
        modules = [id(module) for module in called if isinstance(module, Module)]
        cause = replace(
            cause, place=user_place(), module=self._sites.map_of((), None).label(modules)
        )
        if cause.output is None:
            return cause
        packages = {frame.f_globals.get("__name__", "") for frame, _ in frames}
        if (node := nodes.running_node()) is not None and not nodes.is_reentrant_checkpoint(node):
            site = self._sites.map_of([node], None).site(node)
            op, place = type(node).__name__, site.place or cause.place
            return replace(cause, phase="backward", op=op, place=place, module=site.module)
        if any(
            name.startswith(("torch.optim.optimizer", "torch.nn.utils.clip")) for name in packages
        ):
            return cause if calls or in_graph else replace(cause, phase="optimizer")
        prepares_data = not (in_graph or calls or in_loop(users(frames)))
        if prepares_data or any(name.startswith("torch.utils.data") for name in packages):
            return (
                cause if cause.culprit == "mask" else replace(cause, phase="input", culprit="data")
            )
        return cause
