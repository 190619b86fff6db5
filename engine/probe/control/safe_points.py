"""Obeys the runner's commands at the places where the script can safely wait, or end."""

import contextlib
import linecache
import sys
from collections.abc import Callable
from typing import Any

from ...records import commands
from ...records.base import Place, Record, StepRecord
from ...records.logs import AwaitedNames
from ...records.run import AwaitingVerdict, Paused, Resumed, Source, Stopping
from ..compat.modes import in_backward, unobserved
from ..script.frames import user_place
from ..training.clock import Point, wall_s
from ..training.state import LoopState
from .breakpoint import Breakpoint
from .connection import Connection
from .questions import Questions

QUICK_LOOP_S = 0.02
UNATTENDED_LOOP_S = 0.2  # with no viewer, no key waits for an answer
MAX_SOURCE_CHARS = 500_000


class SafePoints:
    def __init__(
        self,
        state: LoopState,
        connection: Connection,
        questions: Questions,
        settings: commands.Settings,
        on_runner_gone: Callable[[], None],
        on_resume: Callable[[int | None], None],
    ) -> None:
        self._state, self._connection, self._questions = state, connection, questions
        self._settings, self._on_runner_gone = settings, on_runner_gone
        self._on_resume = on_resume
        self._drain = unobserved(state.readback.drain)
        self._verdicts = "alarms" if settings.await_verdicts else "never"
        self._batch_s = QUICK_LOOP_S if settings.await_verdicts else UNATTENDED_LOOP_S
        self.reset()

    def reset(self) -> None:
        self.has_stopped = False  # the script has been told to end
        self._go = commands.Go()
        self._steps_at_go = 0  # of all optimizers
        self._condition: Breakpoint | None = None
        self._met_at: int | None = None  # the step at which the condition held
        self._awaited: list[str] = []
        self._reason: str | None = None  # to pause at the next chance
        self._stop_reason: str | None = None
        self._last_words: str | None = None  # the reason of a last pause, and of the end after it
        self._contact_at = 0.0
        self._sent_sources: set[str] = set()

    def record_sent(self, record: Record) -> None:
        if self._condition and isinstance(record, StepRecord):
            if self._condition.is_met_by(record):
                self._reason, self._met_at = self._go.condition, record.step
            self._tell_awaited()

    def _tell_awaited(self) -> None:
        awaited = self._condition.awaited if self._condition else []
        if awaited != self._awaited:
            self._awaited = awaited
            self._connection.emit(AwaitedNames(names=awaited))

    def script_pause(self, reason: str) -> None:
        self._obey_all()
        if self._go.script_pauses:
            self._reason = reason

    def end_soon(self, reason: str) -> None:
        """At the next chance the script pauses if a viewer drives it, and after that it ends."""
        self._last_words = reason
        self._contact_at = 0.0

    def reach(self, point: Point) -> None:
        """It may block for a long time, or raise SystemExit."""
        if self._connection.first_go:
            self._obey(self._connection.first_go)
        if in_backward():
            return
        if self._condition:
            self._drain()
        if point == "next-step":
            self._before_next_step()
            return
        is_update = point == "before-update"
        if self._is_alarmed or (is_update and self._verdicts == "updates"):
            self._await_verdict()
        if is_update:
            if self._go.update:
                self._reason = self._reason or ""
            elif self._reason is None and not self._stop_reason:
                return
        if point == "script" or not (self._can_wait() and self._connection.link.hold()):
            self._look_for_commands(point)

    @property
    def _is_alarmed(self) -> bool:
        return self._connection.is_alarmed and self._verdicts != "never"

    def _before_next_step(self) -> None:
        """The current step has certainly ended."""
        clock, limit = self._state.clock, self._settings.max_steps
        if self._verdicts != "never" and self._connection.world_size > 1 and clock.started:
            self._obey_all()  # the last chance to join a paused rank before a backward's collective
            if self._reason is not None:
                self._pause("step", self._reason)
        if clock.started and self._met_at is not None and self._met_at <= clock.step:
            self._pause("step", self._reason or "")  # for what was logged after its update
        if clock.started and self._go.step is not None and clock.step >= self._go.step:
            self._pause("step", "")
        if limit is not None and clock.step + clock.started >= limit:
            self._stop_reason = f"reached --max-steps {limit}"
        if self._stop_reason:
            self._stop()

    def _look_for_commands(self, point: Point) -> None:
        self._obey_all()
        go, clock, self._contact_at = self._go, self._state.clock, wall_s()
        if self._last_words and point != "before-update" and not self._stop_reason:
            if go.script_pauses:
                self._pause("step", self._last_words)
            self._stop_reason = self._last_words
        if self._stop_reason:
            self._stop()
        elif self._reason is not None:
            self._pause(point, self._reason)
        elif self._is_at_target():
            self._pause(point, "")
        elif go.step is not None and clock.step + clock.step_looks_complete > go.step:
            self._pause("step", "")
        if self._connection.link.closed:
            self._on_runner_gone()

    def _is_at_target(self) -> bool:
        go, state = self._go, self._state
        if go.backward_calls is not None and state.clock.backward_calls >= go.backward_calls:
            return True
        tracks = () if go.track is None else state.tracks
        return any(t.id == go.track and t.last_step_number >= self._steps_at_go for t in tracks)

    def _can_wait(self) -> bool:
        """In a quick loop, records go in batches, and commands are looked for as often."""
        go = self._go
        targets = (go.step, go.backward_calls, go.track, self._reason, self._stop_reason)
        return targets.count(None) == len(targets) and wall_s() - self._contact_at < self._batch_s

    def _await_verdict(self) -> None:
        self._drain()
        self._connection.is_alarmed = False
        self._connection.emit(AwaitingVerdict())
        while (command := self._connection.link.receive(wait=True)) is not None:
            if isinstance(command, commands.Verdict):
                if command.action == "pause":
                    self._reason = "finding"
                elif command.action == "stop":
                    self._stop_reason = "stopped at the first finding"
                return
            self._obey(command)

    def _obey_all(self) -> None:
        if self._connection.first_go:
            self._obey(self._connection.first_go)
        while (command := self._connection.link.receive(wait=False)) is not None:
            self._obey(command)

    def _obey(self, command: commands.Command) -> None:
        if isinstance(command, commands.Go):
            self._go, self._reason, self._connection.first_go = command, None, None
            self._steps_at_go = self._state.clock.optimizer_steps
            logged, self._met_at = self._state.logbook.sources, None
            self._condition = Breakpoint(command.condition, logged) if command.condition else None
            self._tell_awaited()
        elif isinstance(command, commands.Hold):
            self._reason = self._reason or ""
        elif isinstance(command, commands.Attend):
            self._verdicts, stops_at_faults = command.verdicts, command.verdicts != "never"
            self._batch_s = (
                QUICK_LOOP_S if stops_at_faults or command.keeps_step else UNATTENDED_LOOP_S
            )
            self._state.attend(stops_at_faults, command.keeps_step)
        elif isinstance(command, commands.Stop):
            self._stop_reason = command.reason
        elif isinstance(command, commands.Question):
            self._connection.emit(self._questions.answer(command))

    def _pause(self, point: Any, reason: str) -> None:
        connection, clock, place = self._connection, self._state.clock, user_place()
        self._drain()
        if self._is_alarmed:  # by what has only just arrived
            self._await_verdict()
        self._send_source(place)
        _flush_output()
        began = wall_s()
        connection.emit(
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
                command = connection.link.receive(wait=True) or commands.Stop(reason="tui has gone")
                self._obey(command)
                if isinstance(command, commands.Go):
                    break
        finally:  # a signal handler of the script's may raise
            clock.paused_s += wall_s() - began
            connection.emit(Resumed())
            connection.link.flush()
        self._on_resume(self._go.step)
        if self._stop_reason:
            self._stop()

    def _send_source(self, place: Place | None) -> None:
        if place and place.file not in self._sent_sources:
            self._sent_sources.add(place.file)
            text = "".join(linecache.getlines(place.file))[:MAX_SOURCE_CHARS]
            self._connection.emit(Source(file=place.file, text=text))

    def _stop(self) -> None:
        """A script that swallows the exit gets it again at its next backward or step."""
        self._drain()
        self._connection.emit(Stopping(reason=self._stop_reason or ""))
        self._connection.link.flush()
        self.has_stopped = True
        raise SystemExit(0)


def _flush_output() -> None:
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
