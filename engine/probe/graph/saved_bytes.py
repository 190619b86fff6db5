"""Counts the memory that a graph keeps for its backward pass."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat import nodes, saved
from ..compat.features import Feature, has
from ..compat.nodes import Node
from ..compat.tensors import view_base
from ..tensors.readable import PLAIN_CLASSES, readable

# These nodes save tensors that Python cannot list.
_BLIND_SPOTS = {
    "CopySlices": "what an in-place op on a view saves",
    "CppFunction": "what TorchScript, a foreach op or a C++ op saves",
}
_PACKED = "what a pack hook has made of a tensor"
_UNREADABLE = "the size of a sparse, nested or subclassed tensor"
_slots_by_class: dict[type, tuple[str, ...]] = {}  # only torch's own classes, which never die
_UNKNOWN = ("no such slot",)


class SavedBytes(NamedTuple):
    total: int | None  # each storage counts once
    blind_spots: set[str]  # why the total is only a lower bound
    is_estimate: bool = False  # it follows from earlier graphs like this one


class Held:
    """Saved values, each with its node and its slot there. They are in three lists, since a tuple
    for each would bring on the collector."""

    __slots__ = ("nodes", "slots", "values")

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.slots: list[str] = []
        self.values: list[Any] = []

    def __iter__(self) -> Iterator[tuple[Node, str, Any]]:
        return zip(self.nodes, self.slots, self.values, strict=True)


def count_saved(graph: Sequence[Node], holds: bool) -> tuple[SavedBytes, Held]:
    """If it `holds`, with the saved tensors, which stay alive for as long as `Held` does."""
    storages: set[Any] = set()
    blind_spots: set[str] = set()
    held, unusual = Held(), []
    if not has(Feature.SAVED_TENSORS):
        return SavedBytes(None, blind_spots), held
    slots_of = list(map(_slots_by_class.get, map(type, graph), itertools.repeat(_UNKNOWN)))
    read_slot = saved.read_slot
    for node, slots in itertools.compress(zip(graph, slots_of, strict=True), slots_of):
        try:  # the usual case, kept short since it runs for most nodes of every step
            for slot in slots:
                entry = read_slot(node, slot)
                if (tensor := entry.data) is None:
                    continue
                # A tensor that a hook has packed counts like any other, but cannot stand in.
                is_plain = type(tensor) in PLAIN_CLASSES and not (holds and entry.unpack_hook)
                if not is_plain or tensor.is_meta or tensor.is_nested:
                    unusual.append(node)
                    break
                storages.add(tensor.untyped_storage())
                if holds:
                    held.nodes.append(node)
                    held.slots.append(slot)
                    held.values.append(tensor)
        except (AttributeError, RuntimeError):  # a new class, a list of tensors, or a sparse one
            unusual.append(node)
    for node in unusual:
        values = saved.tensors(node)
        storages.update(t.untyped_storage() for _, t in saved_tensors(node, values, blind_spots))
        held.nodes += [node] * len(values)
        held.slots += values
        held.values += values.values()
    return SavedBytes(sum(map(torch.UntypedStorage.nbytes, storages)), blind_spots), held


def weight_bytes(held: Held) -> int:
    """Of the parameters among them, trained or frozen, which are alive in any case."""
    tensors = (value for value in held.values if type(value) in PLAIN_CLASSES)
    bases = (tensor if (base := view_base(tensor)) is None else base for tensor in tensors)
    weights = (b for b in bases if type(b) is torch.nn.Parameter and b.layout is torch.strided)
    return sum(map(torch.UntypedStorage.nbytes, set(map(Tensor.untyped_storage, weights))))


def saved_tensors(
    node: Node, values: dict[str, Any], blind_spots: set[str]
) -> Iterator[tuple[str | None, Tensor]]:
    """Each tensor that the node keeps, with a name for its keeper if that is not the node's op.
    `values` are what `saved.tensors` gives for it."""
    if type(node).__name__ in _BLIND_SPOTS:
        blind_spots.add(_BLIND_SPOTS[type(node).__name__])
        return
    if not nodes.is_custom(node):
        if type(node) not in _slots_by_class:
            _slots_by_class[type(node)] = saved.slots(node)
    elif not nodes.is_torchs_function(node):
        yield from _named(None, list(vars(node).values()), blind_spots)  # `ctx.mask = mask`
    for _, item in saved.flattened(values):
        if not isinstance(item, saved.Packed):
            yield from _named(None, [item], blind_spots)
        elif item.checkpoint:
            yield from _named("checkpoint", saved.checkpoint_inputs(item.checkpoint), blind_spots)
        elif held := list(_named(None, [item.holder], blind_spots)):
            yield from held
        else:
            blind_spots.add(_PACKED)


def _named(
    name: str | None, values: Sequence[Any], blind_spots: set[str]
) -> Iterator[tuple[str | None, Tensor]]:
    for value in values:
        parts = value if type(value) in (tuple, list) else (value,)
        for part in value.values() if type(value) is dict else parts:
            if not issubclass(type(part), Tensor) or part.is_meta:
                continue
            tensor = readable(part) if part.layout is torch.strided else None
            if tensor is not None:
                yield name, tensor
            elif type(part) not in PLAIN_CLASSES or part.layout != torch.strided or part.is_nested:
                blind_spots.add(_UNREADABLE)  # or else its storage is freed, and counts as nothing
