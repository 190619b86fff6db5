"""Follows the loss and the gradient norm of each step.

Whether a step is a spike is known only at its update, when the saved tensors are gone. So clues are
gathered from each backward whose loss is unusually high, and most of them are never used.
"""

import functools
import statistics
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ....bounded import BoundedDict
from ....records.spikes import Spike
from ...tensors.norms import Norms, total
from ...training.accumulation import PendingBackward
from ...training.batches import Rows
from ...training.check import Check
from ...training.clock import FEW_TRACKS
from ...training.context import Context
from ...training.events import BackwardFacts, LiveBackward, StepFacts
from ...training.parameters import Param
from .gauge import WARM_UP_VALUES, Gauge, Jump, NormGauge
from .jumps import Origin, Profile, find_first_jump, first_gradient_jump, take_profile

MAX_SERIES = 64
MAX_CLUES = 64
AFTERMATH_STEPS = 10  # a spike damages the weights, and what follows is still the same event
# Layers change fast at first, so a profile is renewed after this share of the run so far.
PROFILE_GAP_SHARE = 0.5
MAX_PROFILE_GAP_STEPS = 200
MAX_ROWS = 8
BLAMED_SHARE = 0.25  # of the worst row's excess, for another row to be named with it
MAX_UNEXPLAINED = 0.2  # of the rise, that the other rows may give


@dataclass(slots=True)
class _Source:
    """One call of backward in the script, which may run several times a step."""

    losses: Gauge = field(default_factory=Gauge)
    profile: Profile | None = None
    next_profile_step: int = 0


@dataclass(slots=True)
class _Steps:
    losses: Gauge = field(default_factory=Gauge)
    norms: Gauge = field(default_factory=NormGauge)
    # Of the last ordinary step: its parameters, their gradient norms, and the unclipped total.
    usual: tuple[list[Param], Norms, float] = ([], [], 0.0)


@dataclass(slots=True)
class _Clue:
    jump: Jump
    microbatch: int
    rows: Rows | None = None
    origin: Origin | None = None


class SpikesCheck(Check):
    name = "spikes"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sources: BoundedDict[Hashable, _Source] = BoundedDict(MAX_SERIES)
        self._by_hand: BoundedDict[Hashable, _Steps] = BoundedDict(MAX_SERIES)
        self._clues: BoundedDict[PendingBackward, _Clue] = BoundedDict(MAX_CLUES)
        self._has_many_tracks = False
        self._quiet_until = {"loss": -1, "grad_norm": -1}
        self._last_spike_step = -1

    def loss_measured(self, backward: LiveBackward) -> None:
        facts = backward.facts
        if facts.pending.reevaluation:  # a line search tries bad weights on purpose
            return
        key = facts.place, facts.tracks[0].id if facts.tracks else None
        source = self._sources.get(key) or self._sources.setdefault(key, _Source())
        if jump := source.losses.take(facts.loss):
            clue = self._clues[facts.pending] = _Clue(jump, facts.microbatch)
            self.context.read_rows(backward, functools.partial(setattr, clue, "rows"))
            if source.profile:
                found = functools.partial(setattr, clue, "origin")
                find_first_jump(self.context, backward, source.profile, found)
        elif facts.step >= source.next_profile_step and source.losses.count >= WARM_UP_VALUES:
            gap = min(int(PROFILE_GAP_SHARE * facts.step), MAX_PROFILE_GAP_STEPS)
            source.next_profile_step = facts.step + max(gap, WARM_UP_VALUES)
            take_profile(self.context, backward, functools.partial(setattr, source, "profile"))

    def backward_measured(self, facts: BackwardFacts) -> None:
        """A backward stands for its step where it feeds no optimizer, or one for each parameter."""
        self._has_many_tracks = len(facts.tracks) > FEW_TRACKS
        if not (self._has_many_tracks if facts.tracks else self._is_trained_by_hand()):
            return
        steps = self._by_hand.get(facts.place) or self._by_hand.setdefault(facts.place, _Steps())
        norm = None if facts.held_norms and any(facts.held_norms) else total(facts.grad_norms)
        track = facts.tracks[0].id if facts.tracks else None
        self._judge(steps, facts, facts.params, facts.loss, norm, [facts.pending], track)

    def gradients_measured(self, facts: StepFacts) -> None:
        if self._has_many_tracks or facts.inputs is None:
            return
        steps, inputs = facts.track.state(_Steps), facts.inputs
        norm = facts.norm_before_clip or total(facts.grad_norms)
        self._judge(
            steps, facts, facts.active_params, inputs.loss, norm, inputs.used, facts.track.id
        )

    def _is_trained_by_hand(self) -> bool:
        return all(track.bypassed for track in self.loop.tracks)

    def _judge(
        self,
        steps: _Steps,
        facts: BackwardFacts | StepFacts,
        params: list[Param],
        loss: float | None,
        norm: float | None,
        backwards: Sequence[PendingBackward],
        track: int | None,
    ) -> None:
        of_loss, of_norm = steps.losses.take(loss), steps.norms.take(norm)
        jump = of_loss if of_loss and of_loss.is_spike else of_norm
        if not (jump and jump.is_spike):
            steps.usual = params, facts.grad_norms, norm or 0.0
            return
        of: Any = "loss" if jump is of_loss else "grad_norm"
        is_new = facts.step > max(self._quiet_until[of], self._last_spike_step)
        # The loss may spike just after the gradient, and is then worth a mark of its own.
        self._quiet_until[of] = self._quiet_until["grad_norm"] = facts.step + AFTERMATH_STEPS
        if not is_new:
            return
        self._last_spike_step = facts.step
        clues = filter(None, map(self._clues.get, backwards))
        clue = max(clues, key=lambda clue: clue.jump.value - clue.jump.usual, default=None)
        origin = clue.origin if clue else None
        if not origin and norm and jump is of_norm:
            origin = _origin_by_gradients(steps, params, facts.grad_norms, norm)
        blame = _blame(clue, len(backwards) > 1) if clue else {}
        self.context.emit(
            Spike(
                step=facts.step,
                of=of,
                value=jump.value,
                usual=jump.usual,
                layer=origin.layer if origin else None,
                layer_times=origin.times if origin else None,
                is_one_shard=of == "grad_norm" and any(map(_is_sharded, params)),
                track=track,
                **blame,
            )
        )


def _origin_by_gradients(
    steps: _Steps, params: list[Param], norms: Norms, norm: float
) -> Origin | None:
    usual_params, usual_norms, usual_norm = steps.usual
    if not usual_norm:
        return None
    usual = dict(zip(usual_params, _scaled_to(usual_norms, usual_norm), strict=True))
    before = list(map(usual.get, params))
    return first_gradient_jump(params, _scaled_to(norms, norm), before)


def _is_sharded(param: Param) -> bool:
    return param.info is not None and len(param.info.shard_ranks) > 1


def _scaled_to(norms: Norms, whole: float) -> Norms:
    """Undoes a clip."""
    factor = whole / (total(norms) or whole)
    return [norm and norm * factor for norm in norms]


def _blame(clue: _Clue, is_accumulated: bool) -> dict[str, Any]:
    """Rows are named only if the batch would have been ordinary without them."""
    if clue.rows is None or not clue.rows.losses:
        return {}
    losses, shares, jump = clue.rows.losses, clue.rows.shares, clue.jump
    count, typical = len(losses), statistics.median_low(losses)
    bar = typical + BLAMED_SHARE * (max(losses) - typical)
    rows = [row for row in range(count) if losses[row] > bar] if count > 1 else [0]
    excess = sum(shares[row] * (1 - typical / losses[row]) for row in rows if losses[row] > 0)
    rise = jump.value - jump.usual
    left = rise - excess * abs(jump.value)
    if not rows or (count > 1 and not left <= max(jump.noise, MAX_UNEXPLAINED * rise)):
        return {"batch_size": count}
    rows = sorted(rows, key=lambda row: -losses[row])[:MAX_ROWS]
    samples = clue.rows.samples
    return {
        "rows": rows,
        "samples": samples and [samples[row] for row in rows],
        "batch_size": count,
        "share": sum(shares[row] for row in rows),
        "microbatch": clue.microbatch if is_accumulated else None,
    }
