"""Packs small CPU tensors into one, since an op on each would cost more to call than to run."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..compat.tensors import concatenated
from .readable import PLAIN_CLASSES, all_have_memory

SMALL_ELEMENTS = 1 << 14  # past this, copying costs more than a call
MAX_PACKED_ELEMENTS = 1 << 21


@dataclass(slots=True, eq=False)
class Plan:
    sizes: tuple[int, ...]
    packed: list[int]  # indices
    others: list[int]
    starts: NDArray[np.intp]  # of each packed tensor


@functools.lru_cache(maxsize=32)
def _plan(sizes: tuple[int, ...]) -> Plan:
    small = [index for index, size in enumerate(sizes) if 0 < size <= SMALL_ELEMENTS]
    ends = list(itertools.accumulate(sizes[index] for index in small))
    packed = [index for index, end in zip(small, ends, strict=True) if end <= MAX_PACKED_ELEMENTS]
    others = sorted(set(range(len(sizes))).difference(packed))
    return Plan(sizes, packed, others, np.array([0, *ends][: len(packed)], dtype=np.intp))


def pack(tensors: Sequence[Any]) -> tuple[Plan, Tensor] | None:
    """A copy of the small ones, end to end. None unless they are plain, dense and on the CPU."""
    kinds = set(map(type, tensors))
    if kinds <= PLAIN_CLASSES:
        plan = _plan(tuple(map(Tensor.numel, tensors)))
    else:
        plan = _plan(tuple(t.numel() if type(t) in PLAIN_CLASSES else 0 for t in tensors))
    small: Any = [tensors[index] for index in plan.packed] if plan.others else tensors
    if len(small) < 2 or not small[0].is_cpu:  # one alone would come back as a view
        return None
    if not all_have_memory(small):
        return None
    try:
        flat = concatenated(small)
    except RuntimeError:  # they are nested, or on several devices
        return None
    if flat.dtype is torch.float32 or flat.dtype is torch.float64:
        return plan, flat
    return (plan, flat.float()) if flat.dtype.is_floating_point else None


def packed_norms(plan: Plan, flat: Tensor, scratch: Tensor | None = None) -> list[Any]:
    """Each tensor's norm, and None for the `others`. It overwrites `scratch`, or else `flat`."""
    with np.errstate(all="ignore"):
        squares = np.square(flat.numpy(), out=(flat if scratch is None else scratch).numpy())
        norms: list[Any] = np.sqrt(np.add.reduceat(squares, plan.starts)).tolist()
    if not plan.others:
        return norms
    spread = [None] * len(plan.sizes)
    for index, norm in zip(plan.packed, norms, strict=True):
        spread[index] = norm
    return spread
