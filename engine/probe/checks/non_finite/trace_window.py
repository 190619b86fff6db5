"""Keeps the op trace on for the step of `--trace-step`, from the update before it to its own."""

import threading
from collections.abc import Callable
from dataclasses import replace

import torch

from ....records.autograd import NonFinite
from ...compat import nodes
from ...compat.compiler import DYNAMO
from ...compat.imports import after_import
from ...compat.modes import in_backward
from ...graph.sites import current_stamp
from ...script.frames import live_frames, user_place, users
from ...training.context import LoopView
from .op_trace import OpTrace
from .source.suspects import in_loop


class TraceWindow:
    def __init__(self, loop: LoopView, step: int, fail: Callable[[Exception], None]):
        self.step = step
        self.trace = OpTrace(self._locate, fail)
        self._loop = loop
        self._thread: int | None = None
        self._ended = False
        after_import(DYNAMO, self.trace.run_eagerly)

    @property
    def reached(self) -> bool:
        return self._thread is not None

    def advance(self, updated: bool = False) -> None:
        """After a backward or an update. Only the next backward can tell that a step has ended."""
        loop = self._loop
        if loop.step == self.step - 1 and (updated or loop.step_looks_complete):
            self._open()

    def entering(self) -> None:
        """At a module call, a backward or an update."""
        loop = self._loop
        is_complete = loop.step_looks_complete
        if loop.step + is_complete == self.step:
            self._open()
        elif loop.step > self.step:
            self.close()
        elif loop.step == self.step and len(loop.tracks) <= 1:
            self.close()  # of several tracks, one that seldom steps may yet have its turn

    def _open(self) -> None:
        """Modes belong to a thread, and autograd undoes a change made during its pass."""
        if not self._ended and self._thread != threading.get_ident() and not in_backward():
            self._thread = threading.get_ident()
            self.trace.start()

    def close(self) -> None:
        if self._thread is not None and not self._ended and not in_backward():
            self._ended = True
            self.trace.stop()

    def _locate(self, cause: NonFinite, in_graph: bool) -> NonFinite:
        frames = live_frames()
        sites, here = self._loop.sites_in(), current_stamp()
        calls = here.modules
        cause = replace(cause, place=user_place(), module=sites.site_of(here).module)
        if cause.output is None:
            return cause
        packages = {frame.f_globals.get("__name__", "") for frame, _ in frames}
        if (node := nodes.running_node()) is not None and not nodes.is_reentrant_checkpoint(node):
            site = sites.site(node)
            op, place = type(node).__name__, site.place or cause.place
            return replace(cause, phase="backward", op=op, place=place, module=site.module)
        if any(
            name.startswith(("torch.optim.optimizer", "torch.nn.utils.clip")) for name in packages
        ):
            # A closure runs inside the step too, as all of Lightning's `training_step` does.
            awaits_backward = not self._loop.microbatch or self._loop.step_looks_complete
            in_closure = calls or in_graph or awaits_backward or torch.is_grad_enabled()
            return cause if in_closure else replace(cause, phase="optimizer")
        prepares_data = not (in_graph or calls or in_loop(users(frames)))
        if prepares_data or any(name.startswith("torch.utils.data") for name in packages):
            return (
                cause if cause.culprit == "mask" else replace(cause, phase="input", culprit="data")
            )
        return cause
