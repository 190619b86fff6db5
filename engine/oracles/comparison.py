"""Measures how far each number that an optimizer stored lies from what a rule expects."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .arrays import Array, Mask, is_array
from .base import WEIGHT, Inputs, Outputs
from .rounding import FLOAT32, Rounded

# On top of the error bound, for kernels that we could not test. The worst error seen on the CPU
# is two thirds of the tolerance.
MARGIN = 1.5
SCALAR_TOLERANCE = 16 * FLOAT32.eps  # relative; counts and step sizes are stored in float32


@dataclass(frozen=True)
class Observed:
    """One step, on sampled elements of tensors that share their settings and counts."""

    before: Inputs
    after: Mapping[str, Any]  # the weight and the state, as arrays and plain numbers
    meddled: str = ""  # what else step() changed, which may be why the rule does not fit

    @functools.cached_property
    def moved(self) -> Mask:
        return self.after[WEIGHT] != self.before.weight.value


class Comparison:
    """Errors over tolerance, element by element. NaN where nothing can be said."""

    def __init__(self, outputs: Outputs, observed: Observed) -> None:
        self.expected: dict[str, Rounded] = {}  # with the tolerance as its error
        self.ratios: dict[str, Array] = {}
        self.absent = []
        for key, output in outputs.items():
            if key in observed.after:
                self._add(key, output, observed)
            elif isinstance(output, Rounded):
                self.absent.append(key)
        self.worst = functools.reduce(torch.fmax, self.ratios.values())
        self.has_gaps = math.isnan(self.ratios[WEIGHT].max())
        known = self.worst
        if self.has_gaps:  # a count that is right says nothing about a weight that is NaN
            self.worst = self.worst.masked_fill(self.ratios[WEIGHT].isnan() & ~self.off, math.nan)
            known = self.worst.nan_to_num(-math.inf)
        self.peak = float(known.max())  # negative if nothing can be said of any element
        self.fits = self.peak <= 1

    def _add(self, key: str, output: Any, observed: Observed) -> None:
        if not isinstance(output, Rounded):
            output = Rounded(float(output), SCALAR_TOLERANCE * abs(float(output)))
        tolerance = output.error * MARGIN + FLOAT32.smallest
        if observed.before.terms is not None:  # each entry is added, and rounded, by itself
            tolerance = observed.before.terms.clamp(min=1) * tolerance
        ratio = abs(observed.after[key] - output.value) / tolerance
        ratio += (ratio + tolerance) * 0.0  # NaN unless both are finite
        self.expected[key] = Rounded(output.value, tolerance)
        weight = observed.before.weight.value
        self.ratios[key] = ratio if is_array(ratio) else torch.full_like(weight, ratio)

    @functools.cached_property
    def off(self) -> Mask:
        return self.worst > 1

    def is_off_in(self, rows: Mask) -> bool:
        return not self.fits and bool((self.off & rows).any())

    def misfit(self, rows: Mask) -> float:
        """The weight's typical error over tolerance, among those elements."""
        return float(self.ratios[WEIGHT].masked_select(rows).nanmean())
