"""A pane of named rows, with a cursor, that sorts, filters and folds by module."""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import groupby
from typing import Any, ClassVar, Generic

from textual import events
from textual.binding import Binding

from ..numbers import BAD, sparkline
from ..spans import Line, Span, fit, styled
from ..view import View
from ..widgets.columns import Column, Columns
from .pane import Pane
from .tree import N, Order, folded, in_order, matching

GUTTER = 2
NAME_CELLS = 20  # before other columns give way to it
TREND_POINTS = (6, 24)


class TablePane(Pane, Generic[N]):
    BINDINGS = [Binding("enter", "open", priority=True)]
    NOUN: ClassVar[str]  # what a row is
    SORTS: ClassVar[dict[str, Callable[[Any], Any]]]  # by the titles of their columns
    LONG_TITLES: ClassVar[dict[str, str]] = {}  # for those that a narrow screen shortens

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self.pattern = ""
        self.sort: str | None = None  # None: as they were gathered
        self.descending = True
        self.is_tree = False
        self.rows: list[N] = []
        self.all: list[N] = []
        self.step: int | None = None  # of the newest values
        self._open: set[str] = set()
        self._selected: int | str | None = None  # None: the first row, whichever that is
        self._index = 0
        self._names: tuple[str, ...] = ()  # of them all
        self._name_cells = 0
        self._gathered: Hashable = None
        self._arranged: Hashable = None
        self._spotlights = 0
        self._titles: list[str] = []
        self._columns = Columns([], 0)

    def gather(self) -> tuple[list[N], int | None]:
        """All the rows, and the step of their newest values."""
        raise NotImplementedError

    def module_row(self, path: str, members: list[N]) -> N:
        raise NotImplementedError

    def spotlit(self) -> N | None:
        """The row that the selected finding or spike is about."""
        raise NotImplementedError

    def columns(self, width: int) -> list[Column]:
        """Those after the name."""
        raise NotImplementedError

    def cells(self, row: N) -> list[Span | Line]:
        raise NotImplementedError

    def why_empty(self) -> str:
        raise NotImplementedError

    def notes(self) -> list[str]:
        """For beside the tabs."""
        return []

    def rows_arranged(self) -> None:
        """`rows` has changed."""

    def enter(self, row: N) -> None:
        """For a row that is no module."""

    def _arrangement(self) -> Hashable:
        return self.pattern, self.sort, self.descending, self.is_tree, frozenset(self._open)

    def inputs(self) -> Hashable:
        return self.view.stamp, self.view.spotlights, self._arrangement()

    def _update_rows(self) -> None:
        view = self.view
        if self._gathered != (stamp := (view.stamp, view.spotlights)):
            self._gathered, (self.all, self.step) = stamp, self.gather()
            self._names = tuple(row.name for row in self.all)
        wanted = self.spotlit() if self._spotlights != view.spotlights else None
        self._spotlights = view.spotlights
        if wanted:
            self._selected = wanted.key
            self.pattern = self.pattern if matching([wanted], self.pattern) else ""
            path = f"{wanted.name}."
            self._open.update(path[: dot.end()] for dot in re.finditer(r"\.", path))
        if self._arranged != (arranged := (stamp, self._arrangement())):
            self._arranged = arranged
            self._arrange()
        if wanted:
            self.top = self._index - self.room // 3

    def _arrange(self) -> None:
        rows = matching(self.all, self.pattern)
        order: Order = (self.SORTS[self.sort], self.descending) if self.sort else None
        self.rows = list(self._folded(rows, order)) if self.is_tree else in_order(rows, order)
        keys = [] if self._selected is None else [row.key for row in self.rows]
        self._index = keys.index(self._selected) if self._selected in keys else 0
        indent = 2 * self.is_tree
        self._name_cells = max((len(r.name) + indent * (r.depth + 1) for r in self.rows), default=0)
        found = f"/{self.pattern}: {len(rows):,} of {len(self.all):,}"
        self.note_origin(self.step, found if self.pattern else "", *self.notes())
        self.rows_arranged()

    def _folded(self, rows: list[N], order: Order) -> Iterator[N]:
        return folded(rows, self.module_row, self._open.__contains__, order)

    def draw(self, width: int, height: int) -> list[Line]:
        self.room = max(height - 1, 1)
        self._update_rows()
        if not self.rows:
            unmatched = f"No {self.NOUN} matches {self.pattern!r}. Esc clears it."
            return self.empty(unmatched if self.all else self.why_empty(), width)
        longest = self._name_cells
        name = Column("name", max(min(longest, NAME_CELLS), 5), grow_to=longest, names=self._names)
        columns = [name, *self.columns(width)]
        self._titles = [self.LONG_TITLES.get(column.title, column.title) for column in columns]
        room = width - GUTTER - 1
        self._columns = Columns(columns, room)
        sorted_by = self._titles.index(self.sort) if self.sort else None
        header = [(" " * GUTTER, ""), *self._columns.header(sorted_by, self.descending)]
        lines = [
            self._line(index, room) for index in self.visible_range(len(self.rows), height - 1)
        ]
        return [header, *self.with_scrollbar(lines, width)]

    def numbers(self, title: str, spare: int, least: int = 8) -> Column:
        """The one that the rows are sorted by never gives way."""
        is_sorted = self.LONG_TITLES.get(title, title) == self.sort
        cells = max(len(title) + is_sorted, least)
        return Column(title, cells, right=True, spare=0 if is_sorted else spare)

    def cells_of(self, title: str) -> int:
        """The width of a column, in the frame being drawn; 0 if it has given way."""
        return self._columns.widths.get(self._titles.index(title), 0)

    def _line(self, index: int, width: int) -> Line:
        row, selected = self.rows[index], index == self._index
        cells = self._columns.row([self._label(row), *self.cells(row)])
        line = [("❯ " if selected else "  ", "key"), *fit(cells, width)]
        if worst := row.worst:
            return styled(line, f"{worst.severity}-row" + " bold" * selected)
        return styled(line, "selected") if selected and self.has_focus else line

    def _label(self, row: N) -> Span:
        if not self.is_tree:
            return row.name, ""
        indent = "  " * row.depth
        if not row.members:
            return f"{indent}  {row.name}", ""
        return f"{indent}{'▾' if row.name in self._open else '▸'} {row.name[:-1]}", "bold"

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
        choices = [None, *self.SORTS, None]
        self.sort_by(choices[choices.index(self.sort) + 1])

    def reverse(self) -> None:
        self.sort, self.descending = self.sort or "name", not self.descending
        self._rearranged()

    def toggle_tree(self) -> None:
        self.is_tree = not self.is_tree
        self._open.clear()
        if self.is_tree and len(roots := list(self._folded(self.all, None))) == 1:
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
        row = self.rows[self._index]
        self._selected = row.key
        if row.members:
            self._open ^= {row.name}
            self.redraw()
        else:
            self.enter(row)

    def on_click(self, event: events.Click) -> None:
        if event.y == 0:
            column = self._columns.index_at(event.x - GUTTER)
            title = None if column is None else self._titles[column]
            if title in self.SORTS:
                self.reverse() if title == self.sort else self.sort_by(title)
        elif (index := self.top + event.y - 1) < len(self.rows):
            self.action_move(index - self._index)
            if event.chain == (1 if self.rows[index].members else 2):
                self.action_open()


def trend(values: Sequence[float | None]) -> Line:
    runs = groupby(sparkline(values), BAD.__eq__)
    return [("".join(run), "error" if is_bad else "series-0") for is_bad, run in runs]
