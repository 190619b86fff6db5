"""Reads each optimizer's settings now and then, and records them when they have changed."""

from collections.abc import Mapping, Sequence
from typing import Any

from ....records.setup import OptimizerSettings, Setting
from ...training.check import Check
from ...training.context import Context
from ...training.events import LiveStep

REST_SHARE = 0.125  # of the run so far
MAX_REST_STEPS = 200
MAX_OPTIMIZERS = 8  # in one step; each parameter may have its own
MAX_GROUPS = 16
MAX_SETTINGS = 32
MAX_TEXT = 40
MAX_LISTED = 4
# `Step` has the first two on every step, and a scheduler adds the last.
_LEFT_OUT = {"lr", "weight_decay", "params", "param_names", "name", "initial_lr"}


class OptimizerSettingsCheck(Check):
    name = "optimizer settings"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._step, self._optimizers = 0, 0  # of the step in which they are being read

    def step_began(self, step: LiveStep) -> None:
        facts = step.facts
        if self._optimizers == MAX_OPTIMIZERS or (self._optimizers and facts.step != self._step):
            self._optimizers = 0
            self.context.rest(min(int(REST_SHARE * facts.step), MAX_REST_STEPS))
        elif facts.is_main:
            self._step, self._optimizers = facts.step, self._optimizers + 1
            settings, told = _settings(step.optimizer.param_groups), facts.track.state(_Told)
            if settings != told:
                told.clear()
                told.update(settings)
                listed = [Setting(name=name, value=value) for name, value in settings.items()]
                self.context.emit(OptimizerSettings(track=facts.track.id, settings=listed))


class _Told(dict[str, str]):
    pass


def _settings(groups: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """One that differs between the groups has each of its values."""
    values: dict[str, dict[str, None]] = {}
    for group in groups[:MAX_GROUPS]:
        for name, value in group.items():
            if type(name) is str and name not in _LEFT_OUT and (text := as_text(value)):
                values.setdefault(name, {})[text] = None
    return {name: " and ".join(values[name]) for name in list(values)[:MAX_SETTINGS]}


def as_text(value: Any) -> str:
    """Empty unless it is a plain value or a few of them, so that no code of the script's runs."""
    kind = type(value)
    if kind is float:
        return f"{value:.10g}"
    if kind is tuple or kind is list:
        items = [as_text(item) for item in value[: MAX_LISTED + 1] if type(item) in (int, float)]
        return f"({', '.join(items)})" if 0 < len(items) == len(value) <= MAX_LISTED else ""
    is_plain = kind in (bool, str, type(None)) or (kind is int and value.bit_length() <= 64)
    return str(value)[:MAX_TEXT] if is_plain else ""
