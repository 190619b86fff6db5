"""The arithmetic that optimizers have only on a GPU, done on the CPU."""

import sys

import pytest
import torch

from tests.support.optimizers import assert_checked, train

BETAS = [(0.9, 0.999), (0.5, 0.9999), (0.0, 0.95)]


def fused_adamw(weights, grads, means, squares, _, counts, **settings):
    """CUDA's rounds its settings to float32 first, so its 1 - 0.999 is off by 100 epsilons."""
    names = ("lr", "beta1", "beta2", "weight_decay", "eps")
    lr, beta1, beta2, decay, eps = (torch.tensor(settings[name]) for name in names)
    for weight, grad, mean, square, t in zip(weights, grads, means, squares, counts, strict=True):
        mean.mul_(beta1).add_((1 - beta1) * grad)
        square.mul_(beta2).add_((1 - beta2) * grad * grad)
        root = square.sqrt() / (1 - beta2**t).sqrt() + eps
        weight.sub_(lr * decay * weight).sub_(lr / (1 - beta1**t) * mean / root)


@pytest.mark.parametrize("betas", BETAS)
def test_fused_adamw_with_float32_settings(betas, monkeypatch):
    monkeypatch.setattr(torch, "_fused_adamw_", fused_adamw)
    assert_checked(train(lambda m: torch.optim.AdamW(m.parameters(), 0.01, betas, fused=True), 20))


@pytest.mark.parametrize("betas", BETAS)
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.NAdam, torch.optim.Adamax])
def test_capturable_steps_work_out_their_corrections_in_float32(kind, betas, monkeypatch):
    module = sys.modules[kind.__module__]
    monkeypatch.setattr(module, "_get_capturable_supported_devices", lambda **_: ["cpu"])
    options = {"capturable": True, "foreach": True}
    assert_checked(train(lambda m: kind(m.parameters(), 0.01, betas, **options), 20))
