"""Learns the best constant prediction from the targets so far, and scores it on each new batch.

A constant that was fitted to a batch does too well on it, and one that has never seen it does as
much too badly. So each batch is scored when half of its weight has been added.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...tensors.host import log, median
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

    def loss_on(self, terms: Terms, target: Tensor, weights: Tensor | None) -> Score:
        """Adds the batch to those that it has seen."""
        raise NotImplementedError


def constant_for(terms: Terms) -> Constant:
    return _ClassShares(terms.classes) if terms.classes else _Columns()


class _ClassShares(Constant):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self._counts = _zeros(classes)

    def loss_on(self, terms: Terms, target: Tensor, weights: Tensor | None) -> Score:
        is_soft = target.dim() == 2
        batch = target.sum(0) if is_soft else _counts_of(target, terms)
        halfway = self._counts.add(batch, alpha=0.5)
        counts = self._counts = self._counts + batch
        total = float(counts.sum())
        self.varied = total - float(counts.max())
        self.is_rough = _is_mostly_rare(counts, total)
        best = _pull(torch.ones_like(counts) if self.is_rough else halfway, terms, weights)
        loss, floor = _cross_entropy(_pull(batch, terms, weights), best), 0.0
        if is_soft:
            pulls = _pull(target, terms, weights)
            floor = _cross_entropy(pulls, pulls)
        if terms.is_mean:
            divisor = float((batch if weights is None or is_soft else batch * weights).sum())
        else:
            divisor = target.numel() / terms.size
        return Score(loss / divisor, floor / divisor) if divisor else Score(math.nan)


def _zeros(count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.float64, device="cpu")


def _counts_of(labels: Tensor, terms: Terms) -> Tensor:
    """How many there are of each class. Labels out of range fall into two bins at the ends."""
    bins = labels.long().clamp(-1, terms.classes).add_(1).bincount(minlength=terms.classes + 2)
    counts = bins[1:-1].double()
    if 0 <= terms.ignored < terms.classes:
        counts[terms.ignored] = 0
    return counts


def _cross_entropy(pulls: Tensor, odds: Tensor) -> float:
    return -float(pulls.xlogy(odds / odds.sum(-1, keepdim=True) + _TINY).sum())


def _pull(counts: Tensor, terms: Terms, weights: Tensor | None) -> Tensor:
    """How much these labels make each class's log-probability count in the loss."""
    if terms.smoothing:
        counts = (1 - terms.smoothing) * counts + terms.smoothing * counts.mean(-1)[..., None]
    return counts if weights is None else counts * weights


def _is_mostly_rare(counts: Tensor, total: float) -> bool:
    return float(counts.masked_fill(counts > 1, 0.0).sum()) > MAX_RARE_SHARE * total


class _Columns(Constant):
    """One value for each column, or one for all where columns mean nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._rows = 0
        self._sums = self._usual = self._last = _zeros(0)
        self._is_one_column = False

    def loss_on(self, terms: Terms, target: Tensor, weights: Tensor | None) -> Score:
        if self._rows and not self._is_one_column and self._has_no_columns(terms, target):
            self._is_one_column, self._rows, self.varied = True, 0, 0
        self._last = target[0]
        if self._is_one_column:
            weights = None if weights is None else weights.expand_as(target).reshape(-1, 1)
            target = target.reshape(-1, 1)
        if not self._rows:
            self._sums, self._usual = _zeros(target.shape[1]), median(target)
        self.varied += int((target != self._usual).any(1).sum())
        family, rows = FAMILIES[terms.function], len(target)
        sums = rows * _robust_centre(target, terms.bend) if family == "robust" else target.sum(0)
        centre = (self._sums + sums / 2) / (self._rows + rows / 2)
        self._sums, self._rows = self._sums + sums, self._rows + rows
        floor = 0.0
        if family == "binary":
            floor = float(_binary(target, target, weights).mean())
            self.is_rough = _is_mostly_rare(self._sums, float(self._sums.sum()))
            losses = _binary(target, centre.mean() if self.is_rough else centre, weights)
        elif family == "robust":
            losses = _robust(abs(target - centre), terms)
        else:
            losses = (target - centre).square()
        size = 1 if terms.is_mean else terms.size
        return Score(float(losses.mean()) * size, floor * size)

    def _has_no_columns(self, terms: Terms, target: Tensor) -> bool:
        """Their number changes with a sequence's length. And where one image is fitted again and
        again, the rows are its channels."""
        if target.shape[1] != len(self._sums):
            return True
        return terms.dims > 2 and target[0].equal(self._last)


def _robust_centre(target: Tensor, bend: float) -> Tensor:
    """The median for no bend, and the mean for one that no error reaches."""
    middle = median(target)
    return middle + (target - middle).clamp(-bend, bend).mean(0)


def _robust(errors: Tensor, terms: Terms) -> Tensor:
    if not terms.bend:
        return errors
    curved = errors.clamp(max=terms.bend)
    huber = curved * (errors - curved / 2)
    return huber if terms.function == "huber_loss" else huber / terms.bend


def _binary(target: Tensor, share: Tensor, weights: Tensor | None) -> Tensor:
    weight = 1.0 if weights is None else weights
    best = weight * share / (weight * share + 1 - share)
    return -weight * target * log(best + _TINY) - (1 - target) * log(1 - best + _TINY)
