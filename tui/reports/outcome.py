"""What a run came to."""

from collections.abc import Hashable

from engine.records.base import Record
from engine.records.capsules import Capsule
from engine.records.loop import Backward, Step
from engine.records.run import UNWATCHED, Finding, RunEnded, RunStarted, Severity, Unchecked
from engine.records.spikes import Spike

from .gates import Gates

FAILING: dict[str, tuple[Severity, ...]] = {
    "error": ("error",),
    "warning": ("error", "warning"),
    "never": (),
}
INCOMPLETE = 3  # the exit status where 0 would claim more than we know
MAX_UNCHECKED = 1_000  # a sweep can make optimizers without end
MAX_SPIKES = 100  # the first are kept, since a later one may follow from an earlier


class Outcome:
    """A sink that keeps a run's start, its end, and the latest state of each finding."""

    def __init__(self, gates: Gates | None = None) -> None:
        self.gates = gates or Gates()  # a sink of its own, which all of a run's reports share
        self.start: RunStarted | None = None
        self.end: RunEnded | None = None
        self.unwatched = False  # in some process, or from some step on
        self.spike_count = 0
        self.capsules: dict[Hashable, Capsule] = {}  # a probe keeps only a few
        self._trained = False
        self._spikes: dict[Hashable, Spike] = {}
        self._findings: dict[int, Finding] = {}
        self._unchecked: dict[tuple[int, str], str] = {}
        self._overflowed = False

    def __call__(self, record: Record) -> None:
        if isinstance(record, Backward | Step):
            self._trained = True
        elif isinstance(record, Finding):
            self._findings[record.id] = record
        elif isinstance(record, Spike):
            is_known = record.identity() in self._spikes
            self.spike_count += not is_known
            if is_known or len(self._spikes) < MAX_SPIKES:
                self._spikes[record.identity()] = record
        elif isinstance(record, Capsule):
            self.capsules[record.identity()] = record
        elif isinstance(record, Unchecked):
            key = (record.rank, record.key)
            self.unwatched |= record.key == UNWATCHED
            has_room = len(self._unchecked) < MAX_UNCHECKED or record.key == UNWATCHED
            if key in self._unchecked or has_room:
                self._unchecked[key] = record.text
            else:
                self._overflowed = True
        elif isinstance(record, RunStarted):
            self.start = record
        elif isinstance(record, RunEnded):
            self.end = record
            self._trained |= bool(record.backward_calls or record.optimizer_steps)

    @property
    def findings(self) -> list[Finding]:
        """In the order in which they were found."""
        return [finding for finding in self._findings.values() if not finding.withdrawn]

    @property
    def spikes(self) -> list[Spike]:
        return list(self._spikes.values())

    @property
    def unchecked(self) -> list[str]:
        texts = list(dict.fromkeys(filter(None, self._unchecked.values())))
        return texts + [f"more than these {len(texts):,} things"] * self._overflowed

    @property
    def without_findings(self) -> str:
        """What a summary may say of a run that has none."""
        if self.unwatched:
            return "not watched in full" if self._trained else "not watched"
        return "no findings" if self._trained else "no training seen"

    def exit_status(self, fail_on: str, complete: bool = True) -> int:
        """Not `complete` if something that was asked for could not be written or read."""
        if self.end and self.end.exit_code:
            return self.end.exit_code
        gates = {result.status for result in self.gates.results}
        if "failed" in gates or any(f.severity in FAILING[fail_on] for f in self.findings):
            return 1
        unseen = (self.unwatched and fail_on != "never") or "unknown" in gates
        return INCOMPLETE if unseen or not complete else 0
