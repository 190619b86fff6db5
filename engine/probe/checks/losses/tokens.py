"""Compares a sequence model's labels with its token ids, and with what its attention can see.

The first batch of a call site shows whether the labels are the model's own tokens at all, and along
which axis. Only then is the graph followed and the attention read.
"""

import functools
import math
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from ....bounded import BoundedDict
from ....records.losses import TokenLabels
from ...graph import attention
from ...graph.labels import BY_HAND, NLL, LabelLoss, Target, label_losses
from ...graph.layouts import SiteMap
from ...graph.sources import shape_at
from ...tensors.readable import readable
from ...training.check import Check
from ...training.context import Context
from ...training.events import LayerCall, LiveBackward, LossCall, ModuleCall
from .alignment import OFFSETS, RELATED, Batch, Choice, label_length
from .fused import fused_loss
from .looks import MAX_SITES, NEEDS, Looks, list_as_hidden
from .sequences import Forward
from .weights import Labels, LabelWeights, can_read, read_labels

FIRST_LOOKS = 3
LOOKS_IF_RELATED = 16
MAX_MICROBATCHES = 16  # of a step
MAX_LOSSES = 8  # of one backward
MAX_CALLS = 64  # outermost ones that are looked inside for one loss; text generation makes many


class TokenLabelsCheck(Check):
    name = "token labels and future-leak"
    needs = NEEDS

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._looks, self._weights = Looks(context), LabelWeights(context)
        self._training = self._current = Forward()
        self._evaluation: Forward | None = None
        self._has_labels = False  # in any backward so far
        self._choices: BoundedDict[Hashable, Choice] = BoundedDict(MAX_SITES)  # by `_site_of`

    def evaluation_began(self) -> None:
        if self._choices and self._looks.wake_for("evaluation"):
            self._evaluation = Forward()

    def forward_began(self, call: ModuleCall) -> None:
        forward = self._training if call.grad_enabled else self._evaluation
        is_early = self.loop.microbatch < MAX_MICROBATCHES or self.loop.step_looks_complete
        is_wanted = self._has_labels or not self.loop.has_started
        if forward and forward.calls < MAX_CALLS and is_early and is_wanted:
            self._current = forward
            self.context.look_inside()

    def layer_began(self, call: LayerCall) -> None:
        self._current.layer_began(call)

    def layer_ended(self, call: LayerCall, output: Any) -> None:
        self._current.layer_ended(call, output)

    def loss_computed(self, call: LossCall) -> None:
        """For a loss with no graph. One that is not reduced may yet be masked."""
        if not self._evaluation or call.function not in ("cross_entropy", "nll_loss"):
            return
        given = call.arguments
        scores, ids = readable(given["input"]), readable(given["target"])
        if scores is None or scores.requires_grad or call.loss.dim() or not can_read(ids):
            return
        target = Target(ids, given["ignore_index"], readable(given["weight"]))
        record = TokenLabels(
            step=self.loop.step, classes=scores.shape[:2][-1], place=call.place, is_evaluation=True
        )
        if batch := self._begin(record, 0, target, self._evaluation):
            self._evaluation = Forward()
            read_labels(self.context, target, None, functools.partial(self._arrived, batch))

    def backward_began(self, backward: LiveBackward) -> None:
        forward, graph, layout = self._training, backward.graph.nodes, backward.layout
        self._training = self._current = Forward()
        self._evaluation = None
        losses = list(label_losses(graph, layout, NLL | BY_HAND))
        fused = fused_loss(forward.given, graph) if forward.given and not losses else None
        losses = [fused] if fused else losses
        if losses and not self._has_labels:
            self._has_labels = True
            self._looks.stay()
        if not forward.sequences or not 0 < len(losses) <= MAX_LOSSES:
            return
        sites = self.loop.sites_in(graph, layout)
        for ordinal, loss in enumerate(losses):
            place = sites.site(loss.node).place
            record = TokenLabels(step=backward.facts.step, classes=loss.classes, place=place)
            if loss.target.ids is None:
                list_as_hidden(self.context)
            elif batch := self._begin(record, ordinal, loss.target, forward):
                choice = self._choices.get(_site_of(record))
                if fused:
                    batch.followed, batch.is_causal = choice, True
                elif choice and choice.age < len(forward.sequences):
                    self._follow(batch, loss, forward, choice, sites)
                self._weights.watch(loss, functools.partial(self._arrived, batch))

    def _begin(
        self, record: TokenLabels, ordinal: int, target: Target, forward: Forward
    ) -> Batch | None:
        """Asks for the ids that are as many as the labels, if the site is due for a look."""
        count = 0 if target.ids is None else target.ids.numel()
        fitting = {
            age: sequences
            for age, sequences in enumerate(forward.latest_first)
            if any(label_length(sequences.ids.shape, axis, count) for axis in (0, 1))
        }
        first = LOOKS_IF_RELATED if _site_of(record) in self._choices else FIRST_LOOKS
        if not fitting or not self._looks.is_due(
            (record.place, record.is_evaluation, ordinal), first
        ):
            return None
        batch = Batch(record, forward.end_ids)
        for age, sequences in fitting.items():
            declared = (i for i in (sequences.padding_id, forward.padding_id) if i is not None)
            keep = functools.partial(batch.keep_ids, age, sequences.is_embedded, [*declared][:1])
            tensors = [t for t in (sequences.ids, sequences.attention_mask) if t is not None]
            self.context.read_tensors(tensors, keep)
        return batch

    def _follow(
        self, batch: Batch, loss: LabelLoss, forward: Forward, choice: Choice, sites: SiteMap
    ) -> None:
        sequences = forward.latest_first[choice.age]
        shape = sequences.ids.shape
        size = attention.Size(shape[1 - choice.axis], shape[choice.axis])
        if not label_length(shape, choice.axis, math.prod(shape_at(loss.scores)) // loss.classes):
            return
        path = attention.follow(loss.scores, size, sequences.nodes)
        seen = [(found.node, attention.sees_next(found, size)) for found in path.attentions]
        is_hidden = path.is_partly_hidden or any(sees is None for _, sees in seen)
        if is_hidden and not forward.is_causal:
            list_as_hidden(self.context)
        is_one_way = forward.is_causal or sequences.is_recurrent or (bool(seen) and not is_hidden)
        batch.followed = choice
        batch.is_causal = is_one_way and path.reaches_tokens and sequences.is_embedded
        for node, sees in seen:
            keep = functools.partial(batch.keep_attention, sites.site(node))
            if isinstance(sees, Tensor):
                self.context.read_tensors([sees], keep)
            elif sees is not None:
                self.context.later(keep, [sees])

    def _arrived(self, batch: Batch, labels: Labels) -> None:
        site = _site_of(batch.record)
        choice, aligned = batch.best_fit(labels)
        if site not in self._choices:
            if max(map(aligned.share, OFFSETS)) < RELATED:
                return
            self._looks.stay()
        self._choices[site] = choice
        self.context.emit(batch.describe(choice, aligned))

    def backward_ended(self, backward: LiveBackward) -> None:
        self._weights.read()
        self._looks.backward_ended()

    def backward_failed(self, backward: LiveBackward, error: BaseException) -> None:
        self._weights.forget()

    def close(self) -> None:
        self._weights.forget()


def _site_of(record: TokenLabels) -> Hashable:
    """Under a trainer, all of a model's losses have one line."""
    return record.place, record.classes, record.is_evaluation
