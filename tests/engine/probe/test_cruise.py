"""The short path gives the records and findings of the full one."""

import pytest
import torch
from msgspec.structs import replace
from torch import nn

from engine.probe import cruise
from engine.probe.checks.registry import CHECKS
from engine.records.commands import Go
from engine.records.run import Paused
from tests.support.models import mlp, validate
from tests.support.watching import watching

FULL_ONLY = tuple(check for check in CHECKS if check is not cruise.CruiseControl)
FAULT_STEP = 103


@pytest.fixture(autouse=True)
def _cruise_early(monkeypatch):
    monkeypatch.setattr(cruise, "FIRST_STEP", 40)
    monkeypatch.setattr(cruise, "MAX_STEP_S", 60)
    monkeypatch.setattr(cruise, "STRETCHES", (13, 19, 16, 23))
    monkeypatch.setattr("engine.probe.graph.sites.FIRST_EVENTS", 0)


def train(run, fault):
    torch.manual_seed(0)
    model = mlp(4, 1, nn.Dropout(0.1))
    optimizer, kept, cruising = torch.optim.Adam(model.parameters()), [], []
    for step in range(160):
        now, since = (fault, fault) if step == FAULT_STEP else (None, fault * (step > FAULT_STEP))
        cruising.append(run.probe.cruise is not None)
        x = torch.randn(8, 4) * (torch.nan if now == "bad data" else 1)
        if now != "not cleared":
            optimizer.zero_grad()
        if now == "new optimizer":
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        if now == "left in eval mode":
            validate(model)
        for microbatch in range(2 if since in ("accumulates", "discards") else 1):
            if microbatch and since == "discards":
                optimizer.zero_grad()
            output = model(x)
            if now == "bad gradient":
                output.register_hook(lambda grad: grad * torch.inf)
            loss = nn.functional.mse_loss(output, x[:, :1])
            loss.backward()
        kept += [loss] * (since == "leaks")
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        if now == "edited gradient":
            model[0].bias.grad[0] = torch.nan
        if now == "moved weight":
            model[0].weight.data = model[0].weight.data * 2
        if now == "replaced gradient":
            model[0].weight.grad = model[0].weight.grad * 2
        if now == "expanded gradient":
            model[0].bias.grad = model[0].bias.grad[:1].expand_as(model[0].bias)
        if now == "bad weight":
            optimizer.param_groups[0]["lr"] = float("inf")
        optimizer.step()
        if now == "stepped twice":
            optimizer.step()
    return cruising


FAULTS = {
    "": [],
    "accumulates": [],
    "new optimizer": [],
    "expanded gradient": [],
    "moved weight": [],
    "replaced gradient": [],
    "bad data": ["non-finite"],
    "bad gradient": ["non-finite"],
    "edited gradient": ["non-finite"],
    "bad weight": ["non-finite"],
    "not cleared": ["stale-gradient"],
    "stepped twice": ["stale-gradient"],
    "discards": ["lost-gradient"],
    "left in eval mode": ["eval-mode"],
    "leaks": ["graph-leak"],
}


def comparable(run):
    steps = [replace(step, time_s=0, step_s=0) for step in run.steps]
    return repr([*steps, *(replace(backward, time_s=0) for backward in run.backwards)])


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_middle_of_a_cruise(fault):
    with watching(checks=FULL_ONLY) as full:
        train(full, fault)
    with watching() as quick:
        cruising = train(quick, fault)
    assert all(cruising[FAULT_STEP - 1 : FAULT_STEP + 1])
    assert comparable(quick) == comparable(full)
    assert quick.rules == full.rules == FAULTS[fault]
    for seen, expected in zip(quick.findings, full.findings, strict=True):
        assert (seen.message, seen.line) == (expected.message, expected.line)
        assert 0 <= seen.step - expected.step <= 2 * max(cruise.STRETCHES) * (fault == "leaks")


def test_stepping_and_limits_hold_during_a_cruise():
    targets = iter([Go(backward_calls=FAULT_STEP + 2), Go()])
    options = {"go": Go(step=FAULT_STEP), "on_pause": lambda _: [next(targets)], "max_steps": 107}
    with pytest.raises(SystemExit), watching(**options) as run:
        train(run, "")
    pauses = [(pause.step, pause.point) for pause in run.of(Paused)]
    assert pauses == [(FAULT_STEP, "step"), (FAULT_STEP + 1, "backward")]
    assert (len(run.backwards), len(run.steps)) == (107, 107)


def test_master_weights_keep_to_the_full_path():
    model = mlp().bfloat16()
    masters = [weight.detach().float().requires_grad_() for weight in model.parameters()]
    with watching() as run:
        optimizer = torch.optim.SGD(masters, lr=0.01)
        for _ in range(80):
            model.zero_grad()
            model(torch.randn(8, 4).bfloat16()).square().mean().backward()
            for master, weight in zip(masters, model.parameters(), strict=True):
                master.grad = weight.grad.float()
            optimizer.step()
            assert run.probe.cruise is None
            for master, weight in zip(masters, model.parameters(), strict=True):
                weight.data.copy_(master)
    assert (len(run.steps), run.findings) == (80, [])
