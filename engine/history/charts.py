"""All the series of a run, bounded in number."""

from ..records.base import Key, Record
from ..records.logs import MAX_LOGGED_NAMES
from .points import SeriesKey, samples
from .series import Series

MAX_A_METRIC = 64  # series of one metric on one rank: more than a legend can show
MAX_SERIES = 4_096


class Charts:
    def __init__(self) -> None:
        self.series: dict[Key, Series] = {}
        self.crowded: set[str] = set()  # metrics of which some series were left out
        self._families: dict[tuple[str, int], dict[Key, Series]] = {}

    def feed(self, record: Record) -> None:
        for key, step, value in samples(record):
            if value is not None and (series := self.series.get(key) or self._admit(key, step)):
                series.add(step, value)

    def add_packed(self, key: Key, packed: bytes) -> None:
        """Takes buckets from a recording's summary."""
        from .buckets import FIRST, LAST, unpacked

        rows = unpacked(packed)
        if len(rows) and (series := self.series.get(key) or self._admit(key, int(rows[0, FIRST]))):
            series.add_rows(rows, int(rows[:, LAST].max()))

    def _admit(self, key: Key, step: int) -> Series | None:
        metric, rank = key[:2]
        family = self._families.get((metric, rank), {})
        limit = MAX_LOGGED_NAMES if metric == "log" else MAX_A_METRIC
        if len(family) >= limit or len(self.series) >= MAX_SERIES:
            self.crowded.add(metric)
            # A sweep's finished tracks make room. Logged names do not: many come once an epoch.
            if metric == "log" or not family:
                return None
            stalest = min(family, key=lambda known: family[known].last)
            if family[stalest].last >= step - 1 and metric != "paired_twin":
                return None
            del family[stalest], self.series[stalest]
        self._families[metric, rank] = family
        family[key] = self.series[key] = Series(step)
        return family[key]

    def keys(self, metric: str | None, rank: int | None) -> list[SeriesKey]:
        keys = []
        for (its_metric, its_rank), family in sorted(self._families.items()):
            if metric in (None, its_metric) and rank in (None, its_rank):
                tracked = min((s.first for k, s in family.items() if k[2] is not None), default=-1)
                # Backwards from before an optimizer was known are no series of their own.
                keys += [
                    SeriesKey(*key)
                    for key, series in family.items()
                    if key[2] is not None or series.last > tracked
                ]
        return keys
