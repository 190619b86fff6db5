"""A run on an accelerator has the fingerprints of the same run on the CPU."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from engine.probe.checks.setup.checksums import ChecksumCheck
from engine.probe.checks.setup.start import StartCheck
from engine.records.batches import BatchChecksums
from engine.records.setup import ModelStart
from tests.support import simdevice
from tests.support.watching import watching


def fingerprints(device, features):
    with torch.device("cpu"):
        torch.manual_seed(0)
        model = nn.Linear(features, 4).to(device)
        xs, ys = torch.randn(3, 16, features).to(device), torch.randint(4, (3, 16)).to(device)
        with watching(checks=[StartCheck, ChecksumCheck]) as run, simdevice.counting() as seen:
            for x, y in zip(xs, ys, strict=True):
                F.cross_entropy(model(x), y).backward()
    if device == "sim":
        assert simdevice.drains(seen) == []
    return run.of(BatchChecksums), run.of(ModelStart)[0].weights[0].pattern


@pytest.mark.parametrize("features", [8, 600])
def test_they_are_read_with_no_drain(features):
    checksums, pattern = fingerprints("cpu", features)
    assert checksums and fingerprints("sim", features) == (checksums, pytest.approx(pattern, 1e-2))
