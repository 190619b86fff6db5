"""Pairs tracks that start from equal weights, and estimates how far apart they drift."""

from __future__ import annotations

import functools
import operator
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ....records.updates import TensorDistance, Twin
from ...tensors.readable import FLOATING_TYPES
from ...tensors.sampling import Stride, dense_real
from ...training.check import Check
from ...training.context import Context
from ...training.events import LiveStep, StepFacts
from .distance import nan_first

FOLLOWED_STEPS = 1000
SAMPLED_TENSORS = 8
ELEMENTS_A_TENSOR = 32  # so a track's history is at most 2 MB
MAX_FOLLOWED = 12  # tracks; the one that has waited longest for a step is dropped
MAX_PAIRS = 32  # a sweep starts all its trials the same way, and nobody reads more charts

_device_of = operator.attrgetter("device")


@dataclass(eq=False)
class _Trail:
    """The same few weights of one track, after each of its first steps."""

    name: str
    shapes: list[Any]
    picks: list[int]  # positions among the optimizer's tensors
    labels: list[str]
    model: Any  # compared by identity only
    start: list[float] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)  # of each tensor's part of a sample
    samples: Tensor | None = None  # a row a step
    steps: int = 0  # the rows that are filled
    leader: _Trail | None = None


@functools.lru_cache(maxsize=256)
def _stride_over(shape: tuple[int, ...]) -> Stride:
    return Stride.over(shape, None, ELEMENTS_A_TENSOR)


class AutomaticTwins(Check):
    name = "automatic twins"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._trails: OrderedDict[int, _Trail] = OrderedDict()
        self._pairs = 0

    def track_began(self, step: LiveStep) -> None:
        if self._pairs > MAX_PAIRS:
            return
        picks = [i for i, tensor in enumerate(step.tensors) if tensor.numel()]
        picks = [i for i in picks if step.tensors[i].requires_grad] or picks
        if len(picks) > SAMPLED_TENSORS:
            last = len(picks) - 1
            picks = [picks[n * last // (SAMPLED_TENSORS - 1)] for n in range(SAMPLED_TENSORS)]
        if not picks:
            return
        shapes = [tensor.shape for tensor in step.tensors]
        labels = [step.facts.params[index].name for index in picks]
        model = step.facts.params[picks[0]].model
        trail = _Trail(step.facts.track.name, shapes, picks, labels, model)
        self._trails[step.facts.track.id] = trail
        if len(self._trails) > MAX_FOLLOWED:
            self._drop(next(iter(self._trails)))
        self._read(step.facts.track.id, step.tensors, functools.partial(self._started, trail))

    def weights_written(self, step: LiveStep) -> None:
        track = step.facts.track.id
        if (trail := self._trails.get(track)) and trail.steps < FOLLOWED_STEPS:
            self._trails.move_to_end(track)
            self._read(track, step.tensors, functools.partial(self._stepped, trail, step.facts))

    def _read(self, track: int, tensors: list[Tensor], done: Callable[[Tensor], None]) -> None:
        trail, pieces = self._trails[track], []
        for index in trail.picks:
            is_same = index < len(tensors) and tensors[index].shape == trail.shapes[index]
            weight = dense_real(tensors[index]) if is_same else None
            if weight is None or weight.dtype not in FLOATING_TYPES:
                self._drop(track)
                return
            pieces.append(_stride_over(weight.shape).view(weight))
        trail.sizes = trail.sizes or list(map(len, pieces))
        if len(set(map(_device_of, pieces))) == 1:
            self.context.read_tensors([torch.cat(pieces)], lambda read: done(read[0]))
        else:
            copies = list(map(Tensor.clone, pieces))
            self.context.read_tensors(copies, lambda read: done(torch.cat(read)))

    def _drop(self, track: int) -> None:
        if trail := self._trails.pop(track, None):
            trail.samples, trail.steps = None, 0

    def _started(self, trail: _Trail, start: Tensor) -> None:
        trail.start = start.tolist()
        with torch.inference_mode(False):  # or it could be written to only in that mode
            trail.samples = start.new_empty(FOLLOWED_STEPS, len(start))
        featureless = len(set(trail.start)) <= 2  # such as two norm layers of one model
        for track, other in self._trails.items():
            same_start = (other.start, other.shapes) == (trail.start, trail.shapes)
            if other is trail or other.leader or not same_start or not len(start):
                continue
            if featureless and trail.model and trail.model is other.model:
                continue
            self._pairs += 1
            if self._pairs > MAX_PAIRS:
                text = f"automatic twins: only the first {MAX_PAIRS} pairs of tracks are charted"
                self.context.unchecked("automatic twins", text)
            else:
                trail.leader = other
                self._trails.move_to_end(track)
            return

    def _stepped(self, trail: _Trail, facts: StepFacts, sample: Tensor) -> None:
        step, track_step = facts.step, facts.track_step
        if (
            trail.samples is None
            or facts.is_skipped
            or not track_step == trail.steps < FOLLOWED_STEPS
        ):
            return
        trail.samples[track_step] = sample
        trail.steps += 1
        for follower in [trail] if trail.leader else self._trails.values():
            leader = follower.leader
            if leader and trail in (leader, follower):
                if track_step < min(leader.steps, follower.steps):
                    self._report(leader, follower, step, track_step)

    def _report(self, leader: _Trail, follower: _Trail, step: int, track_step: int) -> None:
        assert leader.samples is not None and follower.samples is not None
        reference = leader.samples[track_step]
        gap = (follower.samples[track_step] - reference).abs()
        both = torch.stack([gap, (gap / reference.abs()).masked_fill(gap == 0, 0.0)])
        tensors = []
        for label, part in zip(follower.labels, both.split(follower.sizes, 1), strict=True):
            if part.numel():
                absolute, relative = part.amax(1).tolist()
                tensors.append(
                    TensorDistance(name=label, max_abs_diff=absolute, max_rel_diff=relative)
                )
        self.context.emit(
            Twin(
                name=f"{follower.name} vs {leader.name}",
                step=step,
                max_abs_diff=float(gap.max()),
                max_rel_diff=float(both[1].max()),
                declared=False,
                track_step=track_step,
                worst=sorted(tensors, key=lambda t: nan_first(t.max_abs_diff), reverse=True),
                tensors=len(tensors),
            )
        )
