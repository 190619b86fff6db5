"""Run this folder alone: `pytest tests/device`."""

import pytest
import torch

from tests.support import simdevice


@pytest.fixture(autouse=True)
def _on_the_device():
    simdevice.install()
    with torch.device("sim"):
        yield
