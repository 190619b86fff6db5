"""A small training loop and a hand-written Adam with switchable slips, for the update checks."""

import torch
from torch import nn

from engine.probe.checks.twins.automatic import AutomaticTwins
from engine.probe.checks.updates.check import UpdateCheck
from engine.probe.checks.updates.masters import MasterWeightCheck
from engine.records.updates import UpdateChecked
from tests.support.watching import watching

UPDATE_CHECKS = (UpdateCheck, MasterWeightCheck, AutomaticTwins)


def make_model(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 2)).to(dtype)


def backward(model):
    inputs = torch.randn(16, 8)
    dtype = next(model.parameters()).dtype
    model.zero_grad()
    (model(inputs.to(dtype)).float() - 3 * inputs[:, :2]).square().mean().backward()


def train(build, steps=6, dtype=torch.float32, after_step=None, lagged=False):
    """The watched run of `build(model)`."""
    with watching(checks=UPDATE_CHECKS, lagged=lagged) as run:
        model = make_model(dtype=dtype)
        optimizer = build(model)
        for step in range(steps):
            backward(model)
            optimizer.step()
            if after_step:
                after_step(step, model, optimizer)
    return run


def states(run):
    return {group.state for record in run.of(UpdateChecked) for group in record.groups}


def assert_checked(run):
    assert (run.findings, states(run)) == ([], {"checked"})


def assert_unchecked(run, reason):
    assert run.findings == []
    assert any(reason in text for text in run.unchecked), run.unchecked
    assert {group.state for group in run.of(UpdateChecked)[-1].groups} == {"unchecked"}


def each(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def two_groups(model):
    return [
        {"params": model[0].parameters(), "name": "body", "lr": 0.01},
        {"params": model[2].parameters(), "name": "head", "lr": 0.03},
    ]


def own_adamw(slip=None, name="AdamW", when=lambda count: True):
    """A class of that name, which commits `slip` on the steps whose count `when` accepts."""

    def init(self, params, lr=0.01, weight_decay=0.1):
        defaults = {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": weight_decay}
        torch.optim.Optimizer.__init__(self, params, defaults)

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in (p for p in group["params"] if p.grad is not None):
                state = self.state[param]
                state["step"] = state.get("step", 0) + 1
                _adamw_step(self, group, param, state, slip if when(state["step"]) else None)

    members = {"__init__": init, "step": step, "__module__": "__main__"}
    return type(name, (torch.optim.Optimizer,), members)


def _adamw_step(optimizer, group, param, state, slip):
    lr = {"first lr": optimizer.param_groups[0], "default lr": optimizer.defaults}.get(slip, group)
    lr, decay, eps = lr["lr"], group["weight_decay"], group["eps"]
    beta1, beta2 = group["betas"][:: -1 if slip == "swapped" else 1]
    count = {"ahead": state["step"] + 1, "behind": max(state["step"] - 1, 1), "no bias": 1e9}
    count = count.get(slip, state["step"])
    grad = param.grad + decay * param if slip == "coupled" else param.grad
    mean = state.setdefault("exp_avg", torch.zeros_like(param)).lerp_(grad, 1 - beta1)
    square = state.setdefault("exp_avg_sq", torch.zeros_like(param)).lerp_(grad * grad, 1 - beta2)
    corrected = square / (1 - beta2**count)
    root = (corrected + eps).sqrt() if slip == "eps inside" else corrected.sqrt() + eps
    if slip == "eps hat":
        root = (square.sqrt() + eps) / (1 - beta2**count) ** 0.5
    if slip == "frozen" and param.dim() == 2:
        return
    spared = slip in ("coupled", "no decay", "after") or (slip == "vectors" and param.dim() == 1)
    shrinks = 0 if spared else 2 if slip == "doubled" else 1
    param.mul_((1 - lr * decay) ** shrinks)
    size = lr * {"ascent": -1, "unexplained": 1.37}.get(slip, 1) / (1 - beta1**count)
    param.addcdiv_(mean, root, value=-size)
    if slip == "after":
        param.mul_(1 - lr * decay)
    if slip == "clamp":
        param.clamp_(-0.1, 0.1)
    if slip == "leaky moment":
        square.mul_(0.9)


def fused_sgd_is_broken():
    weight = torch.ones(100, dtype=torch.bfloat16)
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], lr=0.5, fused=True).step()
    return bool((weight == 1).any())
