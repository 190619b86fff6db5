"""Finds the losses of a graph that score class labels, and what each was given."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..compat import nodes, saved
from ..compat.nodes import Edge, Node
from ..tensors.readable import readable
from .layouts import Layout
from .ops import names
from .sources import MOVES, RESHAPES, input_of, is_from_leaf, op_at, shape_at, source

NLL = names("nll_loss nll_loss2d")  # `cross_entropy` is one of these over `log_softmax`
BINARY = names("binary_cross_entropy binary_cross_entropy_with_logits")
BY_HAND = names("gather index")
_TO_HEAD = RESHAPES | names("log_softmax softmax sigmoid log")
_WEIGHT_INPUT = {"addmm": 2, "mm": 1, "convolution": 1}
_MEAN = 1  # as ATen numbers its reductions


class Target(NamedTuple):
    """It holds the script's tensors, so it must not outlive the pass."""

    ids: Tensor | None  # None if a checkpoint or a pack hook hides them
    ignore_index: int | None = None
    class_weights: Tensor | None = None
    is_mean: bool = False


class LabelLoss(NamedTuple):
    node: Node
    scores: Edge
    classes: int  # 1 for a binary loss, and 0 where a fused one hides them
    target: Target


def label_losses(graph: Sequence[Node], layout: Layout, ops: frozenset[str]) -> Iterator[LabelLoss]:
    """`ops` are among `NLL`, `BINARY` and `BY_HAND`."""
    totals = layout.positions_of({"logsumexp"}) if ops & BY_HAND else ()
    normalized = {source(input_of(graph[at])) for at in totals}
    for node in map(graph.__getitem__, sorted(layout.positions_of(ops))):
        scores = input_of(node)
        if scores is None or not (op := op_at((node, 0))):
            continue
        if op in BY_HAND:
            yield from _picked(node, scores, normalized)
            continue
        held, shape = saved.tensors(node), shape_at(scores)
        if op in BINARY:
            yield LabelLoss(node, scores, 1, Target(readable(held.get("target"))))
        elif shape and all(shape):
            target = Target(
                readable(held.get("target")),
                saved.setting(node, "ignore_index"),
                readable(held.get("weight")),
                saved.setting(node, "reduction") == _MEAN,
            )
            yield LabelLoss(node, scores, shape[:2][-1], target)


def _picked(node: Node, scores: Edge, normalized: set[Edge | None]) -> Iterator[LabelLoss]:
    """For `log_probs.gather(-1, labels[..., None])` and `log_probs[rows, labels]`. Logits may be
    picked too, if their `logsumexp` is taken beside that."""
    origin, shape = source(scores, MOVES | {"neg"}), shape_at(scores)
    is_likelihood = op_at(origin) in ("log_softmax", "log") or origin in normalized
    if len(shape) < 2 or not all(shape) or not is_likelihood:
        return
    held: Any = saved.tensors(node)
    if nodes.op(node) == "gather":
        is_one_a_row = shape_at((node, 0)) == (*shape[:-1], 1)
        target = held.get("index")
    else:
        indices = held.get("indices", [])
        is_one_a_row = len(indices) == len(shape) == 2 and shape_at((node, 0)) == shape[:1]
        target = indices[-1] if is_one_a_row and all(i is not None for i in indices) else None
    if is_one_a_row and (labels := readable(target)) is not None:
        yield LabelLoss(node, scores, shape[-1], Target(labels))


def head_of(loss: LabelLoss) -> Tensor | None:
    """The weight of the layer that gives one score for each class, if the loss gets those as they
    are. Contrastive and ranking losses have no such layer."""
    # Some rows may be picked, as the last token's. A binary loss may leave the rest to others.
    edge = source(loss.scores, _TO_HEAD | {"index", "select"} if loss.classes > 1 else _TO_HEAD)
    if edge and op_at(edge) == "add" and is_from_leaf(input_of(edge[0], 1)):  # the bias, by itself
        edge = source(input_of(edge[0]), RESHAPES)
    if edge is None or shape_at(edge)[1:2] != (loss.classes,):
        return None
    return weight_of(edge[0])


def weight_of(node: Node) -> Tensor | None:
    """For the op of a linear or convolutional layer whose weight is trained."""
    index = _WEIGHT_INPUT.get(op_at((node, 0)))
    edge = None if index is None else source(input_of(node, index), RESHAPES)
    return edge[0].variable if edge and nodes.is_leaf(edge[0]) else None


def uses_of(weight: Tensor, graph: Sequence[Node], layout: Layout) -> int:
    """How often a layer with this weight was called."""
    return sum(weight_of(graph[at]) is weight for at in layout.positions_of(_WEIGHT_INPUT.keys()))
