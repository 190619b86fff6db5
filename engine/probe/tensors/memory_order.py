"""Views of a tensor in the order of its memory, and lists that one kernel can take at once."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

_kind = operator.attrgetter("dtype", "device")


@functools.lru_cache(maxsize=1024)
def _dense_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...] | None:
    order, expected = sorted(range(len(shape)), key=lambda dim: -strides[dim]), 1
    for dim in reversed(order):
        if shape[dim] > 1 and strides[dim] != expected:
            return None
        expected *= shape[dim]
    return tuple(order)


def dims_by_memory(tensor: Tensor) -> tuple[int, ...] | None:
    """The permutation that makes it contiguous. None if it is already, or has gaps or repeats."""
    return None if tensor.is_contiguous() else _dense_order(tensor.shape, tensor.stride())


def is_dense(tensor: Tensor) -> bool:
    """Its elements fill one stretch of memory, each once, in whatever order."""
    return tensor.is_contiguous() or bool(dims_by_memory(tensor))


def flat_view(tensor: Tensor) -> Tensor | None:
    """All its elements, with no copy even if it is transposed or channels-last."""
    if tensor.is_contiguous():
        return tensor.view(-1)
    return tensor.as_strided((tensor.numel(),), (1,)) if dims_by_memory(tensor) else None


def by_kind(tensors: Sequence[Tensor]) -> list[list[int]]:
    """Their indices, in groups. A foreach op takes a launch for each tensor if its list mixes
    devices or dtypes, or has one with gaps."""
    if len(set(map(_kind, tensors))) == 1 and all(map(Tensor.is_contiguous, tensors)):
        return [list(range(len(tensors)))]
    kinds: dict[tuple[Any, ...], list[int]] = {}
    for index, tensor in enumerate(tensors):
        kinds.setdefault((_kind(tensor), is_dense(tensor)), []).append(index)
    return list(kinds.values())
