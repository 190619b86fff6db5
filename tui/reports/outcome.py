"""What a run came to."""

from engine.records.base import Record
from engine.records.run import Finding, RunEnded, RunStarted, Severity, Unchecked

FAILING: dict[str, tuple[Severity, ...]] = {
    "error": ("error",),
    "warning": ("error", "warning"),
    "never": (),
}
MAX_UNCHECKED = 1_000  # a sweep can make optimizers without end


class Outcome:
    """A sink that keeps a run's start, its end, and the latest state of each finding."""

    def __init__(self) -> None:
        self.start: RunStarted | None = None
        self.end: RunEnded | None = None
        self._findings: dict[int, Finding] = {}
        self._unchecked: dict[tuple[int, str], str] = {}
        self._overflowed = False

    def __call__(self, record: Record) -> None:
        if isinstance(record, Finding):
            self._findings[record.id] = record
        elif isinstance(record, Unchecked):
            key = (record.rank, record.key)
            if key in self._unchecked or len(self._unchecked) < MAX_UNCHECKED:
                self._unchecked[key] = record.text
            else:
                self._overflowed = True
        elif isinstance(record, RunStarted):
            self.start = record
        elif isinstance(record, RunEnded):
            self.end = record

    @property
    def findings(self) -> list[Finding]:
        """In the order in which they were found."""
        return [finding for finding in self._findings.values() if not finding.withdrawn]

    @property
    def unchecked(self) -> list[str]:
        texts = list(dict.fromkeys(filter(None, self._unchecked.values())))
        return texts + [f"more than these {len(texts):,} things"] * self._overflowed

    def exit_status(self, fail_on: str) -> int:
        if self.end and self.end.exit_code:
            return self.end.exit_code
        return int(any(finding.severity in FAILING[fail_on] for finding in self.findings))
