"""Finds the constants by which a loss was multiplied last of all, as a loss scale is."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..compat import nodes, saved
from ..compat.nodes import Node
from ..script.frames import live_frames
from ..script.variables import is_a, variables
from ..tensors.readable import scalar

# What may be done to a loss after it has been scaled, and leave the scale a factor of it.
_LINEAR_OPS = {"mul", "div", "to_copy", "sum", "mean", "view", "squeeze", "clone"}
MAX_LINKS = 8
NODES_FOR_DTYPE = 256  # float16 shows among those nearest the loss, if a model uses it
MAX_FRAMES = 12  # between the engine and the function that has scaled the loss


class Factors(NamedTuple):
    values: list[Tensor]  # from the root inwards; of a sum, those that its terms share
    largest: float  # the largest loss that the dtypes on this way can hold
    plain: Node | None  # what the root's own node multiplies, if it is such a product


def last_factors(root: Node, links: int = MAX_LINKS) -> Factors:
    values: list[Tensor] = []
    node, largest, plain = root, torch.finfo(torch.float64).max, None
    for left in reversed(range(links)):
        op, edges = nodes.op(node), node.next_functions
        inputs = [child for child, _ in edges if child is not None]
        if op == "add" and len(inputs) == 2:
            first, second = (last_factors(term, left) for term in inputs)
            values += [a for a in first.values if any(_is_same(a, b) for b in second.values)]
            largest = min(largest, first.largest, second.largest)
            break
        if len(inputs) != 1 or op not in _LINEAR_OPS:
            break
        if op in ("mul", "div"):
            constant = scalar(saved.tensors(node).get("self" if edges[0][0] is None else "other"))
            if constant is None or (op == "div" and edges[0][0] is None):
                break
            if op == "mul" or constant.is_cpu:  # a divisor on a device is a count of something
                values.append(constant if op == "mul" else constant.double().reciprocal())
                plain = inputs[0] if node is root else plain
                largest = min([largest, *(torch.finfo(o.dtype).max for o in nodes.outputs(node))])
        node = inputs[0]
    return Factors(values, largest, plain)


def _is_same(a: Tensor, b: Tensor) -> bool:
    """A Python number is saved as a tensor on the CPU, so this never waits."""
    return a.item() == b.item() if a.is_cpu and b.is_cpu else a.data_ptr() == b.data_ptr()


def uses_float16(graph: Sequence[Node]) -> bool:
    made = (output for node in graph[:NODES_FOR_DTYPE] for output in nodes.outputs(node))
    return any(output.dtype is torch.float16 for output in made)


def result_of(node: Node) -> Tensor | None:
    """The number that the node's op gave, if a caller's variable still holds it. A product with a
    constant does not save its other side."""
    for frame, _ in itertools.islice(live_frames(), MAX_FRAMES):
        for value in variables(frame).values():
            if is_a(value, Tensor) and nodes.edge_of(value) == (node, 0):
                return scalar(value.detach())
    return None
