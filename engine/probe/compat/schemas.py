"""Pairs a class of autograd node with the ATen op that makes it, by the names of what it saves."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from .nodes import op_of_class
from .saved import names_in_class

# Tensor arguments that take no gradient, and so have no edge in the graph.
_NO_EDGE = frozenset({"condition", "mask", "index", "indices", "offsets"})
_PYTHON_ONLY_TYPES = ("int", "float", "complex", "bool", "number")


@dataclass(frozen=True)
class Signature:
    overload: Any
    edges: tuple[str, ...]  # the argument behind each of the node's `next_functions`
    tensors: tuple[str, ...]  # all arguments that are single tensors

    @property
    def draws_random_numbers(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.overload.tags


def arguments_of(overload: Any) -> list[Any]:
    return overload._schema.arguments


@functools.lru_cache(maxsize=4096)
def signature(kind: Any, edge_count: int) -> Signature | None:
    op = op_of_class(kind.__name__)
    saved, settings = names_in_class(kind)
    best, best_score = None, (-1, 0)
    for overload in _overloads(op):
        arguments = arguments_of(overload)
        tensors = tuple(a.name for a in arguments if str(a.type) in ("Tensor", "Optional[Tensor]"))
        others = {a.name for a in arguments} - set(tensors)
        edges = tuple(name for name in tensors if name not in _NO_EDGE)[:edge_count]
        required = {a.name for a in arguments if str(a.type) == "Tensor"}
        if len(edges) < edge_count or not required <= {*edges, *saved}:
            continue
        if any(name in tensors for name in settings):
            continue
        matched = sum(name in tensors for name in saved) + sum(name in others for name in settings)
        if (score := (matched, -len(arguments))) > best_score:
            best, best_score = Signature(overload, edges, tensors), score
    return best


def _overloads(op: str) -> list[Any]:
    found = []
    for name in (f"_{op}", op) if op.endswith("softmax") else (op, f"_{op}"):
        packet = getattr(torch.ops.aten, name, None)
        for overload_name in packet.overloads() if packet is not None else ():
            overload = getattr(packet, overload_name)
            schema = overload._schema
            gives_numbers = all(str(r.type) in _PYTHON_ONLY_TYPES for r in schema.returns)
            by_dimension_name = any(
                "str" in str(a.type) and a.name == "dim" for a in schema.arguments
            )
            if not (schema.is_mutable or gives_numbers or by_dimension_name):
                found.append(overload)
    return found
