"""Measures how far parameters move that get gradients, but that no optimizer steps."""

import operator
from typing import NamedTuple

from torch import Tensor

from ...bounded import BoundedDict
from ...records.base import Place
from ...records.loop import ManualUpdate
from ..tensors.norms import total
from ..tensors.readable import readable
from ..tensors.snapshot import Snapshot
from .events import LiveBackward
from .parameters import Param
from .state import LoopState

MAX_SETS = 8  # different sets of parameters followed at once
_tracks, _bypassed = operator.attrgetter("tracks"), operator.attrgetter("bypassed")


class _Before(NamedTuple):
    step: int
    place: Place | None
    snapshot: Snapshot


class ManualUpdates:
    def __init__(self, state: LoopState) -> None:
        self._state = state
        self._before: BoundedDict[tuple[Param, ...], _Before] = BoundedDict(MAX_SETS)

    def backward_ended(self, backward: LiveBackward) -> None:
        facts = backward.facts
        if self._before:
            for known in [known for known in self._before if _is_deleted(known[0])]:
                del self._before[known]
        if all(map(_tracks, facts.params)) and not any(map(_bypassed, self._state.tracks)):
            return
        loose = {
            param: weight
            for param, tensor in zip(facts.params, backward.tensors, strict=True)
            if not param.tracks or (param.tracks[0].bypassed and _all_bypassed(param))
            if (weight := readable(tensor)) is not None
        }
        if not loose:
            return
        params, weights = tuple(loose), list(loose.values())
        before = self._before.get(params)
        if before and before.step == facts.step:
            return
        snapshot = Snapshot(weights)
        self._before[params] = _Before(facts.step, facts.place, snapshot)
        if before:
            self._measure(before, params, weights)

    def _measure(self, before: _Before, params: tuple[Param, ...], weights: list[Tensor]) -> None:
        owners = ((param, param.module()) for param in params)
        evaluating = [p.id for p, owner in owners if owner is not None and not owner.training]
        step, place, sampled = before.step, before.place, before.snapshot.sampled

        def arrived(deltas: list[float], norms: list[float]) -> None:
            if not deltas:
                return
            self._state.outbox.emit(
                ManualUpdate(
                    step=step,
                    delta_norm=total(deltas) or 0.0,
                    delta_estimated=bool(sampled),
                    params=[param.id for param in params],
                    delta_norms=deltas,
                    weight_norms=norms,
                    estimated=[params[index].id for index in sampled],
                    evaluating=evaluating,
                    place=place,
                )
            )

        before.snapshot.measure(self._state.readback, weights, arrived)


def _all_bypassed(param: Param) -> bool:
    return all(track.bypassed for track in param.tracks)


def _is_deleted(param: Param) -> bool:
    return param.owner is not None and param.module() is None
