"""Predictions that are compared with every target of the batch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.loss_checks import line_with, train

pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")
X, Y = torch.linspace(-1, 1, 24).view(6, 4), torch.linspace(0, 1, 6)

FAULTS = {
    "mse": lambda p: nn.MSELoss()(p, Y),
    "l1": lambda p: F.l1_loss(p, Y, reduction="sum"),
    "swapped": lambda p: F.huber_loss(Y, p),
    "column target": lambda p: F.smooth_l1_loss(p[:, 0], Y[:, None]),
    "images": lambda p: F.mse_loss(p[..., None, None].expand(6, 1, 2, 3), torch.ones(6, 2, 3)),
    "reduced later": lambda p: (0.5 * F.mse_loss(p, Y, reduction="none")).mean(),
    "square": lambda p: ((p - Y) ** 2).mean().sqrt(),
    "abs": lambda p: (Y[:, None] - p.squeeze(1)).abs().sum(1).mean(),
    "product": lambda p: ((error := p - Y) * error / 2).sum(),
    "norm": lambda p: torch.norm(p - Y),
}
HEALTHY = {
    "one shape": lambda p: F.mse_loss(p[:, 0], Y),
    "one side expanded": lambda p: F.mse_loss(p, X) + (p - X).square().mean(),
    "two predictions": lambda p: F.mse_loss(p, p[:, 0]) + (p - p.T).square().mean(),
    "quantiles": lambda p: F.huber_loss((p * X)[:, :, None], X[:, None]),
    "as many quantiles as rows": lambda p: F.huber_loss((p * Y)[:, :, None], (X @ X.T)[:, None]),
    "weights": lambda p: (F.mse_loss(p, Y, reduction="none") * torch.eye(6)).mean(),
    "weights by hand": lambda p: ((p - Y).square() * torch.eye(6)).mean(),
    "kernel": lambda p: (-(p - Y).square()).exp().mean(),
    "nearest": lambda p: (p - Y).abs().min(1).values.mean(),
    "energy distance": lambda p: 2 * (p - Y).abs().mean() - (p - p.T).abs().mean(),
    "distances": lambda p: ((p * X)[:, None] - X).square().sum(-1).mean(),
}


def run_with(loss):
    model = nn.Linear(4, 1)
    return train(model, lambda _: loss(model(X)), 2)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_at_its_line(name):
    (finding,) = run_with(FAULTS[name]).findings
    assert (finding.rule, finding.step) == ("loss-broadcast", 0)
    assert finding.line == FAULTS[name].__code__.co_firstlineno


@pytest.mark.parametrize("name", HEALTHY)
def test_pairs_that_are_meant_are_quiet(name):
    assert run_with(HEALTHY[name]).findings == []


def test_an_evaluation_is_seen_and_gives_way_to_training():
    model = nn.Linear(4, 1)

    def loss_at(step):
        return F.mse_loss(model(X), Y if step else Y[:, None])

    def evaluate(_):
        F.mse_loss(model(X[:5]), Y[:5])

    (early,) = train(model, loss_at, 1, after=evaluate).findings
    assert "prediction (5, 1) against target (5,) gives (5, 5)" in early.message
    (finding,) = train(model, loss_at, 3, after=evaluate).findings
    assert finding.line == line_with("mse_loss", loss_at)


@pytest.mark.parametrize("sizes", [(4, 6), (6, 4)])
def test_a_batch_that_is_as_long_as_the_target_is_wide_is_cleared(sizes):
    model = nn.Linear(4, 1)

    def loss_at(step):
        batch = X[: sizes[step]]
        return (model(batch) - batch).square().mean()

    assert train(model, loss_at, 2).findings == []
