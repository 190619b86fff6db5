"""Finds the optimizers of which no step is to be expected, and marks their tracks as bypassed.

Either their weights move although they are never seen to step, as with a two-pass optimizer or a
compiled step. Or another optimizer has taken over, and they only live on in their scheduler.
"""

from dataclasses import dataclass

from ..tensors.norms import Norms, measure_norms
from .accumulation import PendingBackward, dropped_from
from .parameters import Param, Track
from .state import LoopState

BYPASSES = 3  # times that weights move with no step, after which the optimizer counts as unused
RECENT_BACKWARDS = 8  # among which those times must lie
RETIRED_AFTER = 16  # steps of an optimizer that has taken over some of another's parameters
ROUNDING = 2e-7  # of a float32 norm


@dataclass(slots=True)
class _LastSeen:
    weights: tuple[list[Param], Norms] | None = None
    steps: int | None = None  # its own, when a rival last looked


def backward_began(state: LoopState, tracks: list[Track]) -> None:
    for track in tracks:
        dropped = dropped_from(track)
        if track.state(_LastSeen).weights is None:
            _weigh(state, track, [])
        elif dropped and dropped[-1].moved_weights is None and not dropped[-1].fed:
            _weigh(state, track, [b for b in dropped if b.moved_weights is None])
            moves = sum(bool(backward.moved_weights) for backward in dropped[-RECENT_BACKWARDS:])
            if not track.steps and moves >= BYPASSES:
                _bypass(state, track)
                text = f"updates of {track.name}: its weights move, but not in a step() that we see"
                state.outbox.unchecked(f"bypassed {track.id}", text)


def step_ended(state: LoopState, track: Track, params: list[Param]) -> None:
    if track.steps % RETIRED_AFTER == 0:
        for rival in {other for param in params for other in param.tracks} - {track}:
            seen = rival.state(_LastSeen)
            if rival.steps and seen.steps == rival.steps and track.steps:
                _bypass(state, rival)
            seen.steps = rival.steps


def step_measured(track: Track, params: list[Param], weight_norms: Norms) -> None:
    track.state(_LastSeen).weights = (params, weight_norms)


def _bypass(state: LoopState, track: Track) -> None:
    track.bypassed = True
    state.accumulator.skip(track)


def _weigh(state: LoopState, track: Track, dropped: list[PendingBackward]) -> None:
    """Finds out whether the weights have moved since they were last seen."""
    params, seen = track.params, track.state(_LastSeen)
    seen.weights = seen.weights or ([], [])
    for backward in dropped:
        backward.moved_weights = False

    def arrived(norms: Norms) -> None:
        before = dict(zip(*seen.weights or ([], []), strict=False))
        seen.weights = (params, norms)
        pairs = ((before.get(param), norm) for param, norm in zip(params, norms, strict=False))
        known = [(a, b) for a, b in pairs if a is not None and b is not None]
        moved = any(abs(a - b) > ROUNDING * max(a, b) for a, b in known)
        for backward in dropped:
            backward.moved_weights = moved or (bool(before) and not known)

    measure_norms(state.readback, track.tensors(), arrived)
