"""Knows which losses GradScaler has scaled, and which gradients it has unscaled."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..compat.nodes import Node
from ..tensors.readable import scalar
from .parameters import Track

NODES_NEAR_ROOT = 16  # a scaled loss may still be divided, or added to another
_KEY = "torch_tui_scale"


class ScaledLoss(NamedTuple):
    scale: Tensor
    unscaled: Tensor | None  # None unless it is one number


class Scaling:
    def __init__(self) -> None:
        self.scale: float | None = None  # of the latest backward
        self.unscaled: set[Track] = set()  # since that backward
        self._is_in_use = False

    def mark(self, loss: Tensor, scaled: Tensor, scale: Tensor) -> None:
        node: Node = scaled.grad_fn
        if node is not None:
            self._is_in_use = True
            node.metadata[_KEY] = ScaledLoss(scale, scalar(loss.detach()))

    def find(self, graph: Sequence[Node]) -> ScaledLoss | None:
        near = graph[:NODES_NEAR_ROOT] if self._is_in_use else ()
        return next(filter(None, (node.metadata.get(_KEY) for node in near)), None)
