"""Norms of many tensors at once."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.tensors import norm_of_each
from .packing import pack, packed_norms
from .readable import FLOATING_TYPES, HALF_TYPES, readable
from .readback import Readback, Values

Norms = list[float | None]


def total(norms: Iterable[float | None]) -> float | None:
    known = [norm for norm in norms if norm is not None]
    if not known:
        return None
    combined = math.hypot(*known)
    return math.nan if combined == math.inf and any(map(math.isnan, known)) else combined


def measure_norms(
    readback: Readback, tensors: Sequence[Tensor | None], done: Callable[[Norms], None]
) -> None:
    """L2 norms; None for what is not `readable`. One is non-finite only if an element is."""
    packed = None if readback.always_batch else pack(tensors)
    if packed is None:
        _measure_each(readback, tensors, done)
        return
    norms, rest = packed_norms(*packed), packed[0].others
    if math.inf in norms:
        rest = [index for index, norm in enumerate(norms) if norm is None or norm == math.inf]

    def rest_arrived(values: Norms) -> None:
        for index, norm in zip(rest, values, strict=True):
            norms[index] = norm
        done(norms)

    if rest:
        _measure_each(readback, [tensors[index] for index in rest], rest_arrived)
    else:
        readback.then(lambda: done(norms))


def _measure_each(
    readback: Readback, given: Sequence[Tensor | None], done: Callable[[Norms], None]
) -> None:
    tensors = [readable(tensor) for tensor in given]
    kinds: dict[tuple[Any, Any], list[int]] = {}
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            kinds.setdefault((tensor.dtype, tensor.device), []).append(index)
    kinds = {kind: indices for kind, indices in kinds.items() if kind[0] in FLOATING_TYPES}
    vectors = [
        _norm_vector([tensors[i] for i in indices], dtype)  # type: ignore[misc]
        for (dtype, _), indices in kinds.items()
    ]

    def arrived(arrays: list[Values]) -> None:
        norms: Norms = [None] * len(tensors)
        for indices, array in zip(kinds.values(), arrays, strict=True):
            for index, norm in zip(indices, array.tolist(), strict=True):
                norms[index] = norm
        if math.inf in norms:
            norms = [_careful_norm(t) if n == math.inf else n for t, n in zip(tensors, norms)]  # noqa: B905
        done(norms)

    readback.later(vectors, arrived)


def _norm_vector(tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
    if dtype is torch.float32 and tensors[0].is_cpu:
        return torch.stack(list(map(sum_of_squares, tensors))).sqrt_()
    wider = torch.float32 if dtype in HALF_TYPES else None
    return torch.stack(list(norm_of_each(tensors, wider)))


def sum_of_squares(tensor: Tensor) -> Tensor:
    """For float32 on the CPU, where `dot` is as quick as `norm`, and more accurate."""
    if not tensor.is_contiguous():
        return torch.linalg.vector_norm(tensor).square_()
    flat = tensor.view(-1)
    return torch.dot(flat, flat)


def _careful_norm(tensor: Any) -> float:
    """Squares can overflow where the elements themselves do not."""
    # Float16's squares fit the float32 in which they were summed. A tensor may be freed by now.
    if tensor.dtype is torch.float16 or readable(tensor) is None:
        return math.inf
    largest = torch.linalg.vector_norm(tensor, math.inf).item()
    if not 0 < largest < math.inf:
        return math.inf
    return min(largest * torch.linalg.vector_norm(tensor / largest).item(), 1.7e308)
