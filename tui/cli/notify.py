"""`--notify COMMAND`: runs the user's command at each new finding and at the end."""

import json
import os
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from engine.records.base import Record
from engine.records.run import Finding, RunEnded
from engine.runner.redaction import Redactor

from ..reports.jsonl import finding_fields, plain
from ..reports.outcome import Outcome
from ..reports.report import report_fields
from ..reports.text import headline
from ..text import clean

MAX_CALLS = 20  # for each severity, so that a flood of warnings hides no error
CALL_S = 30.0
EXIT_S = 10.0  # the most that our exit waits. Findings get half, so that the end is always told.
POLL_S = 0.05
STDERR_BYTES = 65_536  # read at a time, and kept


class Notifier:
    """Makes the calls on a thread of its own, one at a time and in order."""

    def __init__(self, command: str, warn: Callable[[str], None]) -> None:
        self._command = command
        self._warn = warn
        self._has_warned = False
        self._events: SimpleQueue[dict[str, Any] | None] = SimpleQueue()
        self._closed_at = float("inf")
        self._thread = threading.Thread(target=self._serve, name="notify", daemon=True)
        self._thread.start()

    def sink(
        self,
        outcome: Outcome,
        exit_status: Callable[[], int],
        whereabouts: Callable[[], dict[str, str | None]] = dict,
    ) -> Callable[[Record], None]:
        """For one run, which `whereabouts` help to find. `outcome` must have each record first."""
        told: defaultdict[str, set[int]] = defaultdict(set)  # ids, by severity

        def send(kind: str, text: str, fields: dict[str, Any]) -> None:
            argv = outcome.start.argv if outcome.start else []
            text = clean(f"{shlex.join(argv)}: {text}")
            common = {"type": kind, "text": text, "argv": plain(argv), **plain(whereabouts())}
            self._events.put(common | fields)

        def notify(record: Record) -> None:
            if isinstance(record, Finding) and not record.withdrawn:
                alike = told[record.severity]
                is_news = record.id not in alike and record.id not in told["error"]
                if is_news and len(alike) < MAX_CALLS:
                    alike.add(record.id)
                    text = f"{record.severity} {record.rule} at step {record.step}"
                    send("finding", f"{text}: {record.message}", finding_fields(record))
            elif isinstance(record, RunEnded):
                fields = {**report_fields(outcome, record), "exit_status": exit_status()}
                send("end", headline(outcome), fields)

        return notify

    def close(self) -> None:
        self._closed_at = time.monotonic()
        self._events.put(None)
        self._thread.join(EXIT_S + 10 * POLL_S)  # with time to kill the last call

    def _serve(self) -> None:
        while event := self._events.get():
            try:
                trouble = self._call(event)
            except OSError as error:
                trouble = f"could not be run: {error.strerror}"
            if trouble and not self._has_warned:
                self._has_warned = True
                self._warn(f"the --notify command {trouble}. Further failures are not told.")

    def _call(self, event: dict[str, Any]) -> str:
        """What went wrong, if anything."""
        started_at = time.monotonic()
        after_close_s = EXIT_S if event["type"] == "end" else EXIT_S / 2

        def is_late() -> bool:
            return time.monotonic() > min(started_at + CALL_S, self._closed_at + after_close_s)

        if is_late():
            return "was too slow to be told of every finding"
        with tempfile.TemporaryFile() as stdin:  # unlike a pipe, it waits for no reader
            stdin.write(json.dumps(event, allow_nan=False).encode() + b"\n")
            stdin.seek(0)
            process = subprocess.Popen(
                self._command,
                shell=True,  # the user's own words, and none of the run's
                stdin=stdin,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                start_new_session=True,  # away from the terminal, and from the job's signals
            )
        stderr = _wait(process, is_late)
        if process.returncode is None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            return f"had not ended after {time.monotonic() - started_at:.0f} s, and was killed"
        return self._failure(process.returncode, stderr) if process.returncode else ""

    def _failure(self, code: int, stderr: bytes) -> str:
        redactor = Redactor.for_run(self._command.split(), os.environ)
        last_line = redactor.text(stderr.decode(errors="replace")).strip().rpartition("\n")[2]
        how = f"exited with status {code}" if code > 0 else f"was killed by signal {-code}"
        return f"{how} ({last_line})" if last_line else how


def _wait(process: subprocess.Popen[bytes], is_late: Callable[[], bool]) -> bytes:
    """Until it ends or is late, and not for what it leaves in the background. Gives its stderr."""
    assert process.stderr is not None
    kept = b""
    with process.stderr as pipe:
        os.set_blocking(pipe.fileno(), False)
        while process.returncode is None and not is_late():
            with suppress(subprocess.TimeoutExpired):
                process.wait(POLL_S)
            with suppress(BlockingIOError):
                kept = (kept + os.read(pipe.fileno(), STDERR_BYTES))[-STDERR_BYTES:]
    return kept
