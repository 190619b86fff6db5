"""Wires a live run to its views and reports, and sees it to its end."""

from __future__ import annotations

import os
import shlex
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from engine import recording
from engine.records.commands import Go
from engine.runner.console import Console
from engine.runner.live import LiveRun
from engine.runner.pipeline import Sink
from engine.runner.plan import RunPlan
from engine.runner.streams import Streams

from ..reports.jsonl import JsonLines
from ..reports.report import Report
from ..reports.text import TextLog
from .errors import Refusal
from .signals import Signals

if TYPE_CHECKING:
    from engine.history import History

POLL_S = 0.2
STALLED_READER_S = 5.0  # once we are told to end and the script has, before its output is dropped


@dataclass(frozen=True, kw_only=True)
class Outputs:
    fail_on: str
    format: str | None
    every: int | None
    report: str | None
    junit: str | None
    record: str | None
    force: bool


class Supervisor:
    """A restart replaces the run, its log and its recorder: the newest decide the exit status."""

    _run: LiveRun
    _log: TextLog
    _recorder: recording.Recorder
    _history: History

    def __init__(self, plan: RunPlan, outputs: Outputs, notes: list[str]) -> None:
        self._plan = plan
        self._outputs = outputs
        self._notes = notes  # lines that wait until the terminal is ours
        self._console = Console()
        self._signals = Signals()
        self._restarting = threading.Lock()
        self._dashboard_open = plan.interactive

    def run(self) -> int:
        """The exit status."""
        self._launch(self._plan, self._outputs.force)
        if self._plan.interactive:
            self._show_dashboard()
        self._signals.follow_the_terminal()
        self._wait()
        self._recorder.close()
        self._close_log()
        self._wait()
        return self._log.outcome.exit_status(self._outputs.fail_on)

    def _launch(self, plan: RunPlan, force: bool) -> None:
        try:
            recorder = recording.Recorder(self._outputs.record, force, self._warn)
            run = LiveRun(plan, self._streams(), self._console)
        except recording.RecordingError as error:
            raise Refusal(str(error)) from None
        except OSError as error:
            raise Refusal(f"cannot start the script: {error}") from None
        self._run, self._recorder = run, recorder
        run.start(self._sinks())
        self._signals.direct_to(run)

    def _streams(self) -> Streams:
        if self._plan.interactive:
            return Streams.own_terminal()
        if self._outputs.format == "jsonl":
            return Streams.captured(self._console)
        return Streams.passed_through(self._console)

    def _sinks(self) -> list[Sink]:
        outputs, out, err = self._outputs, self._console.out, self._console.err
        jsonl = outputs.format == "jsonl"
        colour = err.is_terminal and not os.environ.get("NO_COLOR") and not _dumb_terminal()
        self._log = TextLog(err.write_line, outputs.every or (0 if jsonl else None), colour)
        self._log.quiet = self._plan.interactive
        self._log.notes = self._notes
        sinks: list[Sink] = [self._log, self._recorder.feed]
        if jsonl:
            sinks.append(JsonLines(lambda text: out.write(text.encode())))
        if outputs.format == "github":
            from ..reports.github import GitHub

            sinks.append(GitHub(lambda text: out.write_line(text.removesuffix("\n")), self._warn))
        if outputs.junit:
            from ..reports.junit import JUnit

            sinks.append(JUnit(Path(outputs.junit), outputs.fail_on, self._warn))
        if outputs.report:
            sinks.append(Report(Path(outputs.report), self._warn))
        if self._plan.interactive:
            from engine.history import History

            self._history = History()
            self._history.archive = self._recorder.archive
            for note in self._notes:
                self._history.add_notice(note)
            sinks.append(self._history.feed)
        return sinks

    def _warn(self, text: str) -> None:
        if self._dashboard_open:
            self._notes.append(text)
            self._history.add_notice(text)
        else:
            self._log.say(text, "warning")

    def _show_dashboard(self) -> None:
        signals, why = self._signals, ""
        try:
            from ..dashboard import show

            show(
                self._history,
                self._run,
                restart=self._restart,
                closing=lambda: signals.hung_up or signals.asked_to_end,
            )
        except Exception as error:  # our failure must not end the run
            why = f"the dashboard failed with {error!r}"
        if signals.drop_lost_terminal():
            self._run.hung_up, why = True, "the terminal closed"
        elif signals.asked_to_end:
            why = why or "a signal closed the dashboard"
        with self._restarting:
            self._dashboard_open = False
        if why:
            self._log.say(why if self._run.finished else f"{why}; going on headless")
            self._log.wake()
            self._run.detach(why)
        elif not self._run.stop_reason:
            self._run.stop()

    def _restart(self, step: int | None) -> tuple[History, LiveRun]:
        if not self._run.stop_reason:
            self._run.stop("stopped for a restart")
        self._run.wait()
        with self._restarting:
            if self._dashboard_open:
                self._recorder.close()
                go = self._plan.first_go if step is None else Go(step=step, script_pauses=True)
                self._launch(replace(self._plan, first_go=go), force=True)
            return self._history, self._run

    def _wait(self) -> None:
        """Until the run has ended and all is written, which a stalled reader can prevent."""
        deadline = None
        while not (self._run.wait(POLL_S) and self._console.flush(POLL_S)):
            if self._signals.asked_to_end and self._run.exited:
                deadline = deadline or time.monotonic() + STALLED_READER_S
                if time.monotonic() > deadline:
                    self._console.abandon()

    def _close_log(self) -> None:
        log, path = self._log, self._recorder.path
        if not log.summarised:
            log.wake()
            log.show_last_output()
            log.summary()
        if path is None:
            return
        if self._plan.trace_step is not None and (verdict := recording.repeat_verdict(path)):
            log.say(verdict)
        named = self._outputs.record is not None
        where = f" {shlex.quote(str(self._recorder.run_path))}" if named else ""
        log.say(f"to look again: tui open{where}")


def _dumb_terminal() -> bool:
    return os.environ.get("TERM") == "dumb"
