"""Labels that only the model's arguments show, since its loss is fused with its head."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.loss_checks import train

ROWS, LENGTH, WORDS, WIDTH, END = 4, 8, 11, 6, 0


class ModelOutput(dict):
    pass


class Fused(torch.autograd.Function):
    """Keeps no labels, as one does that works out its gradient in the forward pass."""

    @staticmethod
    def forward(ctx, logits, labels):
        ctx.gradient = logits.softmax(-1) - F.one_hot(labels.clamp(0), WORDS)
        ctx.gradient *= labels[..., None] >= 0
        return F.cross_entropy(logits.mT, labels, reduction="none")

    @staticmethod
    def backward(ctx, upstream):
        return ctx.gradient * upstream[..., None], None


class Own(nn.Module):
    def __init__(self, gives_scores=False, **config):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.config, self.is_causal = SimpleNamespace(eos_token_id=END, **config), True
        self.gives_scores = gives_scores

    def forward(self, input_ids, attention_mask, labels, shift_labels=None):
        scores = Fused.apply(self.head(self.words(input_ids))[:, :-1], labels[:, 1:])
        return ModelOutput(loss=scores.mean(), scores=scores if self.gives_scores else None)


# As if it were defined in an installed package.
Library = type("Library", (Own,), {"__module__": pytest.__name__})

LABELS = {
    "": lambda ids, mask: ids.masked_fill(~mask, -100),
    "shifted twice": lambda ids, mask: ids.masked_fill(~mask, -100).roll(-1, 1),
    "padding": lambda ids, mask: ids,
    "end token": lambda ids, mask: ids.masked_fill(ids == END, -100),
}


def messages(model, fault, loss=lambda output, mask: output["loss"], **given):
    def loss_at(_):
        ids = torch.randint(1, WORDS, (ROWS, LENGTH)) * (torch.arange(LENGTH) < 5)
        mask = (torch.arange(LENGTH) < 6).expand_as(ids)
        labels = LABELS[fault](ids, mask)
        return loss(model(input_ids=ids, attention_mask=mask, labels=labels, **given), mask)

    return [finding.message for finding in train(model, loss_at, 12, lagged=True).findings]


@pytest.mark.parametrize("gives_scores", [False, True])
@pytest.mark.parametrize("fault", LABELS)
def test_each_fault_is_found(fault, gives_scores):
    assert [fault in text for text in messages(Library(gives_scores), fault)] == [True] * bool(
        fault
    )


def test_a_mask_after_the_loss_is_respected():
    def masked(output, mask):
        return (output["scores"] * mask[:, 1:]).sum()

    assert messages(Library(gives_scores=True), "padding", masked) == []


def test_no_shift_is_assumed_where_there_may_be_none():
    assert messages(Own(), "shifted twice") == []
    assert messages(Library(is_encoder_decoder=True), "shifted twice") == []
    assert messages(Library(), "shifted twice", shift_labels=torch.ones(1)) == []
