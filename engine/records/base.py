"""What all records share, and what a record type declares for views and recordings to read."""

from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

from .plain import Plain

MAX_LIST_SERIES = 16  # layer-wise decay makes hundreds of groups, and a chart shows few lines

# A series is known by its metric's key, a rank, a track and a name. Plain tuples are cheap to make.
Key = tuple[str, int, int | None, str]
Sample = tuple[Key, int, float | None]  # the series, the step, and a value that may be missing


class Metric(NamedTuple):
    """A quantity that is charted. In `title` and `legend`, "{name}" is the series' name."""

    key: str  # recordings store it, so it never changes
    title: str  # a record type's metrics with one title share a chart; with "" there is no chart
    unit: Literal["", "bytes"] = ""
    field: str = ""  # the attribute that holds the value, unless `key` is its name
    named_by: str = ""  # the attribute that tells its series apart, beside the rank and the track
    legend: str = ""  # by default, the name of the track or of the series
    log_scale: bool = False


class Part(Plain):
    """A value nested in a record."""


class Record(Plain):
    """One fact about a run. Recordings outlive releases: add fields with defaults, rename none."""

    PUBLIC: ClassVar[bool] = False  # JSON output has it, so its fields are a promise to users
    JSON_TYPE: ClassVar[str] = ""  # its `type` there, where recordings already use that tag

    rank: int = 0

    def identity(self) -> Hashable | None:
        """A later record of the same type and identity takes this one's place in the views.

        A long recording opens with the last record of each identity, and skips those with None.
        """
        return None


class StepRecord(Record):
    """A record that the views show at its `step`, a field that each subclass declares."""

    METRICS: ClassVar[tuple[Metric, ...]] = ()

    if TYPE_CHECKING:
        step: int

    def points(self) -> Iterator[Sample]:
        """A list gives a series for each index, and a dict gives one for each key."""
        rank, step, track = self.rank, self.step, getattr(self, "track", None)
        for metric in self.METRICS:
            value = getattr(self, metric.field or metric.key)
            if isinstance(value, list):
                for index, item in enumerate(value[:MAX_LIST_SERIES]):
                    yield (metric.key, rank, track, str(index)), step, item
            elif isinstance(value, dict):
                for name, item in value.items():
                    yield (metric.key, rank, track, name), step, item
            else:
                name = getattr(self, metric.named_by) if metric.named_by else ""
                yield (metric.key, rank, track, name), step, value


class Columnar(StepRecord):
    """A record with values for each parameter in `params`, a field that each subclass declares."""

    COLUMNS: ClassVar[tuple[str, ...]]  # the lists that a long recording leaves out on most steps

    if TYPE_CHECKING:
        params: list[int]

    def identity(self) -> Hashable:
        return self.rank, getattr(self, "track", None)


class Snapshot(StepRecord):
    """A record that holds until the next one of its identity. Views look it up by step."""

    def identity(self) -> Hashable:
        return self.rank

    def size_bytes(self) -> int:
        """Roughly what its lists take in memory. A long history keeps fewer of the large ones."""
        return 0


class Place(Part):
    """A line of the user's own code. The path is absolute."""

    file: str
    line: int

    def __hash__(self) -> int:  # several checks look a place up on every step
        return self.line
