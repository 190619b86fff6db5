"""The run-wide step counter, and time with the pauses left out."""

import functools
import time
from collections.abc import Sequence
from typing import Literal

from .parameters import Param, Track
from .tracks import Tracks

# A loop that builds an optimizer for each update would never end its step. Once this many tracks
# have stepped in one, and some of them are gone, each new track begins a step.
MANY_TRACKS = 64
FEW_TRACKS = 4  # in a step, as of a GAN or an actor with its critics

# Bound now, and inside a partial, where neither `mock.patch` nor freezegun replaces it.
wall_s = functools.partial(time.perf_counter)

# The places in a step at which the script can wait or end. "next-step" is the first backward or
# optimizer step of a new step, and "script" a call of the scenario API.
Point = Literal["next-step", "backward", "before-update", "step", "script"]


class Clock:
    def __init__(self, tracks: Tracks) -> None:
        self.step = 0
        self.microbatch = 0  # backwards done in this step
        self.backward_calls = 0
        self.optimizer_steps = 0
        self.started = False
        self.paused_s = 0.0
        self._tracks = tracks
        self._stepped: set[Track] = set()
        self._expected: set[Track] | None = None  # those that stepped in the step before
        self._by_hand = False  # this step's backward feeds no optimizer
        self._tracks_are_passing = False
        self._comparisons = 0
        self._expected_comparisons = 0
        self._zero_at = wall_s()

    def now_s(self) -> float:
        return wall_s() - self._zero_at - self.paused_s

    def unpaused_s(self) -> float:
        """From an arbitrary origin, which unlike that of `now_s` never moves."""
        return wall_s() - self.paused_s

    def backward_begins_step(self, params: Sequence[Param], tracks: Sequence[Track]) -> bool:
        if not tracks:
            return bool(self._stepped) or (self.microbatch > 0 and self._nothing_to_feed())
        if all(map(self.update_begins_step, tracks)):
            return True
        # An idle or replaced optimizer may hold the same parameters as the one that stepped.
        held = (param.tracks for param in params if param.tracks)
        return bool(self._stepped) and not any(map(self._stepped.isdisjoint, held))

    def update_begins_step(self, track: Track) -> bool:
        if track in self._stepped:
            return True
        return self._tracks_are_passing and not track.steps and bool(self._stepped)

    def _nothing_to_feed(self) -> bool:
        """An optimizer that no graph reaches may be waiting for copies of the gradients."""
        return all(track.reached or track.bypassed for track in self._tracks)

    def begin_step(self) -> None:
        if self.started:
            self.step += 1
            self._expected = self._stepped
        else:
            self._zero_at = wall_s() - self.paused_s
        self._expected_comparisons = self._comparisons
        self.started, self._stepped, self._by_hand = True, set(), False
        self.microbatch = self._comparisons = 0

    def restart_at(self, step: int) -> None:
        self.step, self.microbatch, self.started = step, 0, False
        self._stepped, self._expected, self._by_hand = set(), None, False

    def backward_done(self, tracks: Sequence[Track]) -> None:
        self.microbatch += 1
        self.backward_calls += 1
        self._by_hand = not tracks and self._nothing_to_feed()

    def update_done(self, track: Track) -> None:
        track.last_step_number = self.optimizer_steps
        self.optimizer_steps += 1
        self._stepped.add(track)
        if len(self._stepped) % MANY_TRACKS == 0:
            self._tracks_are_passing |= any(other.optimizer() is None for other in self._stepped)

    @property
    def has_many_updates(self) -> bool:
        return len(self._stepped) >= FEW_TRACKS

    def compared(self) -> None:
        self._comparisons += 1

    @property
    def step_looks_complete(self) -> bool:
        """Only the next step's start can tell for sure, but by then the gradients are cleared. So
        a pause comes once this step has done all that the one before it did."""
        if not (self._stepped or self._by_hand) or self._comparisons < self._expected_comparisons:
            return False
        expected = self._tracks if self._expected is None else self._expected
        if self._stepped == expected:
            return True
        return all(t in self._stepped or t.bypassed or t.optimizer() is None for t in expected)
