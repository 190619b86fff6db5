"""Holds what an optimizer stored against what its oracle expects, and explains a difference."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import slips
from .base import WEIGHT, Form, Inputs, Outputs
from .matching import Match, Unmatched
from .rounding import FLOAT32, Array, Rounded

# On top of the error bound, for kernels that we could not test. The worst error seen on the CPU
# is two thirds of the tolerance.
MARGIN = 1.5
SCALAR_TOLERANCE = 16 * FLOAT32.eps  # relative; counts and step sizes are stored in float32
CLAMP_BOUNDS = 2  # weights with no more distinct values than this may rest on a clamp
CLEARLY_BETTER = 0.7  # in 16 bits two slips may fit; the likelier one yields only to such a fit
MAX_SLIP_TRIALS = 400  # about 0.1 s, paid only after a mismatch

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Observed:
    """One step, on sampled elements of tensors that share their settings and counts."""

    before: Inputs
    after: Mapping[str, Any]  # the weight and the state, as arrays and plain numbers
    meddled: str = ""  # what else step() changed, which may be why the rule does not fit

    @property
    def moved(self) -> Mask:
        return self.after[WEIGHT] != self.before.weight.value


class Comparison:
    """Errors over tolerance, element by element. NaN where nothing can be said."""

    def __init__(self, outputs: Outputs, observed: Observed) -> None:
        size = len(observed.before.weight.value)
        self.expected: dict[str, Rounded] = {}
        self.ratios: dict[str, Array] = {}
        self.absent = []
        for key, output in outputs.items():
            if key not in observed.after:
                if isinstance(output, Rounded):
                    self.absent.append(key)
                continue
            if not isinstance(output, Rounded):
                output = Rounded(output, SCALAR_TOLERANCE * abs(output))
            tolerance = MARGIN * output.error + FLOAT32.smallest
            if observed.before.terms is not None:  # each entry is added, and rounded, by itself
                tolerance = tolerance * np.maximum(observed.before.terms, 1)
            ratio = abs(observed.after[key] - output.value) / tolerance
            ratio = np.where(np.isfinite(ratio + tolerance), ratio, np.nan)
            self.expected[key] = Rounded(output.value, tolerance)
            self.ratios[key] = ratio if ratio.ndim else np.full(size, ratio)
        worst = np.fmax.reduce(list(self.ratios.values()))
        self.off: Mask = worst > 1
        # A count that is right says nothing about a weight that is NaN.
        self.worst: Array = np.where(np.isnan(self.ratios[WEIGHT]) & ~self.off, np.nan, worst)
        self.fits = not self.off.any()


class Examiner:
    """Judges the steps of one optimizer, and learns which published form it follows."""

    def __init__(self, match: Match, has_matrix: bool) -> None:
        self.match = match
        variants = [*match.oracle.kernels, *(match.oracle.variants if match.rewritten else ())]
        if has_matrix and not match.known:
            variants.append(Form.VECTORS_NOT_DECAYED)
        self._forms = [
            frozenset(forms)
            for length in range(len(variants) + 1)
            for forms in itertools.combinations(variants, length)
        ]

    def compare(self, observed: Observed, thorough: bool) -> Comparison:
        """Against the first form that fits. `thorough` also rules out the later ones that do not,
        so that a slip cannot pass as a form which an earlier step has disproved."""
        first = self._under(self._forms[0], observed)
        if len(self._forms) == 1 or (first.fits and not thorough):
            return first
        tried = {forms: self._under(forms, observed) for forms in self._forms}
        fitting = [forms for forms, comparison in tried.items() if comparison.fits]
        if not fitting:
            return first
        self._forms = fitting
        return tried[fitting[0]]

    def _under(self, forms: frozenset[Form], observed: Observed) -> Comparison:
        inputs = replace(observed.before, forms=forms) if forms else observed.before
        with np.errstate(all="ignore"):
            return Comparison(self.match.oracle.rule(inputs), observed)

    def explain(
        self,
        observed: Observed,
        comparison: Comparison,
        rows: Mask,
        elsewhere: Mapping[str, Mapping[str, Any]],
        stepped: bool,
    ) -> str:
        """The slip that reproduces the elements `rows` of the tensors that failed, or "".

        `stepped`: some weight of the optimizer has moved. Raises `Unmatched` where
        the difference may be meant.
        """
        doubt = self.match.doubt or observed.meddled
        if text := self._not_updated(observed, comparison, rows, bool(doubt), stepped):
            return text
        best, least_misfit = None, math.inf
        for slip, inputs in itertools.islice(self._trials(observed, elsewhere), MAX_SLIP_TRIALS):
            if slip.telling or not doubt:
                misfit = self._misfit(slip, inputs, observed, rows)
                if misfit < CLEARLY_BETTER * least_misfit:
                    best, least_misfit = slip, misfit
        if best:
            return best.text
        if not doubt and self.match.rewritten and _clamped(observed, comparison):
            doubt = "seems to clamp the weights"
        if doubt:
            raise Unmatched(f"it departs from {self.match.oracle.name}'s rule, and {doubt}")
        return ""

    def _trials(
        self, observed: Observed, elsewhere: Mapping[str, Mapping[str, Any]]
    ) -> Iterator[tuple[slips.Slip, Inputs]]:
        for forms in self._forms:
            inputs = replace(observed.before, forms=forms)
            for slip in slips.candidates(inputs, self.match.oracle.optional, elsewhere):
                yield slip, inputs

    def _misfit(self, slip: slips.Slip, inputs: Inputs, observed: Observed, rows: Mask) -> float:
        """The typical error over tolerance under that slip; infinite if it does not fit."""
        try:
            with np.errstate(all="ignore"):
                trial = Comparison(slip.apply(self.match.oracle.rule, inputs), observed)
        except (ArithmeticError, TypeError):  # settings that the rule cannot take
            return math.inf
        ratios = trial.ratios[WEIGHT][rows]
        if trial.off[rows].any() or np.isnan(ratios).mean() > 0.5:
            return math.inf
        return float(np.nanmean(ratios))

    def _not_updated(
        self, observed: Observed, comparison: Comparison, rows: Mask, doubted: bool, stepped: bool
    ) -> str:
        moved = observed.moved
        off = comparison.ratios[WEIGHT] > 1
        if not off.any() or (off & moved).any():
            return ""
        if moved[rows].any():
            return "" if doubted else "a part of it is not updated at all"
        if doubted:  # a subclass may skip a step, but then nothing moves; or clear a gradient
            moments_moved = any(
                (new != observed.before.moment(key).value)[rows].any()
                for key, new in observed.after.items()
                if key != WEIGHT and np.ndim(new)
            )
            clamped = len(np.unique(observed.after[WEIGHT][rows])) <= CLAMP_BOUNDS
            if observed.meddled or clamped or not (stepped or moments_moved):
                return ""
        return "it is not updated at all"


def _clamped(observed: Observed, comparison: Comparison) -> bool:
    """Whether only weights are off, and all of those rest on a lower or an upper bound."""
    off = comparison.ratios[WEIGHT] > 1
    values = np.unique(observed.after[WEIGHT][off])
    return bool((off == comparison.off).all()) and len(values) <= CLAMP_BOUNDS
