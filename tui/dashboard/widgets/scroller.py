"""Scrolling by lines, with an optional row cursor. Drawing costs only what the screen holds."""

from textual import events
from textual.binding import Binding

from ..spans import Line, fit
from .panel import Panel

WHEEL_LINES = 3


class Scroller(Panel, can_focus=True):
    BINDINGS = [
        Binding("up", "move(-1)", priority=True),
        Binding("down", "move(1)", priority=True),
        Binding("pageup", "page(-1)", priority=True),
        Binding("pagedown", "page(1)", priority=True),
        Binding("home", "edge(-1)", priority=True),
        Binding("end", "edge(1)", priority=True),
    ]

    def __init__(self, *, id: str | None = None) -> None:
        super().__init__(id=id)
        self.top = 0
        self.count = 0
        self.room = 1

    def visible_range(self, count: int, room: int) -> range:
        """Of `count` lines, those that `room` rows show."""
        self.count, self.room = count, max(room, 1)
        self.top = max(min(self.top, count - self.room), 0)
        return range(self.top, min(self.top + self.room, count))

    def window(self, lines: list[Line], room: int) -> list[Line]:
        return [lines[index] for index in self.visible_range(len(lines), room)]

    @property
    def thumb(self) -> range:
        if self.count <= self.room:
            return range(0)
        length = max(self.room * self.room // self.count, 1)
        start = round(self.top / (self.count - self.room) * (self.room - length))
        return range(start, start + length)

    def with_scrollbar(self, lines: list[Line], width: int) -> list[Line]:
        thumb = self.thumb
        return [
            [*fit(line, width - 1), ("▐", "muted") if y in thumb else (" ", "")]
            for y, line in enumerate(lines)
        ]

    def scroll_lines(self, by: int) -> None:
        self.top += by
        self.redraw()

    def action_move(self, by: int) -> None:
        self.scroll_lines(by)

    def action_page(self, direction: int) -> None:
        self.action_move(direction * max(self.room - 1, 1))

    def action_edge(self, direction: int) -> None:
        self.action_move(direction * self.count)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        event.stop()
        self.scroll_lines(WHEEL_LINES)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        event.stop()
        self.scroll_lines(-WHEEL_LINES)
