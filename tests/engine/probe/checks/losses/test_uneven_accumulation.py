"""Microbatches that weigh the same with different numbers of labels."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from engine.records.losses import Microbatches
from tests.support.loss_checks import train

WORDS = torch.arange(40).view(4, 10) % 7
LENGTHS = (torch.tensor([1, 2, 1, 2]), torch.tensor([10, 7, 8, 9]))
TOTAL = 40


def each(logits, labels):
    return F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")


def mean(logits, labels, mask, **options):
    labels = labels.masked_fill(~mask, -100)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def gathered(logits, labels, mask):
    return -logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0][mask].mean()


FAULTS = {
    "mean": lambda *given: mean(*given) / 2,
    "smoothed": lambda *given: mean(*given, label_smoothing=0.1),
    "sum by its own count": lambda z, y, m: mean(z, y, m, reduction="sum") / m.sum(),
    "masked afterwards": lambda z, y, m: (each(z, y) * m).sum() / m.sum(),
    "bfloat16": lambda z, y, m: (each(z.bfloat16(), y) * m).sum() / m.sum(),
    "gather": gathered,
    "index": lambda z, y, m: -z[m].log_softmax(1)[torch.arange(int(m.sum())), y[m]].mean(),
}
HEALTHY = {
    "sum by the step's count": lambda *given: mean(*given, reduction="sum") / TOTAL,
    "mean times its count": lambda z, y, m: mean(z, y, m) * m.sum(),
    "means per sequence": lambda z, y, m: ((each(z, y) * m).sum(1) / m.sum(1)).mean(),
}


def run_with(loss, rows=4, **options):
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7))

    def loss_at(at):
        mask = torch.arange(10) < LENGTHS[at % 2][:rows, None]
        return loss(model(WORDS[:rows]), WORDS[:rows] // 2, mask)

    return train(model, loss_at, 7, microbatches=2, **options)


@pytest.mark.parametrize("name", FAULTS)
def test_a_mean_of_means_is_found(name):
    (finding,) = run_with(FAULTS[name], lagged=name == "mean").findings
    assert (finding.rule, finding.step) == ("uneven-accumulation", 0)
    assert "6, 34 labels" in finding.evidence[0]


@pytest.mark.parametrize("name", HEALTHY)
def test_weights_that_are_meant_are_quiet(name):
    run = run_with(HEALTHY[name])
    assert run.of(Microbatches) and run.findings == []


def test_the_weights_are_those_of_the_gradient():
    first = run_with(HEALTHY["means per sequence"]).of(Microbatches)[0].parts[0]
    assert (first.rows, first.labels) == (4, 6)
    assert (first.total_weight, first.largest_weight) == pytest.approx((1, 1 / 4))


def test_one_sequence_a_microbatch_is_not_judged():
    assert run_with(mean, rows=1).findings == []


def test_a_short_last_batch_and_two_heads_are_quiet():
    model, x = nn.ModuleList([nn.Linear(2, 3), nn.Linear(2, 3)]), torch.ones(12, 2)
    y = torch.arange(12) % 3

    def short(at):
        rows = 3 if at % 2 else 12
        return F.cross_entropy(model[0](x[:rows]), y[:rows])

    def two_heads(at):
        return F.cross_entropy(model[at % 2](x), y.masked_fill(y < 2 * (at % 2), -100))

    assert train(model[0], short, 8, microbatches=2).findings == []
    assert train(model, two_heads, 8, microbatches=2).findings == []
