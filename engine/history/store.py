"""Files each record where the views will look for it."""

from dataclasses import replace

from ..records.autograd import SavedTensors
from ..records.base import Key, Record, Snapshot
from ..records.gates import GateResult
from ..records.loop import Backward, ManualUpdate, Step
from ..records.names import Names
from ..records.run import Finding, Output, RunEnded, RunStarted, Source, Unchecked
from ..records.setup import PART_BYTES
from ..records.trends import Suspicion
from ..records.updates import Twin, UpdateChecked
from ..records.viewers import Notice, Seat
from .charts import Charts
from .notes import Notes
from .output import OutputLog
from .parameters import Framer
from .progress import Progress
from .timelines import Timelines

MAX_RANKS = 1_024
MAX_CHECKED_GROUPS = 4_096
# These may be of no rank, so they do not show that one exists.
_OF_NO_RANK = (Finding, Suspicion, Unchecked, Source, GateResult, Notice, Seat)


class Store:
    def __init__(self) -> None:
        self.run: RunStarted | None = None
        self.end: RunEnded | None = None
        self.progress: dict[int, Progress] = {}
        self.names: dict[int, Names] = {}
        self.charts = Charts()
        self.timelines = Timelines()
        self.output = OutputLog()
        self.notes = Notes()
        self._framer = Framer()

    def feed(self, record: Record, charted: bool = True) -> None:
        rank = record.rank
        if isinstance(record, RunStarted):
            self.run = record
        elif isinstance(record, RunEnded):
            self.end = record
        elif isinstance(record, Output):
            self.output.feed(record)
        elif isinstance(record, _OF_NO_RANK):
            self.notes.feed(record)
            if isinstance(record, Finding):
                self.timelines.pin(record.step)
        elif self._admit(rank):
            self.progress[rank].feed(record)
            if charted:
                self.charts.feed(record)
            self._file(record)

    def add_detail(self, record: Record) -> None:
        if isinstance(record, Backward | Step | ManualUpdate) and self._admit(record.rank):
            self._file(record)

    def add_buckets(self, key: Key, packed: bytes) -> None:
        metric, rank = key[:2]
        if self._admit(rank):
            self.charts.add_packed(key, packed)
            if metric != "paired_twin" and (series := self.charts.series.get(key)):
                self.progress[rank].began_by(series.first)

    def _admit(self, rank: int) -> bool:
        if rank not in self.progress:
            if len(self.progress) >= MAX_RANKS:
                self.notes.notices[f"Only {MAX_RANKS:,} ranks are shown."] = None
                return False
            self.progress[rank], self.names[rank] = Progress(), Names()
        return True

    def _file(self, record: Record) -> None:
        rank, add = record.rank, self.timelines.add
        if isinstance(record, Backward):
            self._file_columns(record, tuple(record.tracks))
        elif isinstance(record, Step):
            self._file_columns(record, record.track)
            totals = replace(
                record, params=[], grad_norms=[], delta_norms=[], weight_norms=[], estimated=[]
            )
            add(("step", rank, record.track), record.step, totals, 64 * len(record.lrs))
        elif isinstance(record, ManualUpdate):
            self._file_columns(record, "manual")
        elif isinstance(record, UpdateChecked):
            self._file_check(record)
        elif isinstance(record, Twin):
            size = PART_BYTES * len(record.worst) + 36 * len(record.params)
            add(("twin", rank, record.name), record.step, record, size)
        elif isinstance(record, SavedTensors):
            size = PART_BYTES * len(record.tensors)
            add(("saved", rank, tuple(record.tracks)), record.step, record, size)
        elif isinstance(record, Snapshot):
            key = type(record).__name__, rank, record.identity()
            add(key, record.step, record, record.size_bytes())
        else:
            self.names[rank].observe(record)
            self.notes.feed(record)

    def _file_check(self, check: UpdateChecked) -> None:
        """A check may cover only some groups. The others keep their last verdict."""
        key = "check", check.rank, check.track
        if earlier := self.timelines.latest(key):
            groups = {group.group: group for group in (*earlier.item.groups, *check.groups)}
            if len(check.groups) < len(groups) <= MAX_CHECKED_GROUPS:
                check = replace(check, groups=[groups[number] for number in sorted(groups)])
        self.timelines.add(key, check.step, check, PART_BYTES * len(check.groups))

    def _file_columns(self, record: Backward | Step | ManualUpdate, name: object) -> None:
        if record.params:
            frame, size = self._framer.pack(record)
            self.timelines.add(("frame", record.rank, name), record.step, frame, size)
