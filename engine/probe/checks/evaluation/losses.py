"""The mean of the loss functions in a pass, on the scale of the training loss."""

import functools
import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ...script.arguments import IGNORED_LABEL
from ...tensors.readable import plain
from ...training.context import Context
from ...training.events import BackwardFacts, LossCall

# What a summed loss is divided by. `terms` are what torch's own mean counts.
Divisor = Literal["terms", "rows", "calls"]
_DIVISORS: tuple[Divisor, ...] = ("terms", "rows", "calls")
_OVER_CLASSES = ("cross_entropy", "nll_loss", "linear_cross_entropy")
_ELEMENTWISE = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss"}
_ELEMENTWISE |= {"binary_cross_entropy", "binary_cross_entropy_with_logits"}
_ELEMENTWISE |= {"poisson_nll_loss", "gaussian_nll_loss", "hinge_embedding_loss"}
_BATCHED = ("input", "input1", "anchor", "targets")  # arguments with a row for each sample


@dataclass(slots=True)
class _Sum:
    total: float = 0.0
    terms: float = 0.0
    rows: int = 0
    calls: int = 0

    def over(self, divisor: Divisor) -> float:
        count: float = getattr(self, divisor)
        return self.total / count if count else math.nan


class MeanLoss:
    __slots__ = ("sums",)

    def __init__(self) -> None:
        self.sums: dict[str | None, _Sum] = {}  # by function; under None, all that take a mean

    def add(self, context: Context, call: LossCall) -> None:
        loss = plain(call.loss)
        if loss is None or not loss.is_floating_point():
            return
        if not _is_summed(call):
            context.read_numbers([loss], functools.partial(self._arrived, None, 1, 1))
            return
        if loss.dim():
            loss = loss.sum(dtype=torch.promote_types(loss.dtype, torch.float32))
        rows, terms = _counts(call)
        wanted, known = ([loss, terms], 0) if isinstance(terms, Tensor) else ([loss], terms)
        context.read_numbers(wanted, functools.partial(self._arrived, call.function, rows, known))

    def _arrived(self, function: str | None, rows: int, terms: int, numbers: list[float]) -> None:
        known = self.sums.setdefault(function, _Sum())
        known.total += numbers[0]
        known.terms += numbers[1] if len(numbers) > 1 else terms
        known.rows += rows
        known.calls += 1


class TrainingScale:
    """Finds out what training divides a summed loss by, which it often does by hand."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._since_backward: dict[str, MeanLoss] = {}
        self._latest: dict[str, tuple[MeanLoss, BackwardFacts]] = {}

    def loss_computed(self, call: LossCall) -> None:
        if _is_summed(call) and call.function not in self._since_backward:
            self._since_backward[call.function] = summed = MeanLoss()
            summed.add(self._context, call)

    def backward_began(self, facts: BackwardFacts) -> None:
        while self._since_backward:
            function, summed = self._since_backward.popitem()
            self._latest[function] = summed, facts

    def mean_of(self, loss: MeanLoss) -> float | None:
        """Its values must have arrived."""
        calls = sum(each.calls for each in loss.sums.values())
        means = (each.over(self._divisor(key)) * each.calls for key, each in loss.sums.items())
        return sum(means) / calls if calls else None

    def _divisor(self, function: str | None) -> Divisor:
        if function not in self._latest:
            return "terms"
        summed, facts = self._latest[function]
        seen, trained_on = summed.sums.get(function), facts.loss

        def distance(divisor: Divisor) -> float:
            ratio = seen.over(divisor) / trained_on if seen and trained_on else math.nan
            return abs(math.log(ratio)) if ratio > 0 else math.inf

        return min(_DIVISORS, key=distance)


def _is_summed(call: LossCall) -> bool:
    """Or not reduced at all. `size_average` is the older spelling."""
    given = call.arguments
    is_sum = given.get("reduction") == "sum" or given.get("size_average") is False
    return is_sum or (isinstance(call.loss, Tensor) and call.loss.dim() > 0)


def _counts(call: LossCall) -> tuple[int, int | Tensor]:
    """Its rows and its terms."""
    given = call.arguments
    scores = plain(next((given[name] for name in _BATCHED if name in given), None))
    target = plain(given.get("target"))
    rows = len(scores) if scores is not None and scores.dim() else 1
    if call.function in _OVER_CLASSES and target is not None and not target.is_floating_point():
        ignored = given.get("ignore_index")
        is_kept = target != (IGNORED_LABEL if ignored is None else ignored)
        weight = plain(given.get("weight"))
        counts = is_kept if weight is None else weight[target.long() * is_kept] * is_kept
        return rows, counts.sum()
    if call.loss.dim() and call.function != "kl_div":  # its true mean is over the rows
        return rows, call.loss.numel()
    if scores is not None and call.function in _OVER_CLASSES:
        return rows, scores.numel() // max(scores.shape[min(1, scores.dim() - 1)], 1)
    return rows, scores.numel() if scores is not None and call.function in _ELEMENTWISE else rows
