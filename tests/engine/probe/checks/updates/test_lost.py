"""Updates that round away, and models that stop following their master weights."""

import copy
import math

import pytest
import schedulefree
import torch
from torch import nn, optim

from engine.records.updates import UpdatesLost
from tests.support.optimizers import UPDATE_CHECKS, backward, make_model
from tests.support.watching import watching


def descend(lr_at, steps, dtype=torch.bfloat16, build=optim.SGD, start=None):
    """A gain of 1.5 under a gradient of 1 or -1."""
    with watching(checks=UPDATE_CHECKS) as run:
        gain = (torch.full((100,), 1.5) if start is None else start).to(dtype).requires_grad_()
        optimizer = build([gain])
        getattr(optimizer, "train", lambda: None)()
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = lr_at(step)
            gain.grad = torch.full_like(gain, (-1) ** step)
            optimizer.step()
    return run


@pytest.mark.parametrize(("dtype", "lr"), [(torch.bfloat16, 1e-3), (torch.float16, 1e-4)], ids=str)
def test_updates_below_half_a_spacing_are_lost(dtype, lr):
    run = descend(lambda step: lr, 30, dtype)
    (finding,) = run.findings
    assert (finding.rule, finding.severity, finding.step) == ("update-lost", "warning", 0)
    assert "100%" in finding.message and finding.count == 3
    record = run.of(UpdatesLost)[0]
    assert record.typical_update == pytest.approx(lr)
    assert record.typical_spacing == torch.finfo(dtype).eps
    assert not descend(lambda step: 20 * lr, 30, dtype).findings
    assert not descend(lambda step: lr, 30, torch.float32).findings


def test_the_share_is_that_of_the_movement():
    start = torch.tensor([1.5] * 95 + [0.001] * 5)
    assert descend(lambda step: 1e-3, 10, start=start).of(UpdatesLost)[0].shares == [
        pytest.approx(0.95, abs=0.005)
    ]
    assert not descend(lambda step: 1e-3, 30, start=torch.tensor([1.5, 0.001] * 50)).findings


def test_a_warm_up_and_an_annealed_tail_are_no_fault():
    assert not descend(lambda step: 0.02 * min((step + 1) / 100, 1), 110).findings
    assert not descend(lambda step: 0.01 * (1 + math.cos(math.pi * step / 120)), 120).findings


def test_an_optimizers_own_warm_up_is_no_fault():
    def build(params):
        return schedulefree.SGDScheduleFree(params, warmup_steps=200)

    assert not descend(lambda step: 0.02, 40, build=build).findings


def test_a_drop_in_the_learning_rate_can_begin_it():
    (finding,) = descend(lambda step: 0.02 if step < 40 else 0.002, 60).findings
    assert finding.step == 40


def test_stochastic_rounding_loses_nothing():
    class SGD(optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.0})

        @torch.no_grad()
        def step(self):
            (gain,) = self.param_groups[0]["params"]
            bits = (gain.float() - self.param_groups[0]["lr"] * gain.grad.float()).view(torch.int32)
            gain.copy_(
                ((bits + torch.randint_like(bits, 1 << 16)) & -(1 << 16)).view(torch.float32)
            )

    torch.manual_seed(0)
    run = descend(lambda step: 2e-4, 60, build=SGD)
    assert not run.findings and not run.unchecked


def train_masters(copies_back, steps=30, lr=0.05, lagged=False):
    with watching(checks=UPDATE_CHECKS, lagged=lagged) as run:
        model = make_model(dtype=torch.bfloat16)
        masters = [p.detach().float().requires_grad_() for p in model.parameters()]
        optimizer = optim.SGD(masters, lr=lr)
        for step in range(steps):
            backward(model)
            for master, param in zip(masters, model.parameters(), strict=True):
                master.grad = param.grad.float()
            optimizer.step()
            for index, param in enumerate(model.parameters()):
                if copies_back(step, index):
                    param.data.copy_(masters[index])
    return run


@pytest.mark.parametrize("lagged", [False, True])
def test_a_model_that_never_follows_its_masters(lagged):
    (finding,) = train_masters(lambda step, index: False, lagged=lagged).findings
    assert (finding.rule, finding.step) == ("update-lost", 1)
    assert finding.subjects == ["0.weight", "0.bias", "2.weight", "2.bias"]


def test_one_tensor_that_stops_following_late():
    (finding,) = train_masters(lambda step, index: index != 2 or step < 70, steps=90).findings
    assert finding.subjects == ["2.weight"] and 70 < finding.step <= 76


@pytest.mark.parametrize("order", [1, -1], ids=["the model's order", "reversed"])
def test_masters_of_layers_that_start_out_alike(order):
    """As those of `nn.TransformerEncoder` do. At the end the weights stand still."""
    with watching(checks=UPDATE_CHECKS) as run:
        layer = nn.Linear(4, 4)
        model = nn.Sequential(layer, copy.deepcopy(layer)).bfloat16()
        params = list(model.parameters())[::order]
        masters = [param.detach().float().requires_grad_() for param in params]
        optimizer = optim.Adam(masters, lr=0.05)
        for step in range(30):
            optimizer.param_groups[0]["lr"] = 0.05 if step < 10 else 1e-7
            model.zero_grad()
            (model(torch.randn(8, 4).bfloat16()) - 1).square().mean().backward()
            for master, param in zip(masters, params, strict=True):
                master.grad = param.grad.float()
            optimizer.step()
            for master, param in zip(masters, params, strict=True):
                param.data.copy_(master)
    assert run.findings == []
    if order == 1:
        names = list(map(run.names.param, run.steps[0].params))
        assert names == ["0.weight", "0.bias", "1.weight", "1.bias"]


def test_masters_that_are_followed():
    assert not train_masters(lambda step, index: True).findings
    assert not train_masters(lambda step, index: step % 4 == 3).findings
    assert not train_masters(lambda step, index: True, lr=1e-7).findings, (
        "they move by less than a spacing"
    )
