"""Reads a loss's labels, each with the weight that it has in the gradient.

A hook gets the gradient that reaches the loss's node, so any mask, mean or factor that follows is
accounted for, and so is `backward(gradient)`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...compat.compiler import is_autograd_compiled
from ...graph.labels import LabelLoss, Target
from ...tensors.readable import readable
from ...training.context import Context

MAX_LABELS = 1 << 19  # of one loss; more would take too long to bring to the host


class Labels(NamedTuple):
    """Both are flat."""

    ids: Tensor
    weights: Tensor  # 0 for a label that does not count


Then = Callable[[Labels], None]


class LabelWeights:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._watched: list[tuple[LabelLoss, list[Any], Any, Then]] = []

    def watch(self, loss: LabelLoss, then: Then) -> None:
        """Before the pass. `then` is not called if the pass never runs the loss's node."""
        if can_read(loss.target.ids) and not is_autograd_compiled():
            gradients: list[Any] = []
            self._watched.append(
                (loss, gradients, loss.node.register_prehook(gradients.extend), then)
            )

    def read(self) -> None:
        """After the pass."""
        for loss, gradients, _, then in self._watched:
            if gradients and (gradient := readable(gradients[0])) is not None:
                read_labels(self._context, loss.target, gradient, then)
        self.forget()

    def forget(self) -> None:
        while self._watched:
            self._watched.pop()[2].remove()


def can_read(ids: Tensor | None) -> bool:
    return ids is not None and 0 < ids.numel() <= MAX_LABELS


def read_labels(context: Context, target: Target, gradient: Tensor | None, then: Then) -> None:
    """With no gradient, the loss itself has weight 1."""
    ignore_index, is_mean = target.ignore_index, target.is_mean
    parts = {"ids": target.ids, "gradient": gradient, "classes": target.class_weights}
    copies = {name: part.detach().clone() for name, part in parts.items() if part is not None}
    names = list(copies)

    def arrived(arrays: Sequence[Tensor]) -> None:
        read = {name: array.ravel() for name, array in zip(names, arrays, strict=True)}
        ids = read["ids"]
        counts = ids != (math.nan if ignore_index is None else ignore_index)
        if (classes := read.get("classes")) is not None:
            counts &= classes.index_select(0, ids.long().clamp(0, len(classes) - 1)) != 0
        each = read["gradient"] if "gradient" in read else ids.new_ones(1)
        if len(each) in (1, len(ids)):  # not so if only one of them is a shard
            divisor = max(int(counts.count_nonzero()), 1) if is_mean else 1
            then(Labels(ids, (each / divisor).where(counts, 0.0)))

    context.read_tensors(list(copies.values()), arrived)
