"""Every key and mark."""

from collections.abc import Mapping, Sequence

from ..spans import Line, beside, wrap
from ..view import View
from .pane import Pane

Sections = Mapping[str, Sequence[tuple[str, str]]]

KEY_CELLS = 9
COLUMN_CELLS = 39
MAX_COLUMNS = 3
MARKS = (
    ("✕  !", "an error or a NaN; a warning"),
    ("◌  ▲", "only suspected so far; a spike"),
    ("?", "could not be checked"),
    ("–  0", "missing; exactly zero"),
    ("~  ≥", "an estimate; at least"),
    ("▿", "the loss scale skipped the step"),
    ("● ■ ◆", "tell overlaid lines apart"),
    ("▶", "the script stands here"),
)
MOUSE = (
    ("click", "a chart's step, a finding, a tab; a column to sort; a row twice to inspect"),
    ("wheel", "zoom a chart, scroll a pane"),
)


class Help(Pane):
    TITLE = "Help"
    HINTS = (("esc", "back"), ("↑↓", "scroll"), ("^p", "commands"))

    def __init__(self, view: View, keys: Sections) -> None:
        super().__init__(view)
        self._sections = {**keys, "Marks": MARKS, "Mouse": MOUSE}

    def inputs(self) -> None:
        return None

    def draw(self, width: int, height: int) -> list[Line]:
        count = min(max((width - 2) // COLUMN_CELLS, 1), MAX_COLUMNS)
        part = (width - 2) // count
        columns: list[list[Line]] = [[] for _ in range(count)]
        for title, entries in self._sections.items():
            column = min(columns, key=len)
            column.append([(title, "bold underline")])
            for key, meaning in entries:
                for index, line in enumerate(wrap(meaning, part - KEY_CELLS - 1)):
                    column.append([(("" if index else key).ljust(KEY_CELLS), "key"), *line])
            column.append([])
        rows = beside([(column, part) for column in columns], max(map(len, columns)) - 1)
        return self.sheet(rows, width, height)
