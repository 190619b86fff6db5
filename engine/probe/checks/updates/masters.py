"""Sees whether a model keeps following the master weights that are optimized in its place."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ....oracles.matching import Unmatched
from ....oracles.rounding import Precision
from ....records.base import Place
from ....records.updates import StaleModel
from ...tensors.readback import Values
from ...tensors.sampling import Gather, Stride, Ticket, local_real, precision_of
from ...training.check import Check, Update

if TYPE_CHECKING:
    pass

EVERY_STEP_UNTIL = 50  # of a track's steps; after that, every `LATER_INTERVAL`-th
LATER_INTERVAL = 4
TENSORS_A_LOOK = 32
PATIENCE_STEPS = 8  # a script may copy back only every few steps


@dataclass
class _Seen:
    """A model tensor's sample, and the step since which it has been left behind."""

    values: Values
    behind_since: tuple[int, int] | None = None  # step and track_step


@dataclass(frozen=True)
class _Link:
    param: int
    master: Ticket
    model: Ticket
    precision: Precision


class MasterCheck(Check):
    name = "master weights"

    def before_update(self, update: Update) -> None:
        """By now the model has had its chance to take over the last step."""
        track_step = update.track_step
        if not update.outermost or (track_step > EVERY_STEP_UNTIL and track_step % LATER_INTERVAL):
            return
        linked = [index for index, param in enumerate(update.params) if param.master_of]
        if not linked:
            return
        # Stay with one batch of tensors for long enough to see them stand still.
        turn = track_step // (2 * PATIENCE_STEPS) % -(-len(linked) // TENSORS_A_LOOK)
        gather, links = Gather(), []
        for index in linked[turn * TENSORS_A_LOOK :][:TENSORS_A_LOOK]:
            if link := _link(update, index, gather):
                links.append(link)
        seen = update.track.notes.setdefault(self, {})
        now = (update.step, track_step)
        arrived = functools.partial(self._judge, seen, links, update.track.id, now, update.place)
        self.probe.readback.later(gather.tensors(), arrived)

    def _judge(
        self,
        seen: dict[int, _Seen],
        links: list[_Link],
        track: int,
        now: tuple[int, int],
        place: Place | None,
        arrays: list[Values],
    ) -> None:
        stale = []
        for link in links:
            model = link.model.read(arrays)
            gap = _gap(link.master.read(arrays), model, link.precision)
            last = seen.get(link.param)
            if last is None or not gap or not np.array_equal(last.values, model):
                seen[link.param] = _Seen(model.copy(), now if gap else None)
                continue
            last.behind_since = last.behind_since or now
            if now[1] - last.behind_since[1] >= PATIENCE_STEPS:
                stale.append((last.behind_since, link.param, gap))
        if stale:
            step, track_step = min(since for since, _, _ in stale)
            self.probe.emit(
                StaleModel(
                    step=step,
                    track=track,
                    params=[param for _, param, _ in stale],
                    steps=now[1] - track_step,
                    max_abs_diff=max(gap for _, _, gap in stale),
                    place=place,
                )
            )


def _link(update: Update, index: int, gather: Gather) -> _Link | None:
    param = update.params[index]
    tensor = param.master_of.module_tensor() if param.master_of else None
    if tensor is None:
        return None
    try:
        master, model = local_real(update.tensors[index]), local_real(tensor)
        precision = precision_of(model)
    except Unmatched:
        return None
    if master.shape != model.shape or master.is_sparse or not master.numel():
        return None
    stride = Stride.over(master.shape, None)
    return _Link(
        param.id, gather.add(stride.view(master)), gather.add(stride.view(model)), precision
    )


def _gap(master: Values, model: Values, precision: Precision) -> float:
    """The largest difference that casting cannot explain, or 0."""
    with np.errstate(invalid="ignore"):
        gap = abs(master - model)
        behind = np.isfinite(gap) & (gap > precision.eps * abs(master) + precision.smallest)
    if model.any():
        behind &= model != 0  # pruned in the model alone
    return float(gap[behind].max(initial=0.0))
