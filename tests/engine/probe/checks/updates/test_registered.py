"""Oracles that users register."""

import numpy as np
import pytest
import torch
from torch import optim

import engine
from tests.support.optimizers import assert_checked, assert_unchecked, each, make_model, train


def signum_class():
    class Signum(optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.01, "beta": 0.9})

        @torch.no_grad()
        def step(self):
            for p in each(self):
                trend = self.state[p].setdefault("trend", torch.zeros_like(p)).lerp_(p.grad, 0.1)
                p.sub_(trend.sign(), alpha=0.01)

    return Signum


def signum(weight, grad, state, group):
    trend = group["beta"] * state.get("trend", 0) + (1 - group["beta"]) * grad
    return weight - group["lr"] * np.sign(trend), {"trend": trend}


def with_oracle(rule, dtype=torch.float32):
    kind = signum_class()
    engine.register_oracle(kind, rule)
    return train(lambda model: kind(model.parameters()), dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_registered_oracle(dtype):
    assert_checked(with_oracle(signum, dtype))
    (finding,) = with_oracle(
        lambda w, g, s, group: signum(w, g, s, {**group, "lr": 1}), dtype
    ).findings
    assert finding.severity == "error" and "its registered oracle" in finding.message


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        (lambda w, g, state, group: (w - state["missing"], {}), "KeyError"),
        (lambda w, g, state, group: (w - np.mean(g), {}), "without numpy.mean"),
        (lambda w, g, state, group: (w - (g == 0), {}), "not with =="),
        (lambda w, g, state, group: w, "returns (new_weight, new_state)"),
    ],
)
def test_a_broken_oracle_is_listed_with_its_error(rule, reason):
    assert_unchecked(with_oracle(rule), reason)


def test_register_oracle_refuses_wrong_arguments():
    with pytest.raises(TypeError, match="not an instance of SGD"):
        engine.register_oracle(optim.SGD(make_model().parameters()), signum)
    with pytest.raises(TypeError, match="takes a function"):
        engine.register_oracle(signum_class(), None)


def by_numpy(weight, grad, state, group):
    np.log(0.0)  # it would warn
    size = np.clip(np.sqrt(np.square(grad)), 0.0, 1.0) + np.zeros_like(grad)
    stride = np.maximum(np.minimum(size, 0.5), 0.01)
    return weight - np.where(grad > 0, stride, -stride) * group["lr"], {}


def by_methods(weight, grad, state, group):
    stride = grad.square().sqrt().abs().clamp(max=1.0).minimum(0.5).maximum(0.01)
    return weight - group["lr"] * stride.where(grad > 0, -stride), {}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rule", [by_numpy, by_methods])
def test_each_function_that_an_oracle_may_use(rule):
    class Bounded(optim.SGD):
        @torch.no_grad()
        def step(self):
            for p in each(self):
                stride = p.grad.abs().clamp(0.01, 0.5)
                p.sub_(stride.where(p.grad > 0, -stride), alpha=0.25)

    def build(lr):
        return lambda model: Bounded(model.parameters(), lr=np.float32(lr))

    engine.register_oracle(Bounded, rule)
    assert_checked(train(build(0.25)))
    assert train(build(0.26)).rules == ["update-mismatch"]
