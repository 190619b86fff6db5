"""What a paused script shows of its batch."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from engine.records.batches import BatchContents
from engine.records.commands import Go, ShowBatch
from tests.support.watching import watching


def paused(train, **options):
    """The answer at the end of step 0."""

    def ask(_):
        return [ShowBatch(request=1), Go()]

    with watching(go=Go(step=0), on_pause=ask, checks=[], await_verdicts=True, **options) as run:
        train()
    (answer,) = run.of(BatchContents)
    return answer


def step(model, *losses):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for loss in losses:
        loss().backward()
    optimizer.step()


def marked(field):
    return "".join(f"[{p.text}]" if p.is_supervised else p.text for p in field.pieces)


@pytest.mark.parametrize("lagged", [False, True])
def test_rows_of_all_microbatches_come_worst_first_with_their_samples(lagged):
    torch.manual_seed(0)
    x, y, model = torch.randn(12, 3), torch.randn(12, 1), nn.Linear(3, 1)
    x[7, 1] = math.nan
    expected = F.mse_loss(model(x), y, reduction="none")[:, 0].tolist()
    loader = DataLoader(TensorDataset(x, y), 6, shuffle=True)

    def train():
        step(model, *[lambda b=batch: F.mse_loss(model(b[0]), b[1]) for batch in loader])

    worst, *rest = paused(train, lagged=lagged).rows
    assert (worst.sample, worst.fields[0].bad) == (7, 1)
    assert [row.loss for row in rest] == pytest.approx(sorted(expected[:7] + expected[8:])[::-1])
    for row in rest:
        assert row.loss == pytest.approx(expected[row.sample])
        assert [f.numbers for f in row.fields] == [x[row.sample].tolist(), y[row.sample].tolist()]
    assert {row.microbatch for row in rest} == {0, 1}


@pytest.mark.parametrize("vocabulary", [3, 40_000])  # predictions that are held, and that are not
def test_a_loop_that_fetches_before_backward_shows_the_batch_that_it_used(vocabulary):
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, vocabulary))
    texts = torch.tensor([[[0, 1, 2, 1, 0], [2, 2, 1, 0, 0]], [[1] * 5] * 2])

    def train():
        meta = {"itos": dict(enumerate("abc"))}
        x, y = texts[0, :, :-1].clone(), texts[0, :, 1:].clone()
        loss = F.cross_entropy(model(x).view(-1, vocabulary), y.view(-1))
        x, y = texts[1, :, :-1], texts[1, :, 1:]
        step(model, lambda: loss)
        return meta

    answer = paused(train)
    shown = {row.row: [marked(field) for field in row.fields] for row in answer.rows}
    assert shown == {0: ["a[bcba]"], 1: ["c[cbaa]"]}
    assert answer.decoder == "meta.itos" and answer.rows[0].sample is None


class Causal(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 5)

    def forward(self, input_ids, attention_mask, labels):
        shifted = F.pad(labels, (0, 1), value=-100)[:, 1:].contiguous()
        return F.cross_entropy(self.table(input_ids).view(-1, 5), shifted.view(-1))


class WordTokenizer:
    def decode(self, ids):
        return " ".join(["<pad>", "say", "it", "yes", "sir"][at] for at in ids)


@pytest.mark.parametrize(
    ("make", "text"), [(WordTokenizer, "say it[ yes sir] <pad>×6 "), (object, "1 2[ 3 4] 0×6 ")]
)
def test_supervised_tokens_are_marked_and_padding_is_counted(make, text):
    ids, model = torch.tensor([[1, 2, 3, 4] + [0] * 6]), Causal()

    def train():
        words = make()
        labels = ids.masked_fill(ids < 3, -100)
        step(model, lambda: model(attention_mask=(ids > 0).long(), input_ids=ids, labels=labels))
        return words

    tokens, mask = paused(train).rows[0].fields
    assert (marked(tokens), tokens.supervised, mask.name) == (text, 2, "attention_mask")


def test_an_image_is_made_small_and_a_loss_by_hand_leaves_the_rows_in_order():
    x, model = torch.zeros(2, 3, 64, 128), nn.Conv2d(3, 1, 1)
    x[:, 0, :, 64:] = 5
    first, second = paused(lambda: step(model, lambda: model(x).exp().mean())).rows
    picture = first.fields[0].picture
    assert (first.row, second.row, first.loss) == (0, 1, None)
    assert picture.pixels == bytes([1, 1, 1] * 16 + [255, 1, 1] * 16) * 16


def test_a_batch_that_was_written_over_is_not_shown():
    x, model = torch.ones(4, 3), nn.Linear(3, 1)

    def train():
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(x).square().mean().backward()
        x.zero_()
        optimizer.step()

    answer = paused(train)
    assert not answer.rows and "written over" in answer.error
