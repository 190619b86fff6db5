"""Tells a loss scale of the script's own from an ordinary weight on the loss.

Both are a product with a constant. A scale is divided out of the gradients before the optimizer
gets them, or is lowered after an overflow. Until either shows, the constant's value decides.
"""

import math
from dataclasses import dataclass

MIN_SCALE = 2.0
# With no evidence, a power of two is a scale from these values on, and under float16 any constant
# from `ROUND_FOR_FLOAT16` on.
POWER_FOR_FLOAT16, POWER_FOR_ANY, ROUND_FOR_FLOAT16 = 128.0, 1024.0, 1000.0
TOLERANCE = 5e-3  # of a norm, after a division in 16 bits
MAX_STEPS_IN_DOUBT = 16  # clipping can hide the division for good


def _is_near(a: float, b: float | None) -> bool:
    return b is not None and math.isclose(a, b, rel_tol=TOLERANCE)


@dataclass(slots=True, eq=False)
class OwnScale:
    """What is known of the factors on the loss of one call of `backward` in the script."""

    uses_float16: bool
    is_scale: bool = False
    is_settled: bool = False
    at: int | None = None  # which of the factors it is
    times: int = 1  # the scale over that factor, where the microbatches' mean is folded into it
    steps: int = 0
    last_given: float | None = None

    def presume(self, factors: list[float]) -> None:
        """From the first backward's factors. A dynamic scale may stand at 1 before it grows."""
        if self.uses_float16 and max(factors[1:], default=0) == 1 == factors[0]:
            return
        self.at = max(range(len(factors)), key=factors.__getitem__)
        factor = factors[self.at]
        self.is_settled = not MIN_SCALE <= factor < math.inf
        if not self.is_settled:
            least = POWER_FOR_FLOAT16 if self.uses_float16 else POWER_FOR_ANY
            is_power = math.frexp(factor)[0] == 0.5 and factor >= least
            self.is_scale = is_power or (self.uses_float16 and factor >= ROUND_FOR_FLOAT16)

    @property
    def wants_evidence(self) -> bool:
        return self.at is not None and not (self.is_settled and (self.steps or not self.is_scale))

    def settle(self, is_scale: bool) -> None:
        if not self.is_settled:
            self.is_scale, self.is_settled = is_scale, True

    def judge(
        self,
        factors: list[float],
        left: float,
        given: float,
        limit: float | None,
        microbatches: int,
    ) -> None:
        """`left` is the gradient norm after the backward, `given` the one that the optimizer got,
        and `limit` that of a clip between them."""
        # A norm that repeats is the limit of a clip by hand.
        is_clipped = _is_near(given, limit) or _is_near(given, self.last_given)
        self.steps, self.last_given = self.steps + 1, given
        if _is_near(given, left):
            self.settle(False)
        elif is_clipped:
            if given > (1 + TOLERANCE) * left / (factors[self.at or 0] or 1.0):
                self.settle(False)  # unscaled, it would have been below the limit
        else:
            for at, factor in enumerate(factors):
                undone = given * factor
                if factor >= MIN_SCALE and (_is_near(undone, left) or _is_near(undone, limit)):
                    self.at = at
                    self.settle(True)
                    break
            else:
                times = round(left / (given * factors[self.at or 0] or left))
                if self.is_scale and times > 1 and microbatches % times == 0:
                    if _is_near(given * factors[self.at or 0] * times, left):
                        self.times = times
                        self.settle(True)
        if self.steps >= MAX_STEPS_IN_DOUBT:
            self.settle(self.is_scale)
