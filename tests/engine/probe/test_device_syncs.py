"""With the CPU treated as an accelerator, counts the reads that would wait for the device."""

import sys
from collections import Counter

import pytest
import torch
from torch import nn

from engine.probe.script.frames import OUR_FOLDER
from engine.probe.tensors.readback import Readback
from tests.support.models import mlp
from tests.support.watching import watching

READS = ("item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__float__", "__int__")


@pytest.fixture
def syncs(monkeypatch):
    """The names of our functions that read a value. A batch's transfer counts once."""
    seen = []

    def counting(name, original):
        def read(*args, **kwargs):
            caller = sys._getframe(1)
            caller = caller.f_back if caller.f_code.co_name == "<listcomp>" else caller
            is_batch = caller.f_code is Readback._fetch.__code__
            if caller.f_code.co_filename.startswith(OUR_FOLDER) and (not is_batch or name == "cpu"):
                seen.append(caller.f_code.co_name)
            return original(*args, **kwargs)

        return read

    for name in READS:
        monkeypatch.setattr(torch.Tensor, name, counting(name, getattr(torch.Tensor, name)))
    monkeypatch.setattr(torch, "equal", counting("equal", torch.equal))
    return seen


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"lr": torch.tensor(0.01)}], ids=str)
def test_at_most_one_sync_a_record(syncs, options, scaled):
    model = mlp(4, 1, nn.LayerNorm(8), nn.Dropout(0.1))
    with watching(batched=True) as run:
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        scaler = torch.amp.GradScaler("cpu", enabled=scaled)
        for _ in range(30):
            optimizer.zero_grad(set_to_none=False)
            for _ in range(2):
                distance = (model(torch.randn(8, 4)).square() + 1).sqrt()
                scaler.scale(distance.log().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        during = list(syncs)
    assert len(run.backwards) + len(run.steps) == 90
    # `noted` reads only what is really on the CPU, as an optimizer's step counts are.
    assert Counter(name for name in during if name != "noted") == {"_fetch": 90}
