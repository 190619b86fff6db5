"""Tells whether two passes computed the same. Any two NaN losses look alike, so those are compared
by the last finite values that their graphs had saved."""

import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..compat import nodes, saved
from ..compat.nodes import Node
from ..compat.tensors import view_base
from ..graph.walk import walk
from ..script.variables import tensors_in, variables
from ..tensors.non_finite import level
from ..tensors.readable import is_plain

MAX_TENSORS = 32
MAX_ELEMENTS = 1 << 22  # larger tensors are passed over, since the device may be nearly full
_PARTLY_WRITTEN = {("ctc_loss", "result1")}  # the rest is whatever the memory held before

Match = Literal["exact", "close", "different"]
# For each tensor: its size, a checksum of its bits in any order, and its finite values' total size.
Evidence = list[tuple[int, int, float]]


def of_graph(graph: Sequence[Node], limit: int = MAX_TENSORS) -> Evidence:
    """Of the activations nearest the loss that are not all NaN, Inf or 0. It drains the device."""
    found = (_summary(tensor) for tensor in _activations(graph))
    return list(itertools.islice((summary for summary in found if summary[2]), limit))


def of_frames(frames: Sequence[FrameType], limit: int = MAX_TENSORS) -> Evidence:
    """For a script that has ended before its backward: that of its newest bad tensor's graph."""
    scopes = [*map(variables, frames)] or [getattr(sys.modules.get("__main__"), "__dict__", {})]
    tensors = (tensor for scope in scopes for _, tensor in tensors_in(scope))
    bad = [edge[0] for tensor in tensors if (edge := nodes.edge_of(tensor)) and level(tensor)]
    return of_graph(walk([max(bad, key=nodes.number)]).nodes, limit) if bad else []


def _activations(graph: Sequence[Node]) -> Iterator[Tensor]:
    seen = set()
    for node in graph:
        for name, value in saved.flattened(saved.tensors(node)):
            is_statistic = name.startswith("running_")  # which DDP replaces with rank 0's
            if is_statistic or not (is_plain(value) and value.is_floating_point()):
                continue
            if (nodes.op(node), name) in _PARTLY_WRITTEN:
                continue
            is_weight = nn.Parameter in (type(value), type(view_base(value)))
            place = value.data_ptr(), value.numel()
            if not is_weight and 1 < value.numel() <= MAX_ELEMENTS and place not in seen:
                seen.add(place)
                yield value


def _summary(tensor: Tensor) -> tuple[int, int, float]:
    values = tensor.detach().cpu().float().flatten()
    finite = values.nan_to_num(0.0, 0.0, 0.0)
    checksum = int(finite.view(torch.int32).sum()) + int(values.isfinite().sum())
    return len(values), checksum, float(finite.abs().sum(dtype=torch.float64))


def compare_losses(original: float, replayed: float, tolerance: float) -> Match:
    if original == replayed or (math.isnan(original) and math.isnan(replayed)):
        return "exact"
    return "close" if math.isclose(original, replayed, rel_tol=tolerance) else "different"


def compare(original: Any, replayed: Evidence, tolerance: float) -> Match:
    """Another device, or the trace, may save other tensors for the same ops. So the order is
    ignored, and closeness needs only most of them."""
    checksums = {(size, checksum) for size, checksum, _ in replayed}
    if all((size, checksum) in checksums for size, checksum, _ in original):
        return "exact"
    near = sum(
        any(size == n and math.isclose(total, other, rel_tol=tolerance) for n, _, other in replayed)
        for size, _, total in original
    )
    return "close" if near >= 0.75 * len(original) else "different"
