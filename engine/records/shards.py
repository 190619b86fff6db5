"""Combines the norms of sharded parameters into the norms of the whole tensors."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .base import Record
from .loop import Backward, Params, Step, Track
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
        self._of_track: dict[tuple[int, int], set[int]] = {}  # rank, track: the same for them all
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
        if isinstance(record, Track):
            held = [param for group in record.groups for param in group.params]
            self._of_track[record.rank, record.track] = self._ranks(record.rank, held)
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

    def _ranks(self, rank: int, params: Sequence[int]) -> set[int]:
        return {other for param in params for other in self._partners[rank].get(param, ())}

    def _whole(self, record: Record, force: bool) -> Record | None:
        if not isinstance(record, Backward | Step):
            return record
        ranks, key = self._ranks(record.rank, record.params), _key(record)
        if isinstance(record, Step):
            ranks |= self._of_track.get((record.rank, record.track), set())
        if not ranks:
            return record
        shards = {rank: shard for rank in ranks if (shard := self._local.get((rank, key)))}
        if len(shards) < len(ranks) and not force:
            return None
        # Under FSDP1, a step lists only the parameters of which its rank holds a part.
        may_differ = isinstance(record, Step)
        if len(shards) == len(ranks):
            if may_differ or all(shard.params == record.params for shard in shards.values()):
                return _combined(record, shards, self._partners[record.rank])
        columns = [column for column in _TOTALS if hasattr(record, column)]
        missing: dict[str, Any] = {_TOTALS[c]: None for c in columns} | {c: [] for c in columns}
        missing |= {"grad_norm_before_clip": None} if isinstance(record, Step) else {}
        return replace(record, params=[], **missing)


def _combined(
    record: Backward | Step, shards: dict[int, Backward | Step], partners: dict[int, list[int]]
) -> Record:
    elsewhere = {param for shard in shards.values() for param in shard.params if param in partners}
    params = record.params
    if not elsewhere.issubset(params):
        params = sorted(elsewhere.union(params))
    changes: dict[str, Any] = {"params": params}
    for column in (column for column in _TOTALS if hasattr(record, column)):
        own, *others = (
            dict(zip(each.params, getattr(each, column), strict=False))
            for each in (record, *shards.values())
        )
        by_rank = dict(zip(shards, others, strict=True))
        norms = [
            _norm([by_rank[rank].get(param) for rank in partners[param]])
            if param in partners
            else own.get(param)
            for param in params
        ]
        is_measured = all(getattr(each, column) or not each.params for each in shards.values())
        changes[column] = norms if is_measured else []
        changes[_TOTALS[column]] = _norm(changes[column])
    steps = [shard for shard in shards.values() if isinstance(shard, Step)]
    if steps:
        changes["grad_norm_before_clip"] = _before_clip(steps, changes["grad_norm"])
    return replace(record, **changes)


def _before_clip(shards: list[Step], clipped: float | None) -> float | None:
    """The whole has shrunk as its shards have, which holds too where some parts are replicated."""
    before = _norm([shard.grad_norm_before_clip for shard in shards])
    after = _norm([shard.grad_norm for shard in shards])
    if before and after and clipped and math.isfinite(after):
        return before * clipped / after
    return None if clipped is None else before


def _key(record: Backward | Step) -> tuple[Any, ...]:
    if isinstance(record, Backward):
        return record.step, "backward", record.microbatch
    return record.step, "step", record.track


def _norm(norms: Sequence[float | None]) -> float | None:
    known = [norm for norm in norms if norm is not None]
    return math.sqrt(sum(norm * norm for norm in known)) if known else None
