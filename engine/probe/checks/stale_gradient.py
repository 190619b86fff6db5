"""Finds gradients that reach a second optimizer step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from ...records.base import Place
from ...records.evidence import ReusedGradient
from ..compat.features import Feature
from ..compat.tensors import version
from ..training.accumulation import PendingBackward
from ..training.check import Check
from ..training.events import BackwardFacts, LiveBackward, LiveStep, StepFacts
from ..training.parameters import Param, Track, gradients_of

Mark = tuple[int, int]  # a gradient's id and version


@dataclass(slots=True)
class _LastStep:
    """What a track's last step left behind."""

    marks: tuple[Sequence[Param], list[int], list[int]] = ((), [], [])  # with ids and versions
    unreached: set[Param] = field(default_factory=set)  # of those, by any backward since
    # These three lag, as the facts do.
    facts: StepFacts | None = None
    carried: set[Param] = field(default_factory=set)  # a backward has since added to these
    carried_at: Place | None = None

    def untouched(self, tensors: dict[Param, Tensor]) -> dict[Param, bool]:
        """For those that no backward has reached: whether the gradient is as the step left it."""
        return {
            param: (grad_id, writes) == _mark(tensors[param].grad)
            for param, grad_id, writes in zip(*self.marks, strict=True)
            if param in self.unreached and param in tensors
        }

    def norms(self) -> dict[Param, float | None]:
        facts = self.facts
        return dict(zip(facts.active_params, facts.grad_norms, strict=True)) if facts else {}


class StaleGradientCheck(Check):
    name = "stale-gradient"
    needs = (Feature.VERSIONS,)

    def backward_began(self, backward: LiveBackward) -> None:
        facts, adds = backward.facts, backward.adds_to_gradients
        reached, found = set(facts.params), []
        held = dict(zip(facts.params, backward.tensors, strict=True)) if adds else {}
        for track in facts.tracks:
            last = track.state(_LastStep)
            found.append((last, last.untouched(held) if adds and last.unreached else {}))
            last.unreached = last.unreached - reached
        self.context.later(self._note_all, facts, found)

    def _note_all(
        self, backward: BackwardFacts, found: list[tuple[_LastStep, dict[Param, bool]]]
    ) -> None:
        for last, untouched in found:
            if last.carried or (untouched and backward.held_norms):
                self._note_held(last, backward, untouched)

    def _note_held(
        self, last: _LastStep, backward: BackwardFacts, untouched: dict[Param, bool]
    ) -> None:
        applied = last.norms()
        held = backward.held_norms or [None] * len(backward.params)
        for param, norm in zip(backward.params, held, strict=False):
            if not norm:
                last.carried.discard(param)
            elif untouched.get(param) or (param in untouched and _kept(param, norm, applied)):
                last.carried.add(param)
                last.carried_at = last.carried_at or backward.place

    def step_began(self, step: LiveStep) -> None:
        facts = step.facts
        if facts.is_main:
            last = facts.track.state(_LastStep)
            untouched = set()
            if last.unreached and not last.unreached.isdisjoint(facts.active_params):
                found = last.untouched(dict(zip(facts.params, step.tensors, strict=True)))
                untouched = {param for param, is_untouched in found.items() if is_untouched}
            self.context.later(self._judge, last, facts, untouched)

    def _judge(self, last: _LastStep, step: StepFacts, untouched: set[Param]) -> None:
        if step.inputs and not step.inputs.replaced:
            if last.facts and (last.carried or untouched):
                self._report_reuse(step, last, untouched)
            if len(step.inputs.used) > 1:
                self._report_foreign(step, step.inputs.used)
        last.facts, last.carried_at = step if step.inputs else None, None
        last.carried.clear()

    def _report_reuse(self, step: StepFacts, last: _LastStep, untouched: set[Param]) -> None:
        carried, repeated, applied = [], [], last.norms()
        for param, norm in zip(step.active_params, step.grad_norms, strict=True):
            if norm and param in last.carried:
                carried.append(param.id)
            elif norm and param in untouched and norm == applied.get(param) and step.track.reached:
                repeated.append(param.id)
        if carried:
            self._emit(step, carried, "not cleared", last.carried_at)
        elif repeated and not any(p.master_of or p.is_flat for p in step.active_params):
            self._emit(step, repeated, "no backward", step.place)

    def _report_foreign(self, step: StepFacts, used: list[PendingBackward]) -> None:
        """As when a generator's backward is left in the discriminator's gradients. A track whose
        every backward is shared, such as a common encoder's, is meant to sum them."""
        track = step.track
        if used[-1].tracks != [track]:
            return
        for backward in used[:-1]:
            if backward.fed[0] is not track and backward.params:
                params = [param.id for param in step.params if param.id in backward.params]
                self._emit(step, params, "another track", backward.place, backward.fed[0])
                return

    def _emit(
        self,
        step: StepFacts,
        params: list[int],
        cause: Literal["not cleared", "no backward", "another track"],
        place: Place | None,
        other: Track | None = None,
    ) -> None:
        self.context.emit(
            ReusedGradient(
                step=step.step,
                track=step.track.id,
                params=params,
                cause=cause,
                other_track=other.id if other else None,
                place=place,
            )
        )

    def step_ended(self, step: LiveStep) -> None:
        facts = step.facts
        if facts.is_main:
            grads = gradients_of(map(step.tensors.__getitem__, facts.active))
            try:
                versions = list(map(version, grads))
            except AttributeError:  # the step has set some to None
                versions = [_mark(grad)[1] for grad in grads]
            last = facts.track.state(_LastStep)
            last.marks = facts.active_params, list(map(id, grads)), versions
            last.unreached = set(facts.active_params)


def _mark(grad: Any) -> Mark:
    return id(grad), -1 if grad is None else version(grad)


def _kept(param: Param, norm: float, applied: dict[Param, float | None]) -> bool:
    """A model's own gradient is not the one that its master weight was given, and FSDP1 makes new
    views of the same gradient."""
    before = applied.get(param)
    if param.is_swapped:
        return norm == before
    return bool(param.master_of and before and abs(norm - before) <= 1e-2 * before)
