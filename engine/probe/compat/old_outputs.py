"""Reads the shapes and dtypes of a node's outputs on torch 2.4, which does not show them to Python.

Without them no NaN could be followed to its origin. So they are read from the C++ node, whose
layout is fixed in releases that are that old, and is tried on a known node first.
"""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from .features import find

_RELEASES = ("2.4.", "2.5.0a")
_WORD = 8
_OFFSETS = range(0, 400, _WORD)  # every node is larger than this
_DTYPES = {  # by their number in `c10::ScalarType`
    5: torch.float16,
    6: torch.float32,
    7: torch.float64,
    8: torch.complex32,
    9: torch.complex64,
    10: torch.complex128,
    15: torch.bfloat16,
    23: torch.float8_e5m2,
    24: torch.float8_e4m3fn,
}


class Output(NamedTuple):
    sizes: list[int] | None  # None for a nested tensor, or for symbolic sizes
    dtype: torch.dtype

    @property
    def shape(self) -> list[int]:
        if self.sizes is None:
            raise RuntimeError("this output has no one shape")
        return self.sizes


class _SmallVector(ctypes.Structure):
    _fields_ = [("items", ctypes.c_void_p), ("size", ctypes.c_uint32), ("room", ctypes.c_uint32)]

    def read(self, kind: Any) -> Any:
        return (kind * self.size).from_address(self.items)


class _InputMetadata(ctypes.Structure):
    _fields_ = [
        ("device", ctypes.c_uint16),
        ("dtype", ctypes.c_uint16),
        ("shape", _SmallVector),
        ("first_sizes", ctypes.c_int64 * 5),
        ("is_nested", ctypes.c_bool),  # `shape` is then a tensor
        ("stream_and_flags", ctypes.c_int64 * 3),
    ]

    def output(self) -> Output:
        sizes = None if self.is_nested else self.shape.read(ctypes.c_int64)[:]
        is_symbolic = any(size < 0 for size in sizes or ())
        return Output(None if is_symbolic else sizes, _DTYPES.get(self.dtype, torch.float32))


def _address(node: Any) -> int:
    """Of the C++ node, to which the last field of its Python object points."""
    kind = type(node)
    if isinstance(node, BackwardCFunction):
        kind, _ = find("_C._FunctionBase"), node.next_functions  # raises if the C++ node is gone
    return ctypes.c_size_t.from_address(id(node) + kind.__basicsize__ - 2 * _WORD).value


def _outputs(node: Any, offset: int) -> list[Output]:
    held = _SmallVector.from_address(_address(node) + offset)
    return [metadata.output() for metadata in held.read(_InputMetadata)]


def reader() -> Callable[[Any], list[Output]] | None:
    """It gives what `node._input_metadata` does later. None if nodes are laid out otherwise."""
    if not torch.__version__.startswith(_RELEASES) or ctypes.sizeof(ctypes.c_void_p) != _WORD:
        return None
    with torch.inference_mode(False), torch.enable_grad():
        known = torch.zeros(3, 5, dtype=torch.float64, device="cpu", requires_grad=True)
        node = known.split([1, 2])[0].grad_fn
    for offset in _OFFSETS:
        at = _address(node) + offset
        held = _SmallVector.from_address(at)
        if (held.items, held.size, held.room) == (at + ctypes.sizeof(held), 2, 2):  # in place
            is_right = _outputs(node, offset) == [([rows, 5], torch.float64) for rows in (1, 2)]
            return (lambda node: _outputs(node, offset)) if is_right else None  # noqa: B023
    return None
