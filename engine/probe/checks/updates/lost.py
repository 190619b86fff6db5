"""Adds up how much of each 16-bit weight's intended movement rounding takes away."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ....oracles.arrays import Array
from ....oracles.rounding import PRECISIONS

LOW_PRECISION = ("bfloat16", "float16")
WINDOW_CHECKS = 10
# Sound bfloat16 training loses a third to a half of its small updates and still learns.
LOST_SHARE = 0.9
# Stochastic rounding also leaves most elements in place. Over this many spacings in all, it fails
# to move one with a chance of e^-12.
LEAST_LOST_SPACINGS = 12.0
STEADY_LR_DRIFT = 1e-3  # relative, over a window
DROPPED_LR_SHARE = 0.5  # of its peak


@dataclass
class Sums:
    step: int
    wanted: float = 0.0
    lost: float = 0.0  # wanted of elements that stayed in place
    gained: float = 0.0  # the movement made, along the wanted direction
    lost_spacings: float = 0.0
    spacing: float = 0.0
    elements: int = 0

    def add(self, values: Sequence[float], elements: int) -> None:
        wanted, lost, gained, lost_spacings, spacing = values
        self.wanted += wanted
        self.lost += lost
        self.gained += gained
        self.lost_spacings += lost_spacings
        self.spacing += spacing
        self.elements += elements

    @property
    def share(self) -> float:
        return min(self.lost, self.wanted - self.gained) / self.wanted if self.wanted else 0.0

    @property
    def stuck(self) -> bool:
        return self.share >= LOST_SHARE and self.lost_spacings >= LEAST_LOST_SPACINGS


def measure(before: Array, expected: Array, after: Array, dtype: str) -> Array:
    """A row for each of the values that `Sums.add` takes, and a column for each element."""
    eps, smallest, _ = PRECISIONS[dtype]
    asked, made = expected - before, after - before
    wanted = asked.abs()
    power_of_two = before / before.frexp().mantissa / 2  # the largest within it; NaN for 0
    spacing = (eps * power_of_two).nan_to_num(0.0).clamp(min=smallest)
    # A whole spacing that is not applied is no rounding, but a mismatch.
    lost = wanted * ((made == 0) & (wanted <= spacing))
    columns = torch.stack([wanted, lost, made * asked.sign(), lost / spacing, spacing])
    return columns.where((asked + made).isfinite(), 0.0)


class Losses:
    """Of one parameter. It is stuck if it has lost nearly all movement from the start, or ever
    since its learning rate dropped to a steady lower level."""

    def __init__(self, step: int, lr: float) -> None:
        self._total = Sums(step)
        self._since_drop: Sums | None = None
        self._checks = self._level_checks = 0
        self._window_lr = self._peak_lr = self._level_lr = lr

    def add(self, step: int, lr: float, values: Sequence[float], elements: int) -> Sums | None:
        """The evidence, at the end of a window in which the parameter is stuck."""
        self._peak_lr = max(self._peak_lr, lr)
        if abs(lr - self._level_lr) > STEADY_LR_DRIFT * self._level_lr:
            self._level_lr = lr
            self._since_drop = Sums(step) if lr <= DROPPED_LR_SHARE * self._peak_lr else None
            self._level_checks = 0
        self._total.add(values, elements)
        self._checks += 1
        if self._since_drop:
            self._since_drop.add(values, elements)
            self._level_checks += 1
        if self._checks % WINDOW_CHECKS:
            return None
        warming_up, self._window_lr = lr > self._window_lr * (1 + STEADY_LR_DRIFT), lr
        if self._total.stuck and not warming_up:
            return self._total
        if self._since_drop and self._level_checks >= WINDOW_CHECKS and self._since_drop.stuck:
            return self._since_drop
        return None
