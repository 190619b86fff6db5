"""One charted series in bounded memory: recent points as they are, older ones as buckets."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from typing import TYPE_CHECKING

from .points import Point

if TYPE_CHECKING:
    from .buckets import Rows

RECENT_POINTS = 4_096  # between this many and twice as many stay exact
OLD_BUCKETS = 2_048  # several for each dot of a wide braille chart


class Series:
    def __init__(self, step: int) -> None:
        self.first = self.last = step
        self._steps = array("d")
        self._values = array("d")
        self._old: Rows | None = None

    def add(self, step: int, value: float) -> None:
        self._steps.append(step)
        self._values.append(value)
        if step > self.last:
            self.last = step
        if len(self._steps) >= 2 * RECENT_POINTS:
            self._fold(RECENT_POINTS)

    def add_rows(self, rows: Rows, last: int) -> None:
        """Takes buckets that follow all that it holds."""
        self._fold(len(self._steps), rows)
        self.last = max(self.last, last)

    def _fold(self, count: int, later: Rows | None = None) -> None:
        from .buckets import at_most, joined, rows_of

        rows = rows_of(self._steps[:count], self._values[:count])
        del self._steps[:count], self._values[:count]
        self._old = at_most(joined([self._old, rows, later]), OLD_BUCKETS)

    def rows(self) -> Rows:
        from .buckets import joined, rows_of

        return joined([self._old, rows_of(self._steps, self._values)])

    def at(self, step: int | None) -> Point | None:
        """The last value known at or before `step`."""
        if end := len(self._steps) if step is None else bisect_right(self._steps, step):
            return Point(int(self._steps[end - 1]), self._values[end - 1])
        if self._old is None:
            return None
        from .buckets import last_point

        return last_point(self._old, step)
