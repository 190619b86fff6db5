"""Holds what an optimizer stored against what its oracle expects, and explains a difference."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from . import line_slips, slips
from .arrays import Mask, at, is_array
from .base import WEIGHT, Form, Inputs
from .comparison import Comparison, Observed
from .matching import Departs, Match
from .rounding import Rounded, lift

CLAMP_BOUNDS = 2  # weights with no more distinct values than this may rest on a clamp
CLEARLY_BETTER = 0.7  # in 16 bits two slips may fit; the likelier one yields only to such a fit
MAX_SLIP_TRIALS = 400  # about 0.1 s, paid only after a mismatch
# Among hundreds of edited rules, one could fit a variant by chance. So an edit counts only if the
# departure that it explains is this many times its own tolerance,
SHARPNESS = 10
# and if it fits this many batches of tensors on either side of the one that it was found on.
EARLIER_BATCHES, LATER_BATCHES = 2, 40
# An edited rule spells out the other forms itself.
_FORMS_OF_LINES = frozenset({Form.COUNT_FROM_ONE, Form.VECTORS_NOT_DECAYED, Form.DECOUPLED_DECAY})


class Examiner:
    """Judges the steps of one optimizer, and learns which published form it follows."""

    def __init__(self, match: Match, has_matrix: bool) -> None:
        self.match = match
        variants = [*match.oracle.kernels, *(match.oracle.variants if match.rewritten else ())]
        if has_matrix and not match.known:
            variants.append(Form.VECTORS_NOT_DECAYED)
        self._forms = _combinations(variants)
        self._passed: deque[Observed] = deque(maxlen=EARLIER_BATCHES)
        self._suspects: list[slips.Slip] = []  # one of them is needed to uphold an accusation
        self._doubt = ""
        self._is_listed = False  # the accusation is of a known slip, not of an edited line
        self._upheld = 0

    def compare(self, observed: Observed, thorough: bool) -> Comparison:
        """Against the first form that fits. `thorough` also rules out the later ones that do not,
        so that a slip cannot pass as a form which an earlier step has disproved.

        Raises `Departs` if the step disproves the slip that a doubtful class was accused of.
        """
        comparison = self._compare(observed, thorough)
        if self._suspects and observed.moved.any() and not observed.meddled:
            self._try_suspects(observed, comparison)
        if comparison.fits and not self.match.known and _is_under_way(observed):
            self._passed.append(observed)
        return comparison

    def _try_suspects(self, observed: Observed, comparison: Comparison) -> None:
        if comparison.fits and self._is_listed:  # it may lie on a path that only some tensors take
            return
        rows = observed.moved if comparison.fits else comparison.off
        self._suspects = [slip for slip in self._suspects if self._fits(slip, observed, rows)]
        if not self._suspects:
            raise self._departure(self._doubt)
        self._upheld += 1
        if self._upheld >= LATER_BATCHES:
            self._suspects = []

    def _departure(self, doubt: str) -> Departs:
        return Departs(f"it departs from {self.match.oracle.name}'s rule, and {doubt}")

    def _compare(self, observed: Observed, thorough: bool) -> Comparison:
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

        `stepped`: some weight of the optimizer has moved. Raises `Departs` where
        the difference may be meant.
        """
        doubt = self.match.doubt or observed.meddled
        if text := self._not_updated(observed, comparison, rows, bool(doubt), stepped):
            return text
        best, least_misfit, may_be_meant = None, math.inf, False
        for slip, inputs in itertools.islice(self._trials(observed, elsewhere), MAX_SLIP_TRIALS):
            misfit = self._misfit(slip, inputs, observed, rows)
            if doubt and not slip.telling:
                may_be_meant |= misfit < math.inf
            elif misfit < CLEARLY_BETTER * least_misfit and (not doubt or self._held_before(slip)):
                best, least_misfit = slip, misfit
        found = [best] if best else []
        if not self.match.known and (best.steady if best else not may_be_meant):
            edits = self._line_slips(observed, comparison, rows)
            if best or not (doubt and self._is_variant(edits, observed, rows)):
                found += edits
        if found:
            if doubt and found[0].steady:
                self._suspects, self._doubt, self._is_listed = found, doubt, best is not None
            return found[0].text
        if not doubt and self.match.rewritten and _clamped(observed, comparison):
            doubt = "seems to clamp the weights"
        if doubt:
            raise self._departure(doubt)
        return ""

    def _line_slips(
        self, observed: Observed, comparison: Comparison, rows: Mask
    ) -> list[slips.Slip]:
        written = self.match.oracle.written
        if written is None or not (observed.moved & rows).any():
            return []
        key, element = _worst(comparison, rows)
        actual = at(observed.after[key], element)
        gap = abs(actual - at(comparison.expected[key].value, element))

        def is_near(outputs: Mapping[str, Any]) -> bool:
            return key in outputs and abs(lift(outputs[key]).value - actual) < gap / 2

        found: dict[str, tuple[slips.Slip, float]] = {}
        for forms in dict.fromkeys(forms & _FORMS_OF_LINES for forms in self._forms):
            inputs = replace(observed.before, forms=forms)
            near = list(line_slips.candidates(written, inputs, element, is_near))
            for slip in filter(None, [*near, line_slips.count_jump(inputs, observed.after)]):
                trial = None if slip.text in found else self._trial(slip, inputs, observed, rows)
                if trial and _is_sharp(trial, comparison, observed, rows):
                    found[slip.text] = slip, trial.misfit(rows)
        held = [(slip, misfit) for slip, misfit in found.values() if self._held_before(slip)]
        least = min((misfit for _, misfit in held), default=0.0)
        held.sort(key=lambda pair: CLEARLY_BETTER**2 * pair[1] > least)
        return [slip for slip, _ in held]

    def _held_before(self, slip: slips.Slip) -> bool:
        return not slip.steady or all(self._fits(slip, old, old.moved) for old in self._passed)

    def _is_variant(self, edits: Iterable[slips.Slip], observed: Observed, rows: Mask) -> bool:
        """A subclass is held to PyTorch's form, but another published one is no slip."""
        return not all(slip.telling for slip in edits) or any(
            not self._under(forms | spared, observed).is_off_in(rows)
            for forms in _combinations(self.match.oracle.variants)
            for spared in _combinations([Form.VECTORS_NOT_DECAYED])
        )

    def _fits(self, slip: slips.Slip, observed: Observed, rows: Mask) -> bool:
        return any(
            self._trial(slip, replace(observed.before, forms=forms), observed, rows)
            for forms in self._forms
        )

    def _trials(
        self, observed: Observed, elsewhere: Mapping[str, Mapping[str, Any]]
    ) -> Iterator[tuple[slips.Slip, Inputs]]:
        for forms in self._forms:
            inputs = replace(observed.before, forms=forms)
            for slip in slips.candidates(inputs, self.match.oracle.optional, elsewhere):
                yield slip, inputs

    def _misfit(self, slip: slips.Slip, inputs: Inputs, observed: Observed, rows: Mask) -> float:
        """The typical error over tolerance under that slip; infinite if it does not fit."""
        trial = self._trial(slip, inputs, observed, rows)
        return trial.misfit(rows) if trial else math.inf

    def _trial(
        self, slip: slips.Slip, inputs: Inputs, observed: Observed, rows: Mask
    ) -> Comparison | None:
        """None unless the slip reproduces those elements."""
        try:
            trial = Comparison(slip.apply(self.match.oracle.rule, inputs), observed)
        except (ArithmeticError, TypeError):  # settings that the rule cannot take
            return None
        unknown = trial.has_gaps and 2 * (trial.ratios[WEIGHT].isnan() & rows).sum() > rows.sum()
        return None if unknown or trial.is_off_in(rows) else trial

    def _not_updated(
        self, observed: Observed, comparison: Comparison, rows: Mask, doubted: bool, stepped: bool
    ) -> str:
        moved = observed.moved
        off = comparison.ratios[WEIGHT] > 1
        if not off.any() or (off & moved).any():
            return ""
        if (moved & rows).any():
            return "" if doubted else "a part of it is not updated at all"
        if doubted:  # a subclass may skip a step, but then nothing moves; or clear a gradient
            moments_moved = any(
                ((new != observed.before.moment(key).value) & rows).any()
                for key, new in observed.after.items()
                if key != WEIGHT and is_array(new)
            )
            if (
                observed.meddled
                or _rest_on_bounds(observed, rows)
                or not (stepped or moments_moved)
            ):
                return ""
        return "it is not updated at all"


def _clamped(observed: Observed, comparison: Comparison) -> bool:
    """Whether only weights are off, and all of those rest on a lower or an upper bound."""
    off = comparison.ratios[WEIGHT] > 1
    return off.equal(comparison.off) and _rest_on_bounds(observed, off)


def _rest_on_bounds(observed: Observed, rows: Mask) -> bool:
    return len(set(observed.after[WEIGHT].masked_select(rows).tolist())) <= CLAMP_BOUNDS


def _combinations(forms: Sequence[Form]) -> list[frozenset[Form]]:
    sizes = range(len(forms) + 1)
    return [frozenset(some) for size in sizes for some in itertools.combinations(forms, size)]


def _is_under_way(observed: Observed) -> bool:
    """The first step may run code of its own, to set the state up."""
    moments = [value for value in observed.before.state.values() if isinstance(value, Rounded)]
    return any(moment.value.any() for moment in moments) or len(observed.after) == 1


def _worst(comparison: Comparison, rows: Mask) -> tuple[str, int]:
    ratios = {key: ratio.nan_to_num() * rows for key, ratio in comparison.ratios.items()}
    key = max(ratios, key=lambda key: float(ratios[key].max()))
    return key, int(ratios[key].argmax())


def _is_sharp(trial: Comparison, right: Comparison, observed: Observed, rows: Mask) -> bool:
    for key in trial.expected.keys() & right.expected.keys():
        departure = abs(observed.after[key] - right.expected[key].value)
        if (rows & (departure > SHARPNESS * trial.expected[key].error)).any():
            return True
    return False
