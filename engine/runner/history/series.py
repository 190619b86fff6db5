"""One charted series in bounded memory: recent points as they are, older ones as buckets."""

import math
from array import array
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

RECENT_POINTS = 4_096  # between this many and twice as many stay exact
OLD_BUCKETS = 2_048  # several for each dot of a wide braille chart

Rows = NDArray[np.float64]  # one bucket a row, with these columns:
FIRST, LAST, LOW, HIGH, TOTAL, COUNT, BAD_STEP, BAD_VALUE, END_VALUE = range(9)
COLUMNS = 9
NO_ROWS: Rows = np.empty((0, COLUMNS))


class Point(NamedTuple):
    step: int
    value: float  # may be NaN or Inf


class Bucket(NamedTuple):
    """Steps `first` to `last`. The figures are over the finite values, and None without any."""

    first: int
    last: int
    low: float | None
    high: float | None
    mean: float | None
    non_finite: Point | None  # the first NaN or Inf


def rows_of(steps: "array[float]", values: "array[float]") -> Rows:
    x, y = np.array(steps), np.array(values)
    finite = np.isfinite(y)
    rows = np.empty((len(x), COLUMNS))
    rows[:, FIRST] = rows[:, LAST] = x
    rows[:, LOW] = np.where(finite, y, np.inf)
    rows[:, HIGH] = np.where(finite, y, -np.inf)
    rows[:, TOTAL] = np.where(finite, y, 0.0)
    rows[:, COUNT] = finite
    rows[:, BAD_STEP] = np.where(finite, np.inf, x)
    rows[:, BAD_VALUE] = np.where(finite, 0.0, y)
    rows[:, END_VALUE] = y
    return rows


def unpacked(packed: bytes) -> Rows:
    """Rows from a file, without any whose steps or figures make no sense."""
    count = len(packed) // (8 * COLUMNS)
    rows = np.frombuffer(packed, "<f8", count * COLUMNS).reshape(count, COLUMNS)
    steps_fit = (np.abs(rows[:, [FIRST, LAST]]) <= 2.0**64).all(axis=1)
    figures_fit = np.isfinite(rows[:, [LOW, HIGH]]).all(axis=1) & (rows[:, COUNT] >= 1)
    no_figures = (rows[:, COUNT] == 0) & (rows[:, LOW] == np.inf) & (rows[:, HIGH] == -np.inf)
    return rows[steps_fit & (figures_fit | no_figures)]


def merged(rows: Rows, width: float) -> Rows:
    """Joins the rows that begin in the same multiple of `width` steps."""
    if len(rows) < 2:
        return rows
    rows = rows[np.argsort(rows[:, FIRST], kind="stable")]
    cells = np.floor(rows[:, FIRST] / width)
    starts = np.flatnonzero(np.r_[True, cells[1:] != cells[:-1]])
    ends = np.r_[starts[1:], len(rows)] - 1
    out = rows[starts]
    with np.errstate(all="ignore"):
        for column in (LOW, BAD_STEP):
            out[:, column] = np.minimum.reduceat(rows[:, column], starts)
        for column in (LAST, HIGH):
            out[:, column] = np.maximum.reduceat(rows[:, column], starts)
        for column in (TOTAL, COUNT):
            out[:, column] = np.add.reduceat(rows[:, column], starts)
    bad = np.where(np.isfinite(rows[:, BAD_STEP]), np.arange(len(rows)), len(rows) - 1)
    out[:, BAD_VALUE] = rows[np.minimum.reduceat(bad, starts), BAD_VALUE]
    out[:, END_VALUE] = rows[ends, END_VALUE]
    return out


def at_most(rows: Rows, count: int) -> Rows:
    """Widths are powers of two, so that buckets hold still while a run grows."""
    if len(rows) <= count:
        return rows
    span = rows[:, FIRST].max() - rows[:, FIRST].min() + 1
    return merged(rows, 2.0 ** max(0, math.ceil(math.log2(span / max(count - 1, 1)))))


def overlapping(rows: Rows, first: float, last: float) -> Rows:
    return rows[(rows[:, LAST] >= first) & (rows[:, FIRST] <= last)]


def buckets_of(rows: Rows) -> list[Bucket]:
    buckets = []
    for first, last, low, high, total, count, bad_step, bad_value, _ in rows.tolist():
        bad = Point(int(bad_step), bad_value) if math.isfinite(bad_step) else None
        if count > 0:
            mean = min(high, max(low, total / count))  # the total may have overflowed
            buckets.append(Bucket(int(first), int(last), low, high, mean, bad))
        else:
            buckets.append(Bucket(int(first), int(last), None, None, None, bad))
    return buckets


class Series:
    def __init__(self, step: int) -> None:
        self.first = self.last = step
        self._steps = array("d")
        self._values = array("d")
        self._old = NO_ROWS

    def add(self, step: int, value: float) -> None:
        self._steps.append(step)
        self._values.append(value)
        if step > self.last:
            self.last = step
        if len(self._steps) >= 2 * RECENT_POINTS:
            self._fold(RECENT_POINTS)

    def add_rows(self, rows: Rows) -> None:
        """Takes buckets that follow all that it holds."""
        self._fold(len(self._steps))
        self._old = at_most(np.concatenate([self._old, rows]), OLD_BUCKETS)
        self.last = max(self.last, int(rows[:, LAST].max()))

    def _fold(self, count: int) -> None:
        if count:
            rows = rows_of(self._steps[:count], self._values[:count])
            del self._steps[:count], self._values[:count]
            self._old = at_most(np.concatenate([self._old, rows]), OLD_BUCKETS)

    def rows(self) -> Rows:
        return np.concatenate([self._old, rows_of(self._steps, self._values)])

    def at(self, step: int | None) -> Point | None:
        """The last value known at or before `step`."""
        if self._steps and (step is None or step >= self._steps[0]):
            index = -1 if step is None else np.flatnonzero(np.array(self._steps) <= step)[-1]
            return Point(int(self._steps[index]), self._values[index])
        rows = self._old if step is None else self._old[self._old[:, LAST] <= step]
        return Point(int(rows[-1, LAST]), float(rows[-1, END_VALUE])) if len(rows) else None
