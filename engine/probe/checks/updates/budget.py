"""Chooses which parameters of which steps are checked.

Costs are counted in reads of one parameter (50 to 100 µs), not by the clock, so a run is checked
the same way each time.
"""

import random
from collections.abc import Sequence

FULL_FIRST_STEPS = 3  # some slips show only here in 16 bits, while the moments are near zero
CHECK_COST = 12.0  # of a check's fixed part, mostly the oracle
BATCH_COST = 8.0  # of each further call of the oracle, for another group or step count

# What a step earns. Many or large tensors make a step slow, so it can afford more.
INCOME_A_STEP = 0.4
INCOME_A_TENSOR = 1 / 32
INCOME_AN_ELEMENT = 1 / 500_000
MAX_PAYING_ELEMENTS = 3_500_000  # samples of larger tensors miss the cache, and cost more
RESTING_SHARE = 0.2
MAX_INCOME = 24.0  # about 2 ms

RUN_ALLOWANCE = 3_000.0  # about 0.2 s: a small model is checked in full for its first 150 steps
TRACK_ALLOWANCE = 300.0  # and a later one for its first 15
SMALL_MODEL_ELEMENTS = 1_000_000  # a larger one earns enough on every step

ROTATION_TENSORS = 24  # at least, where there are that many: fewer would waste the fixed cost


class Allowance:
    """Shared by all tracks, so that a sweep or one optimizer a parameter cannot multiply it."""

    def __init__(self) -> None:
        self.left = RUN_ALLOWANCE


class Budget:
    def __init__(self, allowance: Allowance, chance: random.Random) -> None:
        self.steps = 0
        self._allowance = allowance
        self._chance = chance
        self._credit = TRACK_ALLOWANCE
        self._active: Sequence[int] = ()
        self._last_checked: dict[int, int] = {}
        self._margin = self._income = 0.0
        self._paying = False  # the latest check came out of the credit

    def choose(self, active: Sequence[int], elements: int, regrouped: bool) -> Sequence[int]:
        """Positions in `active`, the ids of the parameters that have a gradient."""
        self.steps += 1
        self._paying = False
        income = INCOME_A_STEP + INCOME_A_TENSOR * len(active)
        income = min(income + INCOME_AN_ELEMENT * min(elements, MAX_PAYING_ELEMENTS), MAX_INCOME)
        self._credit, self._income = self._credit + income, income
        if regrouped:
            self._last_checked = {}
        chosen: Sequence[int] = range(len(active))
        full_cost = CHECK_COST + len(active)
        if self._must_check_all(active):
            pass
        elif elements <= SMALL_MODEL_ELEMENTS and self._allowance.left >= full_cost:
            self._allowance.left -= full_cost
        elif self._credit >= full_cost + self._margin:
            self._spend(full_cost, income)
        elif self._credit >= CHECK_COST + ROTATION_TENSORS + self._margin:
            count = int(self._credit - CHECK_COST)
            chosen = sorted(chosen, key=lambda index: self._last_checked[active[index]])[:count]
            self._spend(CHECK_COST + count, income)
        else:
            return ()
        self._last_checked.update((active[index], self.steps) for index in chosen)
        return chosen

    def rest(self, steps: int) -> None:
        """Steps that went by unseen earn a share: the loop is so quick that a check tells."""
        self._credit += steps * self._income * RESTING_SHARE

    def charge_batches(self, batches: int) -> None:
        if self._paying:
            self._credit -= BATCH_COST * max(batches - 1, 0)

    def _must_check_all(self, active: Sequence[int]) -> bool:
        changed, self._active = active != self._active, active
        return changed or self.steps <= FULL_FIRST_STEPS or not self._last_checked

    def _spend(self, cost: float, income: float) -> None:
        self._credit -= cost
        self._paying = True
        # A steady rhythm could stay out of phase with a fault on every n-th step.
        self._margin = self._chance.random() * 2 * income
