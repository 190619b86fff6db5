"""Watches one backward pass for the node that turns finite gradients into NaN or Inf.

Hooks take the norms of the gradients at a few nodes, and wait for none. Once the norms have
arrived, a bad gradient is followed along the graph's edges, because a later `where` or ReLU may
drop it: only one that arrives at a leaf counts.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ...compat import nodes, saved
from ...compat.anomaly import stamp_of
from ...compat.compiler import never_compiled
from ...compat.modes import unobserved
from ...compat.nodes import Node
from ...graph.layouts import Layout, Stamp
from ...tensors.norms import Norms
from ...tensors.readable import HALF_TYPES, floating
from ...training.context import Context
from .candidates import Candidates, edges_of

Gradients = Sequence[Tensor | None]

BATCH_BYTES = 4 << 20  # of gradients that are kept to be measured together
MAX_EVIDENCE_BYTES = 4 << 20  # of a pass's tensors that are kept until their norms arrive


@dataclass(slots=True, eq=False)
class Visit:
    """One run of a hooked node. It holds no node, which would hold the weights."""

    position: int
    stamp: Stamp | None
    is_half: bool  # it works in 16 bits
    incoming: int  # the count of its first `norms` that are of incoming gradients
    inputs: dict[str, Any] = field(default_factory=dict)  # these two are only evidence
    gradients: Gradients = ()
    norms: Norms = field(default_factory=list)
    is_opaque: bool = False  # it may work in 16 bits within

    @property
    def bad_edges(self) -> list[int]:
        return [edge for edge, norm in enumerate(self.norms[self.incoming :]) if _is_bad(norm)]

    @property
    def was_given_bad(self) -> bool:
        return any(map(_is_bad, self.norms[: self.incoming]))


def _is_bad(norm: float | None) -> bool:
    return not math.isfinite(norm or 0.0)


class GradientWatch:
    """`inputs_of` gives a node's inputs by name, when its gradient is known to be bad."""

    def __init__(
        self,
        context: Context,
        graph: Sequence[Node],
        layout: Layout,
        candidates: Candidates,
        inputs_of: Callable[[Node], dict[str, Any]],
        fail: Callable[[Exception], None],
    ):
        self.layout = layout
        self.exposed: list[int] = []  # the hooked nodes that have saved a NaN or Inf
        self._context, self._candidates = context, candidates
        self._inputs_of, self._fail = inputs_of, fail
        self._bad: list[Visit] = []  # those that gave a bad gradient, in their order
        self._batch: list[tuple[Visit, Gradients]] = []
        self._batch_bytes = self._evidence_bytes = 0
        self._graph, self._has_visits = graph, False
        self._positions = {graph[position]: position for position in candidates.hooked}
        self._handles = [node.register_hook(self._after_node) for node in self._positions]

    def read_saved(self) -> None:
        """Fills `exposed` by the time that the loss arrives."""
        kept = [
            (position, item)
            for node, position in self._positions.items()
            for _, item in saved.flattened(saved.tensors(node))
            if isinstance(item, Tensor)
        ]
        positions = [position for position, _ in kept]

        def arrived(norms: Norms) -> None:
            bad = (at for at, norm in zip(positions, norms, strict=True) if _is_bad(norm))
            self.exposed = list(dict.fromkeys(bad))

        if kept:
            self._context.read_norms([item for _, item in kept], arrived)

    def close(self) -> None:
        """Lets go of the graph."""
        while self._handles:
            self._handles.pop().remove()
        if self._has_visits and self._graph and not self._candidates.edges:
            self._candidates.edges = edges_of(self._graph, self.layout)
        self._positions, self._graph = {}, ()
        self._measure()

    @never_compiled
    def _after_node(self, outgoing: Gradients, incoming: Gradients) -> None:
        try:
            self._visit(outgoing, incoming)
        except Exception as error:  # it would be raised from the script's `backward()`
            self._fail(error)

    @unobserved
    def _visit(self, outgoing: Gradients, incoming: Gradients) -> None:
        given = [values for gradient in outgoing if (values := floating(gradient)) is not None]
        is_at_hand = all(map(self._context.loop.is_at_hand, given))
        # The cheapest test there is. A sum can also overflow, so failing it proves nothing.
        if is_at_hand and all(math.isfinite(abs(values.sum().item())) for values in given):
            return
        node, gradients = nodes.running_node(), [*incoming, *outgoing]
        inputs = dict(saved.flattened(saved.tensors(node)))
        tensors = [t for t in map(floating, (*gradients, *inputs.values())) if t is not None]
        is_half = any(tensor.dtype in HALF_TYPES for tensor in tensors)
        visit = Visit(self._positions[node], stamp_of(node), is_half, len(incoming))
        visit.is_opaque = nodes.is_opaque(node)
        size = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
        if is_at_hand or self._evidence_bytes + size <= MAX_EVIDENCE_BYTES:
            self._evidence_bytes += size
            inputs = (is_at_hand and self._inputs_of(node)) or inputs
            visit.inputs = {name: floating(value) for name, value in inputs.items()}
            visit.gradients = list(map(floating, gradients))
        self._batch.append((visit, gradients))
        self._has_visits = True
        self._batch_bytes += size
        if is_at_hand or self._batch_bytes > BATCH_BYTES:
            self._measure()

    def _measure(self) -> None:
        batch, self._batch, self._batch_bytes = self._batch, [], 0
        if batch:
            arrived = functools.partial(self._arrived, [(v, len(given)) for v, given in batch])
            self._context.read_norms([g for _, given in batch for g in given], arrived)

    def _arrived(self, visits: list[tuple[Visit, int]], norms: Norms) -> None:
        start = 0
        for visit, count in visits:
            visit.norms, start = norms[start : start + count], start + count
            if visit.bad_edges:
                self._bad.append(visit)
                if visit.was_given_bad:
                    visit.inputs, visit.gradients = {}, ()

    def spoilers(self) -> list[Visit]:
        """Those that took finite gradients and gave bad ones, in their order."""
        return [visit for visit in self._bad if not visit.was_given_bad]

    def reaches_leaf(self, spoiler: Visit, surely: bool) -> bool:
        """`surely`: by a path on which no unwatched node could have dropped it."""
        parents, stoppers, leaves = self._candidates.edges or edges_of(self._graph, self.layout)
        edges: dict[int, list[int]] = dict.fromkeys(self._candidates.hooked, [])
        edges.update((visit.position, visit.bad_edges) for visit in self._bad)
        front, seen = [spoiler.position], {None, spoiler.position}
        for position in front:
            if position in leaves:
                return True
            if surely and position in stoppers and position not in edges:
                continue
            onward = parents[position]
            for edge in edges.get(position, range(len(onward))):
                if (parent := onward[edge]) is not None and parent not in seen:
                    seen.add(parent)
                    front.append(parent)
        return False
