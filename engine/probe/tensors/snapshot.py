"""Measures how far weights move."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .norms import (
    EXACT_ELEMENTS,
    SAMPLE_ELEMENTS,
    Norms,
    measure_norms,
    readable,
    sample,
    sum_of_squares,
)
from .packing import array_norms, in_place, pack, packed_norms
from .readback import Readback

# An exact delta needs a copy of the weight. Past this, ever smaller tensors are sampled instead.
EXACT_BUDGET_ELEMENTS = 1 << 22

Done = Callable[[list[float], list[float]], None]


class Snapshot(Protocol):
    sampled: list[int]  # indices of the weights whose change is estimated

    def measure(self, weights: Sequence[Tensor], done: Done, thorough: bool = True) -> None:
        """`done` gets the norms of the changes and of the weights, or two empty lists if the
        weights cannot be read, or were resized or moved. It works only once.

        Unless `thorough`, the norm of a sampled float32 weight on the CPU is estimated too.
        """

    def change(self, index: int) -> Tensor | None:
        """After `measure`: one weight's change, flattened or sampled."""


def take_snapshot(readback: Readback, weights: Sequence[Tensor]) -> Snapshot:
    arrays = None if readback.always_batch else in_place(weights)
    return SmallSnapshot(readback, arrays) if arrays else _AnySnapshot(readback, weights)


class SmallSnapshot:
    """For a model so small that Python is most of its step."""

    def __init__(self, readback: Readback, arrays: list[NDArray[np.float32]]) -> None:
        self.sampled: list[int] = []
        self._readback = readback
        self._copies = list(map(np.ndarray.copy, arrays))

    def change(self, index: int) -> Tensor | None:
        return torch.from_numpy(self._copies[index])

    def measure(self, weights: Sequence[Tensor], done: Done, thorough: bool = True) -> None:
        deltas, norms = self.read(in_place(weights))
        if deltas and (math.inf in norms or self._readback.is_waiting):
            measure_norms(self._readback, weights, lambda exact: done(deltas, cast(Any, exact)))
        else:
            self._readback.then(lambda: done(deltas, norms))

    def read(self, arrays: list[NDArray[np.float32]] | None) -> tuple[list[float], list[float]]:
        """As `measure`, but at once, and a norm may be Inf only because its squares overflow."""
        copies = self._copies
        if not arrays or list(map(len, arrays)) != list(map(len, copies)):
            return [], []
        norms = array_norms(arrays)
        if math.isfinite(sum(norms)):  # then numpy has nothing to warn of
            return array_norms(list(map(np.subtract, arrays, copies, copies))), norms
        with np.errstate(all="ignore"):
            return array_norms(list(map(np.subtract, arrays, copies, copies))), norms


class _AnySnapshot:
    """Copies of weights, or of samples of the large ones."""

    def __init__(self, readback: Readback, weights: Sequence[Tensor]) -> None:
        self._readback = readback
        self._packed = None if readback.always_batch else pack(weights)
        self._others = self._packed[0].others if self._packed else list(range(len(weights)))
        self.sampled: list[int] = []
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
        views = self._views(weights)
        self._copies = [v.clone() for v in views] if views[0].is_cpu else _clone_together(views)

    def _views(self, weights: list[Tensor]) -> list[Tensor]:
        sized = zip(weights, self._sizes, strict=True)
        return [sample(weight) if size > self._limit else weight for weight, size in sized]

    def change(self, index: int) -> Tensor | None:
        if self._packed and index in self._packed[0].packed:
            plan, flat = self._packed
            start = plan.starts[plan.packed.index(index)]
            return -flat[start : start + plan.sizes[index]]
        return -self._copies[self._others.index(index)] if self._copies else None

    def measure(self, weights: Sequence[Tensor], done: Done, thorough: bool = True) -> None:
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
        is_quick = [not thorough and w.is_cpu and w.dtype is torch.float32 for w in others]
        read = [v if quick else w for v, w, quick in zip(views, others, is_quick, strict=True)]

        def arrived(values: list[Any]) -> None:
            for at, (index, size) in enumerate(zip(self._others, self._sizes, strict=True)):
                for column, tensors, start in ((deltas, copies, 0), (norms, read, len(copies))):
                    share = tensors[at].numel() / size if size else 1.0
                    column[index] = (values[start + at] or 0.0) / math.sqrt(share)
            for index, norm in zip(overflowed, values[2 * len(copies) :], strict=True):
                norms[index] = norm
            done(deltas, norms)

        tensors = [*copies, *read, *(weights[index] for index in overflowed)]
        values = self._subtract(copies, views, read)
        if values and not overflowed and math.inf not in values:
            arrived(values)
        else:
            measure_norms(self._readback, tensors, arrived)

    def _subtract(self, copies: list[Tensor], views: list[Tensor], read: list[Tensor]) -> Norms:
        """Turns the copies into changes. On the CPU it also gives the norms of those and of
        `read`, if it can take each while the subtraction has left it in the cache."""
        at_hand = self._readback.is_immediate
        if not all(at_hand(t) and t.dtype is torch.float32 for t in (*copies, *read)):
            torch._foreach_sub_(copies, views)
            return []
        changes: Norms = []
        weights: Norms = []
        for copy, view, weight in zip(copies, views, read, strict=True):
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


def _clone_together(views: list[Tensor]) -> list[Tensor]:
    """On an accelerator, a few kernels for them all rather than one each."""
    copies = [torch.empty_like(view) for view in views]
    torch._foreach_copy_(copies, views)
    return copies
