"""Knows each model and optimizer by a name that holds in another process, and copies buffers."""

import operator
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..compat import modules
from ..compat.tensors import concatenated
from ..script import naming
from ..tensors.readable import all_have_memory, is_plain
from ..training.parameters import Track
from .slots import Path, Slots

# Larger buffers are mostly masks and tables, and are copied only once they are seen to change.
MAX_BUFFER_ELEMENTS = 1 << 16
MAX_COPIED_ELEMENTS = 1 << 20  # of one model
_alive: Any = weakref.ref.__call__


class BufferCopy(NamedTuple):
    """Of buffers with one device and dtype, end to end."""

    paths: list[Path]
    shapes: list[torch.Size]
    values: Tensor


def buffers_in(copies: Iterable[BufferCopy]) -> Slots:
    return {
        path: piece.view(shape)
        for paths, shapes, values in copies
        for path, shape, piece in zip(
            paths, shapes, values.split([shape.numel() for shape in shapes]), strict=True
        )
    }


class Model:
    """A module that has been called outermost. It keeps none of the module's memory alive."""

    def __init__(self, module: nn.Module, key: str) -> None:
        self.module, self.key = weakref.ref(module), key
        self.kind = naming.class_name(module)
        self.is_training = vars(module).get("training")  # at its latest call
        self.first_arguments: dict[Path, Any] | None = None  # as tokens
        self.device: torch.device | None = None  # of its weights, if it has any
        self.copied: set[Path] = set()  # the buffers that `copy_buffers` takes
        self._groups: list[tuple[list[Path], list[weakref.ref[nn.Module]], list[str]]] = []
        self.look_again()
        self.first_buffers = self.copy_buffers()

    def parts(self) -> dict[str, nn.Module]:
        module = self.module()
        return {} if module is None else parts_of(module, self.key)

    def look_again(self) -> None:
        """For what has been added, moved or cast."""
        parts, room = self.parts(), MAX_COPIED_ELEMENTS
        self.device = next((weight.device for _, weight in weights_of(parts)), None)
        groups: dict[Any, Any] = {}
        for root, part in parts.items():
            for name, buffer in modules.buffers(part).items():
                if is_plain(buffer) and buffer.numel() <= min(MAX_BUFFER_ELEMENTS, room):
                    room -= buffer.numel()
                    group = groups.setdefault((buffer.device, buffer.dtype), ([], [], []))
                    entry = (root, name), weakref.ref(part), name
                    for column, item in zip(group, entry, strict=True):
                        column.append(item)
        self._groups = list(groups.values())
        self.copied = {path for paths, _, _ in self._groups for path in paths}

    def copy_buffers(self) -> list[BufferCopy]:
        """One launch for each dtype. BatchNorm changes its statistics, and leaves no sign."""
        copies = []
        try:
            for paths, owners, names in self._groups:
                held = map(modules.buffers, map(_alive, owners))
                tensors = list(map(operator.getitem, held, names))
                if all_have_memory(tensors):
                    values = concatenated(tensors) if tensors[1:] else tensors[0].flatten().clone()
                    copies.append(BufferCopy(paths, list(map(Tensor.size, tensors)), values))
        except (TypeError, KeyError, RuntimeError):  # one has been deleted, unset or moved
            self.look_again()
        return copies


def parts_of(module: nn.Module, key: str) -> dict[str, nn.Module]:
    """By the name of each as a root. A wrapper such as DDP gives way to what it wraps."""
    return {f"{key}.{path}": part for path, part in naming.submodules(module)}


def weights_of(parts: dict[str, nn.Module]) -> Iterator[tuple[Path, Tensor]]:
    for root, part in parts.items():
        for name, weight, _ in naming.own_parameters(part):
            yield (root, name), weight


def shapes_of(weights: Iterable[Tensor]) -> list[list[int] | None]:
    return [None if nn.parameter.is_lazy(w) or w.is_nested else list(w.shape) for w in weights]


def optimizers_of(tracks: Iterable[Track]) -> dict[str, Track]:
    """By the name of each as a root. Those that look alike are told apart by their order."""
    found, counts = {}, Counter[str]()
    for track in tracks:
        kind = f"{type(track.optimizer()).__name__} of {len(track.tensors())}"
        counts[kind] += 1
        found[f"{kind} #{counts[kind]}"] = track
    return found
