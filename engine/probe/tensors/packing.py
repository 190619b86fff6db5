"""Takes small CPU tensors together, since an op on each would cost more to call than to run."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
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
    packed: list[int]  # indices
    others: list[int]
    starts: NDArray[np.intp]  # of each packed tensor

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

    def norms(self, scratch: Any = None) -> list[Any]:
        norms = list(map(Tensor.item, norm_of_each(self.tensors, None)))
        return self.plan.spread(norms) if self.plan.others else norms


class Joined:
    """A copy of many tensors, end to end."""

    __slots__ = ("plan", "flat")

    def __init__(self, plan: Plan, flat: Tensor) -> None:
        self.plan, self.flat = plan, flat

    def keep(self) -> None: ...

    def subtract(self, other: Any) -> None:
        self.flat.sub_(other.flat)

    def piece(self, at: int) -> Tensor:
        return self.flat[self.plan.starts[at] :][: self.plan.sizes[self.plan.packed[at]]]

    def norms(self, scratch: Any = None) -> list[Any]:
        """It overwrites `scratch`, another of its kind, or else itself."""
        with np.errstate(all="ignore"):
            squares = np.square(self.flat.numpy(), out=(scratch or self).flat.numpy())
            norms = np.sqrt(np.add.reduceat(squares, self.plan.starts)).tolist()
        return self.plan.spread(norms) if self.plan.others else norms


@functools.lru_cache(maxsize=64)
def _plan(sizes: tuple[int, ...]) -> Plan:
    small = [index for index, size in enumerate(sizes) if 0 < size <= SMALL_ELEMENTS]
    ends = list(itertools.accumulate(sizes[index] for index in small))
    packed = [index for index, end in zip(small, ends, strict=True) if end <= MAX_PACKED_ELEMENTS]
    others = sorted(set(range(len(sizes))).difference(packed))
    return Plan(sizes, packed, others, np.array([0, *ends][: len(packed)], dtype=np.intp))


def pack(tensors: Sequence[Any]) -> Listed | Joined | None:
    """The small ones. None unless they are plain, dense and on the CPU."""
    if PLAIN_CLASSES.issuperset(map(type, tensors)):
        plan = _plan(tuple(map(Tensor.numel, tensors)))
    else:
        plan = _plan(tuple(t.numel() if type(t) in PLAIN_CLASSES else 0 for t in tensors))
    small: Any = [tensors[index] for index in plan.packed] if plan.others else tensors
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
