"""Numbers as styled text. Missing, zero, estimated and NaN each look different."""

import math
from collections.abc import Callable, Sequence

from ..text import MISSING, number
from .spans import Span

BARS = "▁▂▃▄▅▆▇█"
BAD = "✕"
ROUNDING = 2e-5  # a clipped float32 norm wavers by less; drawn to scale, that would look like news


def is_flat(low: float, high: float) -> bool:
    return math.isclose(low, high, rel_tol=ROUNDING)


def shape(dimensions: Sequence[int]) -> str:
    return "×".join(map(str, dimensions)) or "scalar"


def figure(
    value: float | None, estimated: bool = False, text: Callable[[float], str] = number
) -> Span:
    if value is None:
        return MISSING, "muted"
    if not math.isfinite(value):
        return number(value), "error bold"
    if estimated:
        return "~" + text(value), "italic"
    return text(value), ""


def sparkline(values: Sequence[float | None]) -> str:
    """Bars from the least value to the greatest, and a cross for each non-finite one."""
    halves = [value / 2 for value in values if value is not None and math.isfinite(value)]
    low, high = min(halves, default=0.0), max(halves, default=0.0)

    def bar(value: float | None) -> str:
        if value is None:
            return " "
        if not math.isfinite(value):
            return BAD
        share = 0 if is_flat(low, high) else (value / 2 - low) / (high - low)
        return BARS[round(share * (len(BARS) - 2))]

    return "".join(map(bar, values))


def meter(share: float, width: int) -> list[Span]:
    filled = round(min(max(share, 0.0), 1.0) * width)
    return [("━" * filled, "accent"), ("─" * (width - filled), "faint")]
