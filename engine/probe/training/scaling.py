"""Reads each backward's loss free of its scale, and sees the steps that are skipped for it.

A scaler that we know marks the losses that it scales. Any other scale is found in the graph, and
`own_scale.py` judges it.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...bounded import BoundedDict
from ...records.base import Place, Record
from ...records.loop import Backward
from ..compat.nodes import Node
from ..graph.factors import last_factors, result_of, uses_float16
from ..tensors.norms import Norms, total
from ..tensors.readable import scalar
from ..tensors.readback import Readback
from .events import BackwardFacts, StepFacts
from .own_scale import OwnScale
from .parameters import Track

NODES_NEAR_ROOT = 16  # a scaled loss may still be divided, or added to another
MAX_CALLS = 256  # places in the script that call `backward`, for each optimizer
MAX_HELD = 64  # records that wait for a first step
ORDINARY_LOSS = 1e6  # an Inf is the product's own overflow if so small a loss could cause it
_FLOAT16_MAX = torch.finfo(torch.float16).max
_KEY = "torch_tui_scale"


class _Mark(NamedTuple):
    scale: Tensor
    plain: Tensor | None  # the loss before, unless that is more than one number
    by_grad_scaler: bool


@dataclass(slots=True, eq=False)
class _Reading:
    """One backward's loss and gradients, with the scale still on them."""

    facts: BackwardFacts
    own: OwnScale | None  # None for a marked loss
    largest: float  # that the scaled loss could be
    plain_is_loss: bool  # nothing was done to the product
    root: float | None = None
    plain: float | None = None
    # The first is the gradient that was passed to `backward`, and so no factor of the root.
    factors: list[float] = field(default_factory=list)
    norms: Norms = field(default_factory=list)
    overflowed: bool = False
    was_given: bool = False  # to an optimizer, although it overflowed

    @property
    def at(self) -> int:
        return min(self.own.at or 0, len(self.factors) - 1) if self.own else 1

    def unscale(self, gives_benefit: bool = True) -> None:
        """Before a first step, an overflow in float16 is a scale's unless the optimizer gets it."""
        own, facts, loss = self.own, self.facts, self.root
        is_scale = own is None or own.is_scale
        if own and own.at is not None and not (own.is_settled or own.steps) and gives_benefit:
            is_scale |= self.overflowed and own.uses_float16
        scale = facts.scale = (
            self.factors[self.at] * (own.times if own else 1) if is_scale else None
        )
        if scale and self.at and loss is not None:
            size = ORDINARY_LOSS if self.plain is None else abs(self.plain)
            if math.isinf(loss) and self.largest < size * scale and math.isfinite(size):
                loss = self.plain if self.plain_is_loss else None  # only the product overflowed
            else:
                loss /= scale
        facts.loss = facts.pending.loss = loss
        facts.grad_norms[:] = [n and n / scale for n in self.norms] if scale else self.norms


class Scaling:
    def __init__(self, readback: Readback, emit: Callable[[Record], None]) -> None:
        self.may_hold = True  # nobody is waiting to see each record as it is made
        self.scale: float | None = None  # of the latest backward
        self.unscaled: set[Track] = set()  # by GradScaler, since a backward last reached them
        self.on_skip: Callable[[Track, int, Place | None], None] = lambda *_: None
        self._readback, self._emit = readback, emit
        self._has_marks = False
        self._own: BoundedDict[Hashable, OwnScale] = BoundedDict(MAX_CALLS)
        self._running: BoundedDict[BackwardFacts, _Reading] = BoundedDict(MAX_CALLS)
        # The latest of each call, until a step uses it or is skipped.
        self._unused: BoundedDict[OwnScale, _Reading] = BoundedDict(MAX_CALLS)
        self._held: list[tuple[_Reading | None, Backward]] = []

    def mark(self, loss: Tensor, scaled: Tensor, scale: Tensor, by_grad_scaler: bool) -> None:
        node: Node = scaled.grad_fn
        if node is not None:
            self._has_marks = True
            node.metadata[_KEY] = _Mark(scale, scalar(loss.detach()), by_grad_scaler)

    def scale_of(self, track: Track) -> float | None:
        """Each of two models may have a scaler of its own."""
        return track.loss_scale if track.reached else self.scale

    def _note_scale(self, backward: BackwardFacts) -> None:
        self.scale = backward.scale
        for track in backward.tracks:
            track.loss_scale = backward.scale

    def backward_ended(self, tracks: list[Track]) -> None:
        if self.unscaled:
            self.unscaled = {t for t in self.unscaled.difference(tracks) if t.optimizer()}

    def read_loss(
        self,
        facts: BackwardFacts,
        roots: Sequence[Any],
        seeds: Sequence[Any],
        graph: Sequence[Node],
    ) -> None:
        """Fills in the loss and the scale. `seeds` are the gradients that the roots are given."""
        losses: list[Any] = list(map(scalar, roots))
        facts.has_loss = type(None) not in map(type, losses)
        losses = losses if facts.has_loss else []
        near = graph[:NODES_NEAR_ROOT] if self._has_marks else ()
        reading, plain = None, None
        factors: list[Tensor | None] = []
        if near and (marked := next((node for node in near if _KEY in node.metadata), None)):
            scale, plain, facts.by_grad_scaler = marked.metadata[_KEY]
            largest = torch.finfo(losses[0].dtype).max if losses else math.inf
            reading = _Reading(facts, None, largest, marked is graph[0] and len(roots) == 1)
            factors = [None, scale]
        elif losses and graph and (own := self._own_scale(facts, graph)):
            found = last_factors(graph[0])
            reading = _Reading(facts, own, found.largest, len(roots) == 1)
            factors = [scalar(seeds[0]) if seeds and not own.at else None, *found.values]
            if found.plain and found.largest <= _FLOAT16_MAX:
                plain = result_of(found.plain)
        present, wanted = [], []
        if reading:
            present = [tensor is not None for tensor in (plain, *factors)]
            wanted = [tensor for tensor in (plain, *factors) if tensor is not None]
        arrived = functools.partial(self._loss_arrived, facts, reading, len(losses), present)
        self._readback.numbers(losses + wanted, arrived)

    def _own_scale(self, facts: BackwardFacts, graph: Sequence[Node]) -> OwnScale | None:
        """None once this call is known to have none."""
        call = (facts.place, type(graph[0]).__name__, facts.tracks[0].id if facts.tracks else None)
        own = self._own.get(call)
        if own is None:
            own = self._own[call] = OwnScale(uses_float16(graph))
        return own if own.is_scale or not own.is_settled else None

    def _loss_arrived(
        self,
        facts: BackwardFacts,
        reading: _Reading | None,
        roots: int,
        present: list[bool],
        numbers: list[float],
    ) -> None:
        facts.loss = facts.pending.loss = sum(numbers[:roots]) if roots else None
        if reading:
            rest = iter(numbers[roots:])
            reading.root = facts.loss
            reading.plain, *factors = (next(rest) if is_there else None for is_there in present)
            reading.factors = [1.0 if factor is None else factor for factor in factors]
            if reading.own:
                self._follow(reading.own, reading)
            reading.unscale()
            self._running[facts] = reading
        self._note_scale(facts)

    def _follow(self, own: OwnScale, reading: _Reading) -> None:
        """Sees whether the script has skipped a step since the same call's last backward."""
        if own.at is None:
            own.presume(reading.factors)
            if own.at is None:
                return
        if math.isinf(reading.root or 0.0) and reading.plain is not None:
            reading.overflowed = math.isfinite(reading.plain)
        last = self._unused.get(own)
        self._unused[own] = reading
        if last is None:
            return
        tracks, held = last.facts.tracks, total(reading.facts.held_norms or ()) or 0.0
        before, now = last.factors[last.at], reading.factors[reading.at]
        peers = [other for other in self._unused.values() if other.facts.tracks == tracks]
        overflowed = any(each.overflowed for each in (last, *peers) if each is not reading)
        if overflowed and now < before:
            own.settle(True)
        elif held and not overflowed and now != before and tracks:
            own.settle(False)  # the microbatches of one step share their scale
        # A scale also falls for an overflow that only another rank has seen.
        has_fallen = now < before
        was_skipped = has_fallen or math.isfinite(held) if overflowed else has_fallen and not held
        if was_skipped and last.facts.scale and not last.was_given:
            self._note_scale(last.facts)
            for track in tracks:
                self.on_skip(track, last.facts.step, last.facts.place)
            self._unused[own] = reading

    def unscaled_norms(self, facts: BackwardFacts, norms: Norms) -> Norms:
        """Fills in the gradient norms, and returns them."""
        reading = self._running.get(facts) if self._running else None
        if reading is None:
            facts.grad_norms.extend(norms)
            return norms
        reading.norms = norms
        reading.overflowed |= not math.isfinite(total(norms) or 0.0)
        reading.unscale()
        self._note_scale(facts)
        return [*facts.grad_norms]

    def send(self, facts: BackwardFacts, record: Backward) -> None:
        """A factor in doubt keeps its first records back for the step that tells what it is."""
        reading = self._running.pop(facts, None) if self._running else None
        own = reading and reading.own
        in_doubt = own and own.wants_evidence and not own.steps and facts.tracks and self.may_hold
        if not (in_doubt or self._held):
            self._emit(record)
            return
        self._held.append((reading, record))
        is_bad = not math.isfinite((facts.loss or 0.0) + (record.grad_norm or 0.0))
        if is_bad or len(self._held) >= MAX_HELD:
            self.may_hold &= is_bad
            self.release()

    def release(self) -> None:
        held, self._held = self._held, []
        for reading, record in held:
            if reading:
                reading.unscale()
                facts, norms = reading.facts, [*reading.facts.grad_norms]
                record = replace(record, loss=facts.loss, loss_scale=facts.scale)
                record = replace(record, grad_norms=norms, grad_norm=total(norms))
            self._emit(record)

    def step_given(self, step: StepFacts) -> None:
        """Call it before the step's loss is summed."""
        if not self._unused:
            return
        readings = self._take(step.track)
        if readings and (own := (last := readings[-1]).own):
            left = dict(zip(last.facts.params, last.norms, strict=False))
            given = dict(zip(step.active_params, step.grad_norms, strict=True))
            if shared := left.keys() & given.keys():  # there are none with flat master weights
                left, given = ({p: norms[p] for p in shared} for norms in (left, given))
            before, after = total(left.values()) or 0.0, total(given.values()) or 0.0
            for each in readings:
                if each.own and each.own.wants_evidence:
                    if 0 < before * after < math.inf:
                        limit = last.facts.pending.clip_limit
                        each.own.judge(each.factors, before, after, limit, step.microbatches)
                    each.unscale(gives_benefit=False)
            self._note_scale(last.facts)
            scale = last.facts.scale
            if not math.isfinite(after):  # the optimizer may skip it, and lower the scale
                last.was_given, self._unused[own] = True, last
            elif scale and own.is_settled and before == after:  # the optimizer unscales them itself
                step.grad_norms = [norm and norm / scale for norm in step.grad_norms]
        self.release()

    def step_skipped(self, track: Track) -> None:
        self._take(track)
        self.release()

    def _take(self, track: Track) -> list[_Reading]:
        unused = self._unused.items()
        taken = [own for own, each in unused if track in (each.facts.tracks or [track])]
        return [self._unused.pop(own) for own in taken]
