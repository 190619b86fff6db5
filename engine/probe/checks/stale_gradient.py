"""Finds gradients that reach a second optimizer step."""

import functools
from dataclasses import dataclass, field
from typing import Any, Literal

from ...records.base import Place
from ...records.evidence import ReusedGradient
from ..compat.features import Feature
from ..compat.tensors import version
from ..tensors.norms import Norms
from ..training.accumulation import PendingBackward
from ..training.check import Check
from ..training.events import LiveBackward, LiveStep
from ..training.parameters import Param, Track


@dataclass
class _Applied:
    """What a track's last step left behind, by parameter id."""

    params: list[Param]
    grad_ids: list[int]
    versions: list[int]
    grad_norms: Norms
    carried: set[int] = field(default_factory=set)  # a backward has since added to these
    carried_at: Place | None = None

    @functools.cached_property
    def marks(self) -> dict[int, tuple[int, int]]:
        """Each gradient's id and version, until a backward reaches it."""
        marks = zip(self.params, self.grad_ids, self.versions, strict=True)
        return {param.id: (grad_id, version) for param, grad_id, version in marks}

    @functools.cached_property
    def norms(self) -> dict[int, float | None]:
        return {param.id: norm for param, norm in zip(self.params, self.grad_norms, strict=True)}


class _LastStep:
    applied: _Applied | None = None


class StaleGradientCheck(Check):
    name = "stale-gradient"
    needs = (Feature.VERSIONS,)

    def backward_began(self, backward: LiveBackward) -> None:
        for track in backward.tracks:
            applied = track.state(_LastStep).applied
            if applied is None:
                continue
            if backward.held_norms is None and not applied.carried:
                if len(backward.params) == len(applied.params) and len(backward.tracks) == 1:
                    track.state(
                        _LastStep
                    ).applied = None  # the usual case: all of them were cleared
                    continue
            held = backward.held_norms or [None] * len(backward.params)
            for param, tensor, norm in zip(backward.params, backward.tensors, held, strict=True):
                mark = applied.marks.pop(param.id, None)
                if not norm:
                    applied.carried.discard(param.id)
                elif mark and (mark == _mark(tensor.grad) or self._kept(applied, param, norm)):
                    applied.carried.add(param.id)
                    applied.carried_at = applied.carried_at or backward.place

    @staticmethod
    def _kept(applied: _Applied, param: Param, norm: float) -> bool:
        """A model's own gradient is not the one that its master weight was given."""
        before = applied.norms.get(param.id)
        return bool(param.master_of and before and abs(norm - before) <= 1e-2 * before)

    def step_began(self, step: LiveStep) -> None:
        if not step.inputs or step.inputs.replaced:
            return
        applied = step.track.state(_LastStep).applied
        if applied and (applied.carried or applied.marks):
            self._report_reuse(step, applied)
        if len(step.inputs.used) > 1:
            self._report_foreign(step, step.inputs.used)

    def _report_reuse(self, step: LiveStep, applied: _Applied) -> None:
        carried, repeated = [], []
        for index, norm in zip(step.active, step.grad_norms, strict=True):
            param = step.params[index].id
            if norm and param in applied.carried:
                carried.append(param)
            elif norm and norm == applied.norms.get(param) and step.track.reached:
                if applied.marks.get(param) == _mark(step.tensors[index].grad):
                    repeated.append(param)
        if carried:
            self._emit(step, carried, "not cleared", applied.carried_at)
        elif repeated and not step.params[step.active[0]].master_of:
            self._emit(step, repeated, "no backward", step.place)

    def _report_foreign(self, step: LiveStep, used: list[PendingBackward]) -> None:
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
        step: LiveStep,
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
        if step.inputs:
            grads: list[Any] = [step.tensors[index].grad for index in step.active]
            step.track.state(_LastStep).applied = _Applied(
                step.active_params,
                list(map(id, grads)),
                [-1 if grad is None else version(grad) for grad in grads],
                step.grad_norms,
            )


def _mark(grad: Any) -> tuple[int, int]:
    return id(grad), -1 if grad is None else version(grad)
