"""Measures how far weights move."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..compat.tensors import clone_each, subtract_from_each
from .memory_order import by_kind
from .norms import Norms, measure_norms, norm_on_host
from .packing import SmallCopies, Unpackable, plan_for
from .readable import FLOATING_TYPES, readable_each
from .readback import Readback
from .sampling import Gather, spread_sample
from .sparse import NamedRows

EXACT_ELEMENTS = 1 << 18  # a larger tensor is costly enough to copy that it is sampled
SAMPLE_ELEMENTS = 4096  # a norm from this many is typically within 2%
TABLE_SAMPLE_ELEMENTS = 1024  # of a table with sparse gradients, where each one misses the cache
MAX_GROWTH = 0.1
# An exact delta needs a copy of the weight. Past this, ever smaller tensors are sampled instead.
EXACT_BUDGET_ELEMENTS = 1 << 22

_layout = operator.attrgetter("shape", "dtype", "device")

Done = Callable[[list[float], list[float]], None]


class Snapshot:
    """Copies of weights, or of samples of the large ones."""

    def __init__(self, weights: Sequence[Tensor], by_rows: bool = False) -> None:
        """`by_rows`: one with a sparse gradient will move only in the rows that it names."""
        self._small: SmallCopies | None
        try:
            self._small = SmallCopies(plan, weights) if (plan := plan_for(weights)) else None
        except Unpackable:
            self._small = None
        self._others = self._small.plan.others if self._small else list(range(len(weights)))
        self.sampled: list[int] = []  # indices of the weights whose change is estimated
        self.skimmed: set[int] = set()  # and of those whose norm is too, after `measure`
        self._layouts: list[Any] | None = []  # of the others; None if one cannot be read
        self._exact: list[tuple[list[int], list[Tensor]]] = []  # by kind: indices and copies
        self._rows: dict[int, NamedRows] = {}
        self._samples: list[Tensor] = []
        self._copies: dict[int, Tensor] = {}  # by index, as parts of the two above
        if self._others:
            self._copy(weights, by_rows)

    def _unpacked(self, weights: Sequence[Tensor]) -> dict[int, Any]:
        values = readable_each(list(map(weights.__getitem__, self._others)))
        return dict(zip(self._others, values, strict=True))

    def _copy(self, originals: Sequence[Tensor], by_rows: bool) -> None:
        weights = self._unpacked(originals)
        self._layouts = _layouts_of(weights)
        if self._layouts is None:
            return
        limit = _exact_limit(sizes := tuple(map(Tensor.numel, weights.values())))
        self.sampled = [index for index, size in zip(weights, sizes, strict=True) if size > limit]
        small = [index for index, size in zip(weights, sizes, strict=True) if size <= limit]
        for group in by_kind(list(map(weights.__getitem__, small))):
            indices = list(map(small.__getitem__, group))
            self._exact.append((indices, clone_each([weights[index] for index in indices])))
            self._copies.update(zip(*self._exact[-1], strict=True))
        for index in self.sampled if by_rows else ():
            if (grad := originals[index].grad) is not None and grad.is_sparse:
                self._rows[index] = NamedRows(grad)
        self._samples, pieces = self._sample(weights)
        self._copies.update(zip(self.sampled, pieces, strict=True))

    def _sample(self, weights: dict[int, Any]) -> tuple[list[Tensor], list[Tensor]]:
        """The samples end to end for each device and dtype, and each one's part of those."""
        gather, rows = Gather(), self._rows
        views = (
            rows[i].view(weights[i]) if i in rows else spread_sample(weights[i], SAMPLE_ELEMENTS)
            for i in self.sampled
        )
        tickets = list(map(gather.add, views))
        joined = gather.tensors()
        return joined, [joined[bucket][start:stop] for bucket, start, stop in tickets]

    def change(self, index: int) -> Tensor | None:
        """After `measure`: one weight's change, perhaps flattened or sampled."""
        piece = self._small.piece(index) if self._small else None
        piece = self._copies.get(index, piece)
        return None if piece is None else -piece

    def measure(
        self,
        readback: Readback,
        weights: Sequence[Tensor],
        done: Done,
        known: Mapping[int, float] = {},
    ) -> None:
        """`done` gets the norms of the changes and of the weights, or two empty lists if the
        weights cannot be read, or were resized or moved. It works only once.

        `known` has the norms before of sampled weights on the CPU that need not be read whole.
        """
        deltas: list[Any]
        norms: list[Any]
        try:
            if self._small:
                deltas, norms = self._small.subtract(weights)
            else:
                deltas, norms = [None] * len(weights), [None] * len(weights)
        except RuntimeError:
            readback.then(done, [], [])
            return
        # Each read: the list that it fills, the index, a factor, and the tensor.
        reads: list[Any] = []
        if self._others:
            others = self._unpacked(weights)
            if self._layouts is None or _layouts_of(others) != self._layouts:
                readback.then(done, [], [])
                return
            reads = self._subtract(others, deltas, norms, known)
        if math.inf in norms:  # perhaps only their squares have overflowed
            reads += [(norms, i, 1.0, weights[i]) for i, n in enumerate(norms) if n == math.inf]
        if not reads:
            readback.worked_out(functools.partial(done, deltas), norms)
            return
        targets = [read[:3] for read in reads]  # a late callback must hold no tensor

        def arrived(values: Norms) -> None:
            for (column, index, factor), value in zip(targets, values, strict=True):
                column[index] = factor * (value or 0.0)
            done(deltas, norms)

        measure_norms(readback, [read[3] for read in reads], arrived)

    def _subtract(
        self, weights: dict[int, Tensor], deltas: Any, norms: Any, known: Mapping[int, float]
    ) -> list[Any]:
        """Turns the copies into changes, and lists what is to be read of them and the weights."""
        for indices, copies in self._exact:
            if not (copies[0].is_cpu and copies[0].dtype in FLOATING_TYPES):
                subtract_from_each(copies, list(map(weights.__getitem__, indices)))
                continue
            for index, copy in zip(indices, copies, strict=True):  # each while it is in the cache
                deltas[index] = norm_on_host(copy.sub_(weights[index]))
                norms[index] = norm_on_host(weights[index])
        samples, pieces = self._sample(weights)
        for index, piece in zip(self.sampled, pieces, strict=True) if known else ():
            if index in known and (growth := _growth(self._copies[index], piece)):
                norms[index] = known[index] * growth
        for before, after in zip(self._samples, samples, strict=True):
            before.sub_(after)
        reads = []
        for index, weight in weights.items():
            if deltas[index] is not None:
                continue
            change = self._copies[index]
            if rows := self._rows.get(index):  # reading the whole table would dwarf the step
                sample = spread_sample(weight, TABLE_SAMPLE_ELEMENTS)
                reads.append((deltas, index, 1.0, rows.standing_for_all(change)))
                reads.append((norms, index, _scale_up(sample, weight), sample))
            else:
                reads.append((deltas, index, _scale_up(change, weight), change))
            if rows or norms[index] is not None:
                self.skimmed.add(index)
            else:
                reads.append((norms, index, 1.0, weight))
        return reads


def _growth(before: Tensor, after: Tensor) -> float | None:
    """Of a sample's norm. None if it is too sudden for the sample to speak for the whole."""
    was, now = norm_on_host(before), norm_on_host(after)
    return now / was if abs(now - was) < MAX_GROWTH * was else None


def _scale_up(sample: Tensor, whole: Tensor) -> float:
    return math.sqrt(whole.numel() / (sample.numel() or 1))


def _layouts_of(weights: dict[int, Any]) -> list[Any] | None:
    try:
        return list(map(_layout, weights.values()))
    except AttributeError:  # one is None
        return None


@functools.lru_cache(maxsize=32)
def _exact_limit(sizes: tuple[int, ...]) -> int:
    limit = EXACT_ELEMENTS
    while limit > SAMPLE_ELEMENTS and sum(n for n in sizes if n <= limit) > EXACT_BUDGET_ELEMENTS:
        limit //= 2
    return limit
