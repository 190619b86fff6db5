"""Min/max buckets as the rows of an array. Import it late: numpy would hold up the first paint."""

import math
from array import array
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from .points import Bucket, Point

Rows = NDArray[np.float64]  # one bucket a row, with these columns:
FIRST, LAST, LOW, HIGH, TOTAL, COUNT, BAD_STEP, BAD_VALUE, END_VALUE = range(9)
COLUMNS = 9
NO_ROWS: Rows = np.empty((0, COLUMNS))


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


def joined(parts: Iterable[Rows | None]) -> Rows:
    return np.concatenate([NO_ROWS, *(part for part in parts if part is not None)])


def last_point(rows: Rows, step: int | None) -> Point | None:
    ended = rows if step is None else rows[rows[:, LAST] <= step]
    return Point(int(ended[-1, LAST]), float(ended[-1, END_VALUE])) if len(ended) else None
