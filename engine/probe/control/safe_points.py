"""Obeys the runner's commands: where to pause, what to do while paused, and when to stop."""

from __future__ import annotations

import linecache
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from ...conditions import Values, parse_condition
from ...records import commands
from ...records.base import Place
from ...records.run import AwaitingVerdict, Paused, Resumed, Source, Stopping
from ..script.frames import user_place

if TYPE_CHECKING:
    from ..session import Probe
    from ..training.tracks import Track

QUICK_LOOP_S = 0.02
MAX_SOURCE_CHARS = 500_000
Point = Literal["backward", "before-update", "step", "script"]


class Stepper:
    def __init__(self, probe: Probe) -> None:
        self.alarmed = False
        self.condition: Callable[[Values], bool] | None = None
        self._probe = probe
        self._go = commands.Go()
        self._reason: str | None = None  # to pause at the next chance
        self._stop_reason: str | None = None
        self._contact_at = 0.0
        self._sent_sources: set[str] = set()

    def go(self, go: commands.Go) -> None:
        self._go, self._reason = go, None
        self.condition = parse_condition(go.condition) if go.condition else None

    @property
    def counts_backwards(self) -> bool:
        return self._go.backward_calls is not None

    def test_condition(self, values: Values) -> None:
        if self.condition and self.condition(values):
            self._reason = self._go.condition

    def track_stepped(self, track: Track) -> None:
        if self._go.track == track.id:
            self._reason = ""

    def script_pause(self, reason: str) -> None:
        self._obey_all()
        if self._go.script_pauses:
            self._reason = reason

    def before_next_step(self) -> None:
        """The current step has certainly ended."""
        clock, limit = self._probe.clock, self._probe.settings.max_steps
        if clock.started and self._go.step is not None and clock.step >= self._go.step:
            self._pause("step", "")
        if limit is not None and clock.step + clock.started >= limit:
            self._stop_reason = f"reached --max-steps {limit}"
        if self._stop_reason:
            self._stop()

    def checkpoint(self, point: Point) -> None:
        """A place where the script can safely wait, or end."""
        probe, clock = self._probe, self._probe.clock
        if self.condition:
            probe.drain()
        if self.alarmed:
            self._await_verdict()
        elif point == "before-update" and self._reason is None:
            return
        if point != "script" and self._can_wait() and probe.link.hold():
            return
        self._obey_all()
        go, self._contact_at = self._go, time.perf_counter()
        if self._stop_reason:
            self._stop()
        elif self._reason is not None:
            self._pause(point, self._reason)
        elif go.backward_calls is not None and clock.backward_calls >= go.backward_calls:
            self._pause(point, "")
        elif go.step is not None and clock.step + clock.step_looks_complete > go.step:
            self._pause("step", "")
        if probe.link.closed:
            probe.switch_off()

    def _can_wait(self) -> bool:
        """In a quick loop, records go in batches, and commands are looked for as often."""
        targets = (self._go.step, self._go.backward_calls, self._reason, self._stop_reason)
        idle = targets.count(None) == len(targets)
        return idle and time.perf_counter() - self._contact_at < QUICK_LOOP_S

    def _await_verdict(self) -> None:
        self._probe.drain()
        self.alarmed = False
        self._probe.emit(AwaitingVerdict())
        while (command := self._probe.link.receive(wait=True)) is not None:
            if isinstance(command, commands.Verdict):
                if command.action == "pause":
                    self._reason = "finding"
                elif command.action == "stop":
                    self._stop_reason = "stopped at the first finding"
                return
            self._obey(command)

    def _obey_all(self) -> None:
        while (command := self._probe.link.receive(wait=False)) is not None:
            self._obey(command)

    def _obey(self, command: commands.Command) -> None:
        if isinstance(command, commands.Go):
            self.go(command)
        elif isinstance(command, commands.Hold):
            self._reason = self._reason or ""
        elif isinstance(command, commands.Stop):
            self._stop_reason = command.reason
        elif isinstance(command, commands.Evaluate | commands.Inspect):
            self._probe.questions.answer(command)

    def _pause(self, point: Point, reason: str) -> None:
        probe, clock, place = self._probe, self._probe.clock, user_place()
        probe.drain()
        if self.alarmed:  # what has only just arrived
            self._await_verdict()
        self._send_source(place)
        _flush_output()
        began = time.perf_counter()
        probe.emit(
            Paused(
                step=clock.step,
                microbatch=clock.microbatch,
                backward_calls=clock.backward_calls,
                point=point,
                reason=reason,
                place=place,
            )
        )
        try:
            while not self._stop_reason:
                command = probe.link.receive(wait=True) or commands.Stop("tui has gone")
                self._obey(command)
                if isinstance(command, commands.Go):
                    break
        finally:  # a signal handler of the script's may raise
            clock.paused_s += time.perf_counter() - began
            probe.emit(Resumed())
            probe.link.flush()
        if self._stop_reason:
            self._stop()

    def _send_source(self, place: Place | None) -> None:
        if place and place.file not in self._sent_sources:
            self._sent_sources.add(place.file)
            text = "".join(linecache.getlines(place.file))[:MAX_SOURCE_CHARS]
            self._probe.emit(Source(file=place.file, text=text))

    def _stop(self) -> None:
        """A script that swallows the exit gets it again at its next backward or step."""
        self._probe.drain()
        self._probe.emit(Stopping(reason=self._stop_reason or ""))
        self._probe.link.flush()
        self._probe.stopping = True
        raise SystemExit(0)


def _flush_output() -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        try:
            if stream:
                stream.flush()
        except (OSError, ValueError):
            pass
