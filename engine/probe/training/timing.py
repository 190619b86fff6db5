"""Splits the time between optimizer steps into data, forward, backward and optimizer.

The host runs ahead of an accelerator, so there each boundary is an event in the device's queue.
A wait for data then counts only for as long as it leaves the device idle.
"""

import threading
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from ..compat import accelerator
from ..compat.modes import is_capturing
from .clock import Clock

# The time before a forward is a `GAP`. It counts as data where no DataLoader shows the wait itself.
DATA, FORWARD, BACKWARD, OPTIMIZER, GAP, OTHER = range(6)
MAX_EVENTS = 8_192  # between two optimizer steps: some 1,500 microbatches


class Stretch(NamedTuple):
    """The time that led up to one optimizer step."""

    host_s: list[float]  # by phase
    events: list[tuple[int, Any]]  # each with the phase that ends there
    paused_s: float  # in the whole run, as it began


class Timing:
    def __init__(self, clock: Clock, unchecked: Callable[[str, str], None]) -> None:
        self._clock, self._unchecked = clock, unchecked
        self._stretch = Stretch([0.0] * (OTHER + 1), [], 0.0)
        self._marked_at: float | None = None
        self._trained = (0.0, 0)  # the wait for data, and the events, up to the latest backward
        self._doing = GAP  # or FORWARD, BACKWARD, or OTHER for module calls with no grad
        self._is_in_step = self._has_stepped_in_backward = False
        self._thread = threading.get_ident()  # that trains; others only fetch ahead
        self._device: torch.device | None = None
        self._has_events = True

    def loader_began(self) -> None:
        if threading.get_ident() == self._thread and self._doing != BACKWARD:
            if self._doing == OTHER:  # the batch before this one was evaluated, not trained on
                self._stretch.host_s[DATA], events = self._trained
                del self._stretch.events[events:]
                self._doing = GAP
            self._mark(FORWARD if self._doing == FORWARD else OTHER)

    def loader_ended(self) -> None:
        if threading.get_ident() == self._thread and self._doing != BACKWARD:
            self._mark(DATA)

    def forward_began(self, grad_enabled: bool) -> None:
        if self._doing == GAP or (self._doing == OTHER and grad_enabled):
            before = OPTIMIZER if self._is_in_step else self._doing
            self._mark(before if grad_enabled else OTHER)
            self._doing = FORWARD if grad_enabled else OTHER

    def backward_began(self) -> None:
        self._mark(OTHER if self._doing == OTHER else FORWARD)
        self._doing, self._thread = BACKWARD, threading.get_ident()

    def backward_ended(self, weights: list[torch.Tensor]) -> None:
        is_on_device = weights and not weights[0].is_cpu and self._has_events
        self._device = weights[0].device if is_on_device else None
        self._mark(BACKWARD)
        self._doing, self._trained = GAP, (self._stretch.host_s[DATA], len(self._stretch.events))
        if self._has_stepped_in_backward:
            self._begin_stretch()

    def closure_returned(self) -> None:
        """An optimizer that calls it again, as L-BFGS does, is at work in between."""
        self._is_in_step = True

    def step_ended(self) -> Stretch | None:
        """Of the optimizers that step inside one backward, the first stands for all."""
        stretch = self._stretch
        if self._doing == BACKWARD:
            is_first, self._has_stepped_in_backward = not self._has_stepped_in_backward, True
            return stretch if is_first else None
        self._mark(OPTIMIZER if self._is_in_step or self._doing == GAP else OTHER)
        self._doing = GAP
        self._begin_stretch()
        return stretch

    def seconds(self, stretch: Stretch) -> dict[str, float | None]:
        """As in `Step`. Call it once a value that was asked for after the stretch has arrived."""
        spent_s = (stretch.events and self._on_device(stretch)) or stretch.host_s
        data_s, forward_s, backward_s, optimizer_s, gap_s, _ = spent_s
        return {
            "data_s": data_s or gap_s or None,
            "forward_s": forward_s or None,
            "backward_s": backward_s or None,
            "optimizer_s": optimizer_s or None,
        }

    def _on_device(self, stretch: Stretch) -> list[float] | None:
        """None for a step that was the first, or held a pause or a graph capture."""
        events = [event for _, event in stretch.events]
        is_whole = stretch.events[0][0] == OTHER and len(events) < MAX_EVENTS and all(events)
        if not (is_whole and stretch.paused_s == self._clock.paused_s and events[-1].query()):
            return None
        spent_s = [0.0] * (OTHER + 1)
        try:
            for (_, start), (phase, end) in pairwise(stretch.events):
                spent_s[phase] += start.elapsed_time(end) / 1000
        except RuntimeError:
            self._do_without_events()
            return None
        return spent_s

    def _begin_stretch(self) -> None:
        start = [(OTHER, self._stretch.events[-1][1])] if self._device else []
        self._stretch = Stretch([0.0] * (OTHER + 1), start, self._clock.paused_s)
        self._trained = (0.0, len(start))
        self._is_in_step = self._has_stepped_in_backward = False

    def _mark(self, phase: int) -> None:
        """The time since the last mark was spent in that phase."""
        now_s = self._clock.unpaused_s()
        if self._marked_at is not None:
            self._stretch.host_s[phase] += now_s - self._marked_at
        self._marked_at = now_s
        if self._device and len(self._stretch.events) < MAX_EVENTS:
            self._stretch.events.append((phase, self._event(self._device)))

    def _event(self, device: torch.device) -> torch.Event | None:
        if is_capturing():
            return None
        # Reading one of Apple's events drains the device.
        if device.type == "mps" or (stream := accelerator.current_stream(device)) is None:
            self._do_without_events()
            return None
        return accelerator.timed_event(stream)

    def _do_without_events(self) -> None:
        self._has_events, self._device = False, None
        self._unchecked("timing", "the device's own times: those of a step's phases are the host's")
