"""Notices that a script has undone the harm of a NaN or Inf, as a range test does.

It has once it takes a healthy step, and no weight or buffer is bad. An update that used a bad value
may have left the weights finite, though. They must then be seen to jump to other values.
"""

import functools
import math

from ...training.events import BackwardFacts, StepFacts
from ...training.parameters import Param
from .holdings import Holdings
from .reporter import REPEAT, Reporter

# Between two steps, the norm of the weights has changed by this share more than the second step
# explains. Clamps, and the swaps of Lookahead or a schedule-free optimizer, do less.
JUMP = 0.1


class Recovery:
    def __init__(self, reporter: Reporter, holdings: Holdings) -> None:
        self._reporter, self._holdings = reporter, holdings
        self._misled: dict[Param, float] = {}  # the latest norms of weights that must jump
        self._trained_after = 0  # the number of harms, as of the latest healthy update
        self._healthy: list[Param] = []  # those of the latest healthy backward
        self._may_have_skipped = False  # the latest backward, in a loop that updates by hand

    def healthy_backward(self, facts: BackwardFacts) -> None:
        self._healthy, self._may_have_skipped = facts.params, False
        if self._reporter.is_harmed and not facts.tracks:
            self._trained_on()

    def healthy_gradient_call(self) -> None:
        if self._reporter.is_harmed:
            self._trained_on()

    def bad_backward(self, facts: BackwardFacts) -> None:
        is_first, self._healthy = facts.params == self._healthy, []
        would_show = facts.pending.is_spoilt and all(param.owner for param in facts.params)
        self._may_have_skipped = is_first and would_show and not facts.tracks

    def stepped(self, step: StepFacts, is_bad: bool) -> None:
        if not self._reporter.is_harmed or not step.weight_norms:
            return
        norms = dict(zip(step.active_params, step.weight_norms, strict=True))
        moved = math.hypot(*step.delta_norms)
        shared = [param for param in norms if param in self._misled]
        if self._reporter.is_spoilt(step.params):
            self._misled.clear()  # finite weights will be proof enough
        elif is_bad or (shared and not self._has_jumped(shared, norms, moved)):
            self._misled.update(norms if moved else {})
        elif moved:
            for param in step.params if shared else ():
                self._misled.pop(param, None)
            self._trained_on()

    def _has_jumped(self, params: list[Param], norms: dict[Param, float], moved: float) -> bool:
        before = math.hypot(*(self._misled[param] for param in params))
        after = math.hypot(*(norms[param] for param in params))
        return abs(after - before) > 2 * moved + JUMP * before

    def _trained_on(self) -> None:
        reporter = self._reporter
        if self._trained_after != reporter.harms and not (self._misled or reporter.tainted):
            self._trained_after = reporter.harms
            self._confirm()

    def script_ended(self, is_complete: bool) -> None:
        """`is_complete`: it has neither died of a bad value nor been stopped."""
        reporter = self._reporter
        has_skipped = is_complete and self._may_have_skipped and not self._misled
        if reporter.is_harmed and (has_skipped or self._trained_after == reporter.harms):
            self._confirm()

    def _confirm(self) -> None:
        self._holdings.confirm_sound(functools.partial(self._sound, self._reporter.harms))

    def _sound(self, harms: int) -> None:
        reporter = self._reporter
        if harms == reporter.harms and reporter.is_harmed:  # nothing new has gone wrong meanwhile
            reporter.send(REPEAT, reporter.loop.step, 0, "weight", [], "undone")
