"""Builds the summaries that let a long recording open without a scan.

Each segment gets a summary, every `FAN_OUT` of those get one more, and so on upwards.
"""

import zlib
from collections.abc import Hashable

from msgspec import msgpack

from ..history.charts import Charts
from ..records.base import Columnar, Record, StepRecord
from ..records.run import Output
from .format import MAX_FRAME_BYTES, FrameKind, SeriesRows, Span, Summary, frame

FAN_OUT = 16
POINTS_A_BUCKET = 32  # in a segment's summary
MAX_ROWS = 40_000  # in one summary, over all its series
MAX_NAME_CHARS = 200
MAX_LANDMARKS = 4_096  # of one kind, in one summary
MAX_PRINTING = 64  # segments from which output is read on opening
SAMPLES = 4  # moments of which a higher summary keeps the detail

Landmarks = dict[str, dict[Hashable, tuple[int, int]]]  # kind, identity: segment and index
_SAMPLE = "sample"


def _landmark(record: Record) -> tuple[str, Hashable] | None:
    """Only the last record with each identity is needed to show a run as it stands."""
    tag, identity = record.TAG, record.identity()
    if identity is None:
        return None
    if isinstance(record, StepRecord):
        has_columns = isinstance(record, Columnar) and bool(record.params)
        return _SAMPLE, (tag, identity, has_columns)
    return tag, identity


class Digest:
    """A summary in the making."""

    def __init__(self, level: int, start: int) -> None:
        self.level = level
        self.start = start
        self.parts: list[Span] = []
        self._charts = Charts()
        self._landmarks: Landmarks = {}
        self._printing: list[int] = []
        self._first_step, self._last_step = 0, -1

    def add_record(self, record: Record, index: int, charted: bool) -> None:
        if charted:
            self._charts.feed(record)
        if landmark := _landmark(record):
            self._mark(*landmark, (self.start, index))
        if isinstance(record, Output):
            self._printing = [self.start]
        if isinstance(record, StepRecord):  # the step of a finding may be long past
            self._cover(record.step, record.step)

    def _mark(self, kind: str, identity: Hashable, place: tuple[int, int]) -> None:
        marks = self._landmarks.setdefault(kind, {})
        if identity not in marks and len(marks) >= MAX_LANDMARKS:
            if kind == "finding":  # the first findings matter most, and the last of all else
                return
            del marks[next(iter(marks))]
        marks[identity] = place

    def _cover(self, first: int, last: int) -> None:
        if self._last_step < self._first_step:
            self._first_step, self._last_step = first, last
        elif first <= last:
            self._first_step = min(self._first_step, first)
            self._last_step = max(self._last_step, last)

    def add_part(self, part: "Digest", span: Span, series: list[SeriesRows]) -> None:
        slot = len(self.parts) * SAMPLES // FAN_OUT
        self.parts.append(span)
        self._printing = (self._printing + part._printing)[-MAX_PRINTING:]
        self._cover(span.first_step, span.last_step)
        for one in series:
            self._charts.add_packed((one.metric, one.rank, one.track, one.name), one.rows)
        for kind, marks in part._landmarks.items():
            for identity, place in sorted(marks.items(), key=lambda pair: pair[1]):
                if kind == _SAMPLE:
                    stream = identity[0] if part.level else identity  # type: ignore[index]
                    identity = stream, slot
                self._mark(kind, identity, place)

    def summary(self, offset: int, earlier: list[Span]) -> Summary:
        from ..history.buckets import at_most

        series = []
        share = MAX_ROWS // max(len(self._charts.series), 1)
        for key, known in self._charts.series.items():
            rows = known.rows()
            count = share if self.level else min(share, len(rows) // POINTS_A_BUCKET)
            packed = at_most(rows, max(count, 2)).astype("<f8").tobytes()
            metric, rank, track, name = key
            name = name[:MAX_NAME_CHARS].encode(errors="backslashreplace").decode()
            series.append(SeriesRows(metric, rank, track, name, packed))
        places = sorted(place for marks in self._landmarks.values() for place in marks.values())
        span = Span(offset, self.level, self.start, self._first_step, self._last_step)
        return Summary(
            span=span,
            earlier=earlier,
            parts=self.parts,
            series=series,
            landmarks=places,
            printing=self._printing,
        )


class Summariser:
    def __init__(self) -> None:
        self._open: list[Digest] = []  # of levels 1 and up

    def frames(self, digest: Digest, offset: int) -> bytes:
        """A finished segment's summary and the higher ones that it completes, for `offset`."""
        frames = b""
        while True:
            level = digest.level
            earlier = [span for above in reversed(self._open[level:]) for span in above.parts]
            summary = digest.summary(offset + len(frames), earlier)
            packed = msgpack.encode(summary)
            assert len(packed) <= MAX_FRAME_BYTES  # by the limits above
            frames += frame(FrameKind.SUMMARY, zlib.compress(packed, 1))
            if level == len(self._open):
                self._open.append(Digest(level + 1, digest.start))
            above = self._open[level]
            if not above.parts:
                above.start = digest.start
            above.add_part(digest, summary.span, summary.series)
            if len(above.parts) < FAN_OUT:
                return frames
            digest, self._open[level] = above, Digest(level + 1, 0)
