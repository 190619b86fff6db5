"""What the reports share that are written once, when the run has ended."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from engine.records.base import Record
from engine.records.run import Finding, RunEnded, RunStarted

from ..text import clean, location
from ..wording import samples_line
from .gates import Gates
from .outcome import Outcome


class Document:
    """A sink that writes one file."""

    def __init__(self, path: Path, warn: Callable[[str], None], gates: Gates | None = None) -> None:
        self.failed = False
        self._path = path
        self._warn = warn
        self._outcome = Outcome(gates)

    def __call__(self, record: Record) -> None:
        self._outcome(record)
        if isinstance(record, RunStarted):
            # If we are killed, an earlier run's report must not pass for this one's.
            with suppress(OSError):
                if self._path.is_file() and not self._path.is_symlink():
                    self._path.unlink()
        elif isinstance(record, RunEnded):
            try:
                self._path.write_text(self._text(record), encoding="utf-8")
            except OSError as error:
                self.failed = True
                self._warn(f"cannot write the report {self._path}: {error.strerror}")

    def _text(self, end: RunEnded) -> str:
        raise NotImplementedError


def finding_lines(finding: Finding, cwd: str | None) -> list[str]:
    """All that a finding says, cleaned."""
    where = [f"step {finding.step}"]
    if finding.count > 1:
        where.append(f"{finding.count:,} times")
    if finding.ranks:
        where.append(f"rank{'s' * (len(finding.ranks) > 1)} {', '.join(map(str, finding.ranks))}")
    if finding.file:
        where.append(location(finding.file, finding.line, cwd))
    if finding.script:
        where.append(f"in {finding.script}")
    if finding.test:
        where.append(f"in {finding.test}")
    lines = [finding.message, ", ".join(where), samples_line(finding)]
    lines += [*finding.evidence, finding.remedy]
    return [clean(line) for line in lines if line]
