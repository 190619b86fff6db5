"""Lines of styled text. Text is never parsed as markup, and all of it passes `clean`."""

import re
from collections.abc import Iterable

from rich.cells import cell_len, chop_cells, set_cell_size

from ..text import clean

Span = tuple[str, str]  # text, and the names of its roles in the theme, such as "error bold"
Line = list[Span]

ELLIPSIS = "…"
_TOKEN = re.compile(r"\d[\d.]*e[-+]?\d+|\d+\.\d+|\w+|\W")


def safe(text: str) -> str:
    return text if text.isprintable() else clean(text)


def width_of(line: Iterable[Span]) -> int:
    return sum(cell_len(safe(text)) for text, _ in line)


def crop(line: Iterable[Span], width: int) -> Line:
    """At most `width` cells, ending in an ellipsis if any were lost."""
    spans = [(safe(text), role) for text, role in line]
    if sum(cell_len(text) for text, _ in spans) <= width:
        return spans
    kept: Line = []
    room = width - 1
    for text, role in spans:
        if room < 0:
            break
        if cell_len(text) > room:
            text = set_cell_size(text, room) + ELLIPSIS
        kept.append((text, role))
        room -= cell_len(text)
    return kept


def fit(line: Iterable[Span], width: int, right: bool = False) -> Line:
    """Exactly `width` cells."""
    spans = crop(line, width)
    gap = width - sum(cell_len(text) for text, _ in spans)
    if gap <= 0:
        return spans
    return [(" " * gap, ""), *spans] if right else [*spans, (" " * gap, "")]


def spread(left: Line, right: Line, width: int, filler: Span = (" ", "")) -> Line:
    """`left` and `right` at the two ends of a line. The left gives way."""
    right = crop(right, width)
    left = crop(left, width - width_of(right))
    gap = width - width_of(left) - width_of(right)
    return [*left, (filler[0] * gap, filler[1]), *right]


def tail(text: str, width: int) -> str:
    """The end of a name or path, in at most `width` cells."""
    text = safe(text)
    if cell_len(text) <= width:
        return text
    return ELLIPSIS + set_cell_size(text[::-1], width - 1)[::-1] if width > 0 else ""


def styled(line: Iterable[Span], role: str) -> Line:
    return [(text, f"{own} {role}") for text, own in line]


def joined(parts: Iterable[Line], separator: str = "  ") -> Line:
    line: Line = []
    for part in filter(None, parts):
        line += [(separator, "muted"), *part] if line else part
    return line


def wrap(text: str, width: int, role: str = "", indent: str = "") -> list[Line]:
    """Broken between words where it can be."""
    room = max(width - len(indent), 2)
    rows: list[str] = []
    for paragraph in text.split("\n"):
        row = None
        for word in safe(paragraph).split(" "):
            if row is not None and cell_len(row) + 1 + cell_len(word) <= room:
                row += " " + word
                continue
            if row is not None:
                rows.append(row)
            *whole, row = _pieces(word, room)
            rows += whole
        rows.append(row or "")
    return [[(indent + row, role)] for row in rows]


def _pieces(word: str, room: int) -> list[str]:
    """Code and paths are broken at their punctuation, and a name only if it fills a row."""
    if cell_len(word) <= room:
        return [word]
    pieces = [""]
    for token in _TOKEN.findall(word):
        for part in chop_cells(token, room):
            if cell_len(pieces[-1] + part) > room:
                pieces.append("")
            pieces[-1] += part
    return pieces


def chopped(line: Iterable[Span], width: int) -> list[Line]:
    """Broken wherever a row is full."""
    rows: list[Line] = [[]]
    used = 0
    for text, role in line:
        text = safe(text)
        while used + cell_len(text) > width and text:
            piece = chop_cells(text, width - used)[0] if width - used > 1 or not used else ""
            piece = piece if used else piece or text[0]
            rows[-1].append((piece, role))
            rows.append([])
            text, used = text[len(piece) :], 0
        rows[-1].append((text, role))
        used += cell_len(text)
    return rows


def beside(blocks: Iterable[tuple[list[Line], int]], height: int) -> list[Line]:
    """Blocks of lines, each with its width, side by side."""
    rows: list[Line] = [[] for _ in range(height)]
    for lines, width in blocks:
        for y, row in enumerate(rows):
            row += fit(lines[y] if y < len(lines) else [], width)
    return rows
