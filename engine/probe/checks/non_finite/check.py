"""The check behind `non-finite`: it notices a NaN or Inf, and has the first one looked into."""

import math
import weakref
from collections import Counter
from typing import Any

from msgspec.structs import replace

from ....records.autograd import NonFinite
from ...compat import features, modules, nodes
from ...compat.compiler import is_autograd_compiled
from ...compat.features import Feature
from ...graph.layouts import Layout
from ...tensors.non_finite import level, summarize
from ...training.accumulation import PendingBackward
from ...training.check import Check
from ...training.context import Context
from ...training.events import (
    BackwardFacts,
    Exit,
    LiveBackward,
    LiveStep,
    ModuleCall,
    NestedBackward,
    StepFacts,
)
from ...training.parameters import Track
from . import exits
from .gradient_watch import every_candidate, likely_candidates
from .passes import PassWatch
from .reporter import Reporter
from .steps import StepWatch, bad_positions
from .trace_window import TraceWindow

CLOSELY_WATCHED_BACKWARDS = 2  # at the start, when a fault is most likely
# Gradients this large are on their way to overflowing in an op that has no hook.
EXPLODING_NORM = 1e8


class NonFiniteCheck(Check):
    name = "non-finite"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        reporter = self._reporter = Reporter(context)
        self._steps = StepWatch(reporter)
        self._passes: dict[PendingBackward, PassWatch] = {}
        self._hooked: weakref.WeakKeyDictionary[Layout, list[int]] = weakref.WeakKeyDictionary()
        self._hits: Counter[str] = Counter()
        self._close_watches = CLOSELY_WATCHED_BACKWARDS
        self._first_new_node = nodes.next_number()
        self._can_search = features.has(Feature.ORIGINS) and features.has(Feature.SAVED_TENSORS)
        self._window: TraceWindow | None = None
        if (step := context.settings.trace_step) is not None and features.has(Feature.TRACE):
            self._window = reporter.window = TraceWindow(self.loop, step, reporter.failed)
            self._window.entering()

    def close(self) -> None:
        while self._passes:
            self._passes.popitem()[1].close()
        if self._window:
            self._window.close()

    def forward_began(self, call: ModuleCall) -> None:
        # A loss module is given results, not data.
        if modules.children(call.module) or modules.parameters(call.module):
            for given in call.inputs:
                self._reporter.model_inputs.note(given)
        if self._window:
            self._window.entering()

    def forward_ended(self, call: ModuleCall, output: Any) -> None:
        self._reporter.model_outputs.note(output)

    def backward_began(self, backward: LiveBackward) -> None:
        reporter = self._reporter
        reporter.backward_place = backward.place
        if self._window:
            self._window.entering()
        if reporter.is_fallout(backward.params):
            return
        watch = PassWatch(reporter.start_search, self._hits, reporter.failed)
        self._passes[backward.pending] = watch
        if not self._can_search:
            return
        if self._has_bad_root(backward):
            watch.blame_loss(backward.roots, backward.graph.nodes, backward.layout)
        else:
            self._hook(watch, backward, backward)

    def _has_bad_root(self, backward: LiveBackward) -> bool:
        if backward.loss is not None:
            return not math.isfinite(backward.loss)
        return not backward.scale and self._is_on_host(backward) and any(map(level, backward.roots))

    def _is_on_host(self, backward: LiveBackward) -> bool:
        return all(map(self.loop.is_on_host, (backward.tensors or backward.graph.leaves)[:1]))

    def _hook(
        self, watch: PassWatch, backward: LiveBackward, running: LiveBackward | NestedBackward
    ) -> None:
        traced, overflowed = self._reporter.is_traced(backward.step), self._reporter.overflowed
        scaler_copes = backward.scale is not None and (backward.scale > 1 or not overflowed)
        if (scaler_copes and not traced) or is_autograd_compiled():
            return
        graph, layout = running.graph.nodes, running.layout
        if traced or overflowed or self._close_watches > 0:
            positions = every_candidate(graph)
        elif layout in self._hooked:
            positions = self._hooked[layout]
        else:
            positions = self._hooked[layout] = likely_candidates(graph)
        watch.watch(graph, layout, positions, self._is_on_host(backward) or traced)

    def backward_nested(self, nested: NestedBackward) -> None:
        watch = self._passes.get(nested.outer.pending) if self._can_search else None
        if watch and watch.cause is None:
            self._hook(watch, nested.outer, nested)
        elif watch and watch.awaits_nested_pass and watch.blames(nodes.running_node()):
            watch.blame_loss(nested.roots, nested.graph.nodes, nested.layout)

    def backward_ended(self, backward: LiveBackward) -> None:
        self._first_new_node = nodes.next_number()
        if watch := self._passes.get(backward.pending):
            watch.close()
            watch.tensors = backward.tensors  # until their norms arrive
        if self._window:
            self._window.advance()

    def backward_failed(self, backward: LiveBackward, error: BaseException) -> None:
        self.backward_ended(backward)
        watch = self._passes.pop(backward.pending, None)
        if watch and watch.cause:
            self._report(watch.cause, backward, "loss", [])
        elif watch and "nan values" in str(error) and backward.scale is None:  # anomaly detection
            self._report(watch.interrupted_cause() or _unknown(backward), backward, "gradient", [])

    def backward_measured(self, facts: BackwardFacts) -> None:
        reporter, watch = self._reporter, self._passes.pop(facts.pending, None)
        bad = bad_positions(facts.grad_norms)
        params = [facts.params[position].id for position in bad]
        bad_loss = facts.loss is not None and not math.isfinite(facts.loss)
        reporter.overflowed = bool(bad) and facts.scale is not None
        self._close_watches -= 1
        if bad_loss or (bad and watch and watch.cause):
            unknown = replace(_unknown(facts), phase="forward")
            self._report((watch.cause or unknown) if watch else None, facts, "loss", params)
        elif reporter.overflowed:
            if watch and (cause := watch.gradient_cause()):
                scaled = replace(cause, scaled=True)
                reporter.send(scaled, facts.step, facts.microbatch, "gradient", params)
        elif bad:
            self._bad_gradients(facts, watch, bad[0], params)
        else:
            reporter.ongoing = False
            if max(filter(None, facts.grad_norms), default=0.0) > EXPLODING_NORM:
                self._close_watches = 1

    def _bad_gradients(
        self, facts: BackwardFacts, watch: PassWatch | None, first: int, params: list[int]
    ) -> None:
        cause = watch.gradient_cause() if watch else None
        if watch and cause is None:
            if bad_positions(facts.held_norms or ()):
                return  # it was there before, and is reported if an optimizer is given it
            gradient: Any = watch.tensors[first].grad
            output, shared = summarize(gradient, "gradient"), self.loop.world_size > 1
            unknown = replace(_unknown(facts), output=output, maybe_remote=shared)
            traced = self._reporter.start_search().traced(gradient, unknown)
            cause = traced if traced and traced.certainty == "exact" else unknown
        self._report(cause, facts, "gradient", params)

    def _report(
        self,
        cause: NonFinite | None,
        backward: LiveBackward | BackwardFacts,
        reached: str,
        params: list[int],
    ) -> None:
        step = backward.step
        if cause and cause.phase == "optimizer" and backward.microbatch == 0:
            step = max(step - 1, 0)  # the weight was written after that step's backward
        self._reporter.report(cause, step, backward.microbatch, reached, params)

    def step_began(self, step: LiveStep) -> None:
        if self._window:
            self._window.entering()
        if step.inputs:
            self._steps.before(step)

    def step_ended(self, step: LiveStep) -> None:
        if self._window:
            self._window.advance(updated=True)

    def step_measured(self, facts: StepFacts) -> None:
        self._steps.measured(facts)

    def step_skipped(self, track: Track) -> None:
        if (self.loop.loss_scale or 1.0) < 1:  # the rule may be about to report a collapse
            self.context.alarm()

    def script_ended(self, ending: Exit) -> None:
        reporter = self._reporter
        if self._window:
            self._window.close()
        if self._can_search and not (reporter.ongoing or reporter.tainted or ending.was_stopped):
            exits.look(reporter, ending.traceback, self._first_new_node)

    def process_ended(self) -> None:
        window = self._window
        if window and self.loop.has_started and not window.reached:
            self.context.unchecked("trace", f"--trace-step {window.step}: the run ended before it")


def _unknown(backward: LiveBackward | BackwardFacts) -> NonFinite:
    return NonFinite(phase="backward", certainty="unknown", place=backward.place)
