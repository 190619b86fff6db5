"""`nn.DataParallel` on two devices, whose replicas are new modules on new threads in each call."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from engine.records.evaluations import EvaluationPass
from tests.support.watching import watching


class Net(nn.Module):
    """It gives its own loss, as the models of transformers do."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 4))

    def forward(self, x, floor=99.0):
        return F.cross_entropy((self.layers(x) + floor).sqrt(), x[:, :4].argmax(1)).view(1)


def train(evaluates_in_train_mode=False, bad_step=None):
    model, losses = nn.DataParallel(Net(), [0, 1]), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for step in range(36):
        optimizer.zero_grad()
        model(torch.randn(16, 8), 0.0 if step == bad_step else 99.0).mean().backward()
        optimizer.step()
        if step % 12 == 11:
            model.train(evaluates_in_train_mode)
            with torch.no_grad():
                losses.append(sum(model(torch.randn(16, 8)).mean() for _ in range(5)).item() / 5)
            model.train()
    return losses


def test_a_healthy_run_is_quiet_and_says_what_it_cannot_see():
    with watching() as run:
        losses = train()
    assert (run.findings, len(run.steps)) == ([], 36)
    assert [each.loss for each in run.of(EvaluationPass)] == pytest.approx(losses)
    assert any("DataParallel's replicas" in text for text in run.unchecked)


def test_a_finding_names_the_scripts_model_and_line():
    with watching() as run:
        train(evaluates_in_train_mode=True)
    (finding,) = run.findings
    assert (finding.message, finding.file) == ("model is evaluated in train mode.", __file__)


def test_a_nan_in_a_replica_has_its_op_and_line():
    with watching() as run:
        train(bad_step=20)
    (finding,) = run.findings
    line = Net.forward.__code__.co_firstlineno + 1
    assert (finding.step, finding.op, finding.line) == (20, "sqrt", line)
