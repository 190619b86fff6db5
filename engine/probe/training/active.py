"""Which of an optimizer's parameters have a gradient. Most steps have the same as the last."""

import itertools
import operator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .parameters import Param, Track, gradients_of, ids_of

_is_sparse = operator.attrgetter("is_sparse")
_NONE = itertools.repeat(None)


@dataclass(slots=True)
class Active:
    """Many steps share its lists, so nothing may change them."""

    among: list[Param]
    flags: list[bool]  # one for each of `among`
    indices: list[int]
    params: list[Param]
    ids: list[int]
    elements: int  # of the dense gradients: a step does little with the table behind a sparse one

    def pick(self, items: list[Any]) -> list[Any]:
        return items if self.params is self.among else list(itertools.compress(items, self.flags))


class _Latest:
    active: Active | None = None


def active_of(track: Track, params: list[Param], tensors: list[Tensor]) -> tuple[Active, list[Any]]:
    """With the gradients of all the `tensors`."""
    grads, latest = gradients_of(tensors), track.state(_Latest)
    flags, active = list(map(operator.is_not, grads, _NONE)), latest.active
    if active is None or active.among is not params or active.flags != flags:
        indices = list(itertools.compress(itertools.count(), flags))
        own = params if len(indices) == len(params) else list(itertools.compress(params, flags))
        dense = itertools.filterfalse(_is_sparse, itertools.compress(grads, flags))
        elements = sum(map(Tensor.numel, dense))
        active = latest.active = Active(params, flags, indices, own, ids_of(own), elements)
    return active, grads
