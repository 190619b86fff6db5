"""Decides when one finding hides another, so that one cause gives one finding.

A cause hides only what it explains: in its own test, the parameters that it reached, and for as
long as it lasts. A finding that is ignored or withdrawn hides nothing.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..records.run import Finding

ALL: Literal["all"] = "all"
Params = frozenset[int] | Literal["all"]  # ids on the finding's rank


class Explained(NamedTuple):
    params: Params
    step: int | None = None  # None: every step. Otherwise each report adds this one.


class Scope(NamedTuple):
    superseded_by: tuple[str, ...]
    concerns: Params
    explains: Explained


@dataclass
class Cause:
    """What one finding explains on one rank."""

    params: Params = frozenset()
    steps: range | None = None  # its latest unbroken run of steps; None for all

    def extend(self, explained: Explained) -> None:
        params, step = explained
        if step is not None:
            if self.steps is None or step > self.steps.stop:  # it is new, or has come back
                self.params, self.steps = params, range(step, step)
            self.steps = range(self.steps.start, max(self.steps.stop, step + 1))
        if isinstance(self.params, str) or isinstance(params, str):
            self.params = ALL
        else:
            self.params |= params

    def explains(self, finding: Finding, concerns: Params, now: int) -> bool:
        """It began no later than the finding's evidence, and still held in the step before now."""
        if self.steps is not None and not (
            self.steps.start <= finding.step and now <= self.steps.stop
        ):
            return False
        return overlaps(self.params, concerns)

    def explains_trend(self, own: Finding, concerns: Params, seen_at: int) -> bool:
        """A trend may also lead up to it, as a rising loss does to a NaN. And a lasting fault in
        any parameter of a model bears on that model's loss."""
        if self.steps is not None:
            return seen_at <= self.steps.stop and overlaps(self.params, concerns)
        return overlaps(self.params, concerns) or overlaps(frozenset(own.params), concerns)


def overlaps(some: Params, others: Params) -> bool:
    if isinstance(some, str) or isinstance(others, str):
        return bool(some and others)
    return not some.isdisjoint(others)


def is_near(cause: Finding, cause_rank: int, finding: Finding, concerns: Params) -> bool:
    """Ids of parameters mean something only on their own rank."""
    return cause.test == finding.test and (cause_rank == finding.rank or concerns == ALL)
