"""Packs many small CPU tensors into one, since an op costs more to call than to run on each."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

SMALL_ELEMENTS = 1 << 14  # past this, copying costs more than a call
MAX_PACKED_ELEMENTS = 1 << 21
FEW_TENSORS = 32  # for which a dot product each beats squaring them all

_PACKABLE = {Tensor, torch.nn.Parameter}
_flatten = torch._C._nn.flatten_dense_tensors


@dataclass(slots=True, eq=False)
class Plan:
    sizes: tuple[int, ...]
    packed: list[int]  # indices
    others: list[int]
    starts: NDArray[np.intp]  # of each packed tensor
    slices: list[slice]


@functools.lru_cache(maxsize=32)
def _plan(sizes: tuple[int, ...]) -> Plan:
    small = [index for index, size in enumerate(sizes) if 0 < size <= SMALL_ELEMENTS]
    ends = list(itertools.accumulate(sizes[index] for index in small))
    packed = [index for index, end in zip(small, ends, strict=True) if end <= MAX_PACKED_ELEMENTS]
    others = sorted(set(range(len(sizes))).difference(packed))
    starts = [0, *ends][: len(packed)]
    slices = list(map(slice, starts, ends))
    return Plan(sizes, packed, others, np.array(starts, dtype=np.intp), slices)


def pack(tensors: Sequence[Any]) -> tuple[Plan, Tensor] | None:
    """A copy of the small ones, end to end. None unless they are plain, dense and on the CPU."""
    kinds = set(map(type, tensors))
    if kinds <= _PACKABLE:
        plan = _plan(tuple(map(Tensor.numel, tensors)))
    else:
        plan = _plan(tuple(t.numel() if type(t) in _PACKABLE else 0 for t in tensors))
    small = [tensors[index] for index in plan.packed] if plan.others else tensors
    if len(small) < 2 or not small[0].is_cpu:  # one alone would come back as a view
        return None
    try:
        flat = _flatten(small)
    except (RuntimeError, NotImplementedError):  # sparse, or on several devices
        return None
    if flat.dtype is torch.float32 or flat.dtype is torch.float64:
        return plan, flat
    return (plan, flat.float()) if flat.dtype.is_floating_point else None


def packed_norms(plan: Plan, flat: Tensor) -> list[Any]:
    """Each tensor's norm, and None for the `others`."""
    values = flat.numpy()
    norms: list[Any]
    if len(plan.slices) <= FEW_TENSORS:
        parts = list(map(values.__getitem__, plan.slices))
        norms = list(map(math.sqrt, map(np.vdot, parts, parts)))  # `vdot` warns of no overflow
    else:
        with np.errstate(all="ignore"):
            norms = np.sqrt(np.add.reduceat(np.square(values), plan.starts)).tolist()
    if not plan.others:
        return norms
    spread = [None] * len(plan.sizes)
    for index, norm in zip(plan.packed, norms, strict=True):
        spread[index] = norm
    return spread
