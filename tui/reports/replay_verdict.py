"""What a replay came to, in words, in the report and in the exit status."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from engine.records.base import Record
from engine.records.capsules import Replayed
from engine.records.run import RunEnded, RunStarted

from ..text import number
from .jsonl import plain
from .outcome import FAILING, INCOMPLETE, Outcome
from .report import Report

_NEVER_REACHED = "the script ended before it"


def verdict(replayed: Replayed) -> tuple[str, str]:
    """A sentence, and its tone: "good", "warning" or "error"."""
    text, tone = _conclusion(replayed)
    why = "" if replayed.is_edited and tone == "good" else replayed.why_not
    if replayed.is_cured and replayed.is_elsewhere:
        why = "the run had another device or more ranks, so check that it fails here unchanged"
    return f"{text} ({why})" if why else text, tone


def _conclusion(replayed: Replayed) -> tuple[str, str]:
    step = f"step {replayed.step}"
    losses = f"the loss is {_loss(replayed.loss)}, and was {_loss(replayed.original_loss)}"
    if replayed.match == "none":
        return f"{step} was not replayed", "warning"
    if replayed.is_cured:
        return f"your change cures {step}, which has no NaN or Inf now: {losses}", "good"
    if replayed.is_edited and replayed.is_bad:
        same = ", and its loss matches bit for bit" * replayed.matched
        if replayed.was_bad:
            return f"your change does not cure {step}: it still has a NaN or Inf{same}", "error"
        return f"your change gives {step} a NaN or Inf: {losses}", "error"
    if replayed.was_bad and not replayed.is_bad:
        text = f"{step} did not match: it has no NaN or Inf this time, though its code is the same"
        return f"{text}; {losses}", "warning"
    if replayed.matched:
        return f"{step} replayed, and its loss matched bit for bit", "good"
    if replayed.match == "close":
        return f"{step} replayed, and matched closely but not bit for bit: {losses}", "good"
    if replayed.is_edited:
        return f"your change alters {step}: {losses}", "good"
    doubt = ", so this NaN or Inf may not be the run's" * replayed.is_bad
    return f"{step} did not match{doubt}: {losses}", "warning"


def _loss(value: float | None) -> str:
    return f"{value:.7g}" if value is not None and math.isfinite(value) else number(value)


class _ReplayReport(Report):
    replayed: Replayed

    def _fields(self, end: RunEnded) -> dict[str, Any]:
        replayed = self.replayed
        fields = {
            "step": replayed.step,
            "matched": replayed.matched,
            "match": replayed.match,
            "loss": replayed.loss,
            "original_loss": replayed.original_loss,
            "edited": replayed.is_edited,
            "cured": replayed.is_cured,
            "message": verdict(replayed)[0],
        }
        return {**super()._fields(end), "replay": plain(fields)}


class ReplayResult:
    """A sink for one replay. A restart begins it afresh."""

    def __init__(
        self, step: int, is_changed: bool, report: Path | None, warn: Callable[[str], None]
    ) -> None:
        """`is_changed`: the script gets other arguments than it had, which counts as an edit."""
        self._unreached = Replayed(step=step, match="none", why_not=_NEVER_REACHED)
        self._is_changed, self._path, self._warn = is_changed, report, warn
        self._begin()

    def _begin(self) -> None:
        self.outcome, self.replayed = Outcome(), self._unreached
        self._report = self._path and _ReplayReport(self._path, self._warn)

    def __call__(self, record: Record) -> None:
        if isinstance(record, RunStarted):
            self._begin()
        elif isinstance(record, Replayed) and self.replayed.match == "none":
            self.replayed = replace(record, is_edited=record.is_edited or self._is_changed)
        self.outcome(record)
        if self._report:
            self._report.replayed = self.replayed
            self._report(record)

    @property
    def is_conclusive(self) -> bool:
        return verdict(self.replayed)[1] != "warning"

    @property
    def lacks_origin(self) -> bool:
        """The value may have arisen before the part of the step that a replay runs."""
        bad = [finding for finding in self.outcome.findings if finding.rule == "non-finite"]
        return any(finding.certainty == "unknown" for finding in bad)

    @property
    def ended_untrained(self) -> bool:
        """As a script does that finds its own final checkpoint, or its output folder in use."""
        end: RunEnded | None = self.outcome.end
        is_own_end = end is not None and end.status != "stopped" and not end.signal
        return is_own_end and self.replayed.match == "none" and not (end and end.backward_calls)

    def exit_status(self, fail_on: str) -> int:
        """Once the step has run, how the script takes being stopped there does not count."""
        end = self.outcome.end
        if self.replayed.match == "none":
            return (end.exit_code if end else 0) or INCOMPLETE
        severities = {finding.severity for finding in self.outcome.findings}
        if not (severities | ({"error"} if self.replayed.is_bad else set())).isdisjoint(
            FAILING[fail_on]
        ):
            return 1
        is_written = not (self._report and self._report.failed)
        return 0 if self.is_conclusive and is_written else INCOMPLETE
