"""Copies from a call of a loss function what is needed to score a constant prediction on it."""

from typing import Literal, NamedTuple

from torch import Tensor

from ....records.base import Place
from ...tensors.readable import plain
from ...tensors.sampling import spread_sample
from ...training.events import LossCall

MAX_VALUES = 1 << 15  # of one target; a larger one is sampled
MAX_CLASSES = 300_000  # a count is kept for each
Family = Literal["classes", "binary", "squared", "robust"]
FAMILIES: dict[str, Family] = {
    "cross_entropy": "classes",
    "nll_loss": "classes",
    "binary_cross_entropy": "binary",
    "binary_cross_entropy_with_logits": "binary",
    "mse_loss": "squared",
    "l1_loss": "robust",
    "smooth_l1_loss": "robust",
    "huber_loss": "robust",
}


class Terms(NamedTuple):
    """How a call scores a prediction."""

    function: str
    place: Place | None
    is_mean: bool
    size: int  # of the whole target
    dims: int
    classes: int
    ignored: int  # the label that does not count
    smoothing: float
    bend: float  # the error at which a robust loss turns from a square into a line


class Copy(NamedTuple):
    terms: Terms
    # The loss, the targets, and the weights of the classes or of positives if there are any.
    # Class indices have one dimension, and other targets have rows and columns.
    tensors: list[Tensor]


def copy_of(call: LossCall) -> Copy | None:
    """None if a constant prediction's loss cannot be worked out for this call."""
    family, given = FAMILIES.get(call.function), call.arguments
    if family is None or given.get("size_average") is not None or given.get("reduce") is not None:
        return None
    prediction, target, loss = map(plain, (given["input"], given["target"], call.loss))
    if prediction is None or target is None or loss is None:
        return None
    if family in ("squared", "robust") and not prediction.requires_grad:
        prediction, target = target, prediction  # their order makes no difference to the loss
    if target.requires_grad or not prediction.dim():
        return None
    weights = given.get("weight" if family == "classes" else "pos_weight")
    classes = prediction.shape[min(1, prediction.dim() - 1)] if family == "classes" else 0
    if family != "classes":
        is_plain = given.get("weight") is None and target.shape == prediction.shape
        values = _rows(target) if is_plain else None
    elif classes > MAX_CLASSES:
        values = None
    elif target.is_floating_point():
        values = _some_rows(target) if target.dim() == 2 else None
    else:
        values = spread_sample(target, MAX_VALUES) if target.numel() > MAX_VALUES else target
        values = values.reshape(-1)
    if values is None:
        return None
    tensors = [loss.sum(), values.clone()]
    if weights is not None:
        if plain(weights) is None or weights.numel() not in (1, classes or values.shape[1]):
            return None
        tensors.append(weights.reshape(-1).clone())
    terms = Terms(
        call.function,
        call.place,
        given["reduction"] == "mean",
        target.numel(),
        target.dim(),
        classes,
        given.get("ignore_index", -1),
        given.get("label_smoothing", 0.0),
        given.get("delta", given.get("beta", 0.0)),
    )
    return Copy(terms, tensors)


def _rows(target: Tensor) -> Tensor:
    """Where one row is too large, all values count as one column."""
    if target.numel() > MAX_VALUES * len(target):
        return spread_sample(target, MAX_VALUES).reshape(-1, 1)
    rows = _some_rows(target)
    return rows.reshape(len(rows), -1)


def _some_rows(target: Tensor) -> Tensor:
    return target[:: -(-target.numel() // MAX_VALUES)]
