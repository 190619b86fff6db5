"""PLACEHOLDER"""

from ..session import Session
from ..spans import Line
from .pane import Pane


class BatchPane(Pane):
    TITLE = "Batch"

    def __init__(self, session: Session) -> None:
        super().__init__(session.view)

    def draw(self, width: int, height: int) -> list[Line]:
        return self.empty("PLACEHOLDER", width)
