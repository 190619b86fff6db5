"""Lists the nodes of an autograd graph. It runs no hook of the script's."""

import itertools
import operator
import random
import threading
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..compat import nodes
from ..compat.compiler import never_compiled
from ..compat.nodes import Node

# A smaller graph can be freed by recursion even on a thread's small stack.
DEEP_NODES = 2_000
NODES_A_BREAK = 32
_BREAK_KEY = "torch_tui_inputs"
_variable = operator.attrgetter("variable")
_edges_of, _first = operator.attrgetter("next_functions"), operator.itemgetter(0)


class Graph(NamedTuple):
    nodes: list[Node]  # breadth first from the roots, the accumulators of leaves included
    leaves: list[Tensor]


def walk(roots: Iterable[Any], limit: int | None = None) -> Graph:
    """`roots` are tensors, gradient edges or nodes. `limit` bounds the nodes that are followed."""
    leaves: list[Tensor] = []
    starts: list[Node] = []
    for root in roots:
        if isinstance(root, Tensor) and root.grad_fn is None:
            leaves.append(root)
        elif isinstance(root, Tensor | GradientEdge):
            starts.append(root.grad_fn if isinstance(root, Tensor) else root.node)
        else:
            starts.append(root)
    found = list(dict.fromkeys(starts))
    seen = {None, *found}
    # These are lazy, so they follow `found` as it grows, and Python runs only for a new node.
    edges = itertools.chain.from_iterable(map(_edges_of, itertools.islice(found, limit)))
    for node in itertools.filterfalse(seen.__contains__, map(_first, edges)):
        seen.add(node)
        found.append(node)
    leaves += map(_variable, nodes.leaves_among(found[:limit]))
    if len(found) > DEEP_NODES:
        _break_recursion(found)
    return Graph(found, leaves)


class _Break:
    """Leaves its inputs to the outermost one that is being freed, which frees them in a loop.
    Python does the same for nested containers, but from 3.13 on too late for the stack."""

    _waiting: ClassVar[list[Any]] = []
    _is_freeing = threading.Lock()

    def __init__(self, inputs: Any) -> None:
        self._inputs = inputs

    @never_compiled
    def __del__(self) -> None:
        self._waiting.append(self.__dict__.pop("_inputs"))
        if self._is_freeing.acquire(blocking=False):
            try:
                while self._waiting:
                    self._waiting.pop()
            finally:
                self._is_freeing.release()


def _break_recursion(graph: Sequence[Node]) -> None:
    """Torch frees a graph in a loop, but by recursion once Python has touched its nodes, and a long
    chain then overflows the C stack. So some nodes also hold their inputs in a `_Break`, which cuts
    any long chain into short runs.

    They are picked at random, since a fixed stride could miss the chain in a graph that repeats.
    """
    for node in random.Random(0).sample(graph, len(graph) // NODES_A_BREAK):
        node.metadata[_BREAK_KEY] = _Break(node.next_functions)
