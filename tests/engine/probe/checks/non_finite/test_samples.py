"""A NaN that comes from some rows of a batch names their samples."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from engine.probe.checks.non_finite.check import NonFiniteCheck
from tests.support.watching import watching


def train(model, spoil, loss_of=F.mse_loss, batches=None, skips=False, **options):
    torch.manual_seed(0)
    x, y = torch.rand(24, 3) + 1, torch.rand(24, 1)
    spoil(x)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with watching(checks=[NonFiniteCheck], **options) as run:
        for inputs, targets in batches(x, y) if batches else DataLoader(TensorDataset(x, y), 8):
            loss = loss_of(model(inputs), targets)
            if not skips or loss.isfinite():
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    (finding,) = run.findings
    return finding


def two_bad_samples(x):
    x[[10, 13], 1] = math.nan


@pytest.mark.parametrize("lagged", [False, True])
@pytest.mark.parametrize("spreads", [False, True])
def test_bad_data(spreads, lagged):
    model = nn.Sequential(nn.Linear(3, 1), nn.BatchNorm1d(1) if spreads else nn.Identity())
    finding = train(model, two_bad_samples, lagged=lagged)
    assert finding.samples == [10, 13]
    line = "it came from rows 2, 5 of a batch of 8: samples 10, 13 of the loader's dataset"
    assert line in finding.evidence


def test_a_batch_that_the_script_skips():
    finding = train(nn.Linear(3, 1), two_bad_samples, skips=True)
    assert (finding.severity, finding.samples) == ("warning", [10, 13])


def test_a_gradient_that_is_bad_for_one_row():
    def blank(x):
        x[9] = 0

    finding = train(nn.Linear(3, 2, bias=False), blank, lambda p, _: (p * p).sum(1).sqrt().mean())
    assert (finding.phase, finding.samples) == ("backward", [9])


def test_with_no_loader_there_are_only_rows():
    finding = train(nn.Linear(3, 1), two_bad_samples, batches=lambda x, y: [(x, y)])
    assert finding.samples is None and "rows 10, 13" in " ".join(finding.evidence)


def test_a_bad_weight_blames_no_sample():
    model = nn.Linear(3, 1)
    model.weight.data[0, 0] = math.nan
    assert train(model, lambda _: None).samples is None
