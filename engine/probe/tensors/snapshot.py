"""Measures how far weights move."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.tensors import clone_each, subtract_from_each
from .norms import Norms, measure_norms, sum_of_squares
from .packing import pack, packed_norms
from .readable import readable
from .readback import Readback
from .sampling import spread_sample

EXACT_ELEMENTS = 1 << 18  # a larger tensor is costly enough to copy that it is sampled
SAMPLE_ELEMENTS = 4096  # a norm from this many is typically within 2%
# An exact delta needs a copy of the weight. Past this, ever smaller tensors are sampled instead.
EXACT_BUDGET_ELEMENTS = 1 << 22

Done = Callable[[list[float], list[float]], None]


class Snapshot:
    """Copies of weights, or of samples of the large ones."""

    def __init__(self, readback: Readback, weights: Sequence[Tensor]) -> None:
        self._readback = readback
        self._packed = None if readback.always_batch else pack(weights)
        self._others = self._packed[0].others if self._packed else list(range(len(weights)))
        self.sampled: list[int] = []  # indices of the weights whose change is estimated
        self._sizes: list[int] = []
        self._copies: list[Tensor] | None = []  # None if some weight cannot be read
        if self._others:
            self._copy([readable(weights[index]) for index in self._others])

    def _copy(self, weights: list[Any]) -> None:
        if any(weight is None for weight in weights):
            self._copies = None
            return
        self._sizes = [weight.numel() for weight in weights]
        self._limit = _exact_limit(tuple(self._sizes))
        large = zip(self._others, self._sizes, strict=True)
        self.sampled = [index for index, size in large if size > self._limit]
        self._copies = clone_each(self._views(weights))

    def _views(self, weights: list[Tensor]) -> list[Tensor]:
        sized = zip(weights, self._sizes, strict=True)
        return [spread_sample(w, SAMPLE_ELEMENTS) if size > self._limit else w for w, size in sized]

    def change(self, index: int) -> Tensor | None:
        """After `measure`: one weight's change, flattened or sampled."""
        if self._packed and index in self._packed[0].packed:
            plan, flat = self._packed
            start = plan.starts[plan.packed.index(index)]
            return -flat[start : start + plan.sizes[index]]
        return -self._copies[self._others.index(index)] if self._copies else None

    def measure(self, weights: Sequence[Tensor], done: Done) -> None:
        """`done` gets the norms of the changes and of the weights, or two empty lists if the
        weights cannot be read, or were resized or moved. It works only once."""
        deltas: list[Any] = [None] * len(weights)
        norms: list[Any] = [None] * len(weights)
        others: list[Any] = self._others and [readable(weights[index]) for index in self._others]
        now = pack(weights) if self._packed else None
        if not self._fits(others) or (
            self._packed and (not now or now[0].sizes != self._packed[0].sizes)
        ):
            self._readback.then(lambda: done([], []))
            return
        if self._packed and now:
            (plan, before), after = self._packed, now[1]
            before.sub_(after)
            norms = packed_norms(plan, after)
            deltas = packed_norms(plan, before, scratch=after)
        overflowed = []
        if math.inf in norms:
            overflowed = [index for index, norm in enumerate(norms) if norm == math.inf]
        if not others and not overflowed:
            self._readback.then(lambda: done(deltas, norms))
            return
        copies = self._copies or []
        views = self._views(others)

        def arrived(values: list[Any]) -> None:
            for at, (index, size) in enumerate(zip(self._others, self._sizes, strict=True)):
                share = copies[at].numel() / size if size else 1.0
                deltas[index] = (values[at] or 0.0) / math.sqrt(share)
                norms[index] = values[len(copies) + at] or 0.0
            for index, norm in zip(overflowed, values[2 * len(copies) :], strict=True):
                norms[index] = norm
            done(deltas, norms)

        tensors = [*copies, *others, *(weights[index] for index in overflowed)]
        values = self._subtract(copies, views, others)
        if values and not overflowed and math.inf not in values:
            arrived(values)
        else:
            measure_norms(self._readback, tensors, arrived)

    def _subtract(self, copies: list[Tensor], views: list[Tensor], whole: list[Tensor]) -> Norms:
        """Turns the copies into changes. On the CPU it also gives their norms and those of the
        `whole` weights, each taken while the subtraction has left it in the cache."""
        at_hand = self._readback.is_immediate
        if not all(at_hand(t) and t.dtype is torch.float32 for t in (*copies, *whole)):
            subtract_from_each(copies, views)
            return []
        changes: Norms = []
        weights: Norms = []
        for copy, view, weight in zip(copies, views, whole, strict=True):
            changes.append(math.sqrt(sum_of_squares(copy.sub_(view)).item()))
            weights.append(math.sqrt(sum_of_squares(weight).item()))
        return changes + weights

    def _fits(self, weights: list[Any]) -> bool:
        if not weights:
            return True
        if self._copies is None or [w is not None and w.numel() for w in weights] != self._sizes:
            return False
        pairs = zip(self._views(weights), self._copies, strict=True)
        return all(view.shape == copy.shape and view.device == copy.device for view, copy in pairs)


@functools.lru_cache(maxsize=32)
def _exact_limit(sizes: tuple[int, ...]) -> int:
    limit = EXACT_ELEMENTS
    while limit > SAMPLE_ELEMENTS and sum(n for n in sizes if n <= limit) > EXACT_BUDGET_ELEMENTS:
        limit //= 2
    return limit
