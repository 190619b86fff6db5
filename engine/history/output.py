"""The script's output as lines. A line that a progress bar redraws stays one line."""

import re
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import NamedTuple

from ..records.run import Output

MAX_LINES = 10_000
MAX_LINE_CHARS = 2_000
_REACH_LINES = 16  # how far up nested progress bars may move the cursor
_MAX_WRITERS = 2_048
_MOVES = re.compile(r"(\r|\n|\x1b\[1?A)")


class OutputLine(NamedTuple):
    step: int  # in which the line began
    text: str  # not cleaned: it may hold escape codes
    stream: str
    rank: int


@dataclass
class _Cursor:
    lines: list[int] = field(default_factory=list)  # the numbers of this writer's last lines
    row: int = 0  # in `lines`; past its end on a line that has no text yet
    rewound: bool = False  # the next text replaces the line


class OutputLog:
    def __init__(self) -> None:
        self.dropped_lines = 0
        self.open_line = ""  # the text since the last line break
        self._lines: list[OutputLine] = []
        self._cursors: dict[tuple[int, str], _Cursor] = {}

    def feed(self, output: Output) -> None:
        if len(self._cursors) > _MAX_WRITERS:
            self._cursors.clear()
        cursor = self._cursors.setdefault((output.rank, output.stream), _Cursor())
        text = output.text.replace("\r\n", "\n")
        self.open_line = (self.open_line + text).rpartition("\n")[2][-MAX_LINE_CHARS:]
        if (
            "\r" in text
            or "\x1b[A" in text
            or "\x1b[1A" in text
            or cursor.row + 1 < len(cursor.lines)
        ):
            self._type(text, output, cursor)
        else:
            self._print(text, output, cursor)
        if len(self._lines) > MAX_LINES + MAX_LINES // 4:
            self.dropped_lines += len(self._lines) - MAX_LINES
            del self._lines[:-MAX_LINES]

    def _print(self, text: str, output: Output, cursor: _Cursor) -> None:
        """Plain lines, in bulk."""
        head, *lines = text.split("\n")
        self._type(head + "\n" * bool(lines), output, cursor)
        if len(lines) > 1:
            step, stream, rank = self._step(output), output.stream, output.rank
            self._lines += [OutputLine(step, x[:MAX_LINE_CHARS], stream, rank) for x in lines[:-1]]
            end = self.dropped_lines + len(self._lines)
            cursor.lines += range(end - min(len(lines) - 1, _REACH_LINES), end)
            del cursor.lines[:-_REACH_LINES]
            cursor.row = len(cursor.lines)
        if lines:
            self._type(lines[-1], output, cursor)

    def _type(self, text: str, output: Output, cursor: _Cursor) -> None:
        for piece in _MOVES.split(text):
            if piece == "\r":
                cursor.rewound = True
            elif piece == "\n":
                self._index(output, cursor)
                cursor.row += 1
                cursor.rewound = True
            elif piece in ("\x1b[A", "\x1b[1A"):
                cursor.row = max(0, cursor.row - 1)
                cursor.rewound = True
            elif piece:
                index = self._index(output, cursor)
                line = self._lines[index]
                whole = piece if cursor.rewound else line.text + piece
                self._lines[index] = line._replace(text=whole[:MAX_LINE_CHARS])
                cursor.rewound = False

    def _index(self, output: Output, cursor: _Cursor) -> int:
        """Of the line under the cursor, which is made if need be."""
        if cursor.row < len(cursor.lines) and cursor.lines[cursor.row] >= self.dropped_lines:
            return cursor.lines[cursor.row] - self.dropped_lines
        cursor.lines.append(self.dropped_lines + len(self._lines))
        del cursor.lines[:-_REACH_LINES]
        cursor.row = len(cursor.lines) - 1
        self._lines.append(OutputLine(self._step(output), "", output.stream, output.rank))
        return len(self._lines) - 1

    def _step(self, output: Output) -> int:
        return max(output.step, self._lines[-1].step) if self._lines else output.step

    def lines(self, step: int | None) -> list[OutputLine]:
        if step is None:
            return self._lines[:]
        return self._lines[: bisect_right(self._lines, step, key=lambda line: line.step)]
