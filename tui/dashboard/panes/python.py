"""What was typed at the Python prompt, and what came back."""

from collections.abc import Hashable

from ..session import Session
from ..spans import Line, chopped
from .pane import Pane

MAX_LINES = 5_000


class Python(Pane):
    TITLE = "Python"
    HINTS = (("p", "Python prompt"),)

    def __init__(self, session: Session) -> None:
        super().__init__(session.view)
        self._session = session
        self._laid_out: Hashable = None
        self._lines: list[Line] = []

    def inputs(self) -> Hashable:
        return tuple(self._session.exchanges), self.view.table_rank, len(self.view.ranks)

    def draw(self, width: int, height: int) -> list[Line]:
        self.note = f"rank {self.view.table_rank}" if len(self.view.ranks) > 1 else ""
        if not self._session.exchanges:
            text = "While the script is paused, p evaluates Python in its frame."
            text += " batch, loss, model and optimizer are this step's."
            text += " where shows the stack, and up and down move in it."
            return self.empty(text, width)
        if self._laid_out != (self.inputs(), width, height):
            self._laid_out = (self.inputs(), width, height)
            self._lines = self._transcript(max(width - 2, 2))[-MAX_LINES:]
            self.top = len(self._lines)
        return self.sheet(self._lines, width, height)

    def _transcript(self, width: int) -> list[Line]:
        lines: list[Line] = []
        for source, answer in self._session.exchanges:
            lines += chopped([(">>> ", "key"), (source, "bold")], width)
            if isinstance(answer, int):
                lines.append([("…", "muted")])
            elif answer.text:
                role = "error" if answer.failed else ""
                for text in answer.text.rstrip("\n").split("\n"):
                    lines += chopped([(text, role)], width)
        return lines
