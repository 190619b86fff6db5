"""A step on an accelerator is kept before its update, and a healthy one pays next to nothing."""

import pytest
import torch
from torch import nn

from tests.support import simdevice
from tests.support.capsules import Script
from tests.support.watching import watching

LOOP = """
    for step in range(9):
        optimizer.zero_grad()
        for is_last in (False, True):
            out = model(torch.randn(8, 4, device="cpu").to(model[0].weight.device))
            ({}).mean().backward()
        optimizer.step()
"""
BAD_LOSS = "out.square() * torch.tensor(4.5 - step).log()"
BAD_GRADIENT = "out.square() + (out * (step != 5 or not is_last)).abs().sqrt()"


def test_a_bad_loss_replays_on_the_device_and_on_the_cpu(tmp_path):
    script = Script(tmp_path, LOOP.format(BAD_LOSS)).run()
    outcome = script.replay()
    assert (outcome.step, outcome.match, outcome.is_elsewhere) == (5, "exact", False)
    with torch.device("cpu"):
        outcome = script.replay()
    assert outcome.is_elsewhere and outcome.is_bad and outcome.match != "none"
    assert script.replayed.findings[0].op == "log"


@pytest.mark.parametrize("options", [{"capsules": "full"}, {"await_verdicts": True}])
def test_a_bad_gradient_replays_if_the_run_waited_for_it(tmp_path, options):
    outcome = Script(tmp_path, LOOP.format(BAD_GRADIENT)).run(**options).replay()
    assert (outcome.step, outcome.match, outcome.is_bad) == (5, "exact", True)


def test_otherwise_its_batch_is_kept(tmp_path):
    (capsule,) = Script(tmp_path, LOOP.format(BAD_GRADIENT)).run().capsules
    assert (capsule.step, capsule.kind) == (5, "batch") and "--capsules full" in capsule.why_not


def test_a_healthy_step_adds_one_launch_for_each_dtype_of_buffers(tmp_path):
    def counts(**settings):
        with watching(checks=(), **settings):
            model = nn.Sequential(nn.Linear(4, 4), *(nn.BatchNorm1d(4) for _ in range(6)))
            optimizer, x = torch.optim.SGD(model.parameters(), 0.01), torch.randn(8, 4)
            for steps in (3, 20):
                with simdevice.counting() as seen:
                    for _ in range(steps):
                        optimizer.zero_grad()
                        model(x).square().mean().backward()
                        optimizer.step()
        return seen

    added = counts(capsule_folder=str(tmp_path)) - counts()
    assert added.total() == 2 * 20 and all(what.startswith("launch") for what in added)
