"""The check behind `non-finite`: it notices a NaN or Inf, and has the first one looked into."""

from __future__ import annotations

import math
import weakref
from collections import Counter
from types import TracebackType
from typing import TYPE_CHECKING, Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import Module

from ....records.autograd import NonFinite
from ...compat import nodes
from ...compat.state import sequence_nr
from ...graph.layouts import Layout
from ...graph.sites import Sites
from ...graph.walk import Graph
from ...script import syntax
from ...tensors.non_finite import level, summarize
from ...training.check import BackwardPass, Check, Update
from . import exits
from .passes import Pass
from .reporter import Reporter
from .updates import UpdateWatch, bad_positions
from .window import TraceWindow

if TYPE_CHECKING:
    from ...session import Probe
    from ...training.tracks import Track

CLOSELY_WATCHED_BACKWARDS = 2  # at the start, when a fault is most likely
# Gradients this large are on their way to overflowing in an op that has no hook.
EXPLODING_NORM = 1e8


class NonFiniteCheck(Check):
    name = "non-finite"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self._reporter = Reporter(probe)
        self._updates = UpdateWatch(self._reporter)
        self._passes: dict[int, Pass] = {}
        self._hits: Counter[type] = Counter()
        self._close_watches = CLOSELY_WATCHED_BACKWARDS
        self._first_new_node = sequence_nr()

    def install(self) -> None:
        syntax.note_start()
        reporter = self._reporter
        reporter.sites = self.probe.check(Sites) or reporter.sites
        if (step := self.probe.settings.trace_step) is not None:
            reporter.window = TraceWindow(self.probe, reporter.sites, step, reporter.failed)
            reporter.window.entering()

    def uninstall(self) -> None:
        while self._passes:
            self._passes.popitem()[1].close()
        if self._reporter.window:
            self._reporter.window.close()

    def root_entered(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if module._modules or module._parameters:  # a loss module is given results, not data
            for given in (*args, *kwargs.values()):
                if type(given) is Tensor and not given.requires_grad:
                    self._reporter.model_inputs.append(weakref.ref(given))
        if self._reporter.window:
            self._reporter.window.entering()

    def root_left(self, module: Module, output: Any) -> None:
        if type(output) is Tensor and not output.requires_grad:
            self._reporter.model_outputs.append(weakref.ref(output))

    def step_started(self, step: int) -> None:
        if self._reporter.window:
            self._reporter.window.entering()

    def before_backward(self, backward: BackwardPass) -> None:
        reporter = self._reporter
        reporter.backward_place = backward.place
        if reporter.is_fallout(backward.params):
            return
        work = self._passes[id(backward)] = Pass(reporter.inquire, self._hits, reporter.failed)
        if not self._has_bad_root(backward):
            self._watch(work, backward, backward.graph, reporter.sites.thread.layout)
            return
        work.blame_loss(backward.roots, backward.graph.nodes, reporter.sites.thread.layout)
        if work.blames_scale(backward.scale):
            work.cause = backward.loss = None
        elif work.awaits_nested_pass:
            reporter.sites.trace_this_pass()

    def _has_bad_root(self, backward: BackwardPass) -> bool:
        if backward.loss is not None:
            return not math.isfinite(backward.loss)
        return not backward.scale and self._is_on_host(backward) and any(map(level, backward.roots))

    def _is_on_host(self, backward: BackwardPass) -> bool:
        tensors = backward.tensors or backward.graph.leaves
        return not self.probe.readback.always_batch and (not tensors or tensors[0].is_cpu)

    def _watch(
        self, work: Pass, backward: BackwardPass, graph: Graph, layout: Layout | None
    ) -> None:
        traced, overflowed = self._reporter.is_traced(backward.step), self._reporter.overflowed
        scaler_copes = backward.scale is not None and (backward.scale > 1 or not overflowed)
        if layout is None or (scaler_copes and not traced) or _autograd_is_compiled():
            return
        on_host = self._is_on_host(backward)
        closely = traced or overflowed or self._close_watches > 0
        work.watch(graph.nodes, layout, closely, on_host or traced)

    def nested_backward(self, backward: BackwardPass, graph: Graph) -> None:
        work, layout = self._passes.get(id(backward)), self._reporter.sites.thread.nested
        if work and work.cause is None:
            self._watch(work, backward, graph, layout)
        elif work and work.awaits_nested_pass and work.blames(nodes.running_node()):
            work.blame_loss(graph.roots, graph.nodes, layout)

    def after_backward(self, backward: BackwardPass) -> None:
        self._first_new_node = sequence_nr()
        if work := self._passes.get(id(backward)):
            work.close()
        if self._reporter.window:
            self._reporter.window.advance()

    def backward_failed(self, backward: BackwardPass, error: BaseException) -> None:
        self.after_backward(backward)
        work = self._passes.pop(id(backward), None)
        if work and work.cause:
            self._report(work.cause, backward, "loss", [])
        elif work and "nan values" in str(error) and backward.scale is None:  # anomaly detection
            self._report(work.interrupted_cause() or _unknown(backward), backward, "gradient", [])

    def backward_measured(self, backward: BackwardPass) -> None:
        reporter, work = self._reporter, self._passes.pop(id(backward), None)
        bad = bad_positions(backward.grad_norms)
        params = [backward.params[position].id for position in bad]
        bad_loss = backward.loss is not None and not math.isfinite(backward.loss)
        reporter.overflowed = bool(bad) and backward.scale is not None
        self._close_watches -= 1
        if bad_loss or (bad and work and work.cause):
            unknown = replace(_unknown(backward), phase="forward")
            self._report((work.cause or unknown) if work else None, backward, "loss", params)
        elif reporter.overflowed:
            if work and (cause := work.gradient_cause()):
                scaled = replace(cause, scaled=True)
                reporter.send(scaled, backward.step, backward.microbatch, "gradient", params)
        elif bad:
            self._bad_gradients(backward, work, backward.tensors[bad[0]].grad, params)
        else:
            reporter.ongoing = False
            if max(filter(None, backward.grad_norms), default=0.0) > EXPLODING_NORM:
                self._close_watches = 1

    def _bad_gradients(
        self, backward: BackwardPass, work: Pass | None, gradient: Any, params: list[int]
    ) -> None:
        cause = work.gradient_cause() if work else None
        if work and cause is None:
            if bad_positions(backward.held_norms or ()):
                return  # it was there before, and is reported if an optimizer is given it
            output, shared = summarize(gradient, "gradient"), self.probe.world_size > 1
            unknown = replace(_unknown(backward), output=output, maybe_remote=shared)
            traced = self._reporter.inquire().traced(gradient, unknown)
            cause = traced if traced and traced.certainty == "exact" else unknown
        self._report(cause, backward, "gradient", params)

    def _report(
        self, cause: NonFinite | None, backward: BackwardPass, reached: str, params: list[int]
    ) -> None:
        step = backward.step
        if cause and cause.phase == "optimizer" and backward.microbatch == 0:
            step = max(step - 1, 0)  # the weight was written after that step's backward
        self._reporter.report(cause, step, backward.microbatch, reached, params)

    def before_update(self, update: Update) -> None:
        if update.outermost:
            self._updates.before(update)

    def after_update(self, update: Update) -> None:
        if self._reporter.window:
            self._reporter.window.advance(updated=True)

    def update_measured(self, update: Update) -> None:
        self._updates.measured(update)

    def update_skipped(self, track: Track) -> None:
        if (self.probe.scaling.scale or 1.0) < 1:  # the rule may be about to report a collapse
            self.probe.alarm()

    def can_rest(self) -> bool:
        reporter = self._reporter
        is_alert = reporter.window or reporter.ongoing or reporter.tainted
        return not is_alert and self._close_watches <= 0

    def script_ending(self, traceback: TracebackType | None) -> None:
        reporter = self._reporter
        if reporter.window:
            reporter.window.close()
        if not (reporter.ongoing or reporter.tainted or self.probe.stopping):
            exits.look(reporter, traceback, self._first_new_node)

    def finish(self) -> None:
        window = self._reporter.window
        if window and self.probe.clock.started and not window.reached:
            self.probe.unchecked("trace", f"--trace-step {window.step}: the run ended before it")


def _unknown(backward: BackwardPass) -> NonFinite:
    return NonFinite(phase="backward", certainty="unknown", place=backward.place)


def _autograd_is_compiled() -> bool:
    """Dynamo would then trace our hooks."""
    module = getattr(vars(torch).get("_dynamo"), "compiled_autograd", None)
    return bool(getattr(module, "compiled_autograd_enabled", False))
