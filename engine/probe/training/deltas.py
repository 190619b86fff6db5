"""Weighs parameters before and after optimizer steps, and gives each step its own part."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..tensors.readback import Readback
from ..tensors.snapshot import Snapshot
from .parameters import Param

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
        if params is self.params or params == self.params or not self.delta_norms:
            return self.delta_norms, self.weight_norms
        position = {param: at for at, param in enumerate(self.params)}
        places = [position[param] for param in params] if position.keys() >= set(params) else []
        return [self.delta_norms[at] for at in places], [self.weight_norms[at] for at in places]


Report = Callable[[Deltas], None]


class Weighing:
    def __init__(self, params: list[Param], tensors: list[Tensor], by_rows: bool = False) -> None:
        self.params, self._tensors = params, tensors
        self.snapshot = Snapshot(tensors, by_rows)
        self.is_shared = False
        self._unclaimed: dict[Param, bool] = {}
        self._askers: list[tuple[list[Param], Report]] = []

    def admits(self, params: list[Param]) -> bool:
        """For a weighing that steps share: it has these, and no other step has moved them."""
        if not self.is_shared:
            self.is_shared, self._unclaimed = True, dict.fromkeys(self.params, True)
        return all(list(map(self._unclaimed.pop, params, itertools.repeat(False))))

    def ask(self, params: list[Param], report: Report) -> None:
        self._askers.append((params, report))

    def finish(self, readback: Readback) -> None:
        large, skimmed = self.snapshot.sampled, self.snapshot.skimmed
        arrived = functools.partial(
            _arrived, self.params, self._askers, self.is_shared, large, skimmed
        )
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


def _arrived(
    params: list[Param],
    askers: list[tuple[list[Param], Report]],
    is_shared: bool,
    large: list[int],
    skimmed: set[int],
    deltas: list[float],
    norms: list[float],
) -> None:
    estimated = []
    for index in large if norms else ():
        param = params[index]
        param.norm, param.skims = norms[index], param.skims + 1 if index in skimmed else 0
        estimated.append(param.id)
    if not (is_shared and deltas):
        for _, report in askers:
            report(Deltas(params, deltas, norms, estimated))
        return
    delta_of, norm_of = (
        dict(zip(params, each, strict=True)).__getitem__ for each in (deltas, norms)
    )
    for own, report in askers:
        sampled = [param.id for param in own if param.id in estimated] if estimated else []
        report(Deltas(own, list(map(delta_of, own)), list(map(norm_of, own)), sampled))


def weighing_of(optimizer: Any, params: list[Param], tensors: list[Tensor]) -> Weighing:
    """Of these, which the optimizer is about to move by the gradients that they have."""
    for group in optimizer.param_groups:
        if group.get("momentum"):  # it goes on moving the rows that earlier gradients named
            return Weighing(params, tensors)
    return Weighing(params, tensors, by_rows=True)


def weighing_for_closure(params: list[Param], tensors: list[Tensor]) -> Weighing:
    """Of those that may get a gradient."""
    flags = [tensor.requires_grad or tensor.grad is not None for tensor in tensors]
    return Weighing([*itertools.compress(params, flags)], [*itertools.compress(tensors, flags)])
