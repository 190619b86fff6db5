"""Follows how far the updates have grown each weight matrix, which may be why a value overflows."""

import math

from ..bounded import BoundedDict
from ..records.loop import ManualUpdate, Step
from ..records.names import IDLE_TRACKS, MAX_PARAMS, Names

# Long healthy runs grow a matrix a few times over. Two layers of this much give values a hundred
# times as large.
BLOWN_UP_FACTOR = 10
# PyTorch's own initialisation gives a row about this norm. A matrix that starts below it, as a
# zeroed one does, has not blown up by growing to an ordinary size.
USUAL_ROW_NORM = 0.6
RECENT_STEPS = 8  # an optimizer that has rested for longer may belong to an earlier model


def usual_norm(shape: list[int]) -> float:
    return USUAL_ROW_NORM * math.sqrt(shape[0] if shape else 1)


class WeightGrowth:
    def __init__(self, names: Names) -> None:
        self._names = names
        # For each parameter, a lower bound on its norm before any update.
        self._start: BoundedDict[int, float] = BoundedDict(MAX_PARAMS)
        # For each track, the last update that left it finite.
        self._latest: BoundedDict[int | None, Step | ManualUpdate] = BoundedDict(IDLE_TRACKS)

    def observe(self, update: Step | ManualUpdate) -> None:
        if not math.isfinite(sum(update.weight_norms)):
            return
        track = update.track if isinstance(update, Step) else None
        last, self._latest[track] = self._latest.get(track), update
        if last is None or last.params != update.params:
            columns = zip(update.params, update.weight_norms, update.delta_norms, strict=False)
            for param, norm, delta in columns:
                self._start.setdefault(param, norm - delta)

    def blown_up(self, now: int) -> list[str]:
        """A line of evidence about the matrix that has grown most, if any has grown that far."""
        grown = [
            (self._factor(param, norm), param, norm, update.step)
            for update in self._latest.values()
            if now - update.step <= RECENT_STEPS
            for param, norm in zip(update.params, update.weight_norms, strict=False)
        ]
        factor, param, norm, step = max(grown, default=(0.0, 0, 0.0, 0))
        if factor < BLOWN_UP_FACTOR:
            return []
        name = self._names.param(param)
        return [f"by step {step} the norm of {name} had grown {factor:.3g}-fold, to {norm:.3g}"]

    def _factor(self, param: int, norm: float) -> float:
        info = self._names.params.get(param)
        if info is None or len(info.shape) < 2 or not info.shape[0]:
            return 0.0
        return norm / max(self._start.get(param, norm), usual_norm(info.shape))
