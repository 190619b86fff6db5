"""The rows behind a backward on an accelerator."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from engine.probe.training.check import Check
from tests.support import simdevice
from tests.support.watching import watching


@pytest.mark.parametrize("home", ["cpu", "sim"])
def test_a_batch_is_known_on_the_device_with_no_drain(home):
    found = []

    class Asker(Check):
        name = "asker"

        def loss_measured(self, backward):
            self.context.read_rows(backward, found.append)

    model = nn.Linear(4, 1)
    samples = list((torch.arange(48.0, device="cpu") / 7).view(12, 4).to(home))
    with torch.device("cpu"), watching(checks=[Asker]), simdevice.counting() as seen:
        batches = list(DataLoader(samples, 4, collate_fn=torch.stack))
        for batch in reversed(batches):
            x = batch.to("sim", non_blocking=True)
            F.mse_loss(model(x), x[:, :1] * 2).backward()
    assert simdevice.drains(seen) == []
    assert [rows.samples for rows in found] == [[8, 9, 10, 11], [4, 5, 6, 7], [0, 1, 2, 3]]
    expected = (model(x) - x[:, :1] * 2).square().cpu()[:, 0].tolist()
    assert found[-1].losses == pytest.approx(expected, rel=1e-4)
