"""Finds the labels of a loss that is fused with the head, as Liger's and TRL's are.

The graph does not show them. But a causal model of transformers is given them as `labels`, and
scores each position against the label after it.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...compat import nodes
from ...graph.labels import LabelLoss, Target
from ...script.arguments import IGNORED_LABEL
from ...script.frames import is_user_class
from ...script.naming import submodules
from ...script.variables import is_a
from ...tensors.readable import readable
from ...training.events import LayerCall
from .weights import can_read


class GivenLabels(NamedTuple):
    model: weakref.ref[nn.Module]
    ids: Tensor  # our own copy, shifted
    outputs: set[int]  # the numbers of the nodes that gave a loss, or a score for each label


def given_labels(call: LayerCall, output: Any) -> GivenLabels | None:
    labels = readable(call.kwargs.get("labels"))
    if labels is None or labels.dim() != 2 or labels.is_floating_point() or not can_read(labels):
        return None
    is_of_transformers = any(kind.__name__ == "ModelOutput" for kind in type(output).__mro__)
    if not (is_of_transformers and is_a(output, dict) and call.kwargs.get("shift_labels") is None):
        return None
    ids = labels[:, 1:]
    tensors = (value for value in dict.values(output) if is_a(value, Tensor))
    edges = (nodes.edge_of(tensor) for tensor in tensors if tensor.shape in ((), ids.shape))
    outputs = {nodes.number(edge[0]) for edge in edges if edge and edge[1] == 0}
    return GivenLabels(weakref.ref(call.module), ids.clone(), outputs) if outputs else None


def fused_loss(given: GivenLabels, graph: Sequence[nodes.Node]) -> LabelLoss | None:
    model = given.model()
    if model is None or any(_may_shift_otherwise(part) for _, part in submodules(model)):
        return None
    used = [node for node in graph if nodes.number(node) in given.outputs]
    if not used:
        return None
    first = min(used, key=nodes.number)  # the scores come before the loss that sums them
    return LabelLoss(first, (first, 0), 0, Target(given.ids, IGNORED_LABEL))


def _may_shift_otherwise(part: nn.Module) -> bool:
    config = getattr(vars(part).get("config"), "__dict__", {})
    return is_user_class(type(part)) or config.get("is_encoder_decoder") is True
