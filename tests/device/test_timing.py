"""On an accelerator, a step's phases are timed by the device's own events."""

import torch
from torch import nn

from tests.support import simdevice
from tests.support.watching import watching


def test_the_forward_takes_as_long_as_its_launches():
    model, inputs = nn.Sequential(*(nn.Linear(4, 4) for _ in range(9))), torch.ones(2, 4)
    with simdevice.counting() as seen:
        model(inputs).sum()
    launches = sum(count for what, count in seen.items() if what.startswith("launch"))
    with watching(checks=[]) as run:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            model(inputs).sum().backward()
            optimizer.step()
    # The one launch more makes the gradient that the backward starts from.
    assert run.steps[-1].forward_s == (launches + 1) / 1000 > 0.009
    assert run.unchecked == []
