"""Lines a batch's labels up with its token ids, on the host."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....records.losses import TokenLabels
from ...graph.layouts import Site
from .weights import Labels

OFFSETS = (0, 1, 2)
RELATED = 0.5  # labels are the model's own tokens if this share equals them, at some offset


class Aligned(NamedTuple):
    """All are (rows, positions), and the labels may lack the last position."""

    ids: Tensor
    labels: Tensor
    counts: Tensor  # whether each label has a weight

    def fit(self, offset: int) -> tuple[int, int]:
        """How many labels equal the token `offset` places on, and how many do not. A token that
        repeats its neighbour fits two offsets, so it speaks for neither."""
        length = min(self.labels.shape[1], self.ids.shape[1] - max(offset, 1))
        token, neighbour = (self.ids[:, at : at + length] for at in (offset, int(offset != 1)))
        counts, is_equal = self.counts[:, :length], self.labels[:, :length] == token
        return _count(counts & is_equal & (token != neighbour)), _count(counts & ~is_equal)

    def share(self, offset: int) -> float:
        equal, unequal = self.fit(offset)
        return equal / max(equal + unequal, 1)

    def padding(self, attention_mask: Tensor | None, padding_ids: Sequence[int]) -> Tensor:
        """Where the mask is 0, if that is always one token. With no mask, it is a run of one of
        `padding_ids` that ends a row."""
        if attention_mask is not None:
            is_masked = attention_mask == 0
            return is_masked & _is_one_token(self.ids.masked_select(is_masked))
        is_last = (self.ids == self.ids[:, -1:]) & _is_among(self.ids, padding_ids)
        return (~is_last).flip(1).cumsum(1).flip(1) == 0

    def padding_labels(self, padding: Tensor) -> int:
        """The step onto the first padding token is left out, since that may serve as the end."""
        length = self.labels.shape[1]
        return _count(self.counts & padding[:, :length] & (self.labels == self.ids[:, :length]))

    def ends_scored(self, end_ids: Sequence[int]) -> int:
        return _count(self.counts & _is_among(self.labels, end_ids))

    def ends_left_out(self, end_ids: Sequence[int], padding: Tensor) -> int:
        is_end = _is_among(self.ids, end_ids) & ~padding
        # Where that token also opens the row, one in the middle may only open the next document.
        is_last = torch.cat([padding[:, 1:], torch.ones_like(padding[:, :1])], 1)
        is_end &= is_last | ~is_end[:, :1]
        length = self.ids.shape[1] - 1
        is_scored, next_is_scored = self.counts[:, : length - 1], self.counts[:, 1:length]
        return _count(is_end[:, 2:] & is_scored & ~next_is_scored)


class Choice(NamedTuple):
    """The ids that a loss's labels fit."""

    age: int  # 0 for the latest ids of the forward pass
    axis: int  # of time


class _Ids(NamedTuple):
    ids: Tensor
    attention_mask: Tensor | None
    padding_ids: list[int]
    is_embedded: bool


@dataclass(slots=True)
class Batch:
    """What has arrived for one loss. Its labels come last."""

    record: TokenLabels
    end_ids: tuple[int, ...]
    inputs: dict[int, _Ids] = field(default_factory=dict)  # by age
    followed: Choice | None = None  # the next two hold for these ids
    is_causal: bool = False
    attentions: list[tuple[Site, Tensor | bool]] = field(default_factory=list)

    def keep_ids(
        self, age: int, is_embedded: bool, padding_ids: list[int], read: list[Tensor]
    ) -> None:
        self.inputs[age] = _Ids(read[0], next(iter(read[1:]), None), padding_ids, is_embedded)

    def keep_attention(self, site: Site, read: Sequence[Tensor | bool]) -> None:
        self.attentions.append((site, read[0] > 0))

    def best_fit(self, labels: Labels) -> tuple[Choice, Aligned]:
        """Ids whose next token is the label come first, so a decoder's win over its encoder's."""

        def merit(option: tuple[Choice, Aligned]) -> tuple[Any, ...]:
            choice, aligned = option
            shares = list(map(aligned.share, OFFSETS))
            # Labels that equal their tokens fit along both axes. These take turns, until the model
            # is seen to be causal along one.
            has_turn = (choice == self.followed) == self.is_causal
            return shares[1] >= RELATED, max(shares), self.inputs[choice.age].is_embedded, has_turn

        options = (
            (Choice(age, axis), aligned)
            for age, given in self.inputs.items()
            for axis, aligned in _alignments(given.ids, labels)
        )
        return max(options, key=merit)

    def describe(self, choice: Choice, aligned: Aligned) -> TokenLabels:
        _, mask, padding_ids, _ = self.inputs[choice.age]
        mask = mask if mask is None or choice.axis else mask.T
        padding = aligned.padding(mask, padding_ids)
        unattended = (
            aligned.padding(None, [*padding_ids, *self.end_ids]) if mask is None else mask == 0
        )
        # A position that is padding has no key to attend to, and so attends to all.
        counts = aligned.counts[:, : padding.shape[1] - 1] & ~padding[:, :-1] & ~padding[:, 1:]
        attentions = self.attentions if choice == self.followed else []
        visible = [(_count(counts & sees), site) for site, sees in attentions]
        most, site = max(visible, key=lambda pair: pair[0], default=(0, Site()))
        fits = list(map(aligned.fit, OFFSETS))
        return replace(
            self.record,
            equal=[equal for equal, _ in fits],
            unequal=[unequal for _, unequal in fits],
            labels=_count(aligned.counts),
            padding=aligned.padding_labels(padding),
            end_token=next(iter(self.end_ids), None),
            ends_scored=aligned.ends_scored(self.end_ids),
            ends_left_out=aligned.ends_left_out(self.end_ids, unattended),
            is_causal=self.is_causal and choice == self.followed,
            examined=_count(counts) if visible else 0,
            visible=most,
            attention_place=site.place,
            attention_module=site.module,
        )


def _count(holds: Tensor) -> int:
    return int(holds.count_nonzero())


def _is_among(ids: Tensor, tokens: Sequence[int]) -> Tensor:
    return torch.isin(ids, ids.new_tensor(tokens))


def _is_one_token(ids: Tensor) -> bool:
    return len(ids) > 0 and bool(ids.min() == ids.max())


def _alignments(ids: Tensor, labels: Labels) -> Iterator[tuple[int, Aligned]]:
    """Each way in which flat labels can belong to these ids, with the axis that is time."""
    for axis in (1, 0):
        if length := label_length(ids.shape, axis, len(labels.ids)):
            shape = (len(ids), length) if axis else (length, ids.shape[1])
            parts = ids, labels.ids.reshape(shape), labels.weights.reshape(shape) != 0
            yield axis, Aligned(*(part if axis else part.T for part in parts))


def label_length(shape: Sequence[int], axis: int, labels: int) -> int | None:
    """The labels in a row, if there is one for each position, or for all but the last."""
    length, rows = shape[axis], shape[1 - axis]
    return labels // rows if length > 2 and labels in (rows * length, rows * (length - 1)) else None
