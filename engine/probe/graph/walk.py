"""Walks an autograd graph before its backward frees it. It runs no hook of the script's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..compat.nodes import checkpoint_inputs, checkpoint_of, saved_names
from ..compat.old_saved import raw_saved
from ..tensors.norms import readable

_ACCUMULATE = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
_PLAIN = (Tensor, torch.nn.Parameter)
_STRIDED = torch.strided
# These nodes save tensors that Python cannot list.
_BLIND_SPOTS = {
    "CopySlices": "what an in-place op on a view saves",
    "CppFunction": "what TorchScript, a foreach op or a C++ op saves",
}
_PACKED = "what a pack hook has made of a tensor"
_UNREADABLE = "the size of a sparse, nested or subclassed tensor"
MAX_KINDS = 10_000  # a script may define a new Function at every step
# None for the classes that need more than a look at their slots.
_slots_by_type: dict[type, tuple[str, ...] | None] = {}


@dataclass(slots=True)
class Graph:
    roots: Sequence[Any]
    nodes: list[Any]  # breadth first from the roots, leaves' accumulators included
    leaves: list[Tensor]
    saved_bytes: int = 0
    blind_spots: set[str] = field(default_factory=set)


def walk(roots: Sequence[Any]) -> Graph:
    """`roots` are tensors or gradient edges."""
    nodes: list[Any] = []
    graph = Graph(roots, nodes, [])
    seen: set[Any] = {None}
    for root in roots:
        start = root.grad_fn if isinstance(root, Tensor) else root.node
        if start is None:
            graph.leaves.append(root)
        elif start not in seen:
            seen.add(start)
            nodes.append(start)
    storages: dict[int, int] = {}
    for node in nodes:
        kind = type(node)
        if kind is _ACCUMULATE:
            graph.leaves.append(node.variable)
            continue
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                nodes.append(child)
        slots = _slots_by_type.get(kind)
        if slots is None or (slots and not _count_plain(node, slots, storages)):
            for _, tensor in saved_tensors(node, graph.blind_spots):
                storage = tensor.untyped_storage()
                storages[storage._cdata] = storage.nbytes()
    graph.saved_bytes = sum(storages.values())
    return graph


def _count_plain(node: Any, slots: tuple[str, ...], storages: dict[int, int]) -> bool:
    """The usual case, kept short since it runs for most nodes of every step. False if it is not."""
    try:
        for slot in slots:
            tensor = raw_saved(node, slot).data
            if tensor is not None:
                if type(tensor) not in _PLAIN or tensor.is_meta or tensor.is_nested:
                    return False
                storage = tensor.untyped_storage()
                storages[storage._cdata] = storage.nbytes()
    except (AttributeError, RuntimeError):  # a list of tensors, or a sparse one
        return False
    return True


def saved_tensors(node: Any, blind_spots: set[str]) -> Iterator[tuple[str | None, Tensor]]:
    """Each tensor that the node keeps, with a name for its keeper if that is not the node's op.

    `_raw_saved_*` gives what was packed. `_saved_*` would unpack it, and so re-run a checkpoint.
    """
    kind: Any = type(node)
    if kind.__name__ in _BLIND_SPOTS:
        blind_spots.add(_BLIND_SPOTS[kind.__name__])
        return
    slots = tuple(f"_raw_saved_{name}" for name in saved_names(kind)[0])
    if not isinstance(node, BackwardCFunction):
        if len(_slots_by_type) < MAX_KINDS:
            _slots_by_type[kind] = slots
    elif not node._forward_cls.__module__.startswith("torch."):  # type: ignore[attr-defined]
        yield from _named(None, list(vars(node).values()), blind_spots)  # `ctx.mask = mask`
    for slot in slots:
        try:
            entries = raw_saved(node, slot)
        except RuntimeError:  # freed by an earlier backward: the pass itself will say so
            continue
        for entry in entries if type(entries) is tuple else (entries,):
            packed = None if entry is None else entry.data
            if packed is None:
                continue
            if frame := checkpoint_of(entry.unpack_hook):
                yield from _named("checkpoint", checkpoint_inputs(frame), blind_spots)
            elif held := list(_named(None, [packed], blind_spots)):
                yield from held
            elif entry.unpack_hook is not None:
                blind_spots.add(_PACKED)


def _named(
    name: str | None, values: Sequence[Any], blind_spots: set[str]
) -> Iterator[tuple[str | None, Tensor]]:
    for value in values:
        parts = value if type(value) in (tuple, list) else (value,)
        for part in value.values() if type(value) is dict else parts:
            if isinstance(part, Tensor):
                tensor = readable(part) if part.layout is _STRIDED else None
                if tensor is not None:
                    yield name, tensor
                elif not part.is_meta:
                    blind_spots.add(_UNREADABLE)
