"""PLACEHOLDER"""

from ..spans import Line
from .pane import Pane


class TimePane(Pane):
    TITLE = "Time"

    def draw(self, width: int, height: int) -> list[Line]:
        return self.empty("PLACEHOLDER", width)
