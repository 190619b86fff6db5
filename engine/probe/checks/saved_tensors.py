"""Lists what a graph keeps for its backward pass, by module and by op."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ...records.autograd import SavedTensor, SavedTensors
from ..compat import nodes
from ..graph.sites import Sites
from ..graph.walk import saved_tensors
from ..tensors.non_finite import dtype_name
from ..training.check import BackwardPass, Check

if TYPE_CHECKING:
    from ..session import Probe

MAX_LISTED = 2_000  # the rest, which are smaller, count only in the total
MAX_REMEMBERED_TRACKS = 1_000
# With batches of varying size every graph differs. After the first few, listing waits its turn.
FREE_LISTINGS = 8
TIME_SHARE = 0.003
MIN_INTERVAL_S = 1.0
_SAME_WEIGHT = ("t", "transpose", "view", "to_copy")  # autocast saves its copy of a weight


class SavedTensorCheck(Check):
    name = "saved tensors by module"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self._sent: dict[tuple[int, ...], tuple[int, int]] = {}
        self._listings = 0
        self._next_at = 0.0

    def before_backward(self, backward: BackwardPass) -> None:
        graph = backward.graph
        tracks = tuple(track.id for track in backward.tracks)
        summary = (len(graph.nodes), graph.saved_bytes)
        last = self._sent.get(tracks)
        if last == summary:
            return
        started = time.perf_counter()
        is_free = self._listings < FREE_LISTINGS or (
            last is None and self._listings < MAX_REMEMBERED_TRACKS
        )
        if not is_free and started < self._next_at:
            return
        self.probe.emit(
            SavedTensors(
                step=backward.step,
                tracks=list(tracks),
                tensors=self._list(backward),
                saved_bytes=graph.saved_bytes,
                blind_spots=sorted(graph.blind_spots),
            )
        )
        if len(self._sent) >= MAX_REMEMBERED_TRACKS:
            self._sent.clear()
        self._sent[tracks] = summary
        self._listings += 1
        self._next_at = started + max(MIN_INTERVAL_S, (time.perf_counter() - started) / TIME_SHARE)

    def _list(self, backward: BackwardPass) -> list[SavedTensor]:
        """A storage that several ops save goes to the first of them."""
        graph = backward.graph.nodes
        sites = self.probe.check(Sites)
        where = sites and sites.map_of(graph, sites.thread.layout)
        weights = {id(tensor) for tensor in backward.tensors}
        found: dict[int, SavedTensor] = {}
        for node in sorted(graph, key=lambda node: node._sequence_nr()):
            for op, tensor in saved_tensors(node, set()):
                storage = tensor.untyped_storage()
                if storage._cdata not in found:
                    found[storage._cdata] = SavedTensor(
                        module=(where and where.site(node).module) or "",
                        op=op or nodes.forward_name(node),
                        shape=list(tensor.shape),
                        dtype=dtype_name(tensor.dtype),
                        saved_bytes=storage.nbytes(),
                        is_weight=_is_weight(tensor, weights),
                    )
        return sorted(found.values(), key=lambda entry: -entry.saved_bytes)[:MAX_LISTED]


def _is_weight(tensor: Tensor, weights: set[int]) -> bool:
    base: Any = tensor if tensor._base is None else tensor._base
    edge = nodes.edge_of(base)
    node = edge and edge[0]
    while node is not None and nodes.op(node) in _SAME_WEIGHT:
        node = node.next_functions[0][0]
    if node is not None and nodes.is_leaf(node):
        base = node.variable
    return isinstance(base, nn.Parameter) or id(base) in weights
