"""Combines the norms of sharded parameters into the norms of the whole tensors."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from .base import Record
from .loop import Backward, Params, Step
from .run import Unchecked

MAX_WAITING = 2_000  # records of one rank; past this its partners are taken to be gone
LOCAL_NORMS = "norms of local shards"
_LOCAL_NORMS_TEXT = "norms cover this rank's shards only: `tui open` on the folder combines them"
_TOTALS = {"grad_norms": "grad_norm", "delta_norms": "delta_norm", "weight_norms": "weight_norm"}


class ShardCombiner:
    """Holds a rank's record until the same record has come from the ranks with the other shards.

    Each rank's records keep their order. A run without shards passes straight through, and so
    does one whose other ranks are `elsewhere`, each with a `tui run` of its own.
    """

    def __init__(self, elsewhere: bool = False) -> None:
        self._elsewhere = elsewhere
        self._partners: dict[int, dict[int, list[int]]] = {}  # rank, parameter: shard ranks
        self._waiting: dict[int, deque[Record]] = {}
        self._local: dict[tuple[int, tuple[Any, ...]], Backward | Step] = {}

    def feed(self, record: Record) -> list[Record]:
        if isinstance(record, Params):
            sharded = {p.id: p.shard_ranks for p in record.params if len(p.shard_ranks) > 1}
            if sharded and self._elsewhere:
                return [record, Unchecked(key=LOCAL_NORMS, text=_LOCAL_NORMS_TEXT)]
            if sharded:
                self._partners.setdefault(record.rank, {}).update(sharded)
        if record.rank not in self._partners:
            return [record]
        waiting = self._waiting.setdefault(record.rank, deque())
        if isinstance(record, Backward | Step):
            self._local[record.rank, _key(record)] = record
            if len(self._local) > 2 * MAX_WAITING:
                del self._local[next(iter(self._local))]
        elif not waiting:
            return [record]
        waiting.append(record)
        return self._release(force=len(waiting) > MAX_WAITING)

    def flush(self) -> list[Record]:
        """All that is held. A norm that lacks a shard is given as missing."""
        return self._release(force=True)

    def _release(self, force: bool) -> list[Record]:
        ready = []
        for waiting in self._waiting.values():
            while waiting and (whole := self._whole(waiting[0], force)) is not None:
                waiting.popleft()
                ready.append(whole)
        return ready

    def _whole(self, record: Record, force: bool) -> Record | None:
        if not isinstance(record, Backward | Step):
            return record
        partners, key = self._partners[record.rank], _key(record)
        ranks = {rank for param in record.params for rank in partners.get(param, ())}
        shards = {rank: self._local.get((rank, key)) for rank in ranks}
        columns = [column for column in _TOTALS if hasattr(record, column)]
        changes: dict[str, Any] = {}
        if any(shard is None or shard.params != record.params for shard in shards.values()):
            if not force and None in shards.values():
                return None
            changes = {_TOTALS[c]: None for c in columns} | {c: [] for c in columns}
            return replace(record, params=[], **changes)
        for column in columns if shards else ():
            changes[column] = [
                _norm([getattr(shards[rank], column)[index] for rank in partners[param]])
                if param in partners
                else getattr(record, column)[index]
                for index, param in enumerate(record.params)
            ]
            changes[_TOTALS[column]] = _norm(changes[column])
        return replace(record, **changes)


def _key(record: Backward | Step) -> tuple[Any, ...]:
    if isinstance(record, Backward):
        return record.step, "backward", record.microbatch
    return record.step, "step", record.track


def _norm(norms: Sequence[float | None]) -> float | None:
    known = [norm for norm in norms if norm is not None]
    return math.sqrt(sum(norm * norm for norm in known)) if known else None
