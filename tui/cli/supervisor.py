"""Wires a live run to its views and reports, and sees it to its end."""

from __future__ import annotations

import os
import shlex
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from engine import recording
from engine.recording.comparison import Comparison
from engine.recording.folders import state_folder
from engine.records.base import Record
from engine.records.commands import Go
from engine.runner.console import Console
from engine.runner.live import LiveRun
from engine.runner.pipeline import Sink
from engine.runner.plan import RunPlan
from engine.runner.streams import Streams
from engine.runner.written_files import WrittenFiles

from ..reports.gates import Gate, GateResult, Gates
from ..reports.jsonl import JsonLines
from ..reports.report import Report
from ..reports.text import TextLog
from .errors import Refusal
from .notify import Notifier
from .signals import Signals

if TYPE_CHECKING:
    from engine.history import History

POLL_S = 0.2
RECORDER_POLL_S = 0.01
STALLED_READER_S = 5.0  # once we are told to end and the script has, before its output is dropped


@dataclass(frozen=True, kw_only=True)
class Outputs:
    fail_on: str
    gates: tuple[Gate, ...]
    fail_fast: bool
    notify: str | None
    format: str | None
    every: int | None
    report: str | None
    junit: str | None
    record: str | None
    force: bool


class _Document(Protocol):
    failed: bool

    def __call__(self, record: Record) -> None: ...


class Supervisor:
    """Implements the dashboard's `Restarter`.

    A restart replaces the run, its log and its recorder: the newest decide the exit status.
    """

    _run: LiveRun
    _log: TextLog
    _recorder: recording.Recorder
    _history: History
    _documents: list[_Document]

    def __init__(self, plan: RunPlan, outputs: Outputs, notes: list[str]) -> None:
        self._outputs = outputs
        self._notes = notes  # lines that wait until the terminal is ours
        self._console = Console()
        self._signals = Signals()
        self._plan = replace(plan, ignored_signals=self._signals.ignored)
        self._restarting = threading.Lock()
        self._dashboard_open = plan.interactive
        self._written: WrittenFiles | None = None
        self._comparison: recording.RestartComparison | None = None
        self._notifier = Notifier(outputs.notify, self._warn) if outputs.notify else None

    def run(self) -> int:
        """The exit status."""
        self._launch(self._plan, self._outputs.force)
        if self._plan.interactive:
            self._show_dashboard()
        self._signals.follow_the_terminal()
        self._wait()
        self._recorder.close()
        self._close_log()
        if self._notifier:
            self._notifier.close()
        self._wait()
        if self._written:
            self._written.close()
        console = self._console
        if error := console.out.error or console.err.error:
            self._log.say(f"output was lost: {error.strerror}", "error")
            console.flush(STALLED_READER_S)
        return self._exit_status()

    def _exit_status(self) -> int:
        lost = self._console.out.error or self._console.err.error
        failed = any(document.failed for document in self._documents)
        unrecorded = self._outputs.record is not None and self._recorder.failed
        all_was_written = not (lost or failed or unrecorded or self._run.sink_failed)
        return self._log.outcome.exit_status(self._outputs.fail_on, all_was_written)

    def _launch(self, plan: RunPlan, force: bool) -> None:
        try:
            recorder = recording.Recorder(self._outputs.record, force, self._warn)
            if plan.interactive and not self._written:
                self._written = WrittenFiles(plan.argv[1:])
            streams, writes_log = self._streams(), self._written.log if self._written else None
            run = LiveRun(
                plan, streams, self._console, self._warn, self._tell_of_waiting, writes_log
            )
        except recording.RecordingError as error:
            raise Refusal(str(error)) from None
        except OSError as error:
            raise Refusal(f"cannot start the script: {error}") from None
        self._run, self._recorder = run, recorder
        run.start(self._sinks(streams), self._screen())
        self._signals.direct_to(run)

    def _streams(self) -> Streams:
        if self._plan.interactive:
            return Streams.own_terminal()
        if self._outputs.format == "jsonl":
            return Streams.captured(self._console)
        return Streams.passed_through(self._console)

    def _sinks(self, streams: Streams) -> list[Sink]:
        outputs, out, err = self._outputs, self._console.out, self._console.err
        jsonl = outputs.format == "jsonl"
        colour = err.is_terminal and not os.environ.get("NO_COLOR") and not _dumb_terminal()
        gates = Gates(outputs.gates)
        gates.on_failure = self._gate_failed
        self._log = TextLog(err.write_line, outputs.every or (0 if jsonl else None), colour, gates)
        self._log.quiet = self._plan.interactive
        self._log.notes = self._notes
        sinks: list[Sink] = [gates, self._log, self._recorder.feed]
        documents: list[_Document] = []
        if jsonl:
            sinks.append(JsonLines(lambda text: out.write(text.encode())))
        if outputs.format == "github":
            from ..reports.github import GitHub

            github = GitHub(lambda text: out.write_line(text.removesuffix("\n")), self._warn, gates)
            for channel in streams.channels:
                channel.rewrite = github.mask_gate()
            documents.append(github)
        if outputs.junit:
            from ..reports.junit import JUnit

            documents.append(JUnit(Path(outputs.junit), outputs.fail_on, self._warn, gates))
        if outputs.report:
            documents.append(Report(Path(outputs.report), self._warn, gates))
        self._documents = documents
        sinks += documents
        if self._notifier:  # last, so that its command finds the reports written
            sinks.append(self._notifier.sink(self._log.outcome, self._exit_status))
        return sinks

    def _gate_failed(self, result: GateResult) -> None:
        self._log.gate_failed(result)
        if self._dashboard_open:
            self._history.add_notice(result.line)
        run = self._run
        is_ending = run.stop_reason or run.exited or self._signals.asked_to_end
        if self._outputs.fail_fast and not is_ending:
            run.stop(f"--fail-fast, at {result.name}")

    def _screen(self) -> Sink | None:
        if not self._plan.interactive:
            return None
        from engine.history import History

        self._history = History()
        self._history.archive = self._recorder.archive
        for note in self._notes:
            self._history.add_notice(note)
        return self._history.feed

    def _tell_of_waiting(self, text: str) -> None:
        """The dashboard says in its own words that the script is ending."""
        if not self._dashboard_open:
            self._log.say(text)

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
                restarter=self,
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

    def files_at_risk(self) -> list[str]:
        outputs = self._outputs
        ours = [outputs.report, outputs.junit, str(state_folder()), self._run.private_folder]
        found = self._written.find(filter(None, ours)) if self._written else []
        return [path for path in found if not recording.is_recording(Path(path))]

    def restart(self, step: int | None) -> tuple[History, LiveRun, Comparison | None]:
        self._run.wait()
        with self._restarting:
            if self._dashboard_open:
                earlier = self._recorder
                earlier.close()
                earlier.make_way()
                go = self._plan.first_go if step is None else Go(step=step, script_pauses=True)
                self._launch(replace(self._plan, first_go=go), force=True)
                self._compare_with(earlier.path)
            return self._history, self._run, self._comparison.found if self._comparison else None

    def _compare_with(self, earlier: Path | None) -> None:
        if self._comparison:
            self._comparison.close()
            self._comparison = None
        while self._history.state().run is None and not self._run.wait(RECORDER_POLL_S):
            pass  # the recorder has made its file once the history has the first record
        if earlier and self._recorder.path:
            with suppress(recording.RecordingError):
                self._comparison = recording.RestartComparison(earlier, self._recorder.path)

    def _wait(self) -> None:
        """Until the run has ended and all is written, which a stalled reader can prevent."""
        deadline = None
        while not (self._run.wait(POLL_S) and self._console.flush(POLL_S)):
            if not (self._signals.asked_to_end and self._run.exited) or self._console.flush(POLL_S):
                deadline = None
            elif deadline is None:
                deadline = time.monotonic() + STALLED_READER_S
            elif time.monotonic() > deadline:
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
