"""Measures how far parameters move that get gradients, but that no optimizer steps."""

from dataclasses import dataclass
from typing import Any

from ...records.base import Place
from ...records.loop import ManualUpdate
from ..tensors.norms import readable, total
from ..tensors.snapshot import Snapshot, take_snapshot
from .catalog import Param
from .check import BackwardPass, Check, Update

MAX_SETS = 8  # different sets of parameters followed at once
RETIRED_AFTER = 16  # steps of an optimizer that has taken over some of another's parameters


@dataclass(slots=True)
class _Before:
    step: int
    place: Place | None
    snapshot: Snapshot


class ManualUpdates(Check):
    name = "not-optimized"

    def install(self) -> None:
        self._before: dict[tuple[Param, ...], _Before] = {}

    def after_backward(self, backward: BackwardPass) -> None:
        loose = {
            param: weight
            for param, tensor in zip(backward.params, backward.tensors, strict=True)
            if not param.tracks or (param.tracks[0].bypassed and _all_bypassed(param))
            if (weight := readable(tensor)) is not None
        }
        if not loose:
            return
        params, weights = tuple(loose), list(loose.values())
        before = self._before.get(params)
        if before and before.step == backward.step:
            return
        self._before.pop(params, None)
        self._before[params] = _Before(
            backward.step, backward.place, take_snapshot(self.probe.readback, weights)
        )
        if len(self._before) > MAX_SETS:
            del self._before[next(iter(self._before))]
        if before:
            self._measure(before, params, weights)

    def _measure(self, before: _Before, params: tuple[Param, ...], weights: list[Any]) -> None:
        owners = ((param, param.module()) for param in params)
        evaluating = [p.id for p, owner in owners if owner is not None and not owner.training]

        def arrived(deltas: list[float], norms: list[float]) -> None:
            if not deltas:
                return
            self.probe.emit(
                ManualUpdate(
                    step=before.step,
                    delta_norm=total(deltas) or 0.0,
                    delta_estimated=bool(before.snapshot.sampled),
                    params=[param.id for param in params],
                    delta_norms=deltas,
                    weight_norms=norms,
                    estimated=[params[index].id for index in before.snapshot.sampled],
                    evaluating=evaluating,
                    place=before.place,
                )
            )

        before.snapshot.measure(weights, arrived)

    def after_update(self, update: Update) -> None:
        """A replaced optimizer often lives on in its scheduler, and still holds its parameters."""
        if update.outermost and update.track_step % RETIRED_AFTER == 0:
            for rival in {t for param in update.params for t in param.tracks} - {update.track}:
                if rival.steps and rival.notes.get(self) == rival.steps and update.track_step:
                    rival.bypassed = True
                    self.probe.feeds.skip(rival)
                rival.notes[self] = rival.steps


def _all_bypassed(param: Param) -> bool:
    return all(track.bypassed for track in param.tracks)
