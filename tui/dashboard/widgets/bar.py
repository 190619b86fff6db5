"""One row of things to click."""

from collections.abc import Callable, Hashable

from textual import events

from ..spans import Line, spread, styled, width_of
from .panel import Panel

Item = tuple[Line, Callable[[], object] | None]
Items = Callable[[int], tuple[list[Item], list[Item]]]  # for a width: those at each end


class Bar(Panel):
    def __init__(self, items: Items, *, id: str) -> None:
        super().__init__(id=id)
        self._items = items

    def inputs(self) -> Hashable:
        return tuple(self._line(self.size.width))

    def _line(self, width: int) -> Line:
        left, right = ([span for line, _ in end for span in line] for end in self._items(width))
        return spread(left, right, width)

    def draw(self, width: int, height: int) -> list[Line]:
        return [styled(self._line(width), "bar")]

    def on_click(self, event: events.Click) -> None:
        left, right = self._items(self.size.width)
        right_x = self.size.width - sum(width_of(line) for line, _ in right)
        x, items = (event.x - right_x, right) if event.x >= right_x else (event.x, left)
        for line, action in items:
            x -= width_of(line)
            if x < 0:
                if action:
                    action()
                return
