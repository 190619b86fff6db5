"""Measures how far weights move."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..compat.tensors import clone_each, subtract_from_each
from .memory_order import by_kind
from .norms import Norms, measure_norms
from .packing import pack, packed_norms
from .readable import readable
from .readback import Readback
from .sampling import Gather, spread_sample
from .sparse import NamedRows

EXACT_ELEMENTS = 1 << 18  # a larger tensor is costly enough to copy that it is sampled
SAMPLE_ELEMENTS = 4096  # a norm from this many is typically within 2%
# An exact delta needs a copy of the weight. Past this, ever smaller tensors are sampled instead.
EXACT_BUDGET_ELEMENTS = 1 << 22

Done = Callable[[list[float], list[float]], None]


class Snapshot:
    """Copies of weights, or of samples of the large ones."""

    def __init__(self, weights: Sequence[Tensor], sparse: Mapping[int, Tensor] = {}) -> None:
        """`sparse` has, by index, the gradients of those that will move only in the rows named."""
        self._packed = pack(weights)
        self._others = self._packed[0].others if self._packed else list(range(len(weights)))
        self.sampled: list[int] = []  # indices of the weights whose change is estimated
        self._layouts: list[Any] | None = []  # of the others; None if one cannot be read
        self._exact: list[tuple[list[int], list[Tensor]]] = []  # by kind: indices and copies
        self._rows: dict[int, NamedRows] = {}
        self._samples: list[Tensor] = []
        self._copies: dict[int, Tensor] = {}  # by index, as parts of the two above
        if self._others:
            self._copy({index: readable(weights[index]) for index in self._others}, sparse)

    def _copy(self, weights: dict[int, Any], sparse: Mapping[int, Tensor]) -> None:
        self._layouts = _layouts_of(weights)
        if self._layouts is None:
            return
        limit = _exact_limit(tuple(weight.numel() for weight in weights.values()))
        self.sampled = [index for index, weight in weights.items() if weight.numel() > limit]
        small = [None if weight.numel() > limit else weight for weight in weights.values()]
        for group in by_kind(small):
            indices = [self._others[at] for at in group]
            self._exact.append((indices, clone_each([weights[index] for index in indices])))
            self._copies.update(zip(*self._exact[-1], strict=True))
        for index in sparse.keys() & self.sampled:
            self._rows[index] = NamedRows(sparse[index])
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
        """After `measure`: one weight's change, flattened or sampled."""
        if self._packed and index in self._packed[0].packed:
            plan, flat = self._packed
            start = plan.starts[plan.packed.index(index)]
            return -flat[start : start + plan.sizes[index]]
        return -self._copies[index] if index in self._copies else None

    def measure(self, readback: Readback, weights: Sequence[Tensor], done: Done) -> None:
        """`done` gets the norms of the changes and of the weights, or two empty lists if the
        weights cannot be read, or were resized or moved. It works only once."""
        others: dict[int, Any] = {index: readable(weights[index]) for index in self._others}
        now = pack(weights) if self._packed else None
        is_repacked = not self._packed or (now and now[0].sizes == self._packed[0].sizes)
        if not is_repacked or self._layouts is None or _layouts_of(others) != self._layouts:
            readback.then(done, [], [])
            return
        deltas: list[Any] = [None] * len(weights)
        norms: list[Any] = [None] * len(weights)
        if self._packed and now:
            (plan, before), after = self._packed, now[1]
            before.sub_(after)
            norms = packed_norms(plan, after)
            deltas = packed_norms(plan, before, scratch=after)
        # Each read: the list that it fills, the index, a factor, and the tensor.
        reads = self._subtract(others, deltas, norms) if others else []
        if math.inf in norms:  # perhaps only their squares have overflowed
            reads += [(norms, i, 1.0, weights[i]) for i, n in enumerate(norms) if n == math.inf]
        targets = [read[:3] for read in reads]  # a late callback must hold no tensor

        def arrived(values: Norms) -> None:
            for (column, index, factor), value in zip(targets, values, strict=True):
                column[index] = factor * (value or 0.0)
            done(deltas, norms)

        if reads:
            measure_norms(readback, [read[3] for read in reads], arrived)
        else:
            readback.worked_out(arrived, [])

    def _subtract(self, weights: dict[int, Tensor], deltas: Any, norms: Any) -> list[Any]:
        """Turns the copies into changes, and lists what is to be read of them and the weights."""
        for indices, copies in self._exact:
            subtract_from_each(copies, [weights[index] for index in indices])
        for before, after in zip(self._samples, self._sample(weights)[0], strict=True):
            before.sub_(after)
        reads = []
        for index, weight in weights.items():
            change = self._copies[index]
            if rows := self._rows.get(index):  # reading the whole table would dwarf the step
                sample = spread_sample(weight, SAMPLE_ELEMENTS)
                reads.append((deltas, index, 1.0, rows.standing_for_all(change)))
                reads.append((norms, index, _scale_up(sample, weight), sample))
            else:
                reads.append((deltas, index, _scale_up(change, weight), change))
                reads.append((norms, index, 1.0, weight))
        return reads


def _scale_up(sample: Tensor, whole: Tensor) -> float:
    return math.sqrt(whole.numel() / (sample.numel() or 1))


def _layouts_of(weights: dict[int, Any]) -> list[Any] | None:
    if any(weight is None for weight in weights.values()):
        return None
    return [(weight.shape, weight.dtype, weight.device) for weight in weights.values()]


@functools.lru_cache(maxsize=32)
def _exact_limit(sizes: tuple[int, ...]) -> int:
    limit = EXACT_ELEMENTS
    while limit > SAMPLE_ELEMENTS and sum(n for n in sizes if n <= limit) > EXACT_BUDGET_ELEMENTS:
        limit //= 2
    return limit
