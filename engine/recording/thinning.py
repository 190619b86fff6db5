"""Chooses the steps whose per-parameter columns are recorded. Totals always are."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ..records.base import Columnar, Record
from .format import EntryKind

VALUE_BYTES = 9  # of one number in a column, before compression
ALLOWANCE_BYTES = 32 * 2**20  # for each rank: nothing is thinned until it is spent
BYTES_A_STEP = 256  # for each rank, after that
AROUND_STEPS = 4  # kept on each side of a finding
LOOKBACK_STEPS = 32  # some rules speak 20 steps after their evidence began
LOOKBACK_BYTES = 8 * 2**20
MAX_FINDINGS = 100  # that get this treatment
MAX_STREAMS = 10_000
HELD_BYTES = 2 * 2**20  # of records that a reader holds back, in case their columns follow


def without_columns(record: Columnar) -> Columnar:
    emptied: dict[str, Any] = {name: [] for name in record.COLUMNS}
    return replace(record, **emptied)


def _stream_of(record: Columnar) -> Hashable:
    """The same for the records that follow one another from step to step."""
    return record.TAG, record.identity()


def _size_bytes(record: Columnar) -> int:
    return VALUE_BYTES * sum(len(getattr(record, name)) for name in record.COLUMNS)


@dataclass
class _Rank:
    spent_bytes: int = 0
    step: int = 0
    step_bytes: int = 0
    last_step_bytes: int = 0
    kept_steps: dict[Hashable, int] = field(default_factory=dict)


class Thinner:
    """Its choices depend on the records alone, so two equal runs keep the same steps."""

    def __init__(self) -> None:
        self._ranks: dict[int, _Rank] = {}
        self._thinned: deque[Columnar] = deque()
        self._thinned_bytes = 0
        self._step = 0
        self._full_until = -1
        self._findings: set[int] = set()

    def keeps(self, record: Columnar) -> bool:
        rank = self._ranks.get(record.rank) or self._ranks.setdefault(record.rank, _Rank())
        size = _size_bytes(record)
        if record.step != rank.step:
            rank.step, rank.last_step_bytes, rank.step_bytes = record.step, rank.step_bytes, 0
        rank.step_bytes += size
        self._step = max(self._step, record.step)
        if rank.spent_bytes < ALLOWANCE_BYTES or record.step <= self._full_until:
            rank.spent_bytes += size
            return True
        stride = 1 << (max(rank.last_step_bytes, size) // BYTES_A_STEP).bit_length()
        stream = _stream_of(record)
        kept = rank.kept_steps.get(stream)
        if kept is None or kept == record.step or kept // stride != record.step // stride:
            if len(rank.kept_steps) >= MAX_STREAMS:
                rank.kept_steps.clear()
            rank.kept_steps[stream] = record.step
            return True
        self._remember(record, size)
        return False

    def _remember(self, record: Columnar, size: int) -> None:
        thinned = self._thinned
        thinned.append(record)
        self._thinned_bytes += size
        while thinned and (
            thinned[0].step < record.step - LOOKBACK_STEPS or self._thinned_bytes > LOOKBACK_BYTES
        ):
            self._thinned_bytes -= _size_bytes(thinned.popleft())

    def around_finding(self, finding: int, step: int) -> list[Columnar]:
        """The records to write again in full, since it was only now seen that they matter."""
        if finding in self._findings or len(self._findings) >= MAX_FINDINGS:
            return []
        self._findings.add(finding)
        self._full_until = self._step + AROUND_STEPS
        return self._take(step, self._step)

    def around_end(self) -> list[Columnar]:
        return self._take(self._step)

    def _take(self, *steps: int) -> list[Columnar]:
        taken: list[Columnar] = []
        left: deque[Columnar] = deque()
        for record in self._thinned:
            near = any(abs(record.step - step) <= AROUND_STEPS for step in steps)
            (taken if near else left).append(record)
        self._thinned, self._thinned_bytes = left, sum(map(_size_bytes, left))
        return taken


Decoded = tuple[int, Record, int]  # an `EntryKind`, the record, and its size in the file


def restored(entries: Iterable[Decoded]) -> Iterator[Decoded]:
    """Puts each record that was written again in full in the place of its thinned self."""
    held: deque[tuple[Hashable, Decoded]] = deque()
    details: dict[Hashable, Decoded | None] = {}  # for each thinned record that is held
    held_bytes = 0

    def release() -> Decoded:
        nonlocal held_bytes
        identity, entry = held.popleft()
        detail = details.pop(identity, None)
        held_bytes -= entry[2] + (detail[2] if detail else 0)
        return detail or entry

    for entry in entries:
        kind, record, size = entry
        identity = None
        if isinstance(record, Columnar) and (kind == EntryKind.DETAIL or not record.params):
            identity = _stream_of(record), record.step, getattr(record, "microbatch", None)
        if kind == EntryKind.RECORD:
            if identity in details:
                identity = None
            elif identity:
                details[identity] = None
            held.append((identity, entry))
            held_bytes += size
        elif identity in details and not details[identity]:
            details[identity] = EntryKind.RECORD, record, size
            held_bytes += size
        while held and (held[0][0] is None or held_bytes > HELD_BYTES):
            yield release()
    while held:
        yield release()
