"""Quick ways to read small CPU tensors, for which an op costs more to call than to run.

Many are packed into one. A few are read in place, through numpy.
"""

import ctypes
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..compat.state import untracked_views

SMALL_ELEMENTS = 1 << 14  # past this, copying costs more than a call
MAX_PACKED_ELEMENTS = 1 << 21
FEW_TENSORS = 32
MAX_IN_PLACE_ELEMENTS = 1 << 16  # a float32 dot product this long is still accurate

_PACKABLE = {Tensor, torch.nn.Parameter}
_extent_of = operator.attrgetter("nbytes", "dtype")
# Unlike `dot`, it warns of no overflow. Numpy's dispatcher is a quarter of a short call.
_vdot = getattr(np.vdot, "__wrapped__", np.vdot)
_flatten = torch._C._nn.flatten_dense_tensors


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
    if kinds <= _PACKABLE:
        plan = _plan(tuple(map(Tensor.numel, tensors)))
    else:
        plan = _plan(tuple(t.numel() if type(t) in _PACKABLE else 0 for t in tensors))
    small: Any = [tensors[index] for index in plan.packed] if plan.others else tensors
    if len(small) < 2 or not small[0].is_cpu:  # one alone would come back as a view
        return None
    try:
        with untracked_views():
            flat = _flatten(small)
    except (RuntimeError, NotImplementedError):  # sparse, or on several devices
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


@functools.lru_cache(maxsize=4096)
def _floats_at(address: int, count: int) -> NDArray[np.float32]:
    memory: Any = (ctypes.c_float * count).from_address(address)
    return np.frombuffer(memory, dtype=np.float32)


def in_place(tensors: Sequence[Any]) -> list[NDArray[np.float32]] | None:
    """Arrays over the tensors' own memory: use them at once, while the tensors are alive.

    `Tensor.numpy` would do, but it forbids resizing the storage for good, which FSDP relies on.
    """
    if len(tensors) > FEW_TENSORS:
        return None
    arrays = []
    try:
        for tensor in tensors:
            if not (
                type(tensor) in _PACKABLE
                and tensor.dtype is torch.float32
                and tensor.is_cpu
                and tensor.is_contiguous()
                and (count := tensor.numel()) <= MAX_IN_PLACE_ELEMENTS
                and (address := tensor.data_ptr())  # 0 if its storage has been freed...
                and not tensor.storage_offset()  # ...unless it is a view further in
            ):
                return None
            arrays.append(_floats_at(address, count))
    except (RuntimeError, NotImplementedError):  # sparse, say
        return None
    return arrays


class InPlace:
    """`in_place` for tensors that are read again and again, and seldom move."""

    def __init__(self) -> None:
        self._where: list[Any] = []
        self._arrays: list[NDArray[np.float32]] | None = None

    def __call__(self, tensors: Sequence[Any]) -> list[NDArray[np.float32]] | None:
        try:
            where = [*map(Tensor.data_ptr, tensors), *map(_extent_of, tensors)]
            where += map(Tensor.is_contiguous, tensors)
        except (TypeError, RuntimeError, NotImplementedError):  # None, or sparse
            return None
        if where != self._where:
            self._where, self._arrays = where, in_place(tensors)
        return self._arrays


def array_norms(arrays: list[NDArray[np.float32]]) -> list[Any]:
    return list(map(math.sqrt, map(_vdot, arrays, arrays)))
