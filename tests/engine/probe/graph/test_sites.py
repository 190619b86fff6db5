"""Nodes are stamped with their lines only while graphs are new."""

import torch

from engine.probe.compat.anomaly import stamp_of
from engine.probe.graph.sites import FIRST_NODES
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
