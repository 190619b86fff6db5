"""Finds a NaN or Inf that stays in `.grad`, because the script skips `zero_grad` with the step.

Every later backward adds to it, so every later step is skipped too.
"""

import math
from dataclasses import dataclass

from ....records.evidence import LeftoverNonFinite
from ...training.context import Context
from ...training.events import BackwardFacts
from ...training.parameters import Track
from .steps import bad_positions

# A step's later microbatches rightly add to a bad gradient, so it must outlast this many steps.
STEPS = 8
# Only a loss scale shows that a step is skipped. Otherwise a step is taken to be as long as the
# earlier ones, and at least this many backwards must pass, in case the accumulation has grown.
BACKWARDS = 64


@dataclass(slots=True)
class _Streak:
    """Of one track, since a backward last made its gradients bad."""

    first_step: int = 0
    updates: int = -1  # that the track had made by then
    usual_backwards: float = 0.0  # for each of those
    backwards: int = 0
    skips: int = 0
    is_reported: bool = False


def note_skip(track: Track) -> None:
    track.state(_Streak).skips += 1


def note_bad_gradients(context: Context, facts: BackwardFacts, has_trained: bool) -> None:
    """`has_trained`: the backward's line fed the latest update, unlike that of an attack."""
    held = (facts.params[position] for position in bad_positions(facts.held_norms or ()))
    # A generator's backward may also reach a critic that nobody trains or clears any more.
    were_bad = {track for param in held for track in param.tracks}.issuperset(facts.tracks)
    for track in facts.tracks:
        streak = track.state(_Streak)
        if not were_bad or streak.updates != track.updates:
            streak.first_step, streak.updates = facts.step, track.updates
            streak.usual_backwards = context.loop.backward_calls / max(track.updates, 1)
            streak.backwards, streak.skips, streak.is_reported = 0, 0, False
        streak.backwards += 1
        is_long = has_trained and streak.backwards > max(BACKWARDS, STEPS * streak.usual_backwards)
        is_the_only_cause = math.isfinite(facts.loss or 0.0)
        if (streak.skips >= STEPS or is_long) and is_the_only_cause and not streak.is_reported:
            streak.is_reported = True
            context.emit(
                LeftoverNonFinite(
                    step=streak.first_step,
                    track=track.id,
                    backwards=streak.backwards - 1,
                    place=facts.place,
                )
            )
            context.alarm()
