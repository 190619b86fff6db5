"""A short path for steps that only repeat the last, in a loop so quick that Python is most of it.

It measures and records all that the full path does, and leaves the checks at rest. At the first
thing that differs, or is not finite, it brings them up to date and hands back to the full path.
"""

from __future__ import annotations

import itertools
import math
import operator
import threading
from collections.abc import Sequence
from types import NoneType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..records.loop import Backward, Step
from .graph.walk import walk
from .script.frames import user_place
from .tensors.packing import InPlace, array_norms, in_place
from .tensors.snapshot import SmallSnapshot
from .training.check import BackwardPass, Check, Stretch, Update
from .training.tracks import tensors_of

if TYPE_CHECKING:
    from .session import Probe

FIRST_STEP = 1000  # before it, twins are followed and a short script has every check on every step
ROUTINE_STEPS = 32  # in a row, before the checks may rest
MAX_STEP_S = 0.005  # in a slower loop the full path costs under a tenth
STRETCHES = (66, 82, 72, 97)  # steps between full ones; uneven, or they could miss every n-th step

_grad_of, _version_of = operator.attrgetter("grad"), operator.attrgetter("_version")


class CruiseControl(Check):
    """Watches the full path for a routine, and starts a cruise after each step that keeps to it."""

    name = "the short path for quick loops"

    def install(self) -> None:
        self._route: Any = None
        self._routine_steps = 0
        self._lengths = itertools.cycle(STRETCHES)

    def uninstall(self) -> None:
        self.probe.cruise = None

    def optimizer_built(self) -> None:
        self.probe.end_cruise()

    def before_backward(self, backward: BackwardPass) -> None:
        track = backward.tracks[0] if len(backward.tracks) == 1 else None
        route = None
        if track and track.steps >= FIRST_STEP - ROUTINE_STEPS and _is_plain(backward):
            kinds = list(map(type, backward.graph.nodes))
            route = (track.id, backward.params, list(map(id, backward.graph.leaves)), kinds)
            route = route if route[2] == list(map(id, backward.tensors)) else None
        if route != self._route:
            self._route, self._routine_steps = route, 0

    def update_measured(self, update: Update) -> None:
        probe, track, route = self.probe, update.track, self._route
        if route is None:
            return
        used = update.settlement.used if update.settlement else []
        is_routine = (
            route[0] == track.id
            and (len(used), update.closure_calls, track.wrapper) == (1, 0, None)
            and len(update.active) == len(update.params)
            and sorted(route[2]) == sorted(map(id, update.tensors))
            and track.optimizer() is update.optimizer
            and _are_routine(update.grad_norms)
            and math.isfinite(sum(update.weight_norms))
        )
        self._routine_steps = self._routine_steps + 1 if is_routine else 0
        is_quick = (track.step_s or math.inf) < MAX_STEP_S
        if self._routine_steps >= ROUTINE_STEPS and is_quick and probe.checks_can_rest():
            if in_place(update.tensors) and not probe.readback.always_batch:
                probe.cruise = Cruise(self, update, route, next(self._lengths))


def _is_plain(backward: BackwardPass) -> bool:
    unusual = backward.microbatch or backward.scale or backward.held_norms or backward.reevaluation
    return not unusual and len(backward.roots) == 1 and backward.loss is not None


def _are_routine(norms: Any) -> bool:
    return all(norms) and math.isfinite(sum(norms))


class Cruise:
    """One stretch. Each `begin` method says whether it has taken the event."""

    def __init__(self, owner: Check, update: Update, route: Any, steps: int) -> None:
        self.owner, self.thread = owner, threading.get_ident()
        self.pending: BackwardPass | None = None  # the checks have not seen it, nor has a step
        self._probe: Probe = owner.probe
        self._track, self._steps_left = update.track, steps
        _, self._reached, self._leaf_ids, self._kinds = route
        self._reached_ids = [param.id for param in self._reached]
        self._held_ids = [param.id for param in update.params]
        self._tensor_ids = list(map(id, update.tensors))
        self._positions = list(map(self._leaf_ids.index, self._tensor_ids))
        self._place = update.settlement.used[0].place if update.settlement else None
        self._version = self._probe.tracks.version
        self._stretch = Stretch(update.track, update.params)
        self._left: list[Tensor] = []  # the gradients, as the backward left them
        self._before: Any = None
        self._weights, self._gradients = InPlace(), InPlace()

    def begin_backward(self, roots: Sequence[Any]) -> bool:
        probe = self._probe
        if self.pending or not self._steps_left or len(roots) != 1 or type(roots[0]) is not Tensor:
            return False
        graph = walk(roots)
        leaves = graph.leaves
        if (
            list(map(type, graph.nodes)) != self._kinds
            or list(map(id, leaves)) != self._leaf_ids
            or set(map(type, map(_grad_of, leaves))) != {NoneType}
            or probe.tracks.version != self._version
            or probe.stepper.condition
            or roots[0].numel() != 1
            or not math.isfinite(loss := roots[0].item())
        ):
            return False
        self._steps_left -= 1
        self.pending = BackwardPass(
            [*roots], graph, self._reached, leaves, [self._track], self._place, False, loss=loss
        )
        return True

    def end_backward(self, backward: BackwardPass) -> None:
        probe = self._probe
        backward.step = probe.clock.step
        grads = list(map(_grad_of, backward.tensors))
        arrays = self._gradients(grads)
        norms = array_norms(arrays) if arrays else []
        if self.pending is not backward or not (norms and _are_routine(norms)):
            self.pending = None
            self.end()
            probe.backwards.take_over(backward)
            return
        probe.clock.backward_done(backward.tracks)
        backward.grad_norms, self._left = norms, grads
        record = Backward(
            rank=probe.rank,
            step=backward.step,
            microbatch=0,
            loss=backward.loss,
            grad_norm=math.hypot(*norms),
            saved_bytes=backward.graph.saved_bytes,
            saved_at_least=bool(backward.graph.blind_spots),
            tracks=[self._track.id],
            time_s=probe.clock.now_s(),
            params=self._reached_ids,
            grad_norms=norms,
        )
        probe.link.send(record)

    def begin_update(self, optimizer: Any) -> bool:
        if not self.pending or not self._left or id(optimizer) != id(self._track.optimizer()):
            return False
        tensors = tensors_of(optimizer.param_groups)
        grads = list(map(_grad_of, self.pending.tensors))  # in the order that is cached
        weights, arrays = self._weights(tensors), self._gradients(grads)
        if not weights or not arrays or list(map(id, tensors)) != self._tensor_ids:
            return False
        norms = array_norms(list(map(arrays.__getitem__, self._positions)))
        if not _are_routine(norms):
            return False
        snapshot = SmallSnapshot(self._probe.readback, weights)
        self._before = (tensors, norms, snapshot, self.pending.loss)
        self.pending, self._left = None, []
        return True

    def end_update(self, optimizer: Any) -> None:
        probe, track, stretch = self._probe, self._track, self._stretch
        (tensors, grad_norms, snapshot, loss), self._before = self._before, None
        deltas, norms = snapshot.read(self._weights(tensors))
        grads = [grad for grad in map(_grad_of, tensors) if grad is not None]
        stretch.steps, stretch.grad_norms, stretch.weight_norms = (
            stretch.steps + 1,
            grad_norms,
            norms,
        )
        stretch.grad_ids, stretch.versions = list(map(id, grads)), list(map(_version_of, grads))
        track_step = track.steps
        record = Step(
            rank=probe.rank,
            step=probe.clock.step,
            track=track.id,
            track_step=track_step,
            loss=loss,
            grad_norm=math.hypot(*grad_norms),
            delta_norm=math.hypot(*deltas) if deltas else None,
            weight_norm=math.hypot(*norms) if norms else None,
            params=self._held_ids,
            grad_norms=grad_norms,
            delta_norms=deltas,
            weight_norms=norms,
            **probe.updates.count_step(track, optimizer),
        )
        probe.link.send(record)
        probe.updates.keep_change(track, stretch.params, snapshot)
        if not math.isfinite(sum(norms)):
            self.end()
            update = Update(optimizer, track, True, user_place(), stretch.params, tensors)
            update.step, update.track_step = record.step, track_step
            update.active, update.active_params = list(range(len(tensors))), stretch.params
            update.grad_norms, update.delta_norms = grad_norms, deltas
            probe.updates.take_over(update)

    @property
    def is_updating(self) -> bool:
        return self._before is not None and self.thread == threading.get_ident()

    def end(self) -> None:
        """Show the checks what they have missed."""
        probe, backward, self.pending = self._probe, self.pending, None
        if probe.cruise is self:
            probe.cruise = None
            if self._stretch.steps:
                probe.notify("cruised", self._stretch)
        if backward and self._left:
            probe.backwards.show_late(backward, self._left)
        self._left = []
