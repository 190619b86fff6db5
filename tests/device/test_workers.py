"""A DataLoader's worker is a fork of a process that uses the device, and must free none of it."""

import pytest

from tests.support.processes import ROOT

SCRIPT = f"""
import gc, sys
sys.path.insert(0, {str(ROOT)!r})
import torch
from torch import nn
from tests.support import simdevice

def collate(rows):
    gc.collect()
    batch = torch.stack(rows)
    return nn.Identity()(batch) if "transform" in sys.argv else batch

loader = torch.utils.data.DataLoader(torch.randn(32, 16), 8, num_workers=1, collate_fn=collate)
simdevice.install()
model = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)).to("sim")
optimizer = torch.optim.AdamW(model.parameters())
for epoch in range(3):
    for x in loader:
        x = x.to("sim")
        optimizer.zero_grad()
        nn.functional.cross_entropy(model.train()(x).exp(), x[:, :4].argmax(1)).backward()
        optimizer.step()
    with torch.no_grad():
        for x in loader:
            model.eval()(x.to("sim"))
"""


@pytest.mark.parametrize("args", [[], ["transform"]], ids=["plain", "with a module as transform"])
def test_a_worker_frees_none_of_our_tensors_and_events(tmp_path, forked, args):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    run = forked.watched(script, *args)
    assert (run.returncode, run.stderr, len(run.steps)) == (0, "", 12)
