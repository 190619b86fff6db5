"""What a run says in words: findings, what went unchecked, source files and answers."""

from typing import TypeVar

from ..records.base import Record
from ..records.inspection import Evaluation, Inspection
from ..records.run import Finding, Source, Unchecked

MAX_FINDINGS = 3_000
MAX_UNCHECKED = 500
MAX_SOURCES = 64
MAX_ANSWERS = 64

K = TypeVar("K")
V = TypeVar("V")


class Notes:
    def __init__(self) -> None:
        self.findings: dict[int, Finding] = {}
        self.unchecked: dict[tuple[int, str], str] = {}
        self.sources: dict[str, str] = {}
        self.answers: dict[int, Inspection | Evaluation] = {}
        self.notices: dict[str, None] = {}

    def feed(self, record: Record) -> None:
        if isinstance(record, Finding):
            if record.withdrawn:
                self.findings.pop(record.id, None)
            elif record.id in self.findings or len(self.findings) < MAX_FINDINGS:
                self.findings[record.id] = record
            else:
                self.notices[f"Only the first {MAX_FINDINGS:,} findings are shown."] = None
        elif isinstance(record, Unchecked):
            key = record.rank, record.key
            if key in self.unchecked or len(self.unchecked) < MAX_UNCHECKED:
                self.unchecked[key] = record.text
            else:
                self.notices[f"Only the first {MAX_UNCHECKED} unchecked items are shown."] = None
        elif isinstance(record, Source):
            _keep_latest(self.sources, record.file, record.text, MAX_SOURCES)
        elif isinstance(record, Inspection | Evaluation):
            _keep_latest(self.answers, record.request, record, MAX_ANSWERS)


def _keep_latest(kept: dict[K, V], key: K, value: V, limit: int) -> None:
    kept[key] = value
    if len(kept) > limit:
        del kept[next(iter(kept))]
