"""Splits the time between optimizer steps into data, forward, backward and optimizer.

The host runs ahead of an accelerator, so there each boundary is an event in the device's queue.
A wait for data then counts only for as long as it leaves the device idle.
"""

import threading
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from ..compat.modes import is_capturing
from .clock import Clock

# The time before a forward is a `GAP`. It counts as data where no DataLoader shows the wait itself.
DATA, FORWARD, BACKWARD, OPTIMIZER, GAP, OTHER = range(6)
MAX_MARKS = 8_192  # between two optimizer steps: some 1,500 microbatches
UNTIMED: list[float | None] = [None] * GAP

# The phase that ends here, the host's time with pauses left out, and the device's event.
_Mark = tuple[int, float, Any]


class Stretch(NamedTuple):
    """The time that led up to one optimizer step."""

    marks: list[_Mark]
    paused_s: float  # in the whole run, as it began


class Timing:
    def __init__(self, clock: Clock, unchecked: Callable[[str, str], None]) -> None:
        self._clock, self._unchecked = clock, unchecked
        self._stretch = Stretch([], 0.0)
        self._trained = 0  # how many of its marks lead up to a backward
        self._doing = GAP  # or FORWARD, BACKWARD, or OTHER for module calls with no grad
        self._is_in_step = self._has_stepped_in_backward = False
        self._thread = threading.get_ident()  # that trains; others only fetch ahead
        self._device: torch.device | None = None
        self._has_events = True

    def loader_began(self) -> None:
        if threading.get_ident() == self._thread and self._doing != BACKWARD:
            if self._doing == OTHER:  # the batch before this one was evaluated, not trained on
                del self._stretch.marks[self._trained :]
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
        self._device = weights[0].device if weights and not weights[0].is_cpu else None
        self._mark(BACKWARD)
        self._doing, self._trained = GAP, len(self._stretch.marks)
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

    def seconds(self, stretch: Stretch | None) -> list[float | None]:
        """By phase. Call it once a value that was asked for after the stretch has arrived."""
        if stretch is None or not 1 < len(stretch.marks) < MAX_MARKS:
            return UNTIMED
        totals: list[Any] = [None] * (OTHER + 1)
        for (phase, _, _), spent_s in zip(stretch.marks[1:], self._spans(stretch), strict=True):
            totals[phase] = (totals[phase] or 0.0) + spent_s
        if totals[DATA] is None:
            totals[DATA] = totals[GAP]
        return totals[:GAP]

    def _spans(self, stretch: Stretch) -> list[float]:
        _, times, events = zip(*stretch.marks, strict=True)
        # The host's clock serves on the CPU, and for a step that held a pause or was the first.
        if all(events) and stretch.paused_s == self._clock.paused_s and events[-1].query():
            try:
                return [start.elapsed_time(end) / 1000 for start, end in pairwise(events)]
            except RuntimeError:
                self._do_without_events()
        return [end - start for start, end in pairwise(times)]

    def _begin_stretch(self) -> None:
        self._stretch = Stretch(self._stretch.marks[-1:], self._clock.paused_s)
        self._trained, self._is_in_step, self._has_stepped_in_backward = 1, False, False

    def _mark(self, phase: int) -> None:
        if len(marks := self._stretch.marks) < MAX_MARKS:
            marks.append(
                (phase, self._clock.unpaused_s(), self._device and self._event(self._device))
            )

    def _event(self, device: torch.device) -> torch.Event | None:
        if not self._has_events or is_capturing():
            return None
        accelerator = torch.accelerator.current_accelerator()
        # Reading one of Apple's events drains the device.
        if device.type == "mps" or accelerator is None or accelerator.type != device.type:
            self._do_without_events()
            return None
        event = torch.Event(device, enable_timing=True)
        event.record(torch.accelerator.current_stream(device))
        return event

    def _do_without_events(self) -> None:
        self._has_events = False
        self._unchecked("timing", "the device's own times: those of a step's phases are the host's")
