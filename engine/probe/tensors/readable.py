"""Decides whether a tensor's values can be read. Every read of the script's tensors starts here.

A tensor may have none to read: it is on the meta device, under vmap, a subclass that stands for
something else, or its storage was freed by `resize_(0)`. Reading the last is a segfault.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.tensors import is_zero_tensor, local_shard, sparse_values
from .sparse import summed_entries

PLAIN_CLASSES = frozenset({Tensor, torch.nn.Parameter})
HALF_TYPES = (torch.float16, torch.bfloat16)
FLOATING_TYPES = {*HALF_TYPES, torch.float32, torch.float64, torch.complex64, torch.complex128}
# Once a storage is freed, a tensor's address is only its offset, times at most this many bytes.
# That is quicker to ask for than the storage, which would get a Python object for good.
_WIDEST_BYTES = 16
_BEYOND_ANY_STORAGE = 1 << 44  # bytes, so a higher address is no mere offset

_is_nested = operator.attrgetter("is_nested")


def local(value: Any) -> Tensor | None:
    """The part of a tensor that this rank holds, dense or sparse; None if it has no values."""
    if type(value) not in PLAIN_CLASSES:
        if not issubclass(type(value), Tensor):
            return None
        if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return local(local_shard(value))
    if value.is_meta or value.is_nested:
        return None
    try:
        stored = value if value.layout is torch.strided else _entries(value)
        if stored.is_cpu and stored.data_ptr() > _WIDEST_BYTES * stored.storage_offset():
            return value
        if is_zero_tensor(stored):  # autograd's stand-in for zeros has a size, but no memory
            return None
        return value if stored.untyped_storage().nbytes() or not stored.numel() else None
    except RuntimeError:  # it has no storage at all
        return None


def readable(value: Any) -> Tensor | None:
    """As `local`, but always dense: for a sparse tensor, its entries with duplicates added up."""
    tensor = local(value)
    if tensor is None or tensor.layout is torch.strided:
        return tensor
    return summed_entries(tensor) if tensor.is_sparse else tensor.values()


def readable_each(values: Sequence[Any]) -> Sequence[Tensor | None]:
    if values and PLAIN_CLASSES.issuperset(map(type, values)):
        if not values[0].is_sparse and all_have_memory(values):
            return values
    return list(map(readable, values))


def floating(value: Any) -> Tensor | None:
    """The values that could be NaN or Inf, outside the graph and in the tensor's own memory."""
    tensor = local(value)
    if tensor is None or tensor.dtype not in FLOATING_TYPES:
        return None
    return tensor.detach() if tensor.layout is torch.strided else _entries(tensor.detach())


def scalar(value: Any) -> Tensor | None:
    """As `readable`, for a tensor that holds one real number."""
    tensor = readable(value)
    return None if tensor is None or tensor.numel() != 1 or tensor.is_complex() else tensor


def is_plain(value: Any) -> bool:
    """A dense tensor of real numbers that can be read."""
    tensor = local(value)
    if tensor is None or tensor is not value or tensor.layout is not torch.strided:
        return False
    return bool(tensor.numel()) and not (tensor.is_complex() or tensor.is_quantized)


def plain(value: Any) -> Tensor | None:
    return value if is_plain(value) else None


def _entries(sparse: Tensor) -> Tensor:
    return sparse_values(sparse) if sparse.is_sparse else sparse.values()


def all_have_memory(tensors: Sequence[Tensor]) -> bool:
    """A quicker `local` for one or more plain tensors. False if one is sparse, or is in doubt."""
    try:
        if any(map(_is_nested, tensors)):
            return False
        lowest: int = min(map(Tensor.data_ptr, tensors))
        if lowest > _BEYOND_ANY_STORAGE:
            return True
        return bool(lowest > _WIDEST_BYTES * max(map(Tensor.storage_offset, tensors)))
    except RuntimeError:
        return False


def address(tensor: Tensor) -> int:
    """Equal for tensors that share a storage, for as long as it lives."""
    return id(tensor.untyped_storage())


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
