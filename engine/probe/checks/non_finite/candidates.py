"""Chooses the nodes of a graph at which gradients are watched."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import float16

from ...compat import nodes
from ...compat.nodes import Node
from ...graph.layouts import Layout
from ...graph.ops import DISCARDS, LINEAR, PRODUCTS, SINGULAR, can_fail

# A value that is left out of the loss still meets its zero gradient in the ops that made it,
# where 0 * NaN is NaN. The first op that multiplies is nearly always this close. So is the op that
# stops a bad gradient on purpose, as in `sqrt(relu(x))`.
NEAR_OPS = 4
_NEVER_SPOIL = LINEAR | DISCARDS | {"accumulate_grad", "add", "sub", "rsub", "sum", "mean", "relu"}
_STOPPERS = DISCARDS | {"relu", "threshold", "hardtanh"}


class Edges(NamedTuple):
    """All by position in the graph. It holds no node."""

    parents: list[list[int | None]]  # along each of a node's edges
    stoppers: set[int]  # they may drop a bad gradient
    leaves: set[int]


@dataclass(slots=True)
class Candidates:
    hooked: list[int]  # positions in the graph
    edges: Edges | None = None  # listed once a gradient may have to be followed


def every_candidate(layout: Layout) -> Candidates:
    return Candidates(sorted(layout.order))


def likely_candidates(graph: Sequence[Node], layout: Layout) -> Candidates:
    """Those that are worth a hook on every step."""
    if any(nodes.output_dtype(graph[at]) is float16 for at in layout.positions_of(PRODUCTS)):
        # With no scaler, any product or cast can overflow.
        risky = [at for at in layout.order if nodes.op(graph[at]) not in _NEVER_SPOIL]
        return Candidates(sorted(risky))
    suspects = (*layout.positions_of(SINGULAR), *layout.opaque)
    singular = [graph[at] for at in suspects if can_fail(graph[at])]
    discards = [graph[at] for at in layout.positions_of(DISCARDS)]
    chosen = {*singular, *_near(discards, lambda op: op not in _NEVER_SPOIL)}
    chosen.update(_near(list(chosen), _STOPPERS.__contains__))
    return Candidates([at for at, node in enumerate(graph) if node in chosen] if chosen else [])


def _near(front: list[Node], is_wanted: Callable[[str], bool]) -> list[Node]:
    """The wanted ones among the last few ops before these."""
    distance, found = dict.fromkeys(front, 0), []
    seen: set[Node] = set()
    for node in front:
        for parent, _ in node.next_functions if distance[node] < NEAR_OPS else ():
            if parent is not None and parent not in seen:
                seen.add(parent)
                op = nodes.op(parent)
                if is_wanted(op):
                    found.append(parent)
                if parent not in distance:
                    distance[parent] = distance[node] + (op not in LINEAR)
                    front.append(parent)
    return found


def edges_of(graph: Sequence[Node], layout: Layout) -> Edges:
    position = {node: at for at, node in enumerate(graph)}
    parents = [[position.get(parent) for parent, _ in node.next_functions] for node in graph]
    leaves = set(range(len(graph))).difference(layout.order)
    return Edges(parents, set(layout.positions_of(_STOPPERS)), leaves)
