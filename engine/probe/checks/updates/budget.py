"""Chooses which parameters of which steps are checked. Costs are in the scheduler's units."""

import random
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ...training.scheduler import Pace

FULL_FIRST_STEPS = 3  # some slips show only here in 16 bits, while the moments are near zero
CHECK_COST = 12.0  # of a check's fixed part, mostly the oracle
BATCH_COST = 8.0  # of each further call of the oracle, for another group or step count

RUN_ALLOWANCE = 3_000.0  # about 0.2 s: a small model is checked in full for its first 150 steps
TRACK_ALLOWANCE = 300.0  # and a later one for its first 15
# For the first updates of all parameters. It runs out where a loop builds an optimizer a step.
FIRST_UPDATES_ALLOWANCE = 30_000.0
SMALL_MODEL_ELEMENTS = 1_000_000  # a larger one earns enough on every step

ROTATION_TENSORS = 24  # at least, where there are that many: fewer would waste the fixed cost


class Allowances(NamedTuple):
    """They are shared by all optimizers, so that a sweep, or one optimizer for each parameter,
    cannot multiply them."""

    first_updates: Pace
    small_models: Pace

    def grant(self) -> float:
        """What a new optimizer gets to begin with. The first updates keep half of their own."""
        if self.first_updates.credit < FIRST_UPDATES_ALLOWANCE / 2:
            return 0.0
        self.first_updates.spend(TRACK_ALLOWANCE)
        return TRACK_ALLOWANCE


class Budget:
    """Of one optimizer."""

    def __init__(self, pace: Pace, allowances: Allowances, chance: random.Random) -> None:
        self._turn = 0
        self._pace, self._allowances, self._chance = pace, allowances, chance
        self._last_checked: dict[int, int] = {}
        self._early_checks: Counter[int] = Counter()
        self._settled: set[int] = set()  # their first updates are behind them
        self._margin = 0.0
        # What was last refused, and the credit below which it would be refused again.
        self._refused: Sequence[int] = ()
        self._needed = 0.0
        self._payer = pace  # of the latest check

    def choose(self, active: Sequence[int], elements: int, regrouped: bool) -> Sequence[int]:
        """Positions in `active`, the ids of the parameters that have a gradient."""
        if regrouped:
            self._last_checked, self._settled = {}, set()
        elif active == self._refused and self._pace.credit < self._needed:  # as on most steps
            return ()
        self._turn, self._refused = self._turn + 1, ()
        chosen: Sequence[int] = range(len(active))
        fresh = () if self._settled.issuperset(active) else self._fresh(active)
        full_cost, credit = CHECK_COST + len(active), self._pace.credit - self._margin
        least_cost = min(full_cost, CHECK_COST + ROTATION_TENSORS)
        first_updates, small_models = self._allowances
        is_small = elements <= SMALL_MODEL_ELEMENTS and small_models.credit >= full_cost
        if fresh and first_updates.credit > 0 and (len(fresh) == len(active) or not is_small):
            chosen, self._payer = fresh, first_updates
        elif is_small:
            self._payer = small_models
        elif credit >= least_cost:
            if credit < full_cost:
                waiting = sorted(chosen, key=lambda at: self._last_checked.get(active[at], 0))
                chosen = waiting[: int(self._pace.credit - CHECK_COST)]
            self._payer = self._pace
            # A steady rhythm could stay out of phase with a fault on every n-th step.
            self._margin = self._chance.random() * 2 * self._pace.income.latest
        else:
            self._refused, self._needed = () if fresh else active, least_cost + self._margin
            return ()
        self._payer.spend(CHECK_COST + len(chosen))
        self._last_checked.update((active[at], self._turn) for at in chosen)
        return chosen

    def charge_batches(self, batches: int) -> None:
        self._payer.spend(BATCH_COST * max(batches - 1, 0))

    def _fresh(self, active: Sequence[int]) -> list[int]:
        """The positions of those at one of their first updates, or at the first in new groups."""
        fresh = [at for at, param in enumerate(active) if param not in self._settled]
        for param in (active[at] for at in fresh):
            self._early_checks[param] += 1
            if self._early_checks[param] >= FULL_FIRST_STEPS:
                self._settled.add(param)
        return fresh
