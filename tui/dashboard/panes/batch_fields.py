"""Draws what one row of a batch holds: text, small pictures and numbers."""

import math
import re

from engine.records.batches import Field, Picture

from ...text import number
from ..numbers import BAD, figure, shape
from ..spans import Line, beside, chopped, crop, joined, width_of

SHADES = " ░▒▓█"
MIN_TEXT_CELLS = 16  # beside a picture
_BAD_PIXEL = (0, 0, 0)
_WORDS = re.compile(r"\S*\s*")

Pixel = tuple[int, ...]


def preview(fields: list[Field], width: int) -> Line:
    """On one line. Single numbers, such as a label, come first."""
    parts = []
    for field in sorted(fields, key=lambda field: math.prod(field.shape) > 1):
        name: Line = [] if field.pieces else [(f"{field.name} ", "muted")]
        parts.append(name + _body(field, width))
    return crop(joined(parts), width)


def details(
    fields: list[Field], decoder: str, width: int, height: int, in_colour: bool
) -> list[Line]:
    """Pictures stand at the left, as large as the room allows, and the rest beside them."""
    pictures = [field.picture for field in fields if field.picture]
    room = max((width - MIN_TEXT_CELLS) // max(len(pictures), 1) - 1, 1)
    drawn = [_drawn(picture, room, height, in_colour) for picture in pictures]
    blocks = [(lines, width_of(lines[0]) + 1) for lines in drawn]
    rest = max(width - sum(cells for _, cells in blocks), 2)
    text: list[Line] = []
    for field in fields:
        heading, body = _heading(field, decoder), _body(field)
        if width_of(heading + body) + 2 <= rest:
            text.append(joined([heading, body]))
        else:
            text += [crop(heading, rest), *_wrapped(body, rest)]
    return beside([*blocks, (text, rest)], max([len(text), *map(len, drawn)]))


def _heading(field: Field, decoder: str) -> Line:
    notes = [shape(field.shape)] if field.shape else []
    if field.pieces:
        notes = [f"{field.shape[0]} tokens"]
        if field.supervised is not None:
            notes.append(f"{field.supervised} supervised")
        notes.append(f"by {decoder}" if decoder else "no tokenizer found")
    return joined([[(field.name, "bold")], [(" · ".join(notes), "muted")] if notes else []])


def _body(field: Field, limit: int | None = None) -> Line:
    if field.pieces:
        # Where all tokens but the first are supervised, a mark would tell nothing.
        is_marked = field.supervised is not None and field.supervised < field.shape[0] - 1
        roles = ("muted", "underline") if is_marked else ("", "")
        return [(p.text[:limit].replace("\n", "↵"), roles[p.is_supervised]) for p in field.pieces]
    bad: Line = [(f"{field.bad} NaN or Inf", "error bold")] if field.bad else []
    if field.picture:
        span = "" if field.low is None else f"from {number(field.low)} to {number(field.high)}"
        return joined([bad, [(span, "")] if span else []])
    values = [(f"{v:.0f}", "") if field.are_whole else figure(v) for v in field.numbers]
    line = joined([[value] for value in values], " ")
    if math.prod(field.shape) > len(values):
        return joined([bad, line, [("…", "muted")]], " ")
    return line


def _wrapped(line: Line, width: int) -> list[Line]:
    """Broken between words where it can be."""
    rows: list[Line] = [[]]
    used = 0
    for text, role in line:
        for word in filter(None, _WORDS.findall(text)):
            if used and used + width_of([(word.rstrip(" "), "")]) > width:
                rows.append([])
                used = 0
            first, *more = chopped([(word.rstrip(" "), role)], width)
            rows[-1] += first
            rows += more
            used = width_of(rows[-1])
            spaces = min(len(word) - len(word.rstrip(" ")), width - used)
            rows[-1].append((" " * spaces, role))
            used += spaces
    return rows if line else []


def _drawn(picture: Picture, width: int, height: int, in_colour: bool) -> list[Line]:
    """A cell holds two pixels, one above the other."""
    tall = len(picture.pixels) // (3 * picture.width)
    scale = min(width / picture.width, 2 * max(height, 1) / tall, 1)
    across, down = max(round(picture.width * scale), 1), 2 * max(round(tall * scale / 2), 1)

    def pixel(x: int, y: int) -> Pixel:
        """The mean of those that it stands for."""
        block = [
            tuple(picture.pixels[3 * (row * picture.width + column) :][:3])
            for row in _covered(y, down, tall)
            for column in _covered(x, across, picture.width)
        ]
        if _BAD_PIXEL in block:
            return _BAD_PIXEL
        return tuple(sum(channel) // len(block) for channel in zip(*block, strict=True))

    def cell(upper: Pixel, lower: Pixel) -> tuple[str, str]:
        if in_colour and _BAD_PIXEL not in (upper, lower):
            return "▀", f"#{bytes(upper).hex()} on#{bytes(lower).hex()}"
        if _BAD_PIXEL in (upper, lower):
            return BAD, "error bold"
        return SHADES[sum(upper + lower) * len(SHADES) // (6 * 256)], ""

    return [[cell(pixel(x, y), pixel(x, y + 1)) for x in range(across)] for y in range(0, down, 2)]


def _covered(at: int, count: int, whole: int) -> range:
    start = at * whole // count
    return range(start, max((at + 1) * whole // count, start + 1))
