"""Walks an autograd graph before its backward frees it. It runs no hook of the script's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .measure import readable

_ACCUMULATE = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
# These nodes save tensors that Python cannot list.
_BLIND_SPOTS = {
    "CopySlices": "an in-place op on a view",
    "CppFunction": "TorchScript or a C++ op",
}
_slots_by_type: dict[type, tuple[str, ...]] = {}


@dataclass(slots=True)
class Graph:
    nodes: list[Any]  # breadth first from the roots, leaves' accumulators included
    leaves: list[Tensor]
    saved_bytes: int = 0
    blind_spots: set[str] = field(default_factory=set)


def walk(roots: Sequence[Any]) -> Graph:
    """`roots` are tensors or gradient edges."""
    starts = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    nodes = list(dict.fromkeys(node for node in starts if node is not None))
    graph = Graph(nodes, [r for r in roots if isinstance(r, Tensor) and r.grad_fn is None])
    seen: set[Any] = {None, *nodes}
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
        if _slots_by_type.get(kind, True):
            for _, tensor in saved_tensors(node, graph.blind_spots):
                storage = tensor.untyped_storage()
                storages[storage._cdata] = storage.nbytes()
    graph.saved_bytes = sum(storages.values())
    return graph


def saved_tensors(node: Any, blind_spots: set[str]) -> Iterator[tuple[str, Tensor]]:
    """Each tensor that the node keeps, with the name of its slot.

    `_raw_saved_*` gives what was packed. `_saved_*` would unpack it, and so re-run a checkpoint.
    """
    kind = type(node)
    if kind.__name__ in _BLIND_SPOTS:
        blind_spots.add(_BLIND_SPOTS[kind.__name__])
        return
    slots = _slots_by_type.get(kind)
    if slots is None:
        slots = _slots_by_type[kind] = tuple(n for n in dir(kind) if n.startswith("_raw_saved_"))
    for slot in slots:
        try:
            entries = getattr(node, slot)
        except RuntimeError:  # freed by an earlier backward: the pass itself will say so
            continue
        for entry in entries if type(entries) is tuple else (entries,):
            packed = None if entry is None else entry.data
            if packed is None:
                continue
            parts = packed if type(packed) in (tuple, list) else (packed,)
            tensors = [readable(part) for part in parts if isinstance(part, Tensor)]
            if not tensors:
                blind_spots.add("a checkpoint or a pack hook")
            for tensor in tensors:
                if tensor is not None:
                    yield slot.removeprefix("_raw_saved_"), tensor
