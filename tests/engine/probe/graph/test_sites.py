"""Nodes are stamped with their lines only while graphs are new."""

import random

import torch
from torch import nn

from engine.probe.compat.anomaly import stamp_of
from engine.probe.graph.sites import FIRST_BACKWARDS, FIRST_NODES
from engine.records.autograd import NonFinite
from tests.support.watching import watching

DEPTH = 500


def test_stamping_ends_once_the_graphs_repeat_and_a_later_nan_still_has_its_line():
    def loss_of(hidden):
        for _ in range(DEPTH):
            hidden = hidden * 1.0
        return hidden.sqrt().sum()

    weight, stamped = torch.ones(2, requires_grad=True), []
    with watching() as run:
        for sign in [1.0] * (FIRST_NODES // DEPTH + 5) + [-1.0]:
            weight.grad = None
            loss = loss_of(weight * sign)
            stamped.append(stamp_of(loss.grad_fn) is not None)
            loss.backward()
    assert stamped[0] and not any(stamped[-3:])
    (finding,) = run.findings
    assert (finding.op, finding.line) == ("sqrt", loss_of.__code__.co_firstlineno + 3)
    assert not torch.is_anomaly_enabled()


class Expert(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x).square() + self.shift
        return hidden.log()


def test_graphs_that_never_repeat_are_seldom_stamped_and_borrow_their_lines():
    experts, chance, stamped = [Expert(2, 2) for _ in range(40)], random.Random(0), []
    gate = nn.Linear(2, 2)
    with watching() as run:
        optimizer = torch.optim.SGD(nn.ModuleList([gate, *experts]).parameters(), lr=1e-6)
        for step in range(301):
            chosen = chance.sample(experts, 39 if step == 300 else chance.randint(15, 30))
            for expert in chosen:
                expert.shift = -1e6 if step == 300 and expert is chosen[-1] else 1.0
            x = gate(torch.randn(1, 2))
            loss = torch.stack([expert(x) for expert in chosen]).sum()
            stamped.append(stamp_of(loss.grad_fn) is not None)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert 0 < sum(stamped[-128:]) < 8 and not stamped[-1]
    (finding,) = run.findings
    assert (finding.op, finding.line) == ("log", Expert.forward.__code__.co_firstlineno + 2)
    # In the graph that lent the line, another expert ran there.
    assert not run.of(NonFinite)[0].module


def test_each_new_model_is_stamped_however_many_came_before():
    with watching():
        for weight in [nn.Parameter(torch.ones(2)) for _ in range(FIRST_BACKWARDS + 50)]:
            loss = weight.exp().sum()
            is_stamped = stamp_of(loss.grad_fn) is not None
            loss.backward()
    assert is_stamped
