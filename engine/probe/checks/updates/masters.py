"""Sees whether a model keeps following the master weights that are optimized in its place."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ....oracles.rounding import PRECISIONS, Precision
from ....records.base import Place
from ....records.updates import StaleModel
from ...tensors.readable import dtype_name
from ...tensors.sampling import Gather, Stride, Ticket, dense_real
from ...training.check import Check
from ...training.events import LiveStep
from ...training.parameters import Param

FIRST_STEPS = 51  # of a track are all looked at; after them, every `LATER_INTERVAL`-th
LATER_INTERVAL = 4
TENSORS_A_LOOK = 32
PATIENCE_STEPS = 8  # a script may copy back only every few steps


@dataclass
class _Seen:
    """A model tensor's sample, and the step since which it has been left behind."""

    values: Tensor
    behind_since: tuple[int, int] | None = None  # step and track_step


class _Link(NamedTuple):
    master: int  # its index in the step
    model: Param
    offset: int | None  # in a flat master


@dataclass(frozen=True)
class _Pair:
    param: int
    master: Ticket
    model: Ticket
    precision: Precision


class _Followed(dict[int, _Seen]):
    """One track's, by the id of the parameter."""


class MasterWeightCheck(Check):
    name = "master weights"

    def step_began(self, step: LiveStep) -> None:
        """By now the model has had its chance to take over the last step."""
        track_step = step.calls
        if (track_step % LATER_INTERVAL and track_step >= FIRST_STEPS) or not step.facts.is_main:
            return
        linked = _linked(step)
        if not linked:
            return
        # Stay with one batch of tensors for long enough to see them stand still.
        turn = track_step // (2 * PATIENCE_STEPS) % -(-len(linked) // TENSORS_A_LOOK)
        gather, pairs = Gather(), []
        for link in linked[turn * TENSORS_A_LOOK :][:TENSORS_A_LOOK]:
            if pair := _pair(step, link, gather):
                pairs.append(pair)
        seen, now = step.facts.track.state(_Followed), (step.facts.step, track_step)
        arrived = functools.partial(
            self._judge, seen, pairs, step.facts.track.id, now, step.facts.place
        )
        self.context.read_tensors(gather.tensors(), arrived)

    def _judge(
        self,
        seen: dict[int, _Seen],
        pairs: list[_Pair],
        track: int,
        now: tuple[int, int],
        place: Place | None,
        arrays: list[Tensor],
    ) -> None:
        stale = []
        for pair in pairs:
            model = pair.model.read(arrays)
            gap = _gap(pair.master.read(arrays), model, pair.precision)
            last = seen.get(pair.param)
            if last is None or not gap or not last.values.equal(model):
                seen[pair.param] = _Seen(model.clone(), now if gap else None)
                continue
            last.behind_since = last.behind_since or now
            if now[1] - last.behind_since[1] >= PATIENCE_STEPS:
                stale.append((last.behind_since, pair.param, gap))
        if stale:
            step, track_step = min(since for since, _, _ in stale)
            self.context.emit(
                StaleModel(
                    step=step,
                    track=track,
                    params=[param for _, param, _ in stale],
                    steps=now[1] - track_step,
                    max_abs_diff=max(gap for _, _, gap in stale),
                    place=place,
                )
            )


def _linked(step: LiveStep) -> list[_Link]:
    params, covered = step.facts.params, step.facts.track.covered
    links = [
        _Link(at, param.master_of, None)
        for at, param in enumerate(params)
        if param.master_of and not param.master_of.started_alike
    ]
    for param in covered:
        if param.flat and param.flat.offset is not None and param.flat.master in params:
            links.append(_Link(params.index(param.flat.master), param, param.flat.offset))
    return links


def _pair(step: LiveStep, link: _Link, gather: Gather) -> _Pair | None:
    param, tensor = step.facts.params[link.master], link.model.module_tensor()
    master = dense_real(step.tensors[link.master])
    model = None if tensor is None else dense_real(tensor)
    if master is not None and model is not None and link.offset is not None:
        param, piece = link.model, master[link.offset : link.offset + model.numel()]
        master = piece.view(model.shape) if len(piece) == model.numel() else None
    if master is None or model is None or master.shape != model.shape or not master.numel():
        return None
    if (precision := PRECISIONS.get(dtype_name(model.dtype))) is None:
        return None
    stride = Stride.over(master.shape, None)
    return _Pair(
        param.id, gather.add(stride.view(master)), gather.add(stride.view(model)), precision
    )


def _gap(master: Tensor, model: Tensor, precision: Precision) -> float:
    """The largest difference that casting cannot explain, or 0."""
    gap = (master - model).abs()
    behind = gap > master.abs() * precision.eps + precision.smallest
    if not behind.any():
        return 0.0
    if model.any():
        behind &= model != 0  # pruned in the model alone
    return float(gap.where(behind & gap.isfinite(), 0.0).max())
