"""`engine.compare`: twins that the script declares."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from ....records.updates import TensorDistance, Twin
from ....rules.twin_mismatch import describe
from ...compat.state import local_shard, unobserved
from ...script.frames import user_place
from ...tensors.readback import Readback, Values
from .distance import Distance, default_tolerance, measure, nan_first
from .pairs import Pair, pair_up

if TYPE_CHECKING:
    from ...session import Probe

MAX_LISTED_TENSORS = 8  # a record a step; the worst few say where to look
MAX_HIGHLIGHTED = 200
_UNMEASURED = Distance(math.inf, math.inf, math.inf, 0.0)


@dataclass
class _Entry:
    name: str
    note: str
    params: list[int]
    chunks: list[torch.Tensor]
    distance: Distance = _UNMEASURED

    def summary(self) -> TensorDistance:
        return TensorDistance(
            name=self.name,
            max_abs_diff=self.distance.max_abs,
            max_rel_diff=self.distance.max_rel,
            within=self.distance.within,
            note=self.note,
        )


def compare(
    probe: Probe | None,
    name: str,
    actual: Any,
    expected: Any,
    rtol: float | None,
    atol: float | None,
) -> None:
    """A wrong call raises, with a probe or without. A failed comparison raises only without."""
    if not isinstance(name, str):
        raise TypeError(f"engine.compare takes a name first, not {type(name).__name__}")
    for label, tolerance in (("rtol", rtol), ("atol", atol)):
        if tolerance is not None and not (isinstance(tolerance, numbers.Real) and tolerance >= 0):
            raise ValueError(f"engine.compare: {label} must be 0 or more, not {tolerance!r}")
    pairs = list(pair_up(actual, expected))
    if not pairs and not hasattr(actual, "param_groups"):  # before its first step it has no state
        raise ValueError(f'engine.compare: "{name}" holds no tensors. Is it a spent generator?')
    entries = unobserved(lambda: [_entry(probe, pair, rtol, atol) for pair in pairs])
    if not entries:
        return
    if probe is None:
        _raise_if_apart(name, entries)
        return
    step, place = probe.clock.step, user_place()

    def arrived() -> None:
        twin = _twin(name, entries, step=step, place=place)
        probe.emit(twin)
        if not twin.within:
            probe.alarm()

    probe.guarded(None, _fetch, probe.readback, entries, arrived)


def _entry(probe: Probe | None, pair: Pair, rtol: float | None, atol: float | None) -> _Entry:
    owners = pair.owners or [t for t in (pair.actual, pair.expected) if t is not None]
    params = [param for t in owners if probe and (param := probe.catalog.find(t))]
    name = pair.name or (params[0].name if params else "the tensor")
    if pair.owners and params and "state[" in name:
        name = f"{params[0].name}.{name.rpartition('].')[2]}"
    entry = _Entry(name, pair.note, [param.id for param in params if param.info], [])
    if pair.actual is not None and pair.expected is not None:
        actual, expected = _local(name, pair.actual, pair.expected)
        default_rtol, default_atol = default_tolerance(actual.dtype, expected.dtype)
        rtol, atol = default_rtol if rtol is None else rtol, default_atol if atol is None else atol
        entry.chunks = measure(actual, expected, rtol, atol)
    return entry


def _local(name: str, actual: torch.Tensor, expected: torch.Tensor) -> Sequence[torch.Tensor]:
    """Each rank compares its own shards: gathering them would add a collective."""
    if actual.is_meta or expected.is_meta:
        raise ValueError(f"engine.compare: {name} is on the meta device, and has no values")
    if getattr(actual, "placements", None) != getattr(expected, "placements", None):
        raise ValueError(
            f"engine.compare: {name} is sharded otherwise than its twin; pass its full_tensor()"
        )
    return [t if (shard := local_shard(t)) is None else shard for t in (actual, expected)]


def _fetch(readback: Readback, entries: list[_Entry], done: Callable[[], None]) -> None:
    def arrived(arrays: list[Values]) -> None:
        chunks = (array.tolist() for array in arrays)
        for entry in entries:
            if not entry.note:
                entry.distance = Distance.of_chunks([*itertools.islice(chunks, len(entry.chunks))])
        done()

    readback.later([chunk for entry in entries for chunk in entry.chunks], arrived)
    readback.flush()  # the script asked for this verdict here, so it pays for the sync


def _raise_if_apart(name: str, entries: list[_Entry]) -> None:
    def reraise(owner: Any, error: Exception) -> None:
        raise error

    _fetch(Readback(reraise), entries, lambda: None)
    twin = _twin(name, entries, step=0)
    if not twin.within:
        lines = [describe(tensor) for tensor in twin.worst if not tensor.within]
        if twin.tolerance is not None:
            lines[0] += f", where {twin.tolerance:.2g} is allowed"
        count = f"{twin.tensors_off} of {twin.tensors} tensors are out of tolerance"
        raise AssertionError("\n  ".join([f'The twins of "{name}" parted: {count}', *lines]))


def _twin(name: str, entries: list[_Entry], **fields: Any) -> Twin:
    ranked = sorted(entries, key=lambda e: nan_first(e.distance.over_tolerance), reverse=True)
    parted = [entry for entry in ranked if not entry.distance.within]
    measured = [entry.distance for entry in entries if not entry.note] or [_UNMEASURED]
    return Twin(
        name=name,
        max_abs_diff=max((distance.max_abs for distance in measured), key=nan_first),
        max_rel_diff=max((distance.max_rel for distance in measured), key=nan_first),
        within=not parted,
        tolerance=None if ranked[0].note else ranked[0].distance.tolerance,
        worst=[entry.summary() for entry in ranked[:MAX_LISTED_TENSORS]],
        params=[*dict.fromkeys(p for entry in parted for p in entry.params)][:MAX_HIGHLIGHTED],
        tensors=len(entries),
        tensors_off=len(parted),
        **fields,
    )
