"""Private attributes of tensors, and private ops that only save time."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .features import Feature, private, private_attribute

version = private_attribute("Tensor._version", Feature.VERSIONS, -1)
view_base = private_attribute("Tensor._base", Feature.OPTIONAL, None)
is_zero_tensor = private("Tensor._is_zerotensor", Feature.OPTIONAL, lambda _: False)
# These two read a sparse tensor without coalescing it. They must line up, so both or neither.
_raw = private("Tensor._values", Feature.OPTIONAL), private("Tensor._indices", Feature.OPTIONAL)
sparse_values = _raw[0] if all(_raw) else lambda t: t.coalesce().values()
sparse_indices = _raw[1] if all(_raw) else lambda t: t.coalesce().indices()
tree_leaves = private("utils._pytree.tree_leaves", Feature.GRADCHECK)
tree_map_only = private("utils._pytree.tree_map_only", Feature.GRADCHECK)

_flatten = private("_C._nn.flatten_dense_tensors", Feature.OPTIONAL)
# In this context a view costs half as much. No such view may outlive it.
_untracked_views = private(
    "_C._AutoDispatchBelowADInplaceOrView", Feature.OPTIONAL, contextlib.nullcontext
)
_foreach_norm = private("_foreach_norm", Feature.OPTIONAL)
_foreach_sub = private("_foreach_sub_", Feature.OPTIONAL)
_foreach_copy = private("_foreach_copy_", Feature.OPTIONAL)


def local_shard(tensor: Tensor) -> Tensor | None:
    """This rank's part of a DTensor; None for any other tensor."""
    return getattr(tensor, "_local_tensor", None)


def is_in_flat_parameter(tensor: Tensor) -> bool:
    """It is one of FSDP1's flat parameters, or a part of one."""
    return bool(getattr(tensor, "_fsdp_flattened", False))


def concatenated(tensors: Sequence[Tensor]) -> Tensor:
    """A flat copy of two or more tensors, end to end."""
    if _flatten is None:
        return torch.cat([tensor.reshape(-1) for tensor in tensors])
    with _untracked_views():
        return _flatten(tensors)


def norm_of_each(tensors: list[Tensor], dtype: Any) -> Sequence[Tensor]:
    if _foreach_norm is None:
        return [torch.linalg.vector_norm(tensor, dtype=dtype) for tensor in tensors]
    return _foreach_norm(tensors, 2, dtype=dtype)


def subtract_from_each(targets: list[Tensor], others: list[Tensor]) -> None:
    if _foreach_sub is not None:
        _foreach_sub(targets, others)
        return
    for target, other in zip(targets, others, strict=True):
        target.sub_(other)


def clone_each(tensors: list[Tensor]) -> list[Tensor]:
    """On an accelerator, a few kernels copy them all."""
    if _foreach_copy is None or tensors[0].is_cpu:
        return [tensor.clone() for tensor in tensors]
    copies = [torch.empty_like(tensor) for tensor in tensors]
    _foreach_copy(copies, tensors)
    return copies
