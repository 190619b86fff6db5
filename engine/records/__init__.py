"""Typed, frozen records and commands: all that passes between a script and the runner."""

from . import autograd, evidence, inspection, loop, run, updates
from .base import Record

RECORD_TYPES: tuple[type[Record], ...] = tuple(
    value
    for module in (run, loop, autograd, updates, evidence, inspection)
    for value in vars(module).values()
    if isinstance(value, type) and issubclass(value, Record) and value.__module__ == module.__name__
)
