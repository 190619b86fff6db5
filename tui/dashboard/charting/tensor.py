"""Pictures of one tensor: its histogram, and a map of where its large and bad values sit."""

import math
from collections.abc import Sequence

from ..numbers import BAD, BARS
from ..spans import Line, Span

SHADES = "░▒▓█"
NAN: Span = (BAD, "error bold")
INF: Span = ("∞", "warning bold")
ZERO: Span = ("·", "muted")
MAX_CELLS_A_VALUE = (6, 3)  # across and down: a small tensor is not stretched any further


def _share(index: int, parts: int, count: int) -> slice:
    """Of `count` things, those that fall in one of `parts`; never none."""
    start = index * count // parts
    return slice(start, max((index + 1) * count // parts, start + 1))


def histogram(counts: Sequence[int], width: int, height: int) -> list[Line]:
    """A bin that holds anything shows, however small it is beside the others."""
    if not counts or width < 1:
        return []
    columns = [counts[_share(x, width, len(counts))] for x in range(width)]
    means = [sum(column) / len(column) for column in columns]
    tallest = max(means) or 1
    eighths = [math.ceil(mean / tallest * height * len(BARS)) for mean in means]
    glyphs = " " + BARS

    def row(below: int) -> str:
        return "".join(glyphs[min(max(bar - below, 0), len(BARS))] for bar in eighths)

    return [[(row(y * len(BARS)), "series-0")] for y in reversed(range(height))]


def heat_map(heat: Sequence[Sequence[float]], width: int, height: int) -> list[Line]:
    """Each cell shows the worst of the values that it covers."""
    if not heat or not heat[0]:
        return []
    largest = max((v for row in heat for v in row if math.isfinite(v)), default=0.0)
    width = min(width, len(heat[0]) * MAX_CELLS_A_VALUE[0])
    height = min(height, len(heat) * MAX_CELLS_A_VALUE[1])

    def cell(x: int, y: int) -> Span:
        rows = heat[_share(y, height, len(heat))]
        values = [value for row in rows for value in row[_share(x, width, len(heat[0]))]]
        if any(map(math.isnan, values)):
            return NAN
        value = max(map(abs, values), default=0.0)
        if math.isinf(value):
            return INF
        if not value or largest <= 0:
            return ZERO
        return SHADES[min(int(value / largest * len(SHADES)), len(SHADES) - 1)], "series-2"

    return [[cell(x, y) for x in range(width)] for y in range(height)]
