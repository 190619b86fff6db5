"""Decides when work that is too dear for every step gets its turn.

Each step earns credit in proportion to its size, and dear work spends it. All of it is counted, in
reads of one small tensor (50 to 100 µs), and none of it is timed. So a run is checked the same way
on any machine, under any load, and on every rank.
"""

from dataclasses import dataclass

# What a step earns. Many or large tensors make a step slow, so it can afford more.
INCOME_A_STEP = 0.4
INCOME_A_TENSOR = 1 / 32
INCOME_AN_ELEMENT = 1 / 500_000
MAX_PAYING_ELEMENTS = 3_500_000  # samples of larger tensors miss the cache, and cost more
MAX_INCOME = 24.0  # about 2 ms


@dataclass(slots=True)
class Income:
    """What the steps of a run, or of one track, have earned."""

    total: float = 0.0
    latest: float = 0.0  # by the latest step

    def add_step(self, tensors: int, elements: int, is_whole: bool = True) -> None:
        """It is not whole if it is that of one optimizer among many."""
        earned = INCOME_A_STEP * is_whole + INCOME_A_TENSOR * tensors
        earned += INCOME_AN_ELEMENT * min(elements, MAX_PAYING_ELEMENTS)
        self.add(earned if earned < MAX_INCOME else MAX_INCOME)

    def add(self, earned: float) -> None:
        self.latest = earned
        self.total += earned


class Pace:
    """The account of one kind of work. No account draws on another, so the turns that one check
    gets do not depend on which others are running."""

    def __init__(
        self,
        income: Income,
        *,
        share: float = 1.0,
        allowance: float = 0.0,
        free_turns: int = 0,
        at_least_every: int | None = None,
    ) -> None:
        """It gets `share` of the income and `allowance` to begin with. The first `free_turns` cost
        nothing, and of any `at_least_every` requests in a row, one is granted."""
        self.income = income
        self._share, self._free_turns, self._at_least_every = share, free_turns, at_least_every
        self._spent = share * income.total - allowance
        self._refusals = 0

    @property
    def credit(self) -> float:
        return self._share * self.income.total - self._spent

    def spend(self, cost: float) -> None:
        self._spent += cost

    def due(self, cost: float) -> bool:
        """Asks for a turn, and pays for it if it is granted. Credit is not saved up past a turn."""
        self._refusals += 1
        if self._free_turns > 0:
            self._free_turns -= 1
        elif self.credit >= cost or self._refusals == self._at_least_every:
            self.spend(self.credit)
        else:
            return False
        self._refusals = 0
        return True
