"""Measures how a model does on its first class labels after an optimizer's state is loaded."""

import functools
import math
import operator
import sys
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ....records.base import Place
from ....records.loads import FirstLoss
from ...script.naming import submodules
from ...tensors.readable import PLAIN_CLASSES, local, scalar
from ...training.check import Check
from ...training.context import Context
from ...training.events import LiveBackward, LoopCall, LossCall, OptimizerLoad, WeightsLoad

MAX_CALLS = 8  # of the loss that are pooled; the model soon adapts to its new labels
MAX_STEPS = 8  # after the load, in which such a loss is looked for
ENOUGH_ROWS = 32
ENOUGH_PAIRS = 30  # of rows with one label
MAX_ROWS = 512  # of one call, and fewer if they would hold more than the next
MAX_ELEMENTS = 1 << 20
PADDED_VOCABULARY = 1.1  # a head may be this much wider than its embedding


@dataclass(slots=True, eq=False)
class _Resume:
    step: int
    place: Place | None
    saved_steps: int | None = None
    site: tuple[Place | None, int] | None = None  # the first loss's line and classes
    predicts_tokens: bool = False
    calls: int = 0
    rows: list[list[float]] = field(default_factory=list)  # each one's loss, label and prediction

    def count(self, numbers: list[float]) -> None:
        self.saved_steps = int(numbers[0]) if math.isfinite(numbers[0]) else None


class FirstLossCheck(Check):
    name = "bad-load (first loss)"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._resume: _Resume | None = None
        self._weights: tuple[int, Place | None] = (-1, None)  # the step and line of the last load

    def loop_call(self, call: LoopCall) -> None:
        if isinstance(call, WeightsLoad):
            self._weights = self.loop.step, call.place
        elif isinstance(call, OptimizerLoad) and call.saved.state:
            step, place = self._weights
            resume = _Resume(self.loop.step, place if step == self.loop.step else call.place)
            self._resume, steps = resume, call.saved.state.get("step")
            if isinstance(steps, int | float):
                resume.count([steps])
            elif (tensor := scalar(steps)) is not None:
                self.context.read_numbers([tensor], resume.count)
            self.context.wake()

    def backward_began(self, backward: LiveBackward) -> None:
        if self._resume is None or self.loop.step > self._resume.step + MAX_STEPS:
            self.context.rest(sys.maxsize)

    def loss_computed(self, call: LossCall) -> None:
        resume = self._resume
        if resume is None or call.function not in ("cross_entropy", "nll_loss"):
            return
        scores, labels = call.arguments["input"], call.arguments["target"]
        if resume.calls == MAX_CALLS or not _are_scores_and_labels(scores, labels):
            return
        site = call.place, scores.shape[1]
        if resume.site is None:
            resume.site, resume.predicts_tokens = site, self._is_vocabulary(scores.shape[1])
        if site == resume.site:
            resume.calls += 1
            rows = _rows_of(scores.detach(), labels, call.arguments["ignore_index"])
            self.context.read_tensors(
                [rows], functools.partial(self._arrived, resume, resume.calls)
            )

    def _is_vocabulary(self, classes: int) -> bool:
        parts = (part for model in self.loop.called_models for _, part in submodules(model))
        sizes = (part.num_embeddings for part in parts if isinstance(part, nn.Embedding))
        return any(size <= classes <= PADDED_VOCABULARY * size for size in sizes)

    def _arrived(self, resume: _Resume, calls: int, values: list[Tensor]) -> None:
        if resume is not self._resume or resume.site is None:
            return
        resume.rows += (row for row in values[0].T.tolist() if row[1] >= 0)
        if len(resume.rows) < ENOUGH_ROWS:
            return
        losses, labels, predictions = zip(*resume.rows, strict=True)
        within, across = _pairs(labels), math.comb(len(labels), 2) - _pairs(labels)
        has_pairs = min(within, across) >= ENOUGH_PAIRS
        if not (has_pairs or resume.predicts_tokens or calls == MAX_CALLS):
            return
        self._resume = None
        agreeing = _pairs(zip(labels, predictions, strict=True))
        self.context.emit(
            FirstLoss(
                step=resume.step,
                saved_steps=resume.saved_steps,
                rows=len(labels),
                classes=resume.site[1],
                loss=sum(losses) / len(losses),
                accuracy=sum(map(operator.eq, labels, predictions)) / len(labels),
                predicts_tokens=resume.predicts_tokens,
                agreement_within=agreeing / within if has_pairs else None,
                agreement_across=(_pairs(predictions) - agreeing) / across if has_pairs else None,
                known_share=sum(map(set(labels).__contains__, predictions)) / len(labels),
                place=resume.place,
            )
        )


def _are_scores_and_labels(scores: Any, labels: Any) -> bool:
    if not all(type(t) in PLAIN_CLASSES and local(t) is not None for t in (scores, labels)):
        return False
    is_training = scores.requires_grad and scores.layout is torch.strided
    has_classes = scores.dim() == labels.dim() + 1 > 1 and scores.shape[1] > 1
    return is_training and has_classes and labels.dtype is torch.int64 and labels.numel() > 0


def _rows_of(scores: Tensor, labels: Tensor, ignored: int) -> Tensor:
    """The loss, label and prediction of some rows. The label is -1 if it does not count."""
    classes, flat = scores.shape[1], labels.reshape(-1)
    wanted = min(len(flat), MAX_ROWS, max(MAX_ELEMENTS // classes, ENOUGH_ROWS))
    counts = (flat != ignored) & (flat >= 0) & (flat < classes)
    # Rows that count come first, from all over the batch. The two numbers are primes.
    scattered = torch.arange(len(flat), device=flat.device) * 7919 % 10007 + 1
    chosen = (scattered * counts).topk(wanted).indices
    strides = [math.prod(labels.shape[axis + 1 :]) for axis in range(labels.dim())]
    index = tuple(chosen // s % size for s, size in zip(strides, labels.shape, strict=True))
    rows, label = scores.movedim(1, -1)[index].float(), flat.where(counts, -1)[chosen]
    losses = rows.logsumexp(1) - rows.gather(1, label.clamp(min=0)[:, None])[:, 0]
    return torch.stack([losses, label.float(), rows.argmax(1).float()])


def _pairs(values: Iterable[Hashable]) -> int:
    """How many pairs of them are equal."""
    return sum(math.comb(count, 2) for count in Counter(values).values())
