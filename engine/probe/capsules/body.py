"""Turns a tree of plain values and tensors into a capsule's body, and back. Neither runs any code.

A body is the length of a JSON text, that text, and the bytes of each tensor. In the text, `tensors`
describes those, and each container or tensor in `tree` is a list that starts with its tag.
"""

import json
import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..tensors.readable import dtype_name, local
from .slots import SCALARS

ALIGNMENT = 16  # of each part, which suits every dtype
CHUNK_BYTES = 16 << 20  # this much leaves the device at a time
MAX_DEPTH = 16


class Stored(NamedTuple):
    """A tensor that has been read."""

    tensor: Tensor  # on the CPU
    was_on_host: bool


def can_store(value: Any) -> bool:
    is_dense = local(value) is value and value is not None and value.layout is torch.strided
    return is_dense and not value.is_quantized


class Body:
    """A tensor that the tree holds twice is stored once. What cannot be stored becomes None."""

    def __init__(self, tree: Any) -> None:
        self._tensors: list[Tensor] = []
        self._indices: dict[Any, int] = {}
        encoded = self._encode(tree, MAX_DEPTH)
        table = [[dtype_name(t.dtype), [*t.shape], _order(t), t.is_cpu] for t in self._tensors]
        text = json.dumps({"tensors": table, "tree": encoded}).encode()
        self._head = len(text).to_bytes(8, "little") + text
        self.size_bytes = sum(map(_padded, (len(self._head), *(t.nbytes for t in self._tensors))))

    def _encode(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in SCALARS:
            return value
        if issubclass(kind, Tensor):
            return ["tensor", self._index(value)] if can_store(value) else None
        if (numpy := sys.modules.get("numpy")) and kind is numpy.ndarray:
            return (
                ["array", value.dtype.str, value.tolist()] if value.dtype.kind in "biuf" else None
            )
        if numpy and issubclass(kind, numpy.generic):
            return self._encode(value.item(), depth)
        if depth and issubclass(kind, dict):
            return ["dict", *(self._encode(item, depth - 1) for item in dict.items(value))]
        for base in (list, tuple) if depth else ():
            if issubclass(kind, base):
                items = base.__iter__(value)
                return [base.__name__, *(self._encode(item, depth - 1) for item in items)]
        return None

    def _index(self, tensor: Tensor) -> int:
        place = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if place not in self._indices:
            self._indices[place] = len(self._tensors)
            self._tensors.append(tensor)
        return self._indices[place]

    def __iter__(self) -> Iterator[bytes | bytearray]:
        yield self._head.ljust(_padded(len(self._head)))
        for tensor in self._tensors:
            flat = tensor.detach().resolve_conj().permute(_order(tensor)).contiguous().view(-1)
            for piece in flat.split(CHUNK_BYTES // flat.itemsize) if len(flat) else ():
                chunk = bytearray(_padded(piece.nbytes))
                torch.frombuffer(chunk, dtype=piece.dtype, count=len(piece)).copy_(piece)
                yield chunk


def read_body(body: bytearray) -> Any:
    """The tree, whose tensors share the body's memory. Raises any error for a malformed one."""
    end = 8 + int.from_bytes(body[:8], "little")
    text, offset, stored = json.loads(body[8:end]), _padded(end), []
    for name, shape, order, was_on_host in text["tensors"]:
        dtype, count = _DTYPES[name], math.prod(shape)
        flat = torch.empty(0, dtype=dtype)
        if count:
            flat = torch.frombuffer(body, dtype=dtype, count=count, offset=offset)
        in_memory = flat.view([shape[axis] for axis in order])
        stored.append(Stored(in_memory.permute([*map(order.index, sorted(order))]), was_on_host))
        offset += _padded(flat.nbytes)
    return _decode(text["tree"], stored)


_DTYPES = {dtype_name(kind): kind for kind in vars(torch).values() if type(kind) is torch.dtype}
_CONTAINERS = {"list": list, "tuple": tuple, "dict": dict}


def _decode(value: Any, stored: list[Stored]) -> Any:
    if type(value) is not list:
        return value
    tag, *items = value
    if tag == "tensor":
        return stored[items[0]]
    if tag == "array":
        numpy = sys.modules.get("numpy")
        return numpy and numpy.array(items[1], items[0])
    return _CONTAINERS[tag](_decode(item, stored) for item in items)


def _order(tensor: Tensor) -> list[int]:
    """Its axes as they lie in memory. A kernel may round otherwise for another layout."""
    axes, strides = range(tensor.dim()), tensor.stride()
    if tensor.is_contiguous() or 0 in strides:
        return list(axes)
    return sorted(axes, key=lambda axis: -strides[axis])


def _padded(size_bytes: int) -> int:
    return size_bytes + -size_bytes % ALIGNMENT
