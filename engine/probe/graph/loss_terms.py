"""Works out each row's own loss from what the nodes of a loss have saved."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..compat import nodes, saved
from ..compat.nodes import Node
from ..tensors.readable import is_plain

MAX_TERMS = 4
MAX_LINKS = 12  # between the root and a loss
PIECE = 1 << 20  # elements that are worked on at once, so that peak memory does not grow
_REDUCING = {"sum", "mean"}
_KEEPING_ORDER = {"to_copy", "view", "unsafe_view", "reshape_alias", "squeeze", "clone", "neg"}
_ON_LOGITS = {"log_softmax", "sigmoid", "log", "softmax", "to_copy", "clone", "squeeze"}
_MEAN = 1  # as a node saves its reduction
_NO_REDUCTION: Any = {"reduction": "none"}
_CLASS_LOSSES = ("nll_loss", "nll_loss2_d", "nll_loss2d")

# Each takes the node's settings and its saved tensors, and gives the loss of each element.
_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "mse_loss": lambda _, self, target: (self - target).square(),
    "smooth_l1_loss": lambda settings, self, target: functional.smooth_l1_loss(
        self, target, beta=settings["beta"], **_NO_REDUCTION
    ),
    "huber_loss": lambda settings, self, target: functional.huber_loss(
        self, target, delta=settings["delta"], **_NO_REDUCTION
    ),
    "soft_margin_loss": lambda _, self, target: functional.softplus(-self * target),
    "binary_cross_entropy": lambda _, self, target, weight=1: (
        -weight * (target * self.log().clamp(-100) + (1 - target) * (-self).log1p().clamp(-100))
    ),
    "binary_cross_entropy_with_logits": lambda _, self, target, **weights: (
        functional.binary_cross_entropy_with_logits(self, target, **weights, **_NO_REDUCTION)
    ),
    # These three are losses only as the last op before a mean or a sum.
    "abs": lambda _, self: self.abs(),
    "pow": lambda settings, self: self.pow(settings["exponent"]),
    "soft_targets": lambda _, self, target: -self * target,
}


class Term(NamedTuple):
    """One of the losses that add up to what a backward starts from. It holds no node."""

    op: str
    tensors: dict[str, Tensor]
    settings: dict[str, Any]
    shape: torch.Size  # of its elements' losses
    rows: int  # the first dimension, before any flattening of batch and time
    mask: Tensor | None  # by which the script multiplies the elements' losses
    factors: list[Tensor]  # the numbers by which it multiplies their total

    @property
    def is_over_classes(self) -> bool:
        return self.op in _CLASS_LOSSES

    @property
    def is_averaged(self) -> bool:
        """By its own node. A mean that the script takes is among the factors."""
        return self.settings.get("reduction") == _MEAN

    def counted(self) -> Tensor:
        """For a loss over classes: which of the targets count."""
        counts = self.tensors["target"] != self.settings["ignore_index"]
        return counts if self.mask is None else counts & (self.mask.reshape(self.shape) != 0)

    def by_row(self, rows: int) -> Tensor:
        """Each row's total loss, and beneath those the weight of what counts in each."""
        step = max(1, PIECE * self.shape[0] // self.shape.numel())
        pieces = [self._totals(slice(at, at + step)) for at in range(0, self.shape[0], step)]
        return torch.cat(pieces, 1).reshape(2, rows, -1).sum(2)

    def _totals(self, part: slice) -> Tensor:
        if self.is_over_classes:
            losses, weights = self._class_losses(part)
        else:
            given = {k: _wide(t.expand(self.shape)[part]) for k, t in self.tensors.items()}
            losses = _ELEMENTWISE[self.op](self.settings, **given)
            share = 1 / self.shape[self.settings["dim"]] if self.op == "soft_targets" else 1
            weights = torch.full_like(losses, share)
        if self.mask is not None:
            mask = self.mask.reshape(self.shape)[part]
            losses, weights = losses * mask, weights * (mask != 0)
        return torch.stack([each.reshape(len(each), -1).sum(1) for each in (losses, weights)])

    def _class_losses(self, part: slice) -> tuple[Tensor, Tensor]:
        scores, target = self.tensors["self"][part], self.tensors["target"][part].long()
        counts = target != self.settings["ignore_index"]
        target = target * counts
        losses = -_wide(scores.gather(1, target.unsqueeze(1)).squeeze(1))
        weights = counts.to(losses.dtype)
        if "weight" in self.tensors:
            weights = weights * self.tensors["weight"][target]
        return torch.where(counts, losses * weights, 0), weights


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.float64 else tensor.float()


def loss_terms(roots: Sequence[Any]) -> list[tuple[Node, Term]]:
    """While the saved tensors can be read. A part of the loss that cannot be told is left out."""
    edges = (nodes.edge_of(root) for root in roots if isinstance(root, Tensor))
    found = (term for edge in edges if edge for term in _beneath(edge[0], [], None, MAX_LINKS))
    return [term for _, term in zip(range(MAX_TERMS), found, strict=False)]


def _inputs(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def _beneath(
    node: Node, factors: list[Tensor], mask: Tensor | None, links: int, is_reduced: bool = False
) -> Iterator[tuple[Node, Term]]:
    op, inputs = nodes.op(node), _inputs(node)
    if not links or nodes.is_custom(node):
        return
    if op in _CLASS_LOSSES or op in _ELEMENTWISE:
        is_loss = op not in ("abs", "pow") or (is_reduced and not nodes.is_leaf(inputs[0]))
        if is_loss and (term := _term(node, op, saved.tensors(node), factors, mask)):
            yield node, term
        return
    if op in ("mul", "div"):
        is_first = node.next_functions[0][0] is not None
        if len(inputs) != 1 or (op == "div" and not is_first):
            return
        constant: Any = saved.tensors(node).get("other" if is_first else "self")
        if constant is not None and not is_plain(constant):
            return
        if constant is not None and constant.numel() == 1:
            factors = [*factors, constant if op == "mul" else constant.float().reciprocal()]
        elif constant is not None and op == "mul" and nodes.op(inputs[0]) == "log_softmax":
            given = {"self": saved.tensors(inputs[0]).get("result"), "target": constant}
            if term := _term(inputs[0], "soft_targets", given, factors, mask):
                yield inputs[0], term
            return
        elif constant is not None:
            if op == "div" or mask is not None:
                return
            mask = constant
    elif op == "mean":
        settings = saved.settings(node)
        sizes = settings.get("self_sym_sizes", ())
        count = math.prod(
            sizes[dim] for dim in sizes and (settings.get("dim") or range(len(sizes)))
        )
        factors = [*factors, torch.tensor(1 / max(count, 1), device="cpu")]
    elif op not in ("add", "stack", *_REDUCING, *_KEEPING_ORDER):
        return
    for child in inputs[:MAX_TERMS]:
        yield from _beneath(child, factors, mask, links - 1, is_reduced or op in _REDUCING)


def _term(
    node: Node, op: str, tensors: dict[str, Any], factors: list[Tensor], mask: Tensor | None
) -> Term | None:
    tensors.pop("total_weight", None)
    tensors.pop("result", None)
    if "self" not in tensors or not all(map(is_plain, tensors.values())):
        return None
    settings, scores = saved.settings(node), tensors["self"]
    if op == "pow" and settings.get("exponent") != 2:
        return None
    if op not in ("abs", "pow") and "target" not in tensors:
        return None
    if op in _CLASS_LOSSES:
        shape = tensors["target"].shape if scores.dim() > 1 else torch.Size()
    else:
        shape = scores.shape
    if not shape or any(t.dim() > scores.dim() for t in tensors.values()):
        return None
    if mask is not None and mask.numel() != shape.numel():
        return None
    tensors = {name: tensor.detach() for name, tensor in tensors.items()}
    return Term(op, tensors, settings, shape, _rows(node, shape[0]), mask, factors)


def _rows(node: Node, length: int) -> int:
    """`logits.view(-1, classes)` has saved the shape that it flattened."""
    for _ in range(MAX_LINKS):
        if not (inputs := _inputs(node)):
            break
        node = inputs[0]
        op = nodes.op(node)
        if op in ("view", "unsafe_view", "reshape_alias"):
            sizes = saved.settings(node).get("self_sym_sizes", ())
            if any(math.prod(sizes[:dims]) == length for dims in range(2, len(sizes) + 1)):
                return int(sizes[0])
        elif op not in _ON_LOGITS:
            break
    return length
