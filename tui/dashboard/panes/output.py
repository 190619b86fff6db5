"""What the script has printed, up to the step that is looked at."""

from collections.abc import Hashable

from rich.cells import chop_cells

from engine.history import OutputLine

from ..spans import Line, safe
from ..view import View
from .pane import Pane


class Output(Pane):
    TITLE = "Output"
    HINTS = (("z", "full screen"), ("i", "type to the script"))

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._follows = True  # the last line
        self._looked_at: Hashable = None

    def draw(self, width: int, height: int) -> list[Line]:
        view = self.view
        lines = view.history.output(view.cursor)
        if view.rank is not None and any(line.rank for line in lines):
            lines = [line for line in lines if line.rank == view.rank]
        if self._looked_at != (view.history, view.cursor, view.ended):
            self._looked_at, self._follows = (view.history, view.cursor, view.ended), True
        self.note = "" if view.cursor is None else f"up to step {view.cursor}"
        if not lines:
            by = "" if view.cursor is None else f" by step {view.cursor}"
            return self.empty(f"The script has printed nothing{by}.", width)
        gutter = len(str(lines[-1].step)) + 1

        def rows_of(index: int) -> list[Line]:
            earlier = lines[index - 1] if index else None
            return _rows(lines[index], earlier, gutter, width - 1)

        last_top = len(lines)
        rows: list[Line] = []
        while last_top and len(rows) < height:
            last_top -= 1
            rows = rows_of(last_top) + rows
        last_top += len(rows) > height and last_top < len(lines) - 1  # its start is off the screen
        self._follows |= self.top >= last_top
        if self._follows:
            self.top, rows = last_top, rows[-height:]
        visible = self.visible_range(last_top + height, height)
        if not self._follows:
            self.note = "End: follow again"
            rows = [row for index in visible if index < len(lines) for row in rows_of(index)]
        return self.with_scrollbar(rows[:height], width)

    def scroll_lines(self, by: int) -> None:
        self._follows = False
        super().scroll_lines(by)


def _rows(line: OutputLine, earlier: OutputLine | None, gutter: int, width: int) -> list[Line]:
    """A long line is wrapped. The margin has the step wherever that changes."""
    step = "" if earlier and earlier.step == line.step else str(line.step)
    pieces = chop_cells(safe(line.text), max(width - gutter - 3, 2)) or [""]
    return [
        [(("" if index else step).rjust(gutter), "muted"), (" │ ", "faint"), (piece, "")]
        for index, piece in enumerate(pieces)
    ]
