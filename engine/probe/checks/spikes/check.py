"""Follows the loss and the gradient norm of each step.

Whether a step is a spike is known only at its update, when the saved tensors are gone. So clues are
gathered from each backward whose loss is unusually high, and most of them are never used.
"""

import functools
import statistics
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ....bounded import BoundedDict
from ....records.spikes import Spike
from ...training.accumulation import PendingBackward
from ...training.batches import Rows
from ...training.check import Check
from ...training.clock import FEW_TRACKS
from ...training.context import Context
from ...training.events import BackwardFacts, LiveBackward, StepFacts
from ...training.parameters import Param
from .gauge import WARM_UP_VALUES, Gauge, Jump
from .jumps import Origin, Profile, find_first_jump, first_gradient_jump, take_profile

LEAST_LOSS_RISE = 0.1  # as shares of the usual value
LEAST_NORM_RISE = 1.0
MAX_SERIES = 64
MAX_CLUES = 64
AFTERMATH_STEPS = 10  # a spike damages the weights, and what follows is still the same event
# Layers change fast at first, so a profile is renewed after this share of the run so far.
PROFILE_GAP_SHARE = 0.5
MAX_PROFILE_GAP_STEPS = 200
MAX_ROWS = 8
BLAMED_SHARE = 0.25  # of the worst row's excess, for another row to be named with it
MAX_UNEXPLAINED = 0.2  # of the rise, that the other rows may give


Of = Literal["loss", "grad_norm"]


class _Source:
    """One call of backward in the script, which may run several times a step."""

    def __init__(self) -> None:
        self.losses = Gauge(LEAST_LOSS_RISE)
        self.profile: Profile | None = None
        self.next_profile_step = WARM_UP_VALUES - 1


class _Steps:
    def __init__(self) -> None:
        self.losses, self.norms = Gauge(LEAST_LOSS_RISE), Gauge(LEAST_NORM_RISE)
        self.usual: StepFacts | None = None  # the last ordinary one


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
        self._shared_until = -1  # the last step in which optimizers may be one for each parameter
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
        elif facts.step >= source.next_profile_step:
            gap = min(int(PROFILE_GAP_SHARE * facts.step), MAX_PROFILE_GAP_STEPS)
            source.next_profile_step = facts.step + max(gap, WARM_UP_VALUES)
            take_profile(self.context, backward, functools.partial(setattr, source, "profile"))

    def backward_measured(self, facts: BackwardFacts) -> None:
        """A backward stands for its step where it feeds no optimizer, or one for each parameter."""
        if 0 < len(facts.tracks) <= FEW_TRACKS:
            return
        if facts.tracks:
            self._shared_until = facts.step + 1  # their steps may come inside the next pass
        elif not all(track.bypassed for track in self.loop.tracks):
            return
        steps = self._by_hand.get(facts.place) or self._by_hand.setdefault(facts.place, _Steps())
        norm = None if facts.held_norms and any(facts.held_norms) else facts.grad_norm
        if jump := _spike_among(steps.losses.take(facts.loss), steps.norms.take(norm)):
            track = facts.tracks[0].id if facts.tracks else None
            self._report(facts.step, track, *jump, [facts.pending], facts.params)

    def gradients_measured(self, facts: StepFacts) -> None:
        if facts.step <= self._shared_until or facts.inputs is None:
            return
        steps = facts.track.state(_Steps)
        of_loss = steps.losses.take(facts.inputs.loss)
        of_norm = steps.norms.take(facts.norm_before_clip or facts.grad_norm)
        if not (of_loss or of_norm):
            steps.usual = facts
        elif jump := _spike_among(of_loss, of_norm):
            params, origin = facts.active_params, None
            if jump[0] == "grad_norm" and steps.usual:
                origin = first_gradient_jump(_unclipped(facts), _unclipped(steps.usual))
            self._report(facts.step, facts.track.id, *jump, facts.inputs.used, params, origin)

    def _report(
        self,
        step: int,
        track: int | None,
        of: Of,
        jump: Jump,
        backwards: Sequence[PendingBackward],
        params: Sequence[Param],
        origin: Origin | None = None,
    ) -> None:
        is_new = step > max(self._quiet_until[of], self._last_spike_step)
        # The loss may spike just after the gradient, and is then worth a mark of its own.
        self._quiet_until[of] = self._quiet_until["grad_norm"] = step + AFTERMATH_STEPS
        if not is_new:
            return
        self._last_spike_step = step
        clues = filter(None, map(self._clues.get, backwards))
        clue = max(clues, key=lambda clue: clue.jump.value - clue.jump.usual, default=None)
        origin = clue.origin if clue and clue.origin else origin
        self.context.emit(
            Spike(
                step=step,
                of=of,
                value=jump.value,
                usual=jump.usual,
                layer=origin.layer if origin else None,
                layer_times=origin.times if origin else None,
                is_one_shard=of == "grad_norm" and any(map(_is_sharded, params)),
                track=track,
                **(_blame(clue, len(backwards) > 1) if clue else {}),
            )
        )


def _spike_among(of_loss: Jump | None, of_norm: Jump | None) -> tuple[Of, Jump] | None:
    if of_loss and of_loss.is_spike:
        return "loss", of_loss
    return ("grad_norm", of_norm) if of_norm and of_norm.is_spike else None


def _is_sharded(param: Param) -> bool:
    return param.info is not None and len(param.info.shard_ranks) > 1


def _unclipped(facts: StepFacts) -> dict[Param, float]:
    before, after = facts.norm_before_clip, facts.grad_norm
    factor = before / after if before and after else 1.0
    norms = zip(facts.active_params, facts.grad_norms, strict=True)
    return {param: norm * factor for param, norm in norms if norm}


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
