"""Tests the user's break condition against the records that are sent."""

from collections.abc import Iterable

from ...conditions import LoggedValues, logged_names, measured, parse_condition
from ...records.base import StepRecord
from ...records.loop import Backward, Step


class Breakpoint:
    """A logged name has its latest value since the condition was set. An earlier one would stop
    the script again at once for what the user has just seen."""

    def __init__(self, condition: str, logged: Iterable[str]) -> None:
        """`logged` are the names that the script has logged so far."""
        self._holds, self._wanted = parse_condition(condition), logged_names(condition)
        self._logged = LoggedValues(logged)
        self._latest: dict[str, float] = {}
        self.awaited = [name for name in self._wanted if name not in self._logged.names]

    def is_met_by(self, record: StepRecord) -> bool:
        if isinstance(record, Backward | Step):
            return self._holds({**self._latest, **measured(record)})
        news = self._logged.read(record) if self._wanted else {}
        news = {name: news[name] for name in self._wanted if name in news}
        self._latest |= news
        self.awaited = [name for name in self.awaited if name not in news]
        return bool(news) and self._holds({**self._latest, "step": record.step})
