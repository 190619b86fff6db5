"""Lays cells out in columns, and drops the least needed ones on a narrow screen."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..abbreviation import abbreviated
from ..spans import Line, Span, fit

GAP = 2
LUXURY = 5  # columns at least this spare give way to a whole name
WHOLE_NAME_CELLS = 48


@dataclass(frozen=True)
class Column:
    title: str
    width: int
    right: bool = False
    spare: int = 0  # columns with the highest number go first when room is short; 0 never goes
    grow_to: int = 0  # the width that it takes if there is room
    names: tuple[str, ...] = ()  # all that it lists, if those are dotted names to be shortened


class Columns:
    def __init__(self, columns: Sequence[Column], width: int) -> None:
        self._columns = columns
        self.widths = {index: column.width for index, column in enumerate(columns)}
        cut = sum(max(min(c.grow_to, WHOLE_NAME_CELLS) - c.width, 0) for c in columns if c.names)
        for index in sorted(self.widths, key=lambda index: -columns[index].spare):
            spare = columns[index].spare
            if spare and self.used() + cut * (spare >= LUXURY) > width:
                del self.widths[index]
        for index in self.widths:
            wanted = columns[index].grow_to - self.widths[index]
            self.widths[index] += max(min(wanted, width - self.used()), 0)

    def used(self) -> int:
        return sum(self.widths.values()) + GAP * (len(self.widths) - 1)

    def row(self, cells: Sequence[Span | Line]) -> Line:
        line: Line = []
        for index, width in self.widths.items():
            column, cell = self._columns[index], cells[index]
            if isinstance(cell, tuple):
                text, role = cell
                cell = [(_shortened(text, width, column.names) if column.names else text, role)]
            line += [*fit(cell, width, column.right), (" " * GAP, "")]
        return line[:-1]

    def header(self, sorted_by: int | None = None, descending: bool = False) -> Line:
        arrow = "↓" if descending else "↑"
        return self.row(
            [
                (column.title + arrow, "accent bold")
                if index == sorted_by
                else (column.title, "muted")
                for index, column in enumerate(self._columns)
            ]
        )

    def index_at(self, x: int) -> int | None:
        for index, width in self.widths.items():
            x -= width + GAP
            if x < 0:
                return index
        return None


def _shortened(text: str, width: int, names: tuple[str, ...]) -> str:
    """A tree's indent and arrows stay, unless they would take half of the room."""
    name = text.lstrip(" ▾▸")
    lead = text.removesuffix(name)
    lead = lead if len(text) <= width else lead[-(width // 2) :]
    return lead + abbreviated(name, width - len(lead), names)
