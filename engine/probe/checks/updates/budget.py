"""Chooses which parameters of which steps are checked. Costs are in the scheduler's units."""

import random
from collections.abc import Sequence

from ...training.scheduler import Pace

FULL_FIRST_STEPS = 3  # some slips show only here in 16 bits, while the moments are near zero
CHECK_COST = 12.0  # of a check's fixed part, mostly the oracle
BATCH_COST = 8.0  # of each further call of the oracle, for another group or step count

RUN_ALLOWANCE = 3_000.0  # about 0.2 s: a small model is checked in full for its first 150 steps
TRACK_ALLOWANCE = 300.0  # and a later one for its first 15
SMALL_MODEL_ELEMENTS = 1_000_000  # a larger one earns enough on every step

ROTATION_TENSORS = 24  # at least, where there are that many: fewer would waste the fixed cost


class Budget:
    """Of one optimizer. `allowance` is shared by all, so that a sweep, or one optimizer for each
    parameter, cannot multiply it."""

    def __init__(self, pace: Pace, allowance: Pace, chance: random.Random) -> None:
        self.steps = 0
        self._pace, self._allowance, self._chance = pace, allowance, chance
        self._active: Sequence[int] = ()
        self._last_checked: dict[int, int] = {}
        self._margin = 0.0
        self._paying = False  # the latest check came out of its own credit

    def choose(self, active: Sequence[int], elements: int, regrouped: bool) -> Sequence[int]:
        """Positions in `active`, the ids of the parameters that have a gradient."""
        self.steps += 1
        self._paying = False
        if regrouped:
            self._last_checked = {}
        chosen: Sequence[int] = range(len(active))
        full_cost, credit = CHECK_COST + len(active), self._pace.credit
        if self._must_check_all(active):
            pass
        elif elements <= SMALL_MODEL_ELEMENTS and self._allowance.credit >= full_cost:
            self._allowance.spend(full_cost)
        elif credit >= full_cost + self._margin:
            self._spend(full_cost)
        elif credit >= CHECK_COST + ROTATION_TENSORS + self._margin:
            count = int(credit - CHECK_COST)
            chosen = sorted(chosen, key=lambda index: self._last_checked[active[index]])[:count]
            self._spend(CHECK_COST + count)
        else:
            return ()
        self._last_checked.update((active[index], self.steps) for index in chosen)
        return chosen

    def charge_batches(self, batches: int) -> None:
        if self._paying:
            self._pace.spend(BATCH_COST * max(batches - 1, 0))

    def _must_check_all(self, active: Sequence[int]) -> bool:
        changed, self._active = active != self._active, active
        return changed or self.steps <= FULL_FIRST_STEPS or not self._last_checked

    def _spend(self, cost: float) -> None:
        self._pace.spend(cost)
        self._paying = True
        # A steady rhythm could stay out of phase with a fault on every n-th step.
        self._margin = self._chance.random() * 2 * self._pace.income.latest
