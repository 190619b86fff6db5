"""A NaN's origin is found as well on an accelerator as on the CPU."""

import pytest
import torch
from torch import nn

from engine.probe.training import backwards
from tests.support import simdevice
from tests.support.origins import SCRIPTS, non_finite, origin_of, run
from tests.support.watching import watching

# The simulated device has no sparse tensors, RNN cells or compiler, and numpy's are the CPU's.
LACKING = ("torch.compile", "sparse=True", "GRUCell", "LSTM", "nn.GRU", "from_numpy")
RUNNABLE = [script for script in SCRIPTS if not any(word in script.read_text() for word in LACKING)]


@pytest.mark.parametrize("script", RUNNABLE, ids=lambda path: path.stem)
def test_the_origin_is_right(script, tmp_path):
    ported, origin = tmp_path / script.name, origin_of(script)
    ported.write_text(simdevice.ported(script.read_text()))
    (finding,) = non_finite(run(ported))
    if finding.certainty == "unknown":
        assert origin.needs_trace and finding.step == origin.step
    else:
        assert origin.mismatch(finding) is None


def test_a_pass_that_saves_too_much_to_hold_waits_for_its_loss():
    weight = nn.Parameter(torch.ones(backwards.MAX_HELD_BYTES // 4 + 1))
    with watching() as watched:
        (weight - 2).log().mean().backward()
    assert [(finding.op, finding.certainty) for finding in watched.findings] == [("log", "exact")]


def test_an_inf_gradient_is_seen_although_it_is_clipped_away():
    weight = nn.Parameter(torch.ones(3))
    with watching() as watched:
        optimizer = torch.optim.SGD([weight], lr=0.01)
        for offset in (1, 1, 1, 0, 1):
            optimizer.zero_grad()
            (weight - weight.detach() + offset).sqrt().sum().backward()
            nn.utils.clip_grad_value_([weight], 1.0)
            optimizer.step()
    assert [(finding.step, finding.op) for finding in watched.findings] == [(3, "SqrtBackward0")]
