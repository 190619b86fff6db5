"""An assert in a kernel breaks the device for good, at a moment that the host cannot foresee."""

import pytest
import torch
from torch import nn

from engine.records.run import Leaving
from tests.support.processes import ROOT
from tests.support.watching import watching

SCRIPT = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
import torch
from tests.support import simdevice

simdevice.install()
model = torch.nn.Linear(16, 4, device="sim")
optimizer = torch.optim.AdamW(model.parameters())
for step in range(9):
    x = torch.randn(32, 16, device="sim")
    if step == int(sys.argv[1]):
        simdevice.fail_after(int(sys.argv[2]))
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
    optimizer.step()
"""


@pytest.mark.parametrize("step", [1, 6])
@pytest.mark.parametrize("calls", range(0, 60, 11))
def test_the_script_ends_with_its_own_error(tmp_path, forked, step, calls):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    run = forked.watched(script, str(step), str(calls))
    assert run.returncode == 1 and run.stderr.endswith("device-side assert triggered\n")
    assert "/engine/" not in run.stderr and (run.findings, run.failures) == ([], [])
    assert all("the device failed" in text for text in run.unchecked)
    assert len(run.steps) >= step - 1 and run.of(Leaving)[0].error


def test_values_that_could_not_be_sent_go_with_the_next(monkeypatch):
    def out_of_memory(_):
        monkeypatch.undo()
        raise torch.OutOfMemoryError

    model = nn.Linear(4, 1)
    with watching(checks=(), strict=False) as run:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(8):
            optimizer.zero_grad()
            model(torch.ones(4)).sum().backward()
            if step == 3:
                monkeypatch.setattr(torch, "cat", out_of_memory)
            optimizer.step()
    assert [step.grad_norm for step in run.steps] == pytest.approx([5**0.5] * 8)
    assert len(run.unchecked) == 1
