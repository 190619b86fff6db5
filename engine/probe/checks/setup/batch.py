"""Describes the tensors of a batch without giving their contents away."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ....records.setup import BatchTensor
from ...script.arguments import positional_names
from ...script.variables import is_a, tensors_in
from ...tensors.fingerprints import MAX_TENSORS, tensors_of
from ...tensors.pieces import pieces
from ...tensors.readable import HALF_TYPES, address, dtype_name, local, plain
from ...training.context import Context
from ...training.events import ModuleCall

MIN_RANGE_ELEMENTS = 8  # the range of a few values is those values, and they are a sample's
RANGE_DIGITS = 3  # so that no float is passed on exactly
PIECE_ELEMENTS = 2**20
_WHOLE_TYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_ORDERED_TYPES = (*_WHOLE_TYPES, *HALF_TYPES, torch.float32, torch.float64)


class Described:
    """One tensor. Its range is filled in when it arrives."""

    def __init__(self, context: Context, name: str, tensor: Tensor) -> None:
        shape = [] if tensor.is_nested else list(tensor.shape)
        self.part = BatchTensor(name=name, shape=shape, dtype=dtype_name(tensor.dtype))
        values = plain(local(tensor))
        # Equal for a tensor and its reshaped views, so that labels are listed once.
        self.memory: Hashable = None
        if values is not None:
            self.memory = address(values), values.storage_offset(), values.numel(), values.dtype
            if values.numel() >= MIN_RANGE_ELEMENTS and values.dtype in _ORDERED_TYPES:
                # `aminmax` would copy a tensor that is not contiguous.
                context.read_numbers([values.amin(), values.amax()], self._arrived)

    def _arrived(self, ends: list[Any]) -> None:
        is_float = "float" in self.part.dtype
        low, high = (float(f"{end:.{RANGE_DIGITS}g}" if is_float else end) for end in ends)
        self.part = replace(self.part, low=low, high=high)


@dataclass
class Ignored:
    """How many labels a loss leaves out."""

    labels: int
    ignored: int = 0

    @classmethod
    def among(cls, context: Context, target: Any, index: Any) -> "Ignored | None":
        values = plain(local(target))
        if values is None or values.dtype != torch.int64 or type(index) is not int:
            return None
        found = cls(values.numel())
        counts = [torch.count_nonzero(part == index) for part in pieces(values, PIECE_ELEMENTS)]
        context.read_numbers(counts, lambda numbers: setattr(found, "ignored", sum(numbers)))
        return found


def data_in(call: ModuleCall, module: Module) -> list[tuple[str, Tensor]]:
    """The call's tensors, less scalars, weights and activations. `module` has the names."""
    names = positional_names(module, len(call.inputs) - len(call.keywords))
    found: dict[str, Tensor] = {}
    for name, value in zip([*names, *call.keywords], call.inputs, strict=True):
        # A graph or a dataclass has its tensors as attributes.
        for path, tensor in tensors_of(value, name) or tensors_in({name: value}, 1):
            if tensor.ndim and tensor.grad_fn is None and not is_a(tensor, torch.nn.Parameter):
                found[path] = tensor
    return list(found.items())[:MAX_TENSORS]
