"""What a run says in words: findings, what went unchecked, source files and answers."""

from collections.abc import Hashable
from typing import TypeVar

from ..records.base import Record
from ..records.capsules import Capsule, Replayed
from ..records.gates import GateResult
from ..records.inspection import Answer
from ..records.run import Finding, Source, Unchecked
from ..records.spikes import Spike
from ..records.trends import Suspicion
from ..records.viewers import Notice, Seat

MAX_FINDINGS = 3_000
MAX_SPIKES = 1_000
MAX_UNCHECKED = 500
MAX_SOURCES = 64
MAX_ANSWERS = 64
MAX_GATES = 200
MAX_CAPSULES = 1_000
MAX_NOTICES = 50

K = TypeVar("K")
V = TypeVar("V")


class Notes:
    def __init__(self) -> None:
        self.findings: dict[int, Finding] = {}
        self.suspicions: dict[int, Finding] = {}
        self.spikes: dict[Hashable, Spike] = {}
        self.unchecked: dict[tuple[int, str], str] = {}
        self.sources: dict[str, str] = {}
        self.answers: dict[int, Answer] = {}
        self.gates: dict[Hashable, GateResult] = {}
        self.capsules: dict[Hashable, Capsule] = {}
        self.replayed: Replayed | None = None
        self.seat = Seat()
        self.notices: dict[str, None] = {}

    def add_notice(self, text: str) -> None:
        if len(self.notices) < MAX_NOTICES:
            self.notices[text] = None

    def feed(self, record: Record) -> None:
        if isinstance(record, Finding):
            if record.withdrawn:
                self.findings.pop(record.id, None)
            elif record.id in self.findings or len(self.findings) < MAX_FINDINGS:
                self.findings[record.id] = record
            else:
                self.notices[f"Only the first {MAX_FINDINGS:,} findings are shown."] = None
        elif isinstance(record, Suspicion):
            if record.finding.withdrawn:
                self.suspicions.pop(record.finding.id, None)
            else:
                _keep_latest(self.suspicions, record.finding.id, record.finding, MAX_FINDINGS)
        elif isinstance(record, Spike):
            _keep_latest(self.spikes, record.identity(), record, MAX_SPIKES)
        elif isinstance(record, Unchecked):
            key = record.rank, record.key
            if key in self.unchecked or len(self.unchecked) < MAX_UNCHECKED:
                self.unchecked[key] = record.text
            else:
                self.notices[f"Only the first {MAX_UNCHECKED} unchecked items are shown."] = None
        elif isinstance(record, Source):
            _keep_latest(self.sources, record.file, record.text, MAX_SOURCES)
        elif isinstance(record, Answer):
            _keep_latest(self.answers, record.request, record, MAX_ANSWERS)
        elif isinstance(record, GateResult):
            _keep_latest(self.gates, record.identity(), record, MAX_GATES)
        elif isinstance(record, Capsule):
            _keep_latest(self.capsules, record.identity(), record, MAX_CAPSULES)
        elif isinstance(record, Replayed):
            self.replayed = record
        elif isinstance(record, Seat):
            self.seat = record
        elif isinstance(record, Notice):
            self.add_notice(record.text)


def _keep_latest(kept: dict[K, V], key: K, value: V, limit: int) -> None:
    kept[key] = value
    if len(kept) > limit:
        del kept[next(iter(kept))]
