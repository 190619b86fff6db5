"""The parameter table."""

import re
from collections.abc import Callable, Hashable
from itertools import groupby
from typing import Any

from textual import events
from textual.binding import Binding

from engine.history import ParamRow

from ...text import counted
from ..numbers import BAD, figure, shape, sparkline
from ..spans import Line, Span, fit, styled
from ..view import View, mark
from ..widgets.columns import Column, Columns
from .pane import Pane
from .parameter_rows import Entry, Order, folded, gather, in_order, magnitude, matching, urgency

GUTTER = 2
NAME_CELLS = 20  # before other columns give way to it
TREND_POINTS = (6, 24)
MAX_SHAPE_CELLS = 16
NARROW_CELLS = 100
LONG_TITLES = {"Δ/weight": "delta/weight"}


def _natural(entry: Entry) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", entry.name)]


SORTS: dict[str, Callable[[Entry], Any]] = {
    "grad norm": lambda entry: magnitude(entry.grad_norm),
    "delta": lambda entry: magnitude(entry.delta_norm),
    "delta/weight": lambda entry: magnitude(entry.relative_delta),
    "weight": lambda entry: magnitude(entry.weight_norm),
    "state": urgency,
    "shape": lambda entry: entry.elements,
    "name": _natural,
}


class Parameters(Pane):
    TITLE = "Parameters"
    HINTS = (("/", "filter"), ("enter", "inspect"), ("o", "sort"), ("v", "fold"))
    BINDINGS = [Binding("enter", "open", priority=True)]

    def __init__(self, view: View, inspect: Callable[[ParamRow, int], None]) -> None:
        super().__init__(view)
        self.pattern = ""
        self.sort: str | None = None  # None: as the model defines them
        self.descending = True
        self.is_tree = False
        self.rows: list[Entry] = []
        self._inspect = inspect
        self._open: set[str] = set()
        self._selected: int | str | None = None  # None: the first row, whichever that is
        self._index = 0
        self._all: list[Entry] = []
        self._names: tuple[str, ...] = ()  # of them all
        self._others: dict[str, ParamRow] = {}  # of the overlaid run
        self._gathered: Hashable = None
        self._arranged: Hashable = None
        self._spotlights = 0
        self._titles: list[str] = []
        self._columns = Columns([], 0)
        self._widths = (0, 0, 0)  # of the longest name, shape and state
        self._step: int | None = None  # of the newest values

    def _arrangement(self) -> Hashable:
        return self.pattern, self.sort, self.descending, self.is_tree, frozenset(self._open)

    def inputs(self) -> Hashable:
        return self.view.stamp, self.view.spotlights, self._arrangement()

    def _update_rows(self) -> None:
        view = self.view
        if self._gathered != view.stamp:
            self._gathered, self._all = view.stamp, gather(view)
            self._names = tuple(entry.name for entry in self._all)
            others = view.overlay.parameters(view.cursor, view.table_rank) if view.overlay else []
            self._others = {row.name: row for row in others}
        wanted = self._spotlit() if self._spotlights != view.spotlights else None
        self._spotlights = view.spotlights
        if wanted:
            self._selected = wanted.key
            self.pattern = self.pattern if matching([wanted], self.pattern) else ""
            self._open.update(wanted.name[: dot.end()] for dot in re.finditer(r"\.", wanted.name))
        arranged = (view.stamp, self._arrangement())
        if arranged != self._arranged or wanted:
            self._arranged = arranged
            self._arrange()
        if wanted:
            self.top = self._index - self.room // 3

    def _arrange(self) -> None:
        entries = matching(self._all, self.pattern)
        order: Order = (SORTS[self.sort], self.descending) if self.sort else None
        self.rows = list(folded(entries, self._is_open, order)) if self.is_tree else []
        self.rows = self.rows or in_order(entries, order)
        keys = [] if self._selected is None else [entry.key for entry in self.rows]
        self._index = keys.index(self._selected) if self._selected in keys else 0
        indent = 2 * self.is_tree
        self._widths = (
            max((len(e.name) + indent * (e.depth + 1) for e in self.rows), default=0),
            max((len(text) for text in {_shape(e) for e in self.rows[:200]}), default=0),
            max((len(self._state(e)[0]) for e in self.rows if e.findings), default=0),
        )
        found = f"/{self.pattern}: {len(entries):,} of {len(self._all):,}"
        steps = (entry.param.step for entry in self._all if entry.param)
        self._step = max((step for step in steps if step is not None), default=None)
        self.note_origin(self._step, found if self.pattern else "")

    def _is_open(self, path: str) -> bool:
        return path in self._open

    def _spotlit(self) -> Entry | None:
        finding = self.view.finding
        named = [entry for entry in self._all if finding in entry.findings]
        first = finding.params[0] if finding and finding.params else None
        return min(named, key=lambda e: not e.param or e.param.id != first, default=None)

    def draw(self, width: int, height: int) -> list[Line]:
        self.room = max(height - 1, 1)
        self._update_rows()
        if not self.rows:
            if self._all:
                return self.empty(f"No parameter matches {self.pattern!r}. Esc clears it.", width)
            return self.empty("Parameters appear with the first backward pass.", width)
        columns = self._columns_for(width)
        self._titles = [LONG_TITLES.get(column.title, column.title) for column in columns]
        room = width - GUTTER - 1
        self._columns = Columns(columns, room)
        sorted_by = self._titles.index(self.sort) if self.sort else None
        header = [(" " * GUTTER, ""), *self._columns.header(sorted_by, self.descending)]
        lines = [
            self._line(index, room) for index in self.visible_range(len(self.rows), height - 1)
        ]
        return [header, *self.with_scrollbar(lines, width)]

    def _columns_for(self, width: int) -> list[Column]:
        name, shape_cells, state = self._widths
        other = self.view.labels[1][:8]

        def spare(title: str, turn: int) -> int:
            return 0 if title == self.sort else turn

        def numbers(title: str, turn: int, least: int = 8) -> Column:
            full = LONG_TITLES.get(title, title)
            title = title if width < NARROW_CELLS else full
            cells = max(len(title) + (full == self.sort), least)
            return Column(title, cells, right=True, spare=spare(full, turn))

        shape_cells = min(max(shape_cells, 6), MAX_SHAPE_CELLS)
        overlaid = [numbers(f"in {other}", 2)] if self.view.overlay else []
        return [
            Column("name", max(min(name, NAME_CELLS), 5), grow_to=name, names=self._names),
            Column("shape", shape_cells, spare=spare("shape", 5)),
            Column("dtype", 8, spare=7),
            numbers("grad norm", 0),
            *overlaid,
            numbers("delta", 0 if overlaid else 3),
            *overlaid,
            numbers("Δ/weight", 4 if overlaid else 1),
            numbers("weight", 6),
            Column("trend", TREND_POINTS[0], spare=4, grow_to=TREND_POINTS[1]),
            Column("state", max(state, 6), grow_to=16),
        ]

    def _line(self, index: int, width: int) -> Line:
        entry, overlaid = self.rows[index], self.view.overlay is not None
        other = self._others.get(entry.name)
        cells: list[Span | Line] = [
            self._label(entry),
            (_shape(entry), "muted"),
            (entry.param.info.dtype if entry.param else "", "muted"),
            figure(entry.grad_norm),
            *[figure(other.grad_norm if other else None)] * overlaid,
            figure(entry.delta_norm, entry.estimated),
            *[figure(other.delta_norm, other.estimated) if other else figure(None)] * overlaid,
            figure(entry.relative_delta, entry.estimated),
            figure(entry.weight_norm),
            self._trend(entry),
            self._state(entry),
        ]
        selected = index == self._index
        line = [("❯ " if selected else "  ", "key"), *fit(self._columns.row(cells), width)]
        if worst := entry.worst:
            return styled(line, f"{worst.severity}-row" + " bold" * selected)
        return styled(line, "selected") if selected and self.has_focus else line

    def _label(self, entry: Entry) -> Span:
        if not self.is_tree:
            return entry.name, ""
        indent = "  " * entry.depth
        if entry.param:
            return f"{indent}  {entry.name}", ""
        return f"{indent}{'▾' if self._is_open(entry.name) else '▸'} {entry.name[:-1]}", "bold"

    def _trend(self, entry: Entry) -> Line:
        cells = self._columns.widths.get(self._titles.index("trend"))
        if not cells or not entry.param:
            return []
        history, cursor = self.view.history, self.view.cursor
        points = history.parameter_history(entry.param.id, entry.rank, cursor, cells)
        bars = sparkline([point.grad_norm for point in points])
        return [
            ("".join(run), "error" if bad else "series-0") for bad, run in groupby(bars, BAD.__eq__)
        ]

    def _state(self, entry: Entry) -> Span:
        if worst := entry.worst:
            sign, role = mark(worst)
            elsewhere = f" (rank {entry.rank})" if entry.rank != self.view.table_rank else ""
            return f"{sign} {worst.rule}{elsewhere}", role
        step = entry.param.step if entry.param else None
        stale = step is not None and self._step is not None and step < self._step - 1
        return (f"at step {step}" if stale else ""), "muted"

    def _rearranged(self) -> None:
        self._selected, self.top = None, 0
        self.view.on_change()

    def filter_by(self, pattern: str) -> None:
        if pattern != self.pattern:
            self.pattern = pattern
            self._rearranged()

    def sort_by(self, title: str | None) -> None:
        self.sort, self.descending = title, title != "name"
        self._rearranged()

    def sort_by_next(self) -> None:
        choices = [None, *SORTS, None]
        self.sort_by(choices[choices.index(self.sort) + 1])

    def reverse(self) -> None:
        self.sort, self.descending = self.sort or "name", not self.descending
        self._rearranged()

    def toggle_tree(self) -> None:
        self.is_tree = not self.is_tree
        self._open.clear()
        if self.is_tree and len(roots := list(folded(self._all, self._is_open, None))) == 1:
            self._open.add(roots[0].name)
        self._rearranged()

    def action_move(self, by: int) -> None:
        if self.rows:
            self._index = min(max(self._index + by, 0), len(self.rows) - 1)
            self._selected = self.rows[self._index].key
            self.top = min(max(self.top, self._index - self.room + 1), self._index)
            self.redraw()

    def action_open(self) -> None:
        if not self.rows:
            return
        entry = self.rows[self._index]
        self._selected = entry.key
        if entry.param:
            self._inspect(entry.param, entry.rank)
        else:
            self._open ^= {entry.name}
            self.redraw()

    def on_click(self, event: events.Click) -> None:
        if event.y == 0:
            column = self._columns.index_at(event.x - GUTTER)
            title = None if column is None else self._titles[column]
            if title in SORTS:
                self.reverse() if title == self.sort else self.sort_by(title)
        elif (index := self.top + event.y - 1) < len(self.rows):
            self.action_move(index - self._index)
            if event.chain == 2 if self.rows[index].param else event.chain == 1:
                self.action_open()


def _shape(entry: Entry) -> str:
    return shape(entry.param.info.shape) if entry.param else counted(len(entry.members), "tensor")
