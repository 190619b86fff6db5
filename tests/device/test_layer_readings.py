"""Layers and spikes on an accelerator, where hooks run on autograd's own threads."""

import pytest
import torch
from torch import nn

from engine.probe.checks.layers.check import LayersCheck
from engine.probe.checks.spikes.check import SpikesCheck
from engine.records.layers import Layers
from engine.records.spikes import Spike
from tests.support import simdevice
from tests.support.watching import watching


def test_they_are_measured_with_no_drain():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1, bias=False))
    x = torch.ones(8, 4)
    batches, target = [*[x] * 15, 100 * x, x], model(x).detach() + 1
    with watching(checks=[LayersCheck, SpikesCheck]) as run, simdevice.counting() as seen:
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        for batch in batches:
            optimizer.zero_grad()
            (model(batch) - target + batch[:, :1] - 1).square().mean().backward()
            optimizer.step()
    assert simdevice.drains(seen) == []
    first = run.of(Layers)[0]
    assert first.rms[0] == pytest.approx(model[0](x).square().mean().sqrt().item(), rel=1e-3)
    assert first.grad_rms[2] == pytest.approx(2 / 8, rel=1e-3)
    assert [(spike.step, spike.layer) for spike in run.of(Spike)] == [(15, "0")]
