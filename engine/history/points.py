"""The series that a run's records make, and their points."""

from collections.abc import Iterable
from typing import NamedTuple

from ..records.base import Record, Sample, StepRecord


class SeriesKey(NamedTuple):
    """It equals the plain `Key` that a record gives."""

    metric: str
    rank: int = 0
    track: int | None = None  # None: no optimizer is involved
    name: str = ""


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


def samples(record: Record) -> Iterable[Sample]:
    return record.points() if isinstance(record, StepRecord) else ()
