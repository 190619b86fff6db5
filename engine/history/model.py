"""The questions that a view asks about a run."""

import math
import re
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from ..records.autograd import SavedTensors
from ..records.base import Key, Record, Snapshot
from ..records.capsules import Capsule, Replayed
from ..records.evaluations import EVALUATION_LOSS
from ..records.gates import GateResult
from ..records.inspection import Answer
from ..records.loop import Backward, Step, Track
from ..records.names import Names
from ..records.run import UNWATCHED, Finding
from ..records.spikes import Spike
from ..records.updates import Twin, UpdateChecked
from ..records.viewers import Seat
from .output import OutputLine
from .parameters import ParamPoint, ParamRow, table, trail
from .points import Bucket, Point, SeriesKey
from .progress import Progress, RunState
from .store import Store
from .timelines import Entry, until

if TYPE_CHECKING:
    from .buckets import Rows

_LOGGED_EVALUATION_LOSS = re.compile(r"(eval|val|valid|validation)[_/]loss")
LOOKBACK_STEPS = 1_024  # for columns, of which a long recording holds few

S = TypeVar("S", bound=Snapshot)


class Archive(Protocol):
    """Reads back the detail that memory no longer holds."""

    def stores(self, first: int, last: int, rank: int) -> list[Store]:
        """The parts of the run that cover these steps, in order; none if that is too much."""


class History:
    """Fed on one thread and read on another. Every answer is a snapshot that never changes.

    `step=None` means the latest. Otherwise an answer is the last one known at or before that
    step, and carries its own `step`.
    """

    def __init__(self) -> None:
        self.version = 0  # grows with every change
        self.archive: Archive | None = None
        self._lock = threading.Lock()
        self._store = Store()
        self._cut = False

    def feed(self, record: Record, *, charted: bool = True) -> None:
        """Not `charted` if its numbers have come through `add_buckets`."""
        with self._lock:
            self._store.feed(record, charted)
            self.version += 1

    def add_detail(self, record: Record) -> None:
        """Takes the columns of a record that was fed without them."""
        with self._lock:
            self._store.add_detail(record)
            self.version += 1

    def add_buckets(self, key: Key, packed: bytes) -> None:
        """Takes steps that a recording's summary has already reduced."""
        with self._lock:
            self._store.add_buckets(key, packed)
            self.version += 1

    def add_notice(self, text: str, *, ends_run: bool = False) -> None:
        """`ends_run`: no more will come, although no `RunEnded` did."""
        with self._lock:
            self._store.notes.add_notice(text)
            self._cut |= ends_run
            self.version += 1

    def state(self, rank: int | None = None) -> RunState:
        """Without a rank: that of the first paused rank, or else of the first."""
        with self._lock:
            store = self._store
            if rank is None:
                paused = [r for r, progress in store.progress.items() if progress.pause]
                begun = [r for r, progress in store.progress.items() if progress.step is not None]
                rank = min(paused or begun, default=0)
            total = store.run.max_steps if store.run else None
            progress = store.progress.get(rank) or Progress()
            return progress.state(store.run, store.end, total, self._cut)

    def ranks(self) -> list[int]:
        with self._lock:
            return sorted(self._store.progress)

    def tracks(self, rank: int = 0) -> list[Track]:
        with self._lock:
            return list(self._names(rank).tracks.values())

    def microbatches(self, rank: int = 0) -> list[Backward]:
        """The backwards of the latest step, without their columns."""
        with self._lock:
            progress = self._store.progress.get(rank)
            return list(progress.backwards) if progress else []

    def series(self, metric: str | None = None, rank: int | None = None) -> list[SeriesKey]:
        with self._lock:
            return self._store.charts.keys(metric, rank)

    def evaluation_losses(self, rank: int | None = None) -> list[SeriesKey]:
        """Those that we measured. If there are none, as with a loss by hand, the script's own."""
        logged = (k for k in self.series("log", rank) if _LOGGED_EVALUATION_LOSS.fullmatch(k.name))
        return self.series(EVALUATION_LOSS.key, rank) or list(logged)[:1]

    def span(self, key: SeriesKey) -> tuple[int, int] | None:
        """The first and the last step of a series, if there is one."""
        with self._lock:
            series = self._store.charts.series.get(key)
            return (series.first, series.last) if series else None

    def label(self, key: SeriesKey) -> str:
        """For a legend, without the rank. Empty for a script with no optimizer."""
        with self._lock:
            return key.label(self._names(key.rank))

    def buckets(
        self, key: SeriesKey, columns: int, first: int | None = None, last: int | None = None
    ) -> list[Bucket]:
        """At most `columns` (two or more), covering steps `first` to `last`."""
        from .buckets import FIRST, LAST, at_most, buckets_of, joined, overlapping

        def rows_in(stores: list[Store], end: float) -> "Rows":
            found = (store.charts.series.get(key) for store in stores)
            return overlapping(joined(series.rows() for series in found if series), low, end)

        low, high = -math.inf if first is None else first, math.inf if last is None else last
        with self._lock:
            rows = rows_in([self._store], high)
        column_steps = (rows[-1, LAST] - rows[0, FIRST]) / max(columns, 2) if len(rows) else 0
        blurred = rows[rows[:, LAST] - rows[:, FIRST] > column_steps]
        if len(blurred) and key.metric != "paired_twin":
            end = min(high, blurred[:, LAST].max())
            exact = rows_in(self._archived(int(max(low, rows[0, FIRST])), int(end), key.rank), end)
            if len(exact):
                rows = joined([exact, rows[rows[:, FIRST] > end]])
        return buckets_of(at_most(rows, max(columns, 2)))

    def value(self, key: SeriesKey, step: int | None = None) -> Point | None:
        with self._lock:
            points = [_point(self._store, key, step)]
        if step is not None and not (points[0] and points[0].step == step) and self._past(step):
            points += [_point(store, key, step) for store in self._archived(step, step, key.rank)]
        return max(filter(None, points), key=lambda point: point.step, default=None)

    def parameters(self, step: int | None = None, rank: int = 0) -> list[ParamRow]:
        """In the order of their definition."""
        entries = self._entries("frame", rank, step)
        with self._lock:
            findings = [
                finding
                for finding in self._store.notes.findings.values()
                if (finding.rank == rank or rank in finding.ranks)
                and (step is None or finding.step <= step)
            ]
            return table(self._names(rank), sorted(entries.values(), key=_age), findings)

    def parameter_history(
        self, param: int, rank: int = 0, step: int | None = None, limit: int | None = None
    ) -> list[ParamPoint]:
        """Its last `limit` points up to `step`. With a small limit it is cheap enough for a row."""
        with self._lock:
            lines = (line for _, line in self._store.timelines.lines("frame", rank))
            return trail(lines, param, step, limit)

    def steps(self, step: int | None = None, rank: int = 0) -> list[Step]:
        """Each track's optimizer step, without its columns."""
        return self._records("step", rank, step)

    def update_checks(self, step: int | None = None, rank: int = 0) -> list[UpdateChecked]:
        return self._records("check", rank, step)

    def twins(self, step: int | None = None, rank: int = 0) -> list[Twin]:
        return self._records("twin", rank, step)

    def saved_tensors(self, step: int | None = None, rank: int = 0) -> list[SavedTensors]:
        """One for each set of tracks that a backward reaches."""
        return self._records("saved", rank, step)

    def snapshots(self, kind: type[S], step: int | None = None, rank: int = 0) -> list[S]:
        """One of each identity."""
        return self._records(kind.__name__, rank, step)

    def trail(self, latest: S, limit: int) -> list[S]:
        """Up to `limit` of its identity, spread evenly from the run's start to its own step."""
        with self._lock:
            lines = dict(self._store.timelines.lines(type(latest).__name__, latest.rank))
            line = lines.get(latest.identity(), [])
            count = until(line, latest.step)
            kept = min(limit, count)
            return [line[count * (n + 1) // kept - 1].item for n in range(kept)]

    def spikes(self) -> list[Spike]:
        with self._lock:
            return list(self._store.notes.spikes.values())

    def gates(self) -> list[GateResult]:
        with self._lock:
            return list(self._store.notes.gates.values())

    def capsules(self) -> list[Capsule]:
        with self._lock:
            return list(self._store.notes.capsules.values())

    def replayed(self) -> Replayed | None:
        return self._store.notes.replayed

    def seat(self) -> Seat:
        return self._store.notes.seat

    def suspicions(self) -> list[Finding]:
        with self._lock:
            return list(self._store.notes.suspicions.values())

    def findings(self) -> list[Finding]:
        """In the order in which they were first reported."""
        with self._lock:
            return list(self._store.notes.findings.values())

    def unchecked(self) -> list[str]:
        with self._lock:
            return list(dict.fromkeys(filter(None, self._store.notes.unchecked.values())))

    def is_watched(self) -> bool:
        with self._lock:
            return all(key != UNWATCHED for _, key in self._store.notes.unchecked)

    def source(self, file: str) -> str | None:
        with self._lock:
            return self._store.notes.sources.get(file)

    def answer(self, request: int) -> Answer | None:
        with self._lock:
            return self._store.notes.answers.get(request)

    def output(self, step: int | None = None) -> list[OutputLine]:
        with self._lock:
            lines = self._store.output.lines(step)
        if step is not None and not lines and self._past(step):
            stores = self._archived(step, step, 0)
            return [line for store in stores for line in store.output.lines(step)]
        return lines

    def open_line(self) -> str | None:
        """The last line if it is unfinished, as a prompt is, and is no progress bar."""
        with self._lock:
            text = self._store.output.open_line
        return text if text and "\r" not in text and "\x1b[A" not in text else None

    def notices(self) -> list[str]:
        """What was left out to keep memory bounded, and what is amiss with a recording."""
        with self._lock:
            store = self._store
            notices = list(store.notes.notices)
            if crowded := ", ".join(sorted(store.charts.crowded)):
                notices.append(f"There are too many series to chart them all: {crowded}.")
            if store.output.dropped_lines:
                notices.append(
                    f"The first {store.output.dropped_lines:,} output lines are not shown."
                )
            return notices

    def _names(self, rank: int) -> Names:
        return self._store.names.get(rank) or Names()

    def _past(self, step: int) -> bool:
        return self.archive is not None and step < (self.state().step or 0)

    def _archived(self, first: int, last: int, rank: int) -> list[Store]:
        return self.archive.stores(first, last, rank) if self.archive else []

    def _entries(self, kind: str, rank: int, step: int | None) -> dict[Any, Entry]:
        with self._lock:
            entries = self._store.timelines.at(kind, rank, step)
        exact = any(entry.step == step for entry in entries.values())
        if step is not None and not exact and self._past(step):
            stores = self._archived(step, step, rank)
            if kind == "frame" and not any(s.timelines.at(kind, rank, step) for s in stores):
                stores = self._archived(step - LOOKBACK_STEPS, step, rank)
            for store in stores:
                for name, entry in store.timelines.at(kind, rank, step).items():
                    if name not in entries or entry.step > entries[name].step:
                        entries[name] = entry
        return entries

    def _records(self, kind: str, rank: int, step: int | None) -> list[Any]:
        entries: Iterable[tuple[Any, Entry]] = self._entries(kind, rank, step).items()
        return [entry.item for _, entry in sorted(entries, key=lambda pair: pair[0])]


def _age(entry: Entry) -> tuple[int, int]:
    return entry.step, entry.order


def _point(store: Store, key: Key, step: int | None) -> Point | None:
    series = store.charts.series.get(key)
    return series.at(step) if series else None
