"""Norms of many tensors at once."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.tensors import norm_of_each
from .memory_order import by_kind, flat_view, is_dense
from .packing import small_norms
from .pieces import pieces
from .readable import FLOATING_TYPES, HALF_TYPES, readable_each
from .readback import Readback

Norms = list[float | None]

PIECE_ELEMENTS = 1 << 16  # of 16 bits, widened at a time on the CPU; they stay in the cache
COPIED_ELEMENTS = 1 << 22  # at most, where a norm needs a wider copy: 32 MiB in float64
_LARGEST = 1.7e308
_norm = torch.linalg.vector_norm


def total(norms: Iterable[float | None]) -> float | None:
    known: Any = [*norms]
    try:
        combined = math.hypot(*known)
    except TypeError:
        if None not in known:
            raise
        return total(norm for norm in known if norm is not None)
    if not known:
        return None
    return math.nan if combined == math.inf and any(map(math.isnan, known)) else combined


def measure_norms(
    readback: Readback, tensors: Sequence[Tensor | None], done: Callable[[Norms], None]
) -> None:
    """L2 norms of the tensors as they are now, and None for what is not `readable`. One is
    non-finite only if an element is."""
    norms, unread = small_norms(tensors)
    if math.inf in norms:  # perhaps only their squares have overflowed
        unread = [index for index, norm in enumerate(norms) if norm is None or norm == math.inf]
    if not unread:
        readback.worked_out(done, norms)
        return
    remote: dict[int, Tensor] = {}
    for index, tensor in zip(unread, readable_each([tensors[at] for at in unread]), strict=True):
        if tensor is not None and tensor.dtype in FLOATING_TYPES:
            if tensor.is_cpu:
                norms[index] = norm_on_host(tensor)
            else:
                remote[index] = tensor
    if remote:
        _measure_remote(readback, remote, norms, done)
    else:
        readback.worked_out(done, norms)


def _measure_remote(
    readback: Readback, remote: dict[int, Tensor], norms: Norms, done: Callable[[Norms], None]
) -> None:
    indices, tensors = list(remote), list(remote.values())
    groups = by_kind(tensors)

    def arrived(arrays: list[Tensor]) -> None:
        for group, array in zip(groups, arrays, strict=True):
            for at, norm in zip(group, array.reshape(-1).tolist(), strict=True):
                norms[indices[at]] = norm
        done(norms)

    readback.later([_norm_vector([tensors[at] for at in group]) for group in groups], arrived)


def _norm_vector(tensors: list[Tensor]) -> Tensor:
    """Squares are summed in float64, where they cannot overflow: there is no second look later."""
    first = tensors[0]
    wide: Any = torch.complex128 if first.is_complex() else torch.float64
    if first.is_mps:  # it has no float64
        wide = torch.float32 if first.dtype in HALF_TYPES else None
    has_list_kernel = is_dense(first) and not (first.is_complex() or first.is_mps)
    if has_list_kernel and (len(tensors) > 1 or first.numel() > COPIED_ELEMENTS):
        norms = norm_of_each(tensors, wide)  # it widens each element as it reads it
    else:
        norms = [_norm_by_pieces(tensor, wide) for tensor in tensors]
    return torch.stack(list(norms)) if len(norms) > 1 else norms[0]


def _norm_by_pieces(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """`vector_norm` first copies all of its input into that dtype."""
    norms = [_norm(piece, dtype=dtype) for piece in pieces(tensor, COPIED_ELEMENTS)]
    return _norm(torch.stack(norms)) if len(norms) > 1 else norms[0]


def norm_on_host(tensor: Tensor) -> float:
    flat = flat_view(tensor)
    if flat is None or flat.is_complex():
        norm = _norm_by_pieces(tensor, torch.float32 if tensor.dtype in HALF_TYPES else None).item()
    elif flat.dtype in HALF_TYPES:
        widened = map(Tensor.float, flat.split(PIECE_ELEMENTS))
        norm = math.sqrt(sum(torch.dot(piece, piece).item() for piece in widened))
    else:
        norm = math.sqrt(torch.dot(flat, flat).item())  # as quick as `norm`, and more accurate
    return _careful_norm(tensor) if norm == math.inf else norm


def _careful_norm(tensor: Tensor) -> float:
    """Squares can overflow where the elements themselves do not."""
    largest = _norm(tensor, math.inf).item()
    if not 0 < largest < math.inf:
        return math.inf
    return min(largest * _norm(tensor / largest).item(), _LARGEST)
