"""Wires a live run to its views and reports, and sees it to its end."""

from __future__ import annotations

import shlex
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from engine import recording
from engine.recording.cards import CardWriter
from engine.recording.comparison import Comparison
from engine.recording.folders import capsule_folder, state_folder
from engine.records.commands import Go
from engine.records.gates import GateResult
from engine.runner.console import Console
from engine.runner.live import LiveRun
from engine.runner.pipeline import Sink
from engine.runner.plan import RunPlan
from engine.runner.starts import StartKeeper
from engine.runner.streams import Streams
from engine.runner.written_files import WrittenFiles

from .errors import Refusal
from .notify import Notifier
from .outputs import Outputs, Reports
from .signals import Signals

if TYPE_CHECKING:
    from engine.history import History
    from engine.runner.controls import Controls

    from ..reports.text import TextLog

POLL_S = 0.2
RECORDER_POLL_S = 0.01
STALLED_READER_S = 5.0  # once we are told to end and the script has, before its output is dropped


class Supervisor:
    """Implements the dashboard's `Restarter`.

    A restart replaces the run, its log and its recorder: the newest decide the exit status.
    """

    _run: LiveRun
    _log: TextLog
    _recorder: recording.Recorder
    _history: History
    _reports: Reports
    _card: CardWriter

    def __init__(
        self, plan: RunPlan, outputs: Outputs, notes: list[str], sinks: Sequence[Sink] = ()
    ) -> None:
        self._outputs = outputs
        self._further_sinks = sinks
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
        self._card.close()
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
        unrecorded = self._outputs.record is not None and self._recorder.failed
        all_was_written = not (lost or self._reports.failed or unrecorded or self._run.sink_failed)
        return self._log.outcome.exit_status(self._outputs.fail_on, all_was_written)

    def _launch(self, plan: RunPlan, force: bool) -> None:
        try:
            recorder = recording.Recorder(self._outputs.record, force, self._warn)
            if not plan.replay:
                plan = replace(plan, capsule_folder=str(capsule_folder(recorder.id)))
            if plan.interactive and not (self._written or plan.replay):
                self._written = WrittenFiles(plan.argv[1:])
            streams, writes_log = self._streams(), self._written.log if self._written else None
            run = LiveRun(
                plan,
                streams,
                self._console,
                self._warn,
                self._tell_of_waiting,
                writes_log,
                self._held,
            )
        except recording.RecordingError as error:
            raise Refusal(str(error)) from None
        except OSError as error:
            raise Refusal(f"cannot start the script: {error}") from None
        self._run, self._recorder = run, recorder
        self._card = CardWriter(recorder.id, run.viewers_socket)
        run.start(self._sinks(streams), self._screen(), recorder.so_far)
        self._signals.direct_to(run)

    def _streams(self) -> Streams:
        if self._plan.interactive:
            return Streams.own_terminal()
        if self._outputs.format == "jsonl":
            return Streams.captured(self._console)
        return Streams.passed_through(self._console)

    def _sinks(self, streams: Streams) -> list[Sink]:
        recorders = [] if self._plan.replay else [self._recorder.feed, self._card.feed]
        self._reports = Reports(self._outputs, self._console, streams, self._warn, recorders)
        self._reports.gates.on_failure = self._gate_failed
        self._log = self._reports.log
        self._log.quiet = self._plan.interactive
        self._log.notes = self._notes
        sinks: list[Sink] = [StartKeeper(self._run.plan), *self._reports.sinks]
        sinks += self._further_sinks
        if self._notifier:  # last, so that its command finds the reports written
            sinks.append(
                self._notifier.sink(self._log.outcome, self._exit_status, self._whereabouts)
            )
        return sinks

    def _whereabouts(self) -> dict[str, str | None]:
        path = self._recorder.path
        where = {"run_id": self._recorder.id, "host": socket.gethostname()}
        return {**where, "recording": str(path) if path else None}

    def _gate_failed(self, result: GateResult) -> None:
        self._log.gate_failed(result)
        self._notice(result.line)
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

    def _held(self, text: str) -> None:
        if not self._dashboard_open:
            self._log.say(text, "warning")
            self._say_how_to_attach()

    def _say_how_to_attach(self) -> None:
        name = self._recorder.id if self._card.is_listed else shlex.quote(self._run.viewers_socket)
        self._log.say(f"to look into it, on {socket.gethostname()}: tui attach {name}")

    def _warn(self, text: str) -> None:
        self._notice(text)
        if self._dashboard_open:
            self._notes.append(text)
        else:
            self._log.say(text, "warning")

    def _notice(self, text: str) -> None:
        self._run.tell_viewers(text)
        if self._dashboard_open:  # it outlasts the run
            self._history.add_notice(text)

    def _show_dashboard(self) -> None:
        signals, why, detached = self._signals, "", False
        try:
            from ..dashboard import show

            detached = show(
                self._history,
                self._run.controls,
                restarter=self,
                closing=lambda: signals.hung_up or signals.asked_to_end,
            )
        except Exception as error:  # our failure must not end the run
            why = f"the dashboard failed with {error!r}"
        if signals.drop_lost_terminal():
            self._run.hung_up, why = True, "the terminal closed"
        elif signals.asked_to_end:
            why = why or "a signal closed the dashboard"
        elif not (detached or self._run.stop_reason or self._run.exited):
            why = why or "the dashboard has closed"
        with self._restarting:
            self._dashboard_open = False
        if why:
            self._log.say(why if self._run.finished else f"{why}; going on headless")
            self._log.wake()
            self._run.detach(why)
        elif detached:
            self._log.say("detached. The run goes on headless, even if this terminal closes")
            self._say_how_to_attach()
            self._log.wake()
            self._run.detach()

    def files_at_risk(self) -> list[str]:
        outputs = self._outputs
        ours = [outputs.report, outputs.junit, str(state_folder()), self._run.private_folder]
        found = self._written.find(filter(None, ours)) if self._written else []
        return [path for path in found if not recording.is_recording(Path(path))]

    def restart(self, step: int | None) -> tuple[History, Controls, Comparison | None]:
        self._run.wait()
        with self._restarting:
            if self._dashboard_open:
                earlier = self._recorder
                earlier.close()
                earlier.make_way()
                go = self._plan.first_go
                if go and step is not None and not self._plan.replay:
                    go = Go(step=step, script_pauses=go.script_pauses)
                self._launch(replace(self._plan, first_go=go), force=True)
                self._compare_with(earlier.path)
            found = self._comparison.found if self._comparison else None
            return self._history, self._run.controls, found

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
