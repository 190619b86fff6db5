"""Weighs parameters before and after optimizer steps, and gives each step its own part."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..tensors.readback import Readback
from ..tensors.snapshot import Snapshot
from .parameters import Param, gradients_of, with_gradient

# A CPU is slow to read more weights than this. Between whole reads, a norm follows its sample's.
MAX_WHOLE_ELEMENTS = 1 << 24
MAX_SKIMS = 7


class Deltas(NamedTuple):
    """The last three are empty if the weights could not be read."""

    params: list[Param]
    delta_norms: list[float]
    weight_norms: list[float]
    estimated: list[int]  # ids

    def of(self, params: list[Param]) -> tuple[list[float], list[float]]:
        """The two norms of each, or empty lists unless all were measured."""
        if params == self.params or not self.delta_norms:
            return self.delta_norms, self.weight_norms
        position = {param: at for at, param in enumerate(self.params)}
        places = [position[param] for param in params] if position.keys() >= set(params) else []
        return [self.delta_norms[at] for at in places], [self.weight_norms[at] for at in places]


Report = Callable[[Deltas], None]


class Weighing:
    def __init__(
        self, params: list[Param], tensors: list[Tensor], sparse: dict[int, Tensor] | None = None
    ) -> None:
        self.params, self._tensors = params, tensors
        self.snapshot = Snapshot(tensors, sparse or {})
        self._unclaimed: set[Param] | None = None
        self._askers: list[tuple[list[Param], Report]] = []

    def admits(self, params: list[Param]) -> bool:
        """For a weighing that steps share: it has these, and no other step has moved them."""
        if self._unclaimed is None:
            self._unclaimed = set(self.params)
        is_admitted = self._unclaimed.issuperset(params)
        self._unclaimed.difference_update(params)
        return is_admitted

    def ask(self, params: list[Param], report: Report) -> None:
        self._askers.append((params, report))

    def finish(self, readback: Readback) -> None:
        params, askers, is_shared = self.params, self._askers, self._unclaimed is not None
        large, skimmed = self.snapshot.sampled, self.snapshot.skimmed
        sampled = [params[index].id for index in large]

        def arrived(deltas: list[float], norms: list[float]) -> None:
            for index in large if norms else ():
                param = params[index]
                param.norm, param.skims = norms[index], param.skims + 1 if index in skimmed else 0
            whole = Deltas(params, deltas, norms, sampled if deltas else [])
            position = {param: at for at, param in enumerate(params)} if is_shared else {}
            for own, report in askers:
                report(_part(whole, own, position) if is_shared and deltas else whole)

        self.snapshot.measure(readback, self._tensors, arrived, self._known() if large else {})

    def _known(self) -> dict[int, float]:
        """The norms of the large weights that may be skimmed on this step, by index."""
        on_host = [index for index in self.snapshot.sampled if self._tensors[index].is_cpu]
        if sum(self._tensors[index].numel() for index in on_host) <= MAX_WHOLE_ELEMENTS:
            return {}
        params = ((index, self.params[index]) for index in on_host)
        return {
            at: p.norm for at, p in params if p.norm and p.norm < math.inf and p.skims < MAX_SKIMS
        }


def _part(whole: Deltas, params: list[Param], position: dict[Param, int]) -> Deltas:
    return Deltas(
        params,
        [whole.delta_norms[position[param]] for param in params],
        [whole.weight_norms[position[param]] for param in params],
        [param.id for param in params if param.id in whole.estimated],
    )


def weighing_of(
    optimizer: Any, params: list[Param], tensors: list[Tensor], has_closure: bool
) -> Weighing:
    """Of those that the optimizer is about to move."""
    grads = gradients_of(tensors)
    moving = with_gradient(grads)
    if has_closure:
        moving = sorted({*moving, *(at for at, t in enumerate(tensors) if t.requires_grad)})
    if len(moving) < len(tensors):
        params, tensors = [params[i] for i in moving], [tensors[i] for i in moving]
        grads = [grads[i] for i in moving]
    sparse = {at: grad for at, grad in enumerate(grads) if grad is not None and grad.is_sparse}
    # Momentum goes on moving the rows that earlier gradients named.
    if sparse and (has_closure or any(group.get("momentum") for group in optimizer.param_groups)):
        sparse = {}
    return Weighing(params, tensors, sparse)
