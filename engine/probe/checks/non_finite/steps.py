"""Non-finite values around an optimizer step: in its gradients, its weights and its state."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....records.autograd import NonFinite
from ....records.base import Place
from ...tensors.non_finite import level, looks_like_mask, summarize
from ...tensors.norms import Norms
from ...tensors.readable import floating
from ...training.events import LiveStep, StepFacts
from ...training.parameters import Param, tensors_of
from .reporter import REPEAT, Reporter
from .source.edits import suspects_after
from .source.no_graph import single_line
from .weights import initial_weight

# Below this norm a gradient's square fits every dtype, so the state cannot overflow.
SAFE_GRADIENT_NORM = 255.0
# The look before an optimizer's first step drains the device, and some loops build one a step.
MAX_FIRST_LOOKS = 256


def bad_positions(norms: Sequence[float | None]) -> list[int]:
    if math.isfinite(sum(filter(None, norms))):
        return []
    return [i for i, norm in enumerate(norms) if norm is not None and not math.isfinite(norm)]


class _Stepped(NamedTuple):
    """The optimizer of a step, as it is now."""

    optimizer: Any
    params: list[Param]
    tensors: list[Tensor]
    place: Place | None
    has_its_gradients: bool  # no later backward has begun


class _FirstStep:
    cause: NonFinite | None = None  # what was bad before it


class _Latest:
    bad: StepFacts | None = None  # of a track's steps: it was given a bad value, or made one


def was_bad(step: StepFacts) -> bool:
    return step.track.state(_Latest).bad is step


def _state(step: _Stepped, index: int) -> Iterator[tuple[str, Tensor]]:
    """The state with a value for each element. Other entries may start at Inf on purpose."""
    weight = step.tensors[index]
    for name, value in getattr(step.optimizer, "state", {}).get(weight, {}).items():
        if isinstance(value, Tensor) and value.shape == weight.shape:
            values = floating(value)
            if values is not None:
                yield str(name), values


def _is_torchs(optimizer: Any) -> bool:
    return type(optimizer).__module__.startswith("torch.")


class StepWatch:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._masks: set[int] = set()  # parameters that hold -inf by design, as a CRF's do
        self._first_looks = 0
        self._may_skip: StepFacts | None = None

    def began(self, step: LiveStep) -> None:
        """For the first step of a track."""
        if self._first_looks < MAX_FIRST_LOOKS:
            self._first_looks += 1
            self._note_start(step)

    def given(self, step: StepFacts) -> None:
        is_plain = step.microbatches <= 1 and not (
            self._reporter.overflowed or self._reporter.ongoing
        )
        if is_plain and math.isfinite(step.grad_norm or 0.0):
            return
        # An optimizer that is not torch's may handle the loss scale, and skip the overflow itself.
        may_skip = self._reporter.overflowed and not _is_torchs(step.optimizer())
        self._may_skip = step if may_skip else None
        if not may_skip:
            self._judge_given(step)

    def _judge_given(self, step: StepFacts) -> None:
        if bad := [step.active[position] for position in bad_positions(step.grad_norms)]:
            is_new = not self._reporter.is_fallout(step.params)
            self._report(self._in_gradient(step, bad[0]) if is_new else None, step, "gradient", bad)
        elif self._reporter.ongoing or step.microbatches > 1:
            # A bad loss may give finite gradients. If it gave bad ones, the script has mended them.
            used = step.inputs.used if step.inputs else ()
            if any(not (math.isfinite(b.loss or 0.0) or b.is_spoilt) for b in used):
                step.track.state(_Latest).bad = step
                self._reporter.send(REPEAT, step.step, max(step.microbatches - 1, 0), "loss", [])

    def is_sound(self, step: StepFacts) -> bool:
        """Its totals show that `measured` would find nothing."""
        reporter = self._reporter
        if not step.track_step or reporter.ongoing or reporter.tainted or self._may_skip is step:
            return False
        moved = (step.weight_norm or 0.0) + (step.delta_norm or 0.0)
        return (step.grad_norm or 0.0) < SAFE_GRADIENT_NORM and math.isfinite(moved)

    def measured(self, step: StepFacts) -> None:
        reporter, bad = self._reporter, self._bad_weights(step)
        if self._may_skip is step and (any(step.delta_norms) or not step.delta_norms):
            self._judge_given(step)
        if bad_positions(step.grad_norms) or reporter.is_fallout(step.params):
            if bad:
                self._report(None, step, "weight", bad)
        elif cause := self._cause(step, bad):
            self._report(cause, step, cause.reached, bad)
        if bad or reporter.tainted:
            reporter.tainted.difference_update(step.params[i].id for i in step.active)
            reporter.tainted.update(step.params[i].id for i in bad)

    def _report(
        self, cause: NonFinite | None, step: StepFacts, reached: str, bad: list[int]
    ) -> None:
        microbatch = max(step.microbatches - 1, 0)
        params = [step.params[index].id for index in bad]
        step.track.state(_Latest).bad = step
        self._reporter.report(cause, step.step, microbatch, reached, params)

    def _now(self, step: StepFacts) -> _Stepped | None:
        """None if the optimizer has been deleted since."""
        optimizer, loop = step.optimizer(), self._reporter.loop
        tensors = tensors_of(getattr(optimizer, "param_groups", ()))
        if len(tensors) < len(step.params):
            return None
        is_current = (loop.step, loop.microbatch) == (step.step, step.microbatches)
        return _Stepped(optimizer, step.params, tensors, step.place, is_current)

    def _in_gradient(self, step: StepFacts, index: int) -> NonFinite:
        """No backward pass has been blamed for it."""
        now = self._now(step)
        gradient: Any = now.tensors[index].grad if now and now.has_its_gradients else None
        gradient = gradient if level(gradient) else None
        cause = NonFinite(
            phase="optimizer",
            certainty="unknown",
            culprit="update",
            place=step.place,
            output=summarize(gradient, "gradient"),
        )
        if not self._reporter.loop.backward_calls:  # they come from `autograd.grad`, unwatched
            cause = replace(cause, phase="backward", culprit="op")
        if self._reporter.overflowed:
            unskipped = replace(cause, phase="backward", certainty="inferred", culprit="scale")
            return self._reporter.overflow_cause or unskipped
        traced = self._reporter.start_search().traced(gradient, cause)
        if traced is None or traced.certainty != "exact":
            edits = suspects_after(self._reporter.backward_place, step.place)
            return single_line(edits, replace(cause, culprit="op")) or cause
        return replace(traced, phase="optimizer") if traced.phase == "forward" else traced

    def _note_start(self, step: LiveStep) -> None:
        """Before a track's first step: what is bad already is not the optimizer's doing."""
        facts = step.facts
        before = _Stepped(step.optimizer, facts.params, step.tensors, facts.place, True)
        held = [(i, "", floating(step.tensors[i])) for i in facts.active]
        held += [(i, name, value) for i in facts.active for name, value in _state(before, i)]
        norms: Norms = []
        self._reporter.context.read_norms([tensor for _, _, tensor in held], norms.extend)
        self._reporter.context.wait()  # the step will overwrite the evidence
        for index, name, tensor in (held[position] for position in bad_positions(norms)):
            param = facts.params[index]
            if name:
                cause = replace(_in_state(before, index, name, tensor), phase="input")
            elif looks_like_mask(tensor):
                self._masks.add(param.id)
                continue
            else:
                cause = replace(initial_weight(param, step.tensors[index]), reached="weight")
            first = facts.track.state(_FirstStep)
            first.cause = first.cause or cause

    def _bad_weights(self, step: StepFacts) -> list[int]:
        """Indices into `step.params`."""
        positions = bad_positions(step.weight_norms)
        if not positions and math.isnan(sum(step.delta_norms)):  # a sparse table's norm is sampled
            positions = [at for at, norm in enumerate(step.delta_norms) if math.isnan(norm)]
        bad = (step.active[position] for position in positions)
        return [index for index in bad if not self._is_mask(step.params[index])]

    def _is_mask(self, param: Param) -> bool:
        weight = param.tensor() if param.id in self._masks else None
        return param.id in self._masks and (weight is None or looks_like_mask(weight))

    def _cause(self, step: StepFacts, bad_weights: list[int]) -> NonFinite | None:
        """For a step that was given finite gradients."""
        if step.track_step == 0 and (cause := step.track.state(_FirstStep).cause):
            return cause
        if not bad_weights and max(filter(None, step.grad_norms), default=0) < SAFE_GRADIENT_NORM:
            return None
        stepped = self._now(step)
        if stepped is None:
            gone = NonFinite(reached="weight", phase="optimizer", certainty="unknown")
            return replace(gone, culprit="weight", place=step.place) if bad_weights else None
        if bad_weights:
            cause = _in_weight(stepped, bad_weights[0])
            traced = self._reporter.start_search().traced(stepped.tensors[bad_weights[0]], cause)
            if traced is None or traced.certainty != "exact" or traced.op is None:
                return cause
            return replace(
                cause, op=f"{traced.op} in {cause.op}", place=traced.place or cause.place
            )
        for index, norm in zip(step.active, step.grad_norms, strict=True):
            for name, tensor in _state(stepped, index):
                could_overflow = (norm or 0.0) >= math.sqrt(torch.finfo(tensor.dtype).max)
                if could_overflow and level(tensor):
                    return _in_state(stepped, index, name, tensor)
        return None


def _by_step(step: _Stepped, index: int) -> NonFinite:
    gradient = summarize(step.tensors[index].grad, "gradient") if step.has_its_gradients else None
    return NonFinite(
        reached="weight",
        phase="optimizer",
        certainty="exact",
        culprit="update",
        weight=step.params[index].id,
        op=f"{type(step.optimizer).__name__}.step",
        place=step.place,
        inputs=[gradient] if gradient else [],
    )


def _in_weight(step: _Stepped, index: int) -> NonFinite:
    cause, weight = _by_step(step, index), step.tensors[index]
    state = [s for name, value in _state(step, index) if (s := summarize(value, name))]
    groups = (g for g in step.optimizer.param_groups if any(p is weight for p in g["params"]))
    settings: Any = next(groups, {}).items()
    numbers = ", ".join(
        f"{k}={v:g}" for k, v in settings if type(v) is float or k == "lr" and type(v) is int
    )
    return replace(
        cause,
        output=summarize(weight, "weight"),
        inputs=[*cause.inputs, *state],
        notes=[f"settings: {numbers}"] if numbers else [],
    )


def _in_state(step: _Stepped, index: int, name: str, tensor: Tensor | None) -> NonFinite:
    cause = _by_step(step, index)
    return replace(
        cause, reached="optimizer state", culprit="state", output=summarize(tensor, name)
    )
