"""The series that a run's records make, and their points."""

from collections.abc import Iterable
from typing import NamedTuple

from ..records.base import Record, Sample, StepRecord
from ..records.names import Names


class SeriesKey(NamedTuple):
    """It equals the plain `Key` that a record gives."""

    metric: str
    rank: int = 0
    track: int | None = None  # None: no optimizer is involved
    name: str = ""

    def label(self, names: Names) -> str:
        if self.track is None:
            return self.name
        track = names.tracks.get(self.track)
        numbers = [int(part) for part in self.name.split(",") if part.isdecimal()]
        if self.metric != "lr":
            return " + ".join(map(names.track, [self.track, *numbers]))
        if track and numbers and len(track.groups) > max(numbers[0], 1):
            return f"{track.name} {track.groups[numbers[0]].name}"
        return names.track(self.track)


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
