"""The check behind `non-finite`: it notices a NaN or Inf, and has the first one looked into."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch.nn import Module

from ....records.autograd import NonFinite, Outcome
from ...compat import features, modules, nodes
from ...compat.compiler import is_autograd_compiled
from ...compat.features import Feature
from ...tensors.non_finite import level, summarize
from ...tensors.norms import Norms
from ...training.accumulation import PendingBackward
from ...training.check import Check
from ...training.context import Context
from ...training.events import (
    BackwardFacts,
    Exit,
    GradientCall,
    LiveBackward,
    LiveStep,
    LossCall,
    ModuleCall,
    NestedBackward,
    StepFacts,
)
from ...training.parameters import Track
from . import exits, leftovers
from .evaluations import EvaluationWatch
from .holdings import Holdings
from .overflows import applied_within, is_bad_but_taken_away, is_put_down_to_scale, noted
from .passes import Experience, PassWatch
from .recovery import Recovery
from .reporter import Reporter
from .samples import Batch
from .steps import StepWatch, bad_positions, was_bad
from .trace_window import TraceWindow
from .unused import UnusedLosses

CLOSELY_WATCHED_BACKWARDS = 2  # at the start, when a fault is most likely
# Gradients this large are on their way to overflowing in an op that has no hook.
EXPLODING_NORM = 1e8


class NonFiniteCheck(Check):
    name = "non-finite"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        reporter = self._reporter = Reporter(context)
        self._steps = StepWatch(reporter)
        self._holdings = Holdings(reporter)
        self._recovery = Recovery(reporter, self._holdings)
        self._unused = UnusedLosses(reporter, self._holdings)
        self._evaluations = EvaluationWatch(reporter, self._unused, self._holdings)
        self._passes: dict[PendingBackward, PassWatch] = {}
        self._used: Sequence[PendingBackward] = ()  # by the latest optimizer step
        self._experience = Experience()
        self._close_watches = CLOSELY_WATCHED_BACKWARDS
        self._can_search = reporter.can_search
        self._window: TraceWindow | None = None
        if (step := context.settings.trace_step) is not None and features.has(Feature.TRACE):
            self._window = reporter.window = TraceWindow(self.loop, step, reporter.failed)
            self._window.entering()
        else:
            context.ignore("step_began", "step_ended")

    def close(self) -> None:
        self._unused.forget()
        while self._passes:
            self._passes.popitem()[1].close()
        if self._window:
            self._window.close()

    def forward_began(self, call: ModuleCall) -> None:
        # A loss module is given results, not data.
        if modules.children(call.module) or modules.parameters(call.module):
            for given in call.inputs:
                self._reporter.model_inputs.note(given)
            if call.grad_enabled and self._unused.has_guard:
                self._unused.model_called(call.module)
        if self._holdings.note(call.module):
            self._unused.look_for_guard()
        if self._window:
            self._window.entering()

    def forward_ended(self, call: ModuleCall, output: Any) -> None:
        self._reporter.model_outputs.note(output)
        if not call.grad_enabled:
            self._evaluations.forward_ended(call, output)

    def loss_computed(self, call: LossCall) -> None:
        self._unused.loss_computed(call)

    def evaluation_began(self) -> None:
        self._unused.release_frame()
        self._evaluations.began()

    def evaluation_ended(self) -> None:
        self._evaluations.ended()

    def model_deleted(self, model: Module) -> None:
        self._holdings.deleted(model)

    def backward_began(self, backward: LiveBackward) -> None:
        if self._window:
            self._window.entering()
        self._unused.backward_began(backward.saved.total)
        self._holdings.read_buffers(backward.facts)
        watch = PassWatch(self._reporter, self._experience, backward.thread)
        self._passes[backward.facts.pending] = watch
        if self._can_search and not self._reporter.is_spoilt(backward.facts.params):
            if not (backward.facts.by_grad_scaler or backward.facts.has_loss):
                self.context.read_norms(backward.roots, functools.partial(_note_roots, watch))
            self._hook(watch, backward, backward)

    def _hook(
        self, watch: PassWatch, backward: LiveBackward, running: LiveBackward | NestedBackward
    ) -> None:
        traced = self._reporter.is_traced(backward.facts.step)
        overflowed = self._reporter.overflowed
        scaler_copes = backward.facts.by_grad_scaler and not (
            overflowed and (self.loop.loss_scale or 1) <= 1
        )
        if (traced or not scaler_copes) and not is_autograd_compiled():
            watch.watch(running, closely=traced or overflowed or self._close_watches > 0)

    def loss_measured(self, backward: LiveBackward) -> None:
        facts, watch = backward.facts, self._passes[backward.facts.pending]
        is_bad = watch.has_bad_root or not math.isfinite(facts.loss or 0.0)
        self._unused.settle(backward.graph.nodes, is_bad)
        if not is_bad:  # or else they follow the loss's own report
            self._holdings.report_buffers(facts, backward)
        watch.is_fallout = self._reporter.is_fallout(facts.params)
        if watch.is_fallout or not self._can_search:
            watch.stop_watching()
        elif is_bad:
            watch.stop_watching()
            watch.loss.search(backward.roots, backward.graph.nodes, backward.layout)
            watch.batch = Batch(self._reporter, backward.roots)
        else:
            watch.explain_bad_inputs(backward)

    def backward_nested(self, nested: NestedBackward) -> None:
        watch = self._passes[nested.outer.facts.pending]
        if watch.is_fallout or not self._can_search:
            return
        if watch.loss.cause is None:
            self._hook(watch, nested.outer, nested)
            watch.explain_bad_inputs(nested)
        elif watch.loss.awaits_nested_pass and watch.loss.blames(nodes.running_node()):
            watch.loss.search(nested.roots, nested.graph.nodes, nested.layout)

    def backward_ended(self, backward: LiveBackward) -> None:
        self._unused.backward_ended()
        watch = self._passes[backward.facts.pending]
        if watch.batch is None and not watch.is_fallout and watch.spoilers():
            watch.batch = Batch(self._reporter, backward.roots)
        watch.close()
        if self._window:
            self._window.advance()

    def backward_failed(self, backward: LiveBackward, error: BaseException) -> None:
        self.backward_ended(backward)
        # As anomaly detection says it.
        found_nan = "nan values" in str(error) and not backward.facts.by_grad_scaler
        self.context.later(self._failed, backward.facts, found_nan)

    def _failed(self, facts: BackwardFacts, found_nan: bool) -> None:
        watch = self._passes.pop(facts.pending)
        if watch.loss.cause:
            self._report(watch.with_rows(watch.loss.cause), facts, "loss", [])
        elif found_nan and not watch.is_fallout:
            self._report(watch.interrupted_cause() or _unknown(facts), facts, "gradient", [])
        watch.judge_steps()

    def backward_measured(self, facts: BackwardFacts) -> None:
        reporter, watch = self._reporter, self._passes.pop(facts.pending)
        bad = [] if math.isfinite(facts.grad_norm or 0.0) else bad_positions(facts.grad_norms)
        if watch.steps and not bad:
            bad = applied_within(facts, watch)
        params = [facts.params[position].id for position in bad]
        reporter.backward_place, reporter.backward_step = facts.place, facts.step
        if not bad and is_bad_but_taken_away(facts, watch):
            bad = [0]
        reporter.overflowed = bool(bad) and is_put_down_to_scale(facts, watch)
        reporter.overflow_cause = None
        self._close_watches -= 1
        if not math.isfinite(facts.loss or 0.0) or (bad and watch.loss.cause):
            cause = watch.loss.cause or replace(_unknown(facts), phase="forward")
            self._report(
                None if watch.is_fallout else watch.with_rows(cause), facts, "loss", params
            )
        elif reporter.overflowed:
            if found := watch.gradient_cause():
                reporter.overflow_cause = None if facts.by_grad_scaler else noted(found, facts)
                scaled = replace(found, scaled=True)
                reporter.send(scaled, facts.step, facts.microbatch, "gradient", params)
        elif bad and watch.is_fallout:
            self._report(None, facts, "gradient", params)
        elif bad:
            self._bad_gradients(facts, watch, bad[0], params)
        else:
            reporter.ongoing = False
            self._recovery.healthy_backward(facts)
            is_large = (facts.grad_norm or 0.0) > EXPLODING_NORM
            if is_large and max(filter(None, facts.grad_norms)) > EXPLODING_NORM:
                self._close_watches = 1
        if bad:
            has_trained = bool(self._used) and self._used[-1].place == facts.place
            leftovers.note_bad_gradients(self.context, facts, has_trained)
        self._holdings.report_buffers(facts, None)
        if watch.steps:
            watch.judge_steps()

    def _bad_gradients(
        self, facts: BackwardFacts, watch: PassWatch, first: int, params: list[int]
    ) -> None:
        cause = watch.gradient_cause()
        if cause is None:
            if bad_positions(facts.held_norms or ()):
                return  # it was there before, and is reported if an optimizer is given it
            gradient, shared = self._gradient_left(facts, first), self.loop.world_size > 1
            output = summarize(gradient, "gradient")
            unknown = replace(_unknown(facts), output=output, maybe_remote=shared)
            traced = self._reporter.start_search().traced(gradient, unknown)
            cause = traced if traced and traced.certainty == "exact" else unknown
        self._report(watch.with_rows(cause), facts, "gradient", params)

    def _gradient_left(self, facts: BackwardFacts, position: int) -> Any:
        """None unless it is still as that backward left it."""
        param = facts.params[position]
        is_latest = (self.loop.step, self.loop.microbatch) == (facts.step, facts.microbatch + 1)
        gradient = getattr((param.master_of or param).tensor(), "grad", None) if is_latest else None
        return gradient if level(gradient) else None

    def _report(
        self, cause: NonFinite | None, backward: BackwardFacts, reached: str, params: list[int]
    ) -> None:
        step = backward.step
        if cause and cause.phase == "optimizer" and backward.microbatch == 0:
            step = max(step - 1, 0)  # the weight was written after that step's backward
        # An update by hand has no moment before it at which the script could still be stopped.
        is_open = backward.tracks and not self._reporter.is_spoilt(backward.params)
        outcome: Outcome = "harmless" if is_open else "harm"
        self._reporter.report(cause, step, backward.microbatch, reached, params, outcome)
        self._recovery.bad_backward(backward)

    def gradient_call_measured(self, call: GradientCall) -> None:
        reporter, is_loss = self._reporter, not math.isfinite(call.loss or 0.0)
        seen = self._unused.take_used() if is_loss else None
        self._unused.settle((), is_loss)
        if is_loss or not math.isfinite(call.grad_norm or 0.0):
            phase: Any = "forward" if is_loss else "backward"
            cause = NonFinite(phase=phase, certainty="unknown", place=call.place, can_trace=False)
            new = None if reporter.is_fallout(()) else seen or cause
            reporter.report(new, call.step, 0, "loss" if is_loss else "gradient", [])
        else:
            reporter.ongoing = False
            self._recovery.healthy_gradient_call()

    def track_began(self, step: LiveStep) -> None:
        self._steps.began(step)

    def step_began(self, step: LiveStep) -> None:
        if self._window:
            self._window.entering()

    def gradients_measured(self, facts: StepFacts) -> None:
        self._after_its_pass(self._steps.given, facts)

    def step_ended(self, step: LiveStep) -> None:
        if self._window:
            self._window.advance(updated=True)

    def step_measured(self, facts: StepFacts) -> None:
        self._after_its_pass(self._stepped, facts)

    def _after_its_pass(self, judge: Callable[[StepFacts], None], step: StepFacts) -> None:
        """A step inside a pass is measured first, but only the pass knows where a NaN began."""
        used = self._used = step.inputs.used if step.inputs else ()
        if used and (watch := self._passes.get(used[-1])):
            watch.steps.append((judge, step))
        else:
            judge(step)

    def _stepped(self, facts: StepFacts) -> None:
        if not self._steps.is_sound(facts):
            self._steps.measured(facts)
        if self._reporter.is_harmed:
            self._recovery.stepped(facts, is_bad=was_bad(facts))

    def step_skipped(self, track: Track, scale: float | None) -> None:
        reporter = self._reporter
        leftovers.note_skip(track)
        if track.covered and not (scale or reporter.ongoing):  # by ZeRO in bfloat16
            cause = NonFinite(phase="backward", certainty="unknown", place=reporter.backward_place)
            cause = replace(cause, maybe_remote=self.loop.world_size > 1)
            reporter.report(cause, reporter.backward_step, 0, "gradient", [], "harmless")
        if (scale or 1.0) < 1:  # the rule may be about to report a collapse
            self.context.alarm()

    def script_ended(self, ending: Exit) -> None:
        if self._window:
            self._window.close()
        self._unused.release_frame()
        has_died = exits.judge(self._reporter, self._unused, ending)
        if self.loop.has_started or self.loop.tracks:
            self._unused.settle((), False)
        if self.loop.has_started:
            self._holdings.sweep_at_end()
            self._recovery.script_ended(is_complete=not (has_died or ending.was_stopped))
            self.context.wait()

    def process_ended(self) -> None:
        window = self._window
        if window and self.loop.has_started and not window.reached:
            self.context.unchecked("trace", f"--trace-step {window.step}: the run ended before it")


def _note_roots(watch: PassWatch, norms: Norms) -> None:
    watch.has_bad_root = bool(bad_positions(norms))


def _unknown(backward: BackwardFacts) -> NonFinite:
    return NonFinite(phase="backward", certainty="unknown", place=backward.place)
