"""Maps values to dots and back. Logs are taken here, so that plotext never has to."""

import math
from collections.abc import Callable, Iterable

from ..numbers import is_flat
from .braille import DOTS_DOWN

ROWS_A_LABEL = 3
MAX_LABEL_DIGITS = 6  # enough for the narrowest range that is not drawn flat


class Scale:
    """The vertical axis. A log scale keeps its bottom row for values that have no logarithm."""

    def __init__(self, values: Iterable[float], rows: int, log: bool) -> None:
        finite = [value for value in values if math.isfinite(value)]
        self._rows = rows
        self._log = log
        self._least = min(finite, default=0.0)
        self._has_floor = log and bool(finite) and self._least <= 0
        placed = [value for value in finite if value > 0] if log else finite
        self._ends = (min(placed), max(placed)) if placed else None
        if self._ends and is_flat(*self._ends):
            self._ends = (self._ends[1], self._ends[1])
        self._top = rows * DOTS_DOWN - 1
        self._bottom = DOTS_DOWN if self._has_floor and rows > 1 else 0
        self._low, self._high = map(self._warp, self._ends or (1.0, 1.0))

    def _warp(self, value: float) -> float:
        return math.log10(value) if self._log else value / 2  # halves: high - low must not overflow

    def dot(self, value: float) -> int:
        if self._log and value <= 0:
            return 0
        if self._high == self._low:
            return 0 if value == 0 else (self._bottom + self._top) // 2
        share = (self._warp(value) - self._low) / (self._high - self._low)
        return self._bottom + round(min(max(share, 0.0), 1.0) * (self._top - self._bottom))

    def row(self, value: float) -> int:
        return self._rows - 1 - self.dot(value) // DOTS_DOWN

    def labels(self, text: Callable[[float, int], str]) -> dict[int, str]:
        """By row. The ends are the extremes of the data."""
        labels = {self._rows - 1: "≤0" if self._least < 0 else "0"} if self._has_floor else {}
        if self._ends is None:
            return labels
        low, high = self._ends
        values = {self.row(low): low, self.row(high): high}
        last = self.row(low) if self._high != self._low else 0
        parts = last // ROWS_A_LABEL
        for part in range(1, parts):
            row = round(last * part / parts)
            middle = (self._rows - 1 - row) * DOTS_DOWN + (DOTS_DOWN - 1) / 2
            share = (middle - self._bottom) / (self._top - self._bottom)
            warped = self._low + share * (self._high - self._low)
            values[row] = 10**warped if self._log else warped * 2
        narrow = high / 2 - low / 2 < max(abs(low), abs(high)) / 4
        for digits in range(3 if narrow else 2, MAX_LABEL_DIGITS + 1):
            texts = {row: text(value, digits) for row, value in values.items()}
            if len(set(texts.values())) == len(texts):
                break
        return labels | texts


def step_ticks(first: int, last: int, count: int) -> range:
    """About `count` round steps from `first` to `last`."""
    rough = max((last - first) / max(count, 1), 1)
    power = 10 ** math.floor(math.log10(rough))
    stride = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return range(-(-first // stride) * stride, last + 1, stride)
