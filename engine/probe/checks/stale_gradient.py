"""Finds gradients that reach a second optimizer step."""

import functools
from dataclasses import dataclass, field
from typing import Any, Literal

from ...records.base import Place
from ...records.evidence import ReusedGradient
from ..tensors.norms import Norms
from ..training.accumulation import Feed
from ..training.catalog import Param
from ..training.check import BackwardPass, Check, Stretch, Update
from ..training.tracks import Track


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


class GradientReuse(Check):
    name = "stale-gradient"

    def before_backward(self, backward: BackwardPass) -> None:
        for track in backward.tracks:
            applied = track.notes.get(self)
            if applied is None:
                continue
            if backward.held_norms is None and not applied.carried:
                if len(backward.params) == len(applied.params) and len(backward.tracks) == 1:
                    del track.notes[self]  # the usual case: all of them were cleared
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

    def before_update(self, update: Update) -> None:
        if not update.outermost or not update.settlement or update.settlement.replaced:
            return
        applied = update.track.notes.get(self)
        if applied and (applied.carried or applied.marks):
            self._report_reuse(update, applied)
        if len(update.settlement.used) > 1:
            self._report_foreign(update, update.settlement.used)

    def _report_reuse(self, update: Update, applied: _Applied) -> None:
        carried, repeated = [], []
        for index, norm in zip(update.active, update.grad_norms, strict=True):
            param = update.params[index].id
            if norm and param in applied.carried:
                carried.append(param)
            elif norm and norm == applied.norms.get(param) and update.track.reached:
                if applied.marks.get(param) == _mark(update.tensors[index].grad):
                    repeated.append(param)
        if carried:
            self._emit(update, carried, "not cleared", applied.carried_at)
        elif repeated and not update.params[update.active[0]].master_of:
            self._emit(update, repeated, "no backward", update.place)

    def _report_foreign(self, update: Update, used: list[Feed]) -> None:
        """As when a generator's backward is left in the discriminator's gradients. A track whose
        every backward is shared, such as a common encoder's, is meant to sum them."""
        track = update.track
        if used[-1].tracks != [track]:
            return
        for feed in used[:-1]:
            if feed.fed[0] is not track and feed.params:
                params = [param.id for param in update.params if param.id in feed.params]
                self._emit(update, params, "another track", feed.place, feed.fed[0])
                return

    def _emit(
        self,
        update: Update,
        params: list[int],
        cause: Literal["not cleared", "no backward", "another track"],
        place: Place | None,
        other: Track | None = None,
    ) -> None:
        self.probe.emit(
            ReusedGradient(
                step=update.step,
                track=update.track.id,
                params=params,
                cause=cause,
                other_track=other.id if other else None,
                place=place,
            )
        )

    def after_update(self, update: Update) -> None:
        if update.outermost:
            grads: list[Any] = [update.tensors[index].grad for index in update.active]
            update.track.notes[self] = _Applied(
                update.active_params,
                list(map(id, grads)),
                [-1 if grad is None else grad._version for grad in grads],
                update.grad_norms,
            )

    def cruised(self, stretch: Stretch) -> None:
        stretch.track.notes.pop(self, None)
        if len(stretch.grad_ids) == len(stretch.params):  # or else the step itself cleared them
            left = (stretch.grad_ids, stretch.versions, stretch.grad_norms)
            stretch.track.notes[self] = _Applied(stretch.params, *left)


def _mark(grad: Any) -> tuple[int, int]:
    return id(grad), -1 if grad is None else grad._version
