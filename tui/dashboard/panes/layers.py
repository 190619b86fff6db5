"""PLACEHOLDER"""

from ..spans import Line
from .pane import Pane


class LayersPane(Pane):
    TITLE = "Layers"

    def draw(self, width: int, height: int) -> list[Line]:
        return self.empty("PLACEHOLDER", width)
