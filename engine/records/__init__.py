"""Typed, frozen records and commands: all that passes between a script and the runner."""

from . import (
    autograd,
    batches,
    capsules,
    evaluations,
    evidence,
    gates,
    inspection,
    layers,
    loads,
    logs,
    loop,
    losses,
    run,
    schedules,
    setup,
    spikes,
    starts,
    trends,
    updates,
)
from .base import Record

_MODULES = (run, gates, loop, autograd, updates, evidence, inspection, logs, setup, layers, spikes)
_EVIDENCE = (batches, capsules, evaluations, loads, losses, schedules, starts, trends)

RECORD_TYPES: tuple[type[Record], ...] = tuple(
    value
    for module in (*_MODULES, *_EVIDENCE)
    for value in vars(module).values()
    if isinstance(value, type)
    and issubclass(value, Record)
    and value.__module__ == module.__name__
    and value is not inspection.Answer
)
