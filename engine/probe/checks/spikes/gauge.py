"""Tells a spike from the noise of one series, in constant time and memory.

A value is compared with the series' recent level, and its rise with the greatest that the series
has lately made. So the noisier a series is, and the heavier its tails, the more a spike takes. A
spike raises that bar too, and one that keeps coming back is soon part of the noise.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

WARM_UP_VALUES = 10
SMOOTHING = 0.2  # the weight of a new value in the level
TIMES_PEAK = 2.5  # for normal noise that is about 6 standard deviations
DOUBT_VALUES = 20  # the peak of so few is doubled, since a greater one may just not have come yet
# The peak fades over so many values, or over this share of all so far if that is more.
MEMORY_VALUES = 200
MEMORY_SHARE = 0.1
# A loss near zero varies by large factors that mean nothing. It must rise by this share of its
# level in the warm-up, or by `ALWAYS_ENOUGH` if it began very high.
LEAST_SHARE_OF_START = 0.02
ALWAYS_ENOUGH = 0.1


class Jump(NamedTuple):
    value: float
    usual: float
    noise: float  # the greatest ordinary rise
    is_spike: bool  # or else it is half way to one


@dataclass(slots=True)
class Gauge:
    LEAST_RISE: ClassVar[float] = 0.1  # as a share of the level

    count: int = 0
    _level: float = 0.0
    _last: float = 0.0
    _before_last: float = 0.0
    _peak: float = 0.0
    _floor: float = 0.0
    _was_spike: bool = False

    def take(self, value: float | None) -> Jump | None:
        """None for an ordinary value. A NaN or Inf is a finding, and no spike."""
        if value is None or not math.isfinite(value):
            return None
        self.count += 1
        if self.count == 1:
            self._level = self._last = self._before_last = value
        # While a series falls its average lags above it, and the last values say more.
        level = min(self._level, max(self._last, self._before_last))
        rise, peak, jump = value - min(level, self._last), self._peak, None
        if self.count <= WARM_UP_VALUES:
            self._floor = min(LEAST_SHARE_OF_START * abs(level), ALWAYS_ENOUGH)
        elif value - level > peak:
            least = max(self.LEAST_RISE * abs(level), self._floor)
            limit = max(TIMES_PEAK * peak, least) * (1 + DOUBT_VALUES / self.count)
            if value - level > limit / 2:
                jump = Jump(value, level, peak, value - level > limit)
            rise = min(rise, limit)
        is_spike = jump is not None and jump.is_spike
        if (
            self._was_spike or not is_spike
        ):  # one spike leaves the level alone, and a shift moves it
            self._level += SMOOTHING * (value - self._level)
        fading = 1 / max(MEMORY_VALUES, MEMORY_SHARE * self.count)
        self._peak, self._was_spike = max(rise, peak - fading * peak), is_spike
        self._before_last, self._last = self._last, value
        return jump


class NormGauge(Gauge):
    __slots__ = ()
    LEAST_RISE = 1.0
