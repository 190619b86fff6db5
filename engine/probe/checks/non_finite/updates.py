"""Non-finite values around an optimizer step: in its gradients, its weights and its state."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from ....records.autograd import NonFinite
from ...tensors.non_finite import level, looks_like_mask, readable, summarize
from ...tensors.norms import Norms, measure_norms
from ...training.check import Update
from .reporter import Reporter
from .source.edits import suspects_after
from .source.no_graph import single_line
from .weights import initial_weight

# Below this norm a gradient's square fits every dtype, so the state cannot overflow.
SAFE_GRADIENT_NORM = 255.0


def bad_positions(norms: Sequence[float | None]) -> list[int]:
    if math.isfinite(sum(filter(None, norms))):
        return []
    return [i for i, norm in enumerate(norms) if norm is not None and not math.isfinite(norm)]


def _state(update: Update, index: int) -> Iterator[tuple[str, Tensor]]:
    """The state with a value for each element. Other entries may start at Inf on purpose."""
    weight = update.tensors[index]
    for name, value in getattr(update.optimizer, "state", {}).get(weight, {}).items():
        if isinstance(value, Tensor) and value.shape == weight.shape:
            values = readable(value)
            if values is not None:
                yield str(name), values


class UpdateWatch:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._probe = reporter, reporter.probe
        self._masks: set[int] = set()  # parameters that hold -inf by design, as a CRF's do

    def before(self, update: Update) -> None:
        bad = [update.active[position] for position in bad_positions(update.grad_norms)]
        if bad:
            is_new = not self._reporter.is_fallout(update.params)
            self._report(
                self._in_gradient(update, bad[0]) if is_new else None, update, "gradient", bad
            )
        elif update.track_step == 0:
            self._note_start(update)

    def measured(self, update: Update) -> None:
        reporter, bad = self._reporter, self._bad_weights(update)
        if bad_positions(update.grad_norms) or reporter.is_fallout(update.params):
            if bad:
                self._report(None, update, "weight", bad)
        elif cause := self._cause(update, bad):
            self._report(cause, update, cause.reached, bad)
        if bad or reporter.tainted:
            reporter.tainted.difference_update(update.params[i].id for i in update.active)
            reporter.tainted.update(update.params[i].id for i in bad)

    def _report(
        self, cause: NonFinite | None, update: Update, reached: str, bad: list[int]
    ) -> None:
        microbatch = max(self._probe.clock.microbatch - 1, 0)
        params = [update.params[index].id for index in bad]
        self._reporter.report(cause, update.step, microbatch, reached, params)

    def _in_gradient(self, update: Update, index: int) -> NonFinite:
        """No backward pass has been blamed for it."""
        gradient: Any = update.tensors[index].grad
        cause = NonFinite(
            phase="optimizer",
            certainty="unknown",
            culprit="update",
            place=update.place,
            output=summarize(gradient, "gradient"),
        )
        if self._reporter.overflowed:
            return replace(cause, phase="backward", certainty="inferred", culprit="scale")
        traced = self._reporter.inquire().traced(gradient, cause)
        if traced is None or traced.certainty != "exact":
            edits = suspects_after(self._reporter.backward_place, update.place)
            return single_line(edits, replace(cause, culprit="op")) or cause
        return replace(traced, phase="optimizer") if traced.phase == "forward" else traced

    def _note_start(self, update: Update) -> None:
        """Before a track's first step: what is bad already is not the optimizer's doing."""
        held = [(i, "", readable(update.tensors[i])) for i in update.active]
        held += [(i, name, value) for i in update.active for name, value in _state(update, i)]

        def arrived(norms: Norms) -> None:
            for index, name, tensor in (held[position] for position in bad_positions(norms)):
                param = update.params[index]
                if name:
                    cause = replace(_in_state(update, index, name, tensor), phase="input")
                elif looks_like_mask(tensor):
                    self._masks.add(param.id)
                    continue
                else:
                    cause = replace(initial_weight(param, update.tensors[index]), reached="weight")
                update.notes.setdefault(self, cause)

        measure_norms(self._probe.readback, [tensor for _, _, tensor in held], arrived)

    def _bad_weights(self, update: Update) -> list[int]:
        """Indices into `update.params`."""
        bad = (update.active[position] for position in bad_positions(update.weight_norms))
        return [
            i
            for i in bad
            if update.params[i].id not in self._masks or not looks_like_mask(update.tensors[i])
        ]

    def _cause(self, update: Update, bad_weights: list[int]) -> NonFinite | None:
        """For an update that was given finite gradients."""
        if self in update.notes:
            return update.notes[self]
        if bad_weights:
            cause = _in_weight(update, bad_weights[0])
            traced = self._reporter.inquire().traced(update.tensors[bad_weights[0]], cause)
            if traced is None or traced.certainty != "exact" or traced.op is None:
                return cause
            return replace(
                cause, op=f"{traced.op} in {cause.op}", place=traced.place or cause.place
            )
        if max(filter(None, update.grad_norms), default=0.0) < SAFE_GRADIENT_NORM:
            return None
        for index, norm in zip(update.active, update.grad_norms, strict=True):
            for name, tensor in _state(update, index):
                could_overflow = (norm or 0.0) >= math.sqrt(torch.finfo(tensor.dtype).max)
                if could_overflow and level(tensor):
                    return _in_state(update, index, name, tensor)
        return None


def _by_step(update: Update, index: int) -> NonFinite:
    gradient = summarize(update.tensors[index].grad, "gradient")
    return NonFinite(
        reached="weight",
        phase="optimizer",
        certainty="exact",
        culprit="update",
        weight=update.params[index].id,
        op=f"{type(update.optimizer).__name__}.step",
        place=update.place,
        inputs=[gradient] if gradient else [],
    )


def _in_weight(update: Update, index: int) -> NonFinite:
    cause, weight = _by_step(update, index), update.tensors[index]
    state = [s for name, value in _state(update, index) if (s := summarize(value, name))]
    groups = (g for g in update.optimizer.param_groups if any(p is weight for p in g["params"]))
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


def _in_state(update: Update, index: int, name: str, tensor: Tensor | None) -> NonFinite:
    cause = _by_step(update, index)
    return replace(
        cause, reached="optimizer state", culprit="state", output=summarize(tensor, name)
    )
