"""Knows a batch's tensor again by a few values, after a move to a device, a cast or a view."""

import ctypes
import functools
import math
from collections import UserDict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .readable import local
from .readback import Values
from .weak import WeakTensor

VALUES = 128  # of each tensor, evenly spread
MAX_TENSORS = 8  # of one batch
MAX_DEPTH = 3
MIN_BITS = 20  # fewer could be equal by chance, as the labels of a very small batch are
_Memory = ctypes.c_char * (1 << 46)  # one type for all sizes; only a tensor's own bytes are read
_FORMATS: dict[int, Any] = {1: "B", 2: "H", 4: "I", 8: "Q"}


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
def _stride(count: int) -> int:
    """It shares no factor with the count, or else it could meet the same column of every row."""
    stride = -(-count // VALUES)
    while math.gcd(stride, count) > 1:
        stride += 1
    return stride


def memory_of(tensor: Tensor) -> memoryview | None:
    """The bytes of a contiguous tensor on the CPU, to be read at once. `numpy()` would forbid the
    script to resize it."""
    if local(tensor) is not tensor or not tensor.is_cpu or tensor.layout is not torch.strided:
        return None
    if not tensor.is_contiguous() or not (start := tensor.data_ptr()):
        return None
    return memoryview(_Memory.from_address(start)).cast("B")[: tensor.nbytes]


def spread(tensor: Tensor) -> Tensor:
    """A copy of the values that a fingerprint of this tensor would hold."""
    count = tensor.numel()
    if tensor.is_contiguous():
        return tensor.detach().view(-1)[:: _stride(count)].clone()
    return tensor.detach().take(torch.arange(0, count, _stride(count), device=tensor.device))


class Fingerprint(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    values: bytes  # empty where they cannot be had for free, as from a device
    original: WeakTensor | None  # only then

    def is_of(self, tensor: Tensor) -> bool:
        return self.original is not None and self.original.shares_start(tensor)

    def equals(self, values: Values, dtype: torch.dtype) -> bool:
        """`values` are the `spread` of a tensor of this size and of that dtype."""
        if not self.values:
            return False
        own = torch.frombuffer(bytearray(self.values), dtype=self.dtype).to(dtype)
        return np.array_equal(own.double().numpy(), values, equal_nan=True)


def fingerprint(tensor: Tensor) -> Fingerprint | None:
    memory = memory_of(tensor)
    if memory and not (tensor.is_complex() or tensor.is_quantized):
        elements = memory.cast(_FORMATS[tensor.itemsize])
        values = elements[:: _stride(len(elements))].tobytes()
        return Fingerprint(tensor.shape, tensor.dtype, values, None)
    if is_plain(tensor):
        return Fingerprint(tensor.shape, tensor.dtype, b"", WeakTensor(tensor))
    return None


def is_plain(value: Any) -> bool:
    """A dense tensor of real numbers that can be read."""
    tensor = local(value)
    if tensor is None or tensor is not value or tensor.layout is not torch.strided:
        return False
    return bool(tensor.numel()) and not (tensor.is_complex() or tensor.is_quantized)


def is_telling(values: Values) -> bool:
    """Whether a match of these values is more than chance."""
    distinct = np.unique(values[np.isfinite(values)])
    fractions = int(np.count_nonzero(distinct % 1))
    return len(values) * math.log2(max(len(distinct), 1)) + MIN_BITS / 2 * fractions >= MIN_BITS
