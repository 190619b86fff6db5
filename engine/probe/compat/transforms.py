"""Reads tensors from inside the transforms of `torch.func`."""

import contextlib
from typing import Any, NamedTuple

from torch import Tensor

from .features import Feature, has, private

# In this context, our own ops are not transformed.
switched_off = private("_C._DisableFuncTorch", Feature.TRANSFORMS, contextlib.nullcontext)
_is_wrapped = private("_C._functorch.is_functorch_wrapped_tensor", Feature.TRANSFORMS)
_is_batched = private("_C._functorch.is_batchedtensor", Feature.TRANSFORMS)
_inside = private("_C._functorch.get_unwrapped", Feature.TRANSFORMS)


class Unwrapped(NamedTuple):
    tensor: Any
    depth: int  # the transforms other than `vmap` that it was in
    is_batched: bool


def unwrap(value: Any) -> Unwrapped:
    depth, is_batched = 0, False
    while isinstance(value, Tensor) and has(Feature.TRANSFORMS) and _is_wrapped(value):
        depth, is_batched = (depth, True) if _is_batched(value) else (depth + 1, is_batched)
        value = _inside(value)
    return Unwrapped(value, depth, is_batched)
