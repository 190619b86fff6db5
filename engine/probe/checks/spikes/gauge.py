"""Tells a spike from the noise of one series, in constant time and memory.

A value is compared with the series' recent level, and its rise with the greatest that the series
has lately made. So the noisier a series is, and the heavier its tails, the more a spike takes. A
spike raises that bar too, and one that keeps coming back is soon part of the noise.
"""

import math
import operator
from typing import NamedTuple

WARM_UP_VALUES = 10
SMOOTHING = 0.2  # the weight of a new value in the level
LEVEL_VALUES = 8  # older ones hardly weigh in it
TIMES_PEAK = 2.5  # for normal noise that is about 6 standard deviations
DOUBT_VALUES = 20  # the bar is doubled after so few, since greater noise may just not have come yet
# The peak fades over so many values, or over this share of all so far if that is more.
MEMORY_VALUES = 200
MEMORY_SHARE = 0.1
# A loss near zero varies by large factors that mean nothing. It must rise by this share of its
# level in the warm-up, or by `ALWAYS_ENOUGH` if it began very high.
LEAST_SHARE_OF_START = 0.02
ALWAYS_ENOUGH = 0.1
# Ordinary values are only collected, and taken in together: this share of all so far at a time.
BLOCK_SHARE = 0.25
MAX_BLOCK_VALUES = 32


class Jump(NamedTuple):
    value: float
    usual: float
    noise: float  # the greatest ordinary rise
    is_spike: bool  # or else it is half way to one


class Gauge:
    def __init__(self, least_rise: float) -> None:
        """A spike rises by at least `least_rise` times the level."""
        self.count = 0  # of the values that have been taken in
        self._least_rise = least_rise
        self._average = self._level = self._last = self._peak = self._floor = 0.0
        self._limit = self._bar = math.inf  # the rise that is a spike, and the value that is a jump
        self._block: list[float] = []
        self._room = 0
        self._was_spike = False

    def take(self, value: float | None) -> Jump | None:
        """None for an ordinary value. A NaN or Inf is a finding, and no spike."""
        if self._room and value is not None and value <= self._bar:
            self._room -= 1
            self._block.append(value)
            return None
        if value is None or not math.isfinite(value):
            return None
        if value <= self._bar:
            self._take_in([*self._block, value])
            return None
        if self._block:  # the level may have moved since the bar was set
            self._take_in(self._block)
        jump = Jump(value, self._level, self._peak, value - self._level > self._limit)
        is_high = value > self._bar
        self._take_in([value], jump.is_spike)
        return jump if is_high else None

    def _take_in(self, values: list[float], is_spike: bool = False) -> None:
        values = list(filter(math.isfinite, values)) or [self._last]
        if not self.count:
            self._average = self._level = self._last = values[0]
        series, recent = [self._last, *values], values[-LEVEL_VALUES:]
        self.count += len(values)
        rise = max(max(values) - self._level, *map(operator.sub, values, series))
        kept = (1 - 1 / max(MEMORY_VALUES, MEMORY_SHARE * self.count)) ** len(values)
        self._peak = max(min(rise, self._limit), kept * self._peak)
        if self._was_spike or not is_spike:  # only a lasting shift may move the level
            weight = 1 - (1 - SMOOTHING) ** len(values)
            self._average += weight * (sum(recent) / len(recent) - self._average)
        # While a series falls its average lags above it, and the last values say more.
        self._level = min(self._average, max(series[-2:]))
        self._last, self._was_spike, self._block = values[-1], is_spike, []
        if self.count <= WARM_UP_VALUES:
            self._floor = min(LEAST_SHARE_OF_START * abs(self._level), ALWAYS_ENOUGH)
        if self.count >= WARM_UP_VALUES:
            least = max(TIMES_PEAK * self._peak, self._least_rise * abs(self._level), self._floor)
            self._limit = least * (1 + DOUBT_VALUES / self.count)
            self._bar = self._level + self._limit / 2
            self._room = min(int(BLOCK_SHARE * (self.count - WARM_UP_VALUES)), MAX_BLOCK_VALUES)
