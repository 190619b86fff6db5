"""Takes small CPU tensors together, since an op on each would cost more to call than to run."""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat.tensors import concatenated, norm_of_each, subtract_from_each
from .readable import PLAIN_CLASSES, all_have_memory

SMALL_ELEMENTS = 1 << 14  # past this, copying costs more than a call
MAX_PACKED_ELEMENTS = 1 << 21
FEW_TENSORS = 16  # for more, it pays to copy them end to end

_WIDE_ON_HOST = {(torch.float32, True, False), (torch.float64, True, False)}
_kind = operator.attrgetter("dtype", "is_cpu", "is_nested")


class Plan(NamedTuple):
    sizes: tuple[int, ...]
    packed: list[int]  # indices, with those of one size together
    others: list[int]
    runs: list[tuple[int, int, int]]  # of equal sizes in the copy: count, size and start

    def spread(self, norms: list[Any]) -> list[Any]:
        """In the order of all the tensors, with None for the `others`."""
        spread = [None] * len(self.sizes)
        for index, norm in zip(self.packed, norms, strict=True):
            spread[index] = norm
        return spread


class Listed:
    """A few tensors, read where they are."""

    __slots__ = ("plan", "tensors")

    def __init__(self, plan: Plan, tensors: Any) -> None:
        self.plan, self.tensors = plan, tensors

    def keep(self) -> None:
        """From now on, a write to the originals does not show here."""
        self.tensors = list(map(Tensor.clone, self.tensors))

    def subtract(self, other: Any) -> None:
        subtract_from_each(self.tensors, other.tensors)

    def piece(self, at: int) -> Tensor:
        return self.tensors[at]

    def norms(self) -> list[Any]:
        return self.plan.spread(list(map(Tensor.item, norm_of_each(self.tensors, None))))


class Joined:
    """A copy of many tensors, end to end."""

    __slots__ = ("plan", "flat")

    def __init__(self, plan: Plan, flat: Tensor) -> None:
        self.plan, self.flat = plan, flat

    def keep(self) -> None: ...

    def subtract(self, other: Any) -> None:
        self.flat.sub_(other.flat)

    def piece(self, at: int) -> Tensor:
        sizes = [self.plan.sizes[index] for index in self.plan.packed[: at + 1]]
        return self.flat[sum(sizes[:-1]) : sum(sizes)]

    def norms(self) -> list[Any]:
        norms: list[float] = []
        for count, size, start in self.plan.runs:
            rows = self.flat.as_strided((count, size), (size, 1), start)
            norms += torch.linalg.vector_norm(rows, dim=1).tolist()
        return self.plan.spread(norms)


@functools.lru_cache(maxsize=64)
def _plan(sizes: tuple[int, ...]) -> Plan:
    small = [index for index, size in enumerate(sizes) if 0 < size <= SMALL_ELEMENTS]
    ends = list(itertools.accumulate(sizes[index] for index in small))
    packed = [index for index, end in zip(small, ends, strict=True) if end <= MAX_PACKED_ELEMENTS]
    others = sorted(set(range(len(sizes))).difference(packed))
    packed.sort(key=sizes.__getitem__)
    runs, start = [], 0
    for size, count in Counter(sizes[index] for index in packed).items():
        runs.append((count, size, start))
        start += count * size
    return Plan(sizes, packed, others, runs)


def pack(tensors: Sequence[Any]) -> Listed | Joined | None:
    """The small ones. None unless they are plain, dense and on the CPU."""
    if PLAIN_CLASSES.issuperset(map(type, tensors)):
        plan = _plan(tuple(map(Tensor.numel, tensors)))
    else:
        plan = _plan(tuple(t.numel() if type(t) in PLAIN_CLASSES else 0 for t in tensors))
    small: Any = list(map(tensors.__getitem__, plan.packed))
    if not (small and small[0].is_cpu and all_have_memory(small)):
        return None
    if len(small) <= FEW_TENSORS and _WIDE_ON_HOST.issuperset(map(_kind, small)):
        return Listed(plan, small)
    if len(small) == 1:  # it would come back as a view
        return None
    try:
        flat = concatenated(small)
    except RuntimeError:  # they are nested, or on several devices
        return None
    if flat.dtype is torch.float32 or flat.dtype is torch.float64:
        return Joined(plan, flat)
    return Joined(plan, flat.float()) if flat.dtype.is_floating_point else None
