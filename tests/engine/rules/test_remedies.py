"""The advice about a NaN depends on why it arose, not only on the op that made it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support.watching import watching


def each_loss(logits, labels):
    return F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")


MEANS = {
    "torch's": lambda x, y: F.cross_entropy(x.flatten(0, 1), y.flatten()),
    "over positions": lambda x, y: F.cross_entropy(x.transpose(1, 2), y),
    "smoothed": lambda x, y: F.cross_entropy(x.flatten(0, 1), y.flatten(), label_smoothing=0.1),
    "an integer count": lambda x, y: each_loss(x, y).sum() / (y >= 0).sum(),
    "a float count": lambda x, y: each_loss(x, y).sum() / (y >= 0).float().sum(),
    "a Python count": lambda x, y: each_loss(x, y).sum() / int((y >= 0).sum()),
    "a count a row": lambda x, y: (each_loss(x, y).sum(1) / (y >= 0).sum(1)).mean(),
    "a selection": lambda x, y: each_loss(x, y)[y >= 0].mean(),
}


def train_on_labels(mean, ignored_at, **settings):
    model = nn.Linear(4, 5)
    with watching(**settings) as run:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            labels = torch.full((2, 3), -100 if step == ignored_at else 1)
            optimizer.zero_grad()
            mean(model(torch.randn(2, 3, 4)), labels).backward()
            optimizer.step()
    return run.findings


@pytest.mark.parametrize("trace_step", [None, 1])
@pytest.mark.parametrize("mean", MEANS)
def test_a_batch_without_labels_is_not_told_to_hide_it(mean, trace_step):
    (finding,) = train_on_labels(MEANS[mean], 1, trace_step=trace_step)
    assert "find out why" in finding.remedy.lower() and "clamp" not in finding.remedy
    assert train_on_labels(MEANS[mean], None) == []


def test_a_spread_of_zero_is_told_to_add_eps():
    def standardised(logits, labels):
        equal = logits * (labels >= 0).any()
        return (equal / equal.std()).sum()

    (finding,) = train_on_labels(standardised, 1)
    assert "add an eps" in finding.remedy


def train_in_half(lr, outlier=1.0, by_hand=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 1))
    nn.init.zeros_(model[2].weight)  # any growth of it is many-fold
    with watching() as run:
        optimizer = None if by_hand else torch.optim.Adam(model.parameters(), lr=lr)
        for step in range(20):
            x = torch.randn(4, 8) * (outlier if step == 15 else 1)
            with torch.autocast("cpu", dtype=torch.float16):
                loss = (model(x).float() - 1).abs().mean()
            model.zero_grad()
            loss.backward()
            if optimizer:
                optimizer.step()
            else:
                for weight in model.parameters():
                    weight.data -= lr * weight.grad.sign()
    return [finding for finding in run.findings if finding.rule == "non-finite"]


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("lr", [20.0, 500.0])
def test_weights_that_the_rate_blew_up_are_not_told_to_use_bfloat16(lr, by_hand):
    finding = train_in_half(lr, by_hand=by_hand)[0]
    assert "learning rate" in finding.remedy and "bfloat16" not in finding.remedy
    assert "had grown" in finding.evidence[-1]


def test_an_outlier_among_ordinary_weights_is_told_to_use_bfloat16():
    assert train_in_half(0.02) == []
    (finding,) = train_in_half(0.02, outlier=1e6)
    assert "bfloat16" in finding.remedy and "learning rate" not in finding.remedy
