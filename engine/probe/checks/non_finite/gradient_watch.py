"""Watches one backward pass for the node that turns finite gradients into NaN or Inf.

Few nodes are hooked at first. A bad gradient is then followed from node to node, because a
later `where` or ReLU may drop it: only one that arrives at a leaf counts.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ....records.autograd import NonFinite
from ...compat import nodes
from ...compat.compiler import never_compiled
from ...compat.modes import unobserved
from ...compat.nodes import Node
from ...graph.ops import DISCARDS, LINEAR, can_fail, is_float16_product
from ...tensors.non_finite import level
from ...tensors.readable import floating

Gradients = Sequence[Tensor | None]
Explain = Callable[[Node, Gradients, Tensor], NonFinite]

# A value that is left out of the loss still meets its zero gradient in the ops that made it,
# where 0 * NaN is NaN. The first op that multiplies is nearly always this close.
OPS_BEFORE_A_DISCARD = 4
_NEVER_SPOIL = LINEAR | DISCARDS | {"accumulate_grad", "add", "sub", "rsub", "sum", "mean", "relu"}


def every_candidate(graph: Sequence[Node]) -> list[int]:
    return [i for i, node in enumerate(graph) if not nodes.is_leaf(node)]


def likely_candidates(graph: Sequence[Node]) -> list[int]:
    """The positions of the nodes that are worth a hook on every step."""
    if any(map(is_float16_product, graph)):  # with no scaler, any product or cast can overflow
        return [i for i, node in enumerate(graph) if nodes.op(node) not in _NEVER_SPOIL]
    chosen = {node for node in graph if can_fail(node)}
    front = [node for node in graph if nodes.op(node) in DISCARDS]
    distance = dict.fromkeys(front, 0)
    for node in front:
        for parent, _ in node.next_functions:
            if parent is None or parent in distance or distance[node] >= OPS_BEFORE_A_DISCARD:
                continue
            distance[parent] = distance[node] + (nodes.op(parent) not in LINEAR)
            front.append(parent)
            if nodes.op(parent) not in _NEVER_SPOIL:
                chosen.add(parent)
    return [i for i, node in enumerate(graph) if node in chosen]


class GradientWatch:
    """For gradients on the CPU, where reading one costs no wait."""

    def __init__(self, hooked: list[Node], explain: Explain, fail: Callable[[Exception], None]):
        self.origin: NonFinite | None = None  # of a bad gradient that reached a leaf
        self.latest: NonFinite | None = None  # whether it reached one or not
        self._explain, self._fail = explain, fail
        self._sources: dict[Node, NonFinite] = {}
        self._handles = {node: node.register_hook(self._after_node) for node in hooked}

    def close(self) -> None:
        for handle in self._handles.values():
            handle.remove()
        self._handles.clear()
        self._sources.clear()
        vars(self).pop("_explain", None)  # it holds the graph, in a cycle with this watch

    @never_compiled
    def _after_node(self, outgoing: Gradients, incoming: Gradients) -> None:
        try:
            if self.origin is None:
                self._inspect(outgoing, incoming)
        except Exception as error:  # it would be raised from the script's `backward()`
            self._fail(error)

    @unobserved
    def _inspect(self, outgoing: Gradients, incoming: Gradients) -> None:
        for gradient in outgoing:
            if gradient is not None and not _has_finite_sum(gradient):
                self._follow(nodes.running_node(), outgoing, incoming)
                return

    def _follow(self, node: Node, outgoing: Gradients, incoming: Gradients) -> None:
        edges = zip(node.next_functions, outgoing, strict=True)
        bad = [
            (edge[0], g) for edge, g in edges if edge[0] is not None and g is not None and level(g)
        ]
        if not bad:  # only the sum overflowed
            return
        source = self._sources.get(node)
        if not any(map(level, incoming)):
            source = self.latest = self._explain(node, incoming, bad[0][1])
        if source is None:
            return
        for parent, _ in bad:
            if nodes.is_leaf(parent):
                self.origin = source
            elif self._sources.setdefault(parent, source) and parent not in self._handles:
                self._handles[parent] = parent.register_hook(self._after_node)


def _has_finite_sum(gradient: Tensor) -> bool:
    """The cheapest test there is. A sum can also overflow, so False proves nothing."""
    values = floating(gradient)
    return values is None or math.isfinite(abs(values.sum().item()))


class DeferredWatch:
    """For accelerators: it keeps the largest magnitudes there, to be read only after a fault."""

    def __init__(self, hooked: dict[Node, int], fail: Callable[[Exception], None]):
        self._positions, self._fail = hooked, fail
        self._peaks: list[tuple[int, list[Tensor], list[Tensor]]] = []
        self._handles: list[Any] = [node.register_hook(self._after_node) for node in hooked]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._positions = [], {}

    @never_compiled
    def _after_node(self, outgoing: Gradients, incoming: Gradients) -> None:
        try:
            position = self._positions[nodes.running_node()]
            self._peaks.append((position, _peaks(incoming), _peaks(outgoing)))
        except Exception as error:
            self._fail(error)

    def spoilers(self) -> list[int]:
        """The positions of the nodes that took finite gradients and gave bad ones."""
        return [
            position
            for position, incoming, outgoing in self._peaks
            if any(map(level, outgoing)) and not any(map(level, incoming))
        ]


@unobserved
def _peaks(gradients: Gradients) -> list[Tensor]:
    values = (floating(gradient) for gradient in gradients)
    return [torch.linalg.vector_norm(v, math.inf) for v in values if v is not None and v.numel()]
