"""`--report FILE`: one JSON document about the whole run."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from engine.records.base import Record
from engine.records.run import RunEnded, RunStarted

from .jsonl import finding_fields
from .outcome import Outcome

VERSION = 1


class Report:
    """A sink."""

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self._path = path
        self._warn = warn
        self._outcome = Outcome()

    def __call__(self, record: Record) -> None:
        self._outcome(record)
        if isinstance(record, RunStarted):
            # If we are killed, an earlier run's report must not pass for this one's.
            with suppress(OSError):
                if self._path.is_file() and not self._path.is_symlink():
                    self._path.unlink()
        elif isinstance(record, RunEnded):
            text = json.dumps(self._document(record), indent=2, allow_nan=False) + "\n"
            try:
                with self._path.open("w") as file:
                    file.write(text)
            except OSError as error:
                self._warn(f"cannot write the report {self._path}: {error.strerror}")

    def _document(self, end: RunEnded) -> dict[str, Any]:
        start = self._outcome.start
        findings = [finding_fields(finding) for finding in self._outcome.findings]
        for finding in findings:
            del finding["withdrawn"]
        return {
            "version": VERSION,
            "status": end.status,
            "exit_code": end.exit_code,
            "signal": end.signal,
            "message": end.message,
            "argv": start.argv if start else None,
            "seed": start.seed if start else None,
            "duration_s": round(end.duration_s, 3),
            "backward_calls": end.backward_calls,
            "optimizer_steps": end.optimizer_steps,
            "findings": findings,
            "unchecked": self._outcome.unchecked,
        }
