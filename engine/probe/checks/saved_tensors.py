"""Lists what a graph keeps for its backward pass, by module and by op."""

from typing import Any

from torch import Tensor, nn

from ...bounded import BoundedDict
from ...records.autograd import SavedTensor, SavedTensors
from ..compat import nodes, saved
from ..compat.features import Feature
from ..compat.tensors import view_base
from ..graph.saved_bytes import saved_tensors
from ..tensors.readable import address, dtype_name
from ..training.check import Check
from ..training.context import Context
from ..training.events import LiveBackward

MAX_LISTED = 2_000  # the rest, which are smaller, count only in the total
MAX_REMEMBERED_TRACKS = 1_000
# With batches of varying size every graph differs. After the first few, listing waits its turn.
FREE_LISTINGS = 8
INCOME_SHARE = 0.1
COST_A_NODE = 0.2
LEAST_COST = 40.0  # so that even a tiny model is listed only every few hundred steps
_SAME_WEIGHT = ("t", "transpose", "view", "to_copy")  # autocast saves its copy of a weight


class SavedTensorCheck(Check):
    name = "saved tensors by module"
    needs = (Feature.SAVED_TENSORS,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sent: BoundedDict[tuple[int, ...], object] = BoundedDict(MAX_REMEMBERED_TRACKS)
        self._pace = context.pace(share=INCOME_SHARE, free_turns=FREE_LISTINGS)

    def backward_began(self, backward: LiveBackward) -> None:
        size, kept = len(backward.graph.nodes), backward.saved
        tracks = tuple(track.id for track in backward.facts.tracks)
        last = self._sent.get(tracks)
        if last == (size, kept.total):
            return
        is_first = last is None and len(self._sent) < MAX_REMEMBERED_TRACKS
        if self._pace.due(max(LEAST_COST, COST_A_NODE * size)) or is_first:
            self._sent[tracks] = (size, kept.total)
            self.context.emit(
                SavedTensors(
                    step=backward.facts.step,
                    tracks=list(tracks),
                    tensors=self._list(backward),
                    saved_bytes=kept.total or 0,
                    blind_spots=sorted(kept.blind_spots),
                )
            )

    def _list(self, backward: LiveBackward) -> list[SavedTensor]:
        """A storage that several ops save goes to the first of them."""
        graph = backward.graph.nodes
        sites = self.loop.sites_in(graph, backward.layout)
        weights = {id(tensor) for tensor in backward.tensors}
        found: dict[int, SavedTensor] = {}
        for node in sorted(graph, key=nodes.number):
            for op, tensor in saved_tensors(node, saved.tensors(node), set()):
                if address(tensor) not in found:
                    found[address(tensor)] = SavedTensor(
                        module=sites.site(node).module or "",
                        op=op or nodes.forward_name(node),
                        shape=list(tensor.shape),
                        dtype=dtype_name(tensor.dtype),
                        saved_bytes=tensor.untyped_storage().nbytes(),
                        is_weight=_is_weight(tensor, weights),
                    )
        return sorted(found.values(), key=lambda entry: -entry.saved_bytes)[:MAX_LISTED]


def _is_weight(tensor: Tensor, weights: set[int]) -> bool:
    base: Any = tensor if (viewed := view_base(tensor)) is None else viewed
    edge = nodes.edge_of(base)
    node = edge and edge[0]
    while node is not None and nodes.op(node) in _SAME_WEIGHT:
        node = node.next_functions[0][0]
    if node is not None and nodes.is_leaf(node):
        base = node.variable
    return isinstance(base, nn.Parameter) or id(base) in weights
