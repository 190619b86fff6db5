"""Finds the optimizers of which no step is to be expected, and marks their tracks as bypassed.

Either their weights move although they are never seen to step, as with a two-pass optimizer or a
compiled step. Or another optimizer has taken over, and they only live on in their scheduler.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from ..tensors.norms import Norms, measure_norms
from .accumulation import Accumulation, dropped_from
from .parameters import Param, Track
from .state import LoopState

BYPASSES = 3  # times that weights move with no step, after which the optimizer counts as unused
RECENT_BACKWARDS = 8  # among which those times must lie
RETIRED_AFTER = 16  # steps of an optimizer that has taken over some of another's parameters
ROUNDING = 2e-7  # of a float32 norm


@dataclass(slots=True)
class _LastSeen:
    weights: tuple[list[Param], Sequence[float | None]] = ([], [])
    steps: int | None = None  # its own, when a rival last looked
    steps_at_backward: int | None = None


def backward_began(state: LoopState, tracks: list[Track], were_cleared: bool) -> None:
    """`were_cleared`: the gradients of the last backward are known to have gone."""
    for track in tracks:
        seen = track.state(_LastSeen)
        before, seen.steps_at_backward = seen.steps_at_backward, track.steps
        if before is None or (
            before == track.steps and (were_cleared or track.state(Accumulation).has_dropped)
        ):
            weighed = functools.partial(_weighed, state, track, track.params)
            measure_norms(state.readback, track.tensors(), weighed)


def look_for_rivals(state: LoopState, track: Track, params: list[Param]) -> None:
    """Call it after every `RETIRED_AFTER`-th step of the track."""
    for rival in {other for param in params for other in param.tracks} - {track}:
        seen = rival.state(_LastSeen)
        if rival.steps and seen.steps == rival.steps and track.steps:
            rival.bypassed = True
            state.readback.then(state.accumulator.skip, rival)
        seen.steps = rival.steps


def step_measured(track: Track, params: list[Param], weight_norms: list[float]) -> None:
    track.state(_LastSeen).weights = (params, weight_norms)


def _weighed(state: LoopState, track: Track, params: list[Param], norms: Norms) -> None:
    """Finds out whether the weights have moved since they were last seen."""
    seen, dropped = track.state(_LastSeen), dropped_from(track)[-RECENT_BACKWARDS:]
    before, seen.weights = dict(zip(*seen.weights, strict=False)), (params, norms)
    if not dropped or dropped[-1].moved_weights is not None or dropped[-1].fed:
        return
    pairs = ((before.get(p), norm) for p, norm in zip(params, norms, strict=False) if not p.skims)
    known = [(a, b) for a, b in pairs if a is not None and b is not None]
    moved = any(abs(a - b) > ROUNDING * max(a, b) for a, b in known) or (bool(before) and not known)
    for backward in dropped_from(track)[::-1]:
        if backward.moved_weights is not None:
            break
        backward.moved_weights = moved
    if not track.steps and sum(bool(backward.moved_weights) for backward in dropped) >= BYPASSES:
        track.bypassed = True
        state.accumulator.skip(track)
        text = f"updates of {track.name}: its weights move, but not in a step() that we see"
        state.outbox.unchecked(f"bypassed {track.id}", text)
