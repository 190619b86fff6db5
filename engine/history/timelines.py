"""Things that a view looks up by step, thinned to a shared memory budget."""

from bisect import bisect_right
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

BUDGET_BYTES = 48 * 2**20
MAX_ENTRIES = 4_096  # in one timeline
MAX_TIMELINES = 4_096
ENTRY_BYTES = 600  # the objects around an entry's own data
PIN_STEPS = 3  # on each side of a finding
MAX_PINNED = 700

TimelineKey = tuple[str, int, Hashable]  # a kind, a rank, and what tells it from its like


class Entry(NamedTuple):
    step: int
    order: int  # of arrival
    size_bytes: int
    item: Any


def _step(entry: Entry) -> int:
    return entry.step


class Timelines:
    def __init__(self) -> None:
        self._lines: dict[TimelineKey, list[Entry]] = {}  # the stalest first
        self._sizes: dict[TimelineKey, int] = {}
        self._pinned: set[int] = set()
        self._total_bytes = 0
        self._order = 0

    def add(self, key: TimelineKey, step: int, item: Any, size_bytes: int = 0) -> None:
        """Replaces the entry of the same step."""
        line = self._lines[key] = self._lines.pop(key, [])
        change = size_bytes = size_bytes + ENTRY_BYTES
        at = until(line, step) if line and line[-1].step >= step else len(line)
        if at and line[at - 1].step == step:
            at -= 1
            change -= line.pop(at).size_bytes
        self._order += 1
        line.insert(at, Entry(step, self._order, size_bytes, item))
        self._sizes[key] = self._sizes.get(key, 0) + change
        self._total_bytes += change
        if len(line) > MAX_ENTRIES:
            self._thin(key)
        if len(self._lines) > MAX_TIMELINES:
            self._forget_stalest()
        while self._total_bytes > BUDGET_BYTES and len(self._lines[key]) + len(self._lines) > 2:
            largest = max(self._sizes, key=self._sizes.__getitem__)
            if len(self._lines[largest]) > 1:
                self._thin(largest)
            else:
                self._forget_stalest()

    def pin(self, step: int) -> None:
        if len(self._pinned) < MAX_PINNED:
            self._pinned.update(range(step - PIN_STEPS, step + PIN_STEPS + 1))

    def _forget_stalest(self) -> None:
        key = next(iter(self._lines))
        del self._lines[key]
        self._total_bytes -= self._sizes.pop(key)

    def _thin(self, key: TimelineKey) -> None:
        """Keeps the newest quarter, as many spread evenly over the rest, and those pinned."""
        line = self._lines[key]
        quarter = len(line) // 4
        old, recent = line[: -max(quarter, 1)], line[-max(quarter, 1) :]
        span = old[-1].step - old[0].step + 1
        cells: dict[int, Entry] = {}
        for entry in old if quarter else ():
            cells.setdefault((entry.step - old[0].step) * quarter // span, entry)
        pinned = [entry for entry in old if entry.step in self._pinned][:quarter]
        kept = {entry.step: entry for entry in (*cells.values(), *pinned)}
        line[:] = sorted(kept.values(), key=_step) + recent
        size = sum(entry.size_bytes for entry in line)
        self._total_bytes += size - self._sizes[key]
        self._sizes[key] = size

    def latest(self, key: TimelineKey) -> Entry | None:
        return self._lines[key][-1] if key in self._lines else None

    def lines(self, kind: str, rank: int) -> Iterator[tuple[Hashable, list[Entry]]]:
        for (its_kind, its_rank, name), line in self._lines.items():
            if its_kind == kind and its_rank == rank:
                yield name, line

    def at(self, kind: str, rank: int, step: int | None) -> dict[Hashable, Entry]:
        """Each timeline's last entry at or before `step`."""
        return {
            name: line[end - 1]
            for name, line in self.lines(kind, rank)
            if (end := until(line, step))
        }


def until(line: list[Entry], step: int | None) -> int:
    """How many entries lie at or before `step`."""
    return len(line) if step is None else bisect_right(line, step, key=_step)
