"""What the panes under the tabs share."""

from collections.abc import Callable, Hashable, Sequence
from typing import ClassVar

from ..spans import Line, wrap
from ..view import View
from ..widgets.scroller import Scroller

Row = Line | Callable[[], Line]  # a function is called only if its row is on the screen


class Pane(Scroller):
    TITLE: ClassVar[str]
    HINTS: ClassVar[tuple[tuple[str, str], ...]] = (("z", "full screen"),)  # for the footer

    def __init__(self, view: View) -> None:
        super().__init__()
        self.view = view
        self.note = ""  # shown beside the tabs

    def inputs(self) -> Hashable:
        return self.view.stamp

    def sheet(self, rows: Sequence[Row], width: int, height: int) -> list[Line]:
        visible = (rows[index] for index in self.visible_range(len(rows), height))
        lines = [[(" ", ""), *(row() if callable(row) else row)] for row in visible]
        return self.with_scrollbar(lines, width)

    def empty(self, text: str, width: int) -> list[Line]:
        self.visible_range(0, 1)
        return [[], *wrap(text, width - 2, "muted", "  ")]

    def note_origin(self, step: int | None, *more: str) -> None:
        """Says so if what is shown is of one rank only, or older than the step looked at."""
        view = self.view
        earlier = view.cursor is not None and step is not None and step < view.cursor
        one_of_many = view.rank is None and len(view.ranks) > 1
        parts = (*more, f"rank {view.table_rank}" * one_of_many, f"as of step {step}" * earlier)
        if (note := " · ".join(filter(None, parts))) != self.note:
            self.note = note
            self.call_later(view.on_change)  # the tabs may have been drawn before this pane
