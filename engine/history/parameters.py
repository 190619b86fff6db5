"""The per-parameter table, and one parameter's history."""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from ..records.loop import Backward, ManualUpdate, ParamInfo, Step
from ..records.names import Names
from ..records.run import Finding
from .timelines import Entry, until

_MISSING = -1.0  # no norm is negative
MAX_BLANK_ROWS = 5_000  # a sweep leaves its finished models behind
_LAYOUTS = 64  # lists of ids that are shared between steps


class ParamRow(Struct, gc=False):  # thousands a frame, in no cycle
    """None is a missing value."""

    id: int
    name: str
    info: ParamInfo
    track: int | None = None
    group: int | None = None
    step: int | None = None  # of the values: before the step asked for where detail was thinned
    grad_norm: float | None = None
    delta_norm: float | None = None
    weight_norm: float | None = None
    estimated: bool = False  # the delta is scaled up from a sample
    findings: tuple[Finding, ...] = ()  # that name it and had begun by the step asked for

    @property
    def relative_delta(self) -> float | None:
        if self.delta_norm is None or not self.weight_norm:
            return None
        return self.delta_norm / self.weight_norm


class ParamPoint(NamedTuple):
    step: int
    grad_norm: float | None
    delta_norm: float | None
    weight_norm: float | None


class Frame(NamedTuple):
    """The columns of one record. A column that the record lacks is empty."""

    places: dict[int, int]  # of each parameter in the columns
    grad_norms: "array[float]"
    delta_norms: "array[float]"
    weight_norms: "array[float]"
    estimated: Sequence[int]


class Framer:
    """Packs columns, sharing the index between records that cover the same parameters."""

    def __init__(self) -> None:
        self._indexes: dict[tuple[int, ...], dict[int, int]] = {}

    def pack(self, record: Backward | Step | ManualUpdate) -> tuple[Frame, int]:
        """The frame, and its size in bytes."""
        ids, size = tuple(record.params), 0
        index = self._indexes.get(ids)
        if index is None:
            if len(self._indexes) >= _LAYOUTS:
                del self._indexes[next(iter(self._indexes))]
            index = self._indexes[ids] = {param: at for at, param in enumerate(ids)}
            size = 100 * len(ids)
        grads, deltas, weights = (
            _column(getattr(record, name, ()), len(ids))
            for name in ("grad_norms", "delta_norms", "weight_norms")
        )
        estimated = getattr(record, "estimated", None) or ()
        size += 8 * (len(grads) + len(deltas) + len(weights)) + 36 * len(estimated)
        return Frame(index, grads, deltas, weights, estimated), size


def _column(values: Sequence[float | None], length: int) -> "array[float]":
    if len(values) != length:
        return array("d")
    try:
        return array("d", values)  # type: ignore[arg-type]
    except TypeError:
        return array("d", [_MISSING if value is None else value for value in values])


def _cell(column: "array[float]", at: int) -> float | None:
    return column[at] if column and column[at] != _MISSING else None


def table(names: Names, entries: Sequence[Entry], findings: Sequence[Finding]) -> list[ParamRow]:
    """`entries` hold frames, the oldest first."""
    shown = _shown(names.params, entries, findings)
    rows = {id_: ParamRow(id_, names.param(id_), info) for id_, info in shown.items()}
    for track in names.tracks.values():
        for number, group in enumerate(track.groups):
            for param in group.params:
                if row := rows.get(param):
                    row.track, row.group = track.track, number
    for entry in entries:
        index, grads, deltas, weights, estimated = entry.item
        estimated = set(estimated)
        for param, at in index.items():
            if row := rows.get(param):
                row.step = entry.step
                if grads:
                    row.grad_norm = _cell(grads, at)
                if deltas:
                    row.delta_norm, row.weight_norm = _cell(deltas, at), _cell(weights, at)
                    row.estimated = param in estimated
    for finding in findings:
        for param in finding.params:
            if row := rows.get(param):
                row.findings += (finding,)
    return list(rows.values())


def _shown(
    params: dict[int, ParamInfo], entries: Sequence[Entry], findings: Sequence[Finding]
) -> dict[int, ParamInfo]:
    if len(params) <= MAX_BLANK_ROWS:
        return params
    filled = set().union(*(e.item.places for e in entries), *(f.params for f in findings))
    if len(params) - len(filled) <= MAX_BLANK_ROWS:
        return params
    return {id_: info for id_, info in params.items() if id_ in filled}


def trail(
    lines: Iterable[list[Entry]], param: int, step: int | None, limit: int | None
) -> list[ParamPoint]:
    """The last `limit` points of one parameter up to `step`."""
    found = []
    for line in lines:
        end = until(line, step)
        start = 0 if limit is None else max(0, end - limit)
        found += [entry for entry in line[start:end] if param in entry.item.places]
    points: dict[int, ParamPoint] = {}
    for entry in sorted(found):
        index, *columns, _ = entry.item
        values = [_cell(column, index[param]) for column in columns]
        if known := points.get(entry.step):
            values = [
                old if new is None else new for old, new in zip(known[1:], values, strict=True)
            ]
        points[entry.step] = ParamPoint(entry.step, *values)
    return list(points.values())[-limit if limit else 0 :]
