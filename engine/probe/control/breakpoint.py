"""Tests the user's break condition against the records that are sent."""

from collections.abc import Iterable

from ...conditions import EVALUATION_LOSS, Values, logged_names, parse_condition, spelling
from ...records.base import Record
from ...records.evaluations import TRAINING_SPLIT, EvaluationPass
from ...records.loop import Backward, Logged, Step


class Breakpoint:
    """A logged name has its latest value since the condition was set. An earlier one would stop
    the script again at once for what the user has just seen."""

    def __init__(self, condition: str, logged: Iterable[str]) -> None:
        """`logged` are the names that the script has logged so far."""
        self._holds, self._wanted = parse_condition(condition), logged_names(condition)
        self._latest: dict[str, float] = {}
        known = set(map(spelling, logged))
        self.awaited = [name for name in self._wanted if name not in known]
        self._script_logs_evaluations = EVALUATION_LOSS in known

    def is_met_by(self, record: Record) -> bool:
        if isinstance(record, Backward | Step):
            return self._holds({**self._latest, **_measured(record)})
        if isinstance(record, Logged) and self._wanted:
            news = {spelling(name): value for name, value in record.values.items()}
            self._script_logs_evaluations |= EVALUATION_LOSS in news
        elif isinstance(record, EvaluationPass) and record.loss is not None:
            is_other = self._script_logs_evaluations or record.name == TRAINING_SPLIT
            news = {} if is_other else {EVALUATION_LOSS: record.loss}
        else:
            return False
        news = {name: news[name] for name in self._wanted if name in news}
        self._latest |= news
        self.awaited = [name for name in self.awaited if name not in news]
        return bool(news) and self._holds({**self._latest, "step": record.step})


def _measured(record: Backward | Step) -> Values:
    shared = {"step": record.step, "loss": record.loss, "grad_norm": record.grad_norm}
    if isinstance(record, Backward):
        return {**shared, "saved_bytes": record.saved_bytes}
    shared["grad_norm_before_clip"] = record.grad_norm_before_clip
    return {**shared, "delta_norm": record.delta_norm, "lr": next(iter(record.lrs), None)}
