"""The parameter table."""

from collections.abc import Callable
from typing import Any

from engine.history import ParamRow

from ...text import counted
from ..numbers import figure, shape
from ..spans import Line, Span
from ..view import View, mark
from ..widgets.columns import Column
from .parameter_rows import Entry, gather, module_entry
from .table import TREND_POINTS, TablePane, trend
from .tree import magnitude, natural, urgency

MAX_SHAPE_CELLS = 16
NARROW_CELLS = 100

SORTS: dict[str, Callable[[Entry], Any]] = {
    "grad norm": lambda entry: magnitude(entry.grad_norm),
    "delta": lambda entry: magnitude(entry.delta_norm),
    "delta/weight": lambda entry: magnitude(entry.relative_delta),
    "weight": lambda entry: magnitude(entry.weight_norm),
    "state": urgency,
    "shape": lambda entry: entry.elements,
    "name": natural,
}


class Parameters(TablePane[Entry]):
    TITLE = "Parameters"
    HINTS = (("/", "filter"), ("enter", "inspect"), ("o", "sort"), ("v", "fold"))
    NOUN = "parameter"
    SORTS = SORTS
    LONG_TITLES = {"Δ/weight": "delta/weight"}

    def __init__(self, view: View, inspect: Callable[[ParamRow, int], None]) -> None:
        super().__init__(view)
        self._inspect = inspect
        self._others: dict[str, ParamRow] = {}  # of the overlaid run
        self._shape_cells = self._state_cells = 0

    def gather(self) -> tuple[list[Entry], int | None]:
        view, entries = self.view, gather(self.view)
        others = view.overlay.parameters(view.cursor, view.table_rank) if view.overlay else []
        self._others = {row.name: row for row in others}
        steps = (entry.param.step for entry in entries if entry.param)
        return entries, max((step for step in steps if step is not None), default=None)

    def module_row(self, path: str, members: list[Entry]) -> Entry:
        return module_entry(path, members)

    def spotlit(self) -> Entry | None:
        finding = self.view.finding
        named = [entry for entry in self.all if finding in entry.findings]
        first = finding.params[0] if finding and finding.params else None
        return min(named, key=lambda e: not e.param or e.param.id != first, default=None)

    def why_empty(self) -> str:
        return "Parameters appear with the first backward pass."

    def rows_arranged(self) -> None:
        self._shape_cells = max(map(len, {_shape(entry) for entry in self.rows[:200]}), default=0)
        states = (self._state(entry)[0] for entry in self.rows if entry.findings)
        self._state_cells = max(map(len, states), default=0)

    def enter(self, row: Entry) -> None:
        if row.param:
            self._inspect(row.param, row.rank)

    def columns(self, width: int) -> list[Column]:
        numbers = self.numbers
        shape_cells = min(max(self._shape_cells, 6), MAX_SHAPE_CELLS)
        overlaid = [numbers(f"in {self.view.labels[1][:8]}", 2)] if self.view.overlay else []
        return [
            Column("shape", shape_cells, spare=0 if self.sort == "shape" else 5),
            Column("dtype", 8, spare=7),
            numbers("grad norm", 0),
            *overlaid,
            numbers("delta", 0 if overlaid else 3),
            *overlaid,
            numbers("Δ/weight" if width < NARROW_CELLS else "delta/weight", 4 if overlaid else 1),
            numbers("weight", 6),
            Column("trend", TREND_POINTS[0], spare=4, grow_to=TREND_POINTS[1]),
            Column("state", max(self._state_cells, 6), grow_to=16),
        ]

    def cells(self, row: Entry) -> list[Span | Line]:
        other, overlaid = self._others.get(row.name), self.view.overlay is not None
        return [
            (_shape(row), "muted"),
            (row.param.info.dtype if row.param else "", "muted"),
            figure(row.grad_norm),
            *[figure(other.grad_norm if other else None)] * overlaid,
            figure(row.delta_norm, row.estimated),
            *[figure(other.delta_norm, other.estimated) if other else figure(None)] * overlaid,
            figure(row.relative_delta, row.estimated),
            figure(row.weight_norm),
            self._trend(row),
            self._state(row),
        ]

    def _trend(self, entry: Entry) -> Line:
        cells = self.cells_of("trend")
        if not cells or not entry.param:
            return []
        history, cursor = self.view.history, self.view.cursor
        points = history.parameter_history(entry.param.id, entry.rank, cursor, cells)
        return trend([point.grad_norm for point in points])

    def _state(self, entry: Entry) -> Span:
        if worst := entry.worst:
            sign, role = mark(worst)
            elsewhere = f" (rank {entry.rank})" if entry.rank != self.view.table_rank else ""
            return f"{sign} {worst.rule}{elsewhere}", role
        step = entry.param.step if entry.param else None
        stale = step is not None and self.step is not None and step < self.step - 1
        return (f"at step {step}" if stale else ""), "muted"


def _shape(entry: Entry) -> str:
    return shape(entry.param.info.shape) if entry.param else counted(len(entry.members), "tensor")
