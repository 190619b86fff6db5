"""Norms and samples of many tensors at once."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.state import local_shard
from .packing import array_norms, in_place, pack, packed_norms
from .readback import Readback, Values

EXACT_ELEMENTS = 1 << 18  # a larger tensor is costly enough to copy or read that it is sampled
SAMPLE_ELEMENTS = 4096  # a norm from this many is typically within 2%

Norms = list[float | None]
_PLAIN = (Tensor, torch.nn.Parameter)
_HALF = (torch.float16, torch.bfloat16)
_MEASURABLE = {*_HALF, torch.float32, torch.float64, torch.complex64, torch.complex128}


def readable(tensor: Tensor | None) -> Tensor | None:
    """A dense tensor with the values that this rank holds; None where there are none to read."""
    if tensor is None:
        return None
    if type(tensor) not in _PLAIN:
        shard = local_shard(tensor)
        if shard is not None:
            return readable(shard)
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return None
    if tensor.layout is not torch.strided:
        return readable((tensor.coalesce() if tensor.is_sparse else tensor).values())
    return None if tensor.is_meta or tensor.is_nested else tensor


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
    arrays = None if readback.always_batch or readback.is_waiting else in_place(tensors)
    if arrays and math.inf not in (norms := array_norms(arrays)):
        done(norms)
        return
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
    kinds = {kind: indices for kind, indices in kinds.items() if kind[0] in _MEASURABLE}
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
    wider = torch.float32 if dtype in _HALF else None
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=wider))


def sum_of_squares(tensor: Tensor) -> Tensor:
    """For float32 on the CPU, where `dot` is as quick as `norm`, and more accurate."""
    if not tensor.is_contiguous():
        return torch.linalg.vector_norm(tensor).square_()
    flat = tensor.view(-1)
    return torch.dot(flat, flat)


def _careful_norm(tensor: Any) -> float:
    """Squares can overflow where the elements themselves do not."""
    if tensor.dtype is torch.float16:  # whose squares fit the float32 in which they were summed
        return math.inf
    largest = torch.linalg.vector_norm(tensor, math.inf).item()
    if not 0 < largest < math.inf:
        return math.inf
    return min(largest * torch.linalg.vector_norm(tensor / largest).item(), 1.7e308)


def sample(tensor: Tensor, elements: int = SAMPLE_ELEMENTS) -> Tensor:
    """A view of about that many evenly spread elements, the same ones each time."""
    count = tensor.numel()
    if count <= elements:
        return tensor
    span = 1 + sum((size - 1) * gap for size, gap in zip(tensor.shape, tensor.stride()))  # noqa: B905
    stride = count // elements
    while math.gcd(stride, count) != 1:  # or the sample would keep to a few columns
        stride += 1
    if span != count:  # a slice with gaps
        return tensor.reshape(-1)[::stride]
    return tensor.as_strided(((count - 1) // stride + 1,), (stride,))
