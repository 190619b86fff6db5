"""Knows a batch's tensor again by a few values, after a move to a device, a cast or a view."""

import functools
import math
from array import array
from collections import UserDict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .readable import is_plain
from .weak import WeakTensor

VALUES = 128  # of each tensor, evenly spread
MAX_TENSORS = 8  # of one batch
MAX_DEPTH = 3
MIN_BITS = 20  # fewer could be equal by chance, as the labels of a very small batch are
_USUAL_TYPES = {torch.float32, torch.int64, torch.uint8}
_ONLY_TENSORS = {Tensor}


def tensors_of(content: Any, name: str = "", depth: int = MAX_DEPTH) -> list[tuple[str, Tensor]]:
    """The first few in a batch, each with its key or position. It runs no code of the script's."""
    kind = type(content)
    if kind is Tensor or (issubclass(kind, Tensor) and kind is not torch.nn.Parameter):
        return [(name, content)]
    items: Any
    if not depth:
        return []
    if issubclass(kind, list | tuple):
        items = enumerate((list if issubclass(kind, list) else tuple).__iter__(content))
    elif issubclass(kind, dict):
        items = dict.items(content)
    elif UserDict in kind.__mro__:  # as a tokenizer's output is
        return tensors_of(vars(content).get("data"), name, depth)
    else:
        return []
    found: list[tuple[str, Tensor]] = []
    for _, (key, item) in zip(range(2 * MAX_TENSORS), items, strict=False):
        label = str(key) if type(key) in (str, int) else ""
        found += tensors_of(item, f"{name}.{label}" if name else label, depth - 1)
    return found[:MAX_TENSORS]


@functools.lru_cache(maxsize=256)
def _grid(count: int) -> tuple[tuple[int], tuple[int]]:
    """A size and a stride. The stride shares no factor with the count, or else it could meet the
    same column of every row."""
    stride = -(-count // VALUES)
    while math.gcd(stride, count) > 1:
        stride += 1
    return (-(-count // stride),), (stride,)


def spread(tensor: Tensor) -> Tensor:
    """A copy of the values that a fingerprint of this plain tensor holds."""
    count = tensor.numel()
    if tensor.is_contiguous():
        return torch.as_strided_copy(tensor, *_grid(count))
    return tensor.take(torch.arange(0, count, *_grid(count)[1], device=tensor.device))


class Fingerprint(NamedTuple):
    shape: torch.Size
    sample: Tensor | None  # its `spread`, unless that would cost a launch on a device
    original: WeakTensor | None = None  # only then

    @property
    def values(self) -> "array[float] | None":
        return None if self.sample is None else array("d", self.sample.tolist())

    def is_of(self, tensor: Tensor) -> bool:
        return self.original is not None and self.original.shares_start(tensor)

    def equals(self, values: Tensor, dtype: torch.dtype) -> bool:
        """`values` are the `spread` of a tensor of this size and of that dtype."""
        if self.sample is None:
            return False
        return torch.allclose(self.sample.to(dtype).double(), values, 0, 0, equal_nan=True)


def fingerprint(tensor: Tensor) -> Fingerprint | None:
    try:  # the usual case, kept short since it runs for each tensor of each batch
        is_usual = type(tensor) is Tensor and tensor.is_cpu and tensor.dtype in _USUAL_TYPES
        if is_usual and tensor.is_contiguous() and (count := tensor.numel()):
            return Fingerprint(tensor.shape, torch.as_strided_copy(tensor, *_grid(count)))
    except RuntimeError:  # it is sparse or nested, or its storage is gone
        return None
    if not is_plain(tensor):
        return None
    if not tensor.is_cpu:
        return Fingerprint(tensor.shape, None, WeakTensor(tensor))
    return Fingerprint(tensor.shape, spread(tensor))


def fingerprints(content: Any) -> list[Fingerprint]:
    """Of the first few tensors in a batch."""
    if type(content) is not list or set(map(type, content)) != _ONLY_TENSORS:
        content = [tensor for _, tensor in tensors_of(content)]
    return list(filter(None, map(fingerprint, content[:MAX_TENSORS])))


def is_telling(values: Tensor) -> bool:
    """Whether a match of these values is more than chance."""
    distinct = set(filter(math.isfinite, values.tolist()))
    fractions = sum(not value.is_integer() for value in distinct)
    return len(values) * math.log2(max(len(distinct), 1)) + MIN_BITS / 2 * fractions >= MIN_BITS
