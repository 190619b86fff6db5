"""Learns the best constant prediction from the targets so far, and scores it on each new batch.

A constant that was fitted to a batch does too well on it, and one that has never seen it does as
much too badly. So each batch is scored when half of its weight has been added.
"""

from typing import NamedTuple

import numpy as np

from ...tensors.readback import Values
from .targets import FAMILIES, Terms

# Until this many targets have differed from the commonest, there may be nothing to learn.
MIN_VARIED = 30
# Beyond this share of labels in classes that were seen just once, the counts flatter themselves,
# and all classes are taken to be equally likely.
MAX_RARE_SHARE = 0.1
_TINY = 1e-300


class Score(NamedTuple):
    loss: float
    floor: float = 0.0  # what a perfect prediction gets: the entropy of targets that are soft


class Constant:
    def __init__(self) -> None:
        self.varied = 0.0
        self.is_rough = False

    def loss_on(self, terms: Terms, target: Values, weights: Values | None) -> Score:
        """Adds the batch to those that it has seen."""
        raise NotImplementedError


def constant_for(terms: Terms) -> Constant:
    return _ClassShares(terms.classes) if terms.classes else _Columns()


class _ClassShares(Constant):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self._counts = np.zeros(classes)

    def loss_on(self, terms: Terms, target: Values, weights: Values | None) -> Score:
        if is_soft := target.ndim == 2:
            batch = target.sum(0)
        else:
            counted = target[(target != terms.ignored) & (target >= 0) & (target < terms.classes)]
            batch = np.bincount(counted.astype(np.int64), minlength=terms.classes)
        halfway = self._counts + batch / 2
        counts = self._counts = self._counts + batch
        total = counts.sum()
        self.varied = total - counts.max()
        self.is_rough = _is_mostly_rare(counts, total)
        best = _pull(np.ones_like(counts) if self.is_rough else halfway, terms, weights)
        loss, floor = _cross_entropy(_pull(batch, terms, weights), best), 0.0
        if is_soft:
            pulls = _pull(target, terms, weights)
            floor = _cross_entropy(pulls, pulls)
        if terms.is_mean:
            divisor = batch.sum() if weights is None or is_soft else batch @ weights
        else:
            divisor = np.float64(target.size / terms.size)
        return Score(float(loss / divisor), float(floor / divisor))


def _cross_entropy(pulls: Values, odds: Values) -> float:
    return float(-(pulls * np.log(odds / odds.sum(-1, keepdims=True) + _TINY)).sum())


def _pull(counts: Values, terms: Terms, weights: Values | None) -> Values:
    """How much these labels make each class's log-probability count in the loss."""
    if terms.smoothing:
        counts = (1 - terms.smoothing) * counts + terms.smoothing * counts.mean(-1)[..., None]
    return counts if weights is None else counts * weights


def _is_mostly_rare(counts: Values, total: float) -> bool:
    return bool(counts[counts <= 1].sum() > MAX_RARE_SHARE * total)


class _Columns(Constant):
    """One value for each column, or one for all where columns mean nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._rows = 0
        self._sums = self._usual = self._last = np.zeros(0)
        self._is_one_column = False

    def loss_on(self, terms: Terms, target: Values, weights: Values | None) -> Score:
        if self._rows and not self._is_one_column and self._has_no_columns(terms, target):
            self._is_one_column, self._rows, self.varied = True, 0, 0
        self._last = target[0]
        if self._is_one_column:
            weights = None if weights is None else np.resize(weights, (target.size, 1))
            target = target.reshape(-1, 1)
        if not self._rows:
            self._sums, self._usual = np.zeros(target.shape[1]), _median(target)
        self.varied += (target != self._usual).any(1).sum()
        family, rows = FAMILIES[terms.function], len(target)
        sums = rows * _robust_centre(target, terms.bend) if family == "robust" else target.sum(0)
        centre = (self._sums + sums / 2) / (self._rows + rows / 2)
        self._sums, self._rows = self._sums + sums, self._rows + rows
        floor = 0.0
        if family == "binary":
            floor = float(_binary(target, target, weights).mean())
            self.is_rough = _is_mostly_rare(self._sums, self._sums.sum())
            losses = _binary(target, centre.mean() if self.is_rough else centre, weights)
        elif family == "robust":
            losses = _robust(abs(target - centre), terms)
        else:
            losses = (target - centre) ** 2
        size = 1 if terms.is_mean else terms.size
        return Score(float(losses.mean()) * size, floor * size)

    def _has_no_columns(self, terms: Terms, target: Values) -> bool:
        """Their number changes with a sequence's length. And where one image is fitted again and
        again, the rows are its channels."""
        if target.shape[1] != len(self._sums):
            return True
        return terms.dims > 2 and np.array_equal(target[0], self._last)


def _median(target: Values) -> Values:
    ordered = np.sort(target, 0)
    return (ordered[len(target) // 2] + ordered[(len(target) - 1) // 2]) / 2


def _robust_centre(target: Values, bend: float) -> Values:
    """The median for no bend, and the mean for one that no error reaches."""
    median = _median(target)
    return median + np.clip(target - median, -bend, bend).mean(0)


def _robust(errors: Values, terms: Terms) -> Values:
    if not terms.bend:
        return errors
    curved = np.minimum(errors, terms.bend)
    huber = curved * (errors - curved / 2)
    return huber if terms.function == "huber_loss" else huber / terms.bend


def _binary(target: Values, share: Values, weights: Values | None) -> Values:
    weight = 1.0 if weights is None else weights
    best = weight * share / (weight * share + 1 - share)
    return -weight * target * np.log(best + _TINY) - (1 - target) * np.log(1 - best + _TINY)
