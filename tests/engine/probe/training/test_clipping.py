"""The gradient norm before a clip, against the one that the script itself can read."""

import math

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from engine.probe.training.check import Check
from tests.support.loops import each_lag
from tests.support.models import sgd
from tests.support.watching import watching

utils = nn.utils


def norm_of(*modules):
    return math.hypot(*(p.grad.norm().item() for m in modules for p in m.parameters()))


def backward(model):
    model.zero_grad()
    (100 * model(torch.randn(8, 4)).square().mean()).backward()


def two_layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))


CLIPS = {
    "by norm": lambda m: utils.clip_grad_norm_(m.parameters(), 1),
    "by keyword": lambda m: utils.clip_grad_norm_(parameters=m.parameters(), max_norm=0.5),
    "by the largest element": lambda m: utils.clip_grad_norm_(m.parameters(), 0.1, math.inf),
    "with no effect": lambda m: utils.clip_grad_norm_(m.parameters(), 1e9),
    "by value": lambda m: utils.clip_grad_value_(m.parameters(), 0.01),
    "a tensor for a limit": lambda m: utils.clip_grad_norm_(m.parameters(), torch.tensor(1.0)),
    "one layer": lambda m: utils.clip_grad_norm_(m[0].parameters(), 1.0),
    "each layer": lambda m: [utils.clip_grad_norm_(part.parameters(), 1.0) for part in m],
    "twice": lambda m: [utils.clip_grad_norm_(m.parameters(), limit) for limit in (2.0, 1.0)],
    "in two halves": lambda m: utils.clip_grads_with_norm_(
        m.parameters(), 1.0, utils.get_total_norm([p.grad for p in m.parameters()])
    ),
}


@each_lag
@pytest.mark.parametrize("clip", CLIPS.values(), ids=CLIPS)
def test_the_norm_before_and_the_norm_given(lagged, clip):
    model, before, given = two_layers(), [], []
    with watching(lagged=lagged) as run:
        optimizer = sgd(model, lr=1e-4)
        for _ in range(3):
            backward(model)
            before.append(norm_of(model))
            clip(model)
            given.append(norm_of(model))
            optimizer.step()
    assert [step.grad_norm_before_clip for step in run.steps] == pytest.approx(before, rel=1e-5)
    assert [step.grad_norm for step in run.steps] == pytest.approx(given, rel=1e-5)


def test_a_step_with_no_clip_or_a_limit_of_inf_has_none():
    model = two_layers()
    with watching() as run:
        optimizer = sgd(model, lr=1e-4)
        for limit in (1.0, None, math.inf, 1.0):
            backward(model)
            limit and utils.clip_grad_norm_(model.parameters(), limit)
            optimizer.step()
    assert [step.grad_norm_before_clip is None for step in run.steps] == [False, True, True, False]


@each_lag
def test_it_is_the_norm_that_the_clip_saw_after_unscaling_and_dividing(lagged):
    model, printed = two_layers(), []
    with watching(lagged=lagged) as run:
        optimizer, scaler = sgd(model, lr=1e-4), torch.amp.GradScaler("cpu", init_scale=512.0)
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(100 * model(torch.randn(8, 4)).square().mean()).backward()
            scaler.unscale_(optimizer)
            for weight in model.parameters():
                weight.grad /= 7
            printed.append(utils.clip_grad_norm_(model.parameters(), 0.1).item())
            scaler.step(optimizer)
            scaler.update()
    assert [step.grad_norm_before_clip for step in run.steps] == pytest.approx(printed, rel=1e-5)


@pytest.mark.parametrize("clips_both", [True, False])
def test_each_optimizer_has_its_own_part(clips_both):
    model = two_layers()
    with watching() as run:
        optimizers = [sgd(part, lr=1e-4) for part in model]
        backward(model)
        before = [pytest.approx(norm_of(part), rel=1e-5) for part in model]
        utils.clip_grad_norm_((model if clips_both else model[0]).parameters(), 0.1)
        for optimizer in optimizers:
            optimizer.step()
    expected = before if clips_both else [before[0], None]
    assert [step.grad_norm_before_clip for step in run.steps] == expected


@pytest.mark.parametrize("name", ["by norm", "by value"])
def test_a_clip_that_is_only_being_traced_is_no_event(name):
    clips = []

    class Listener(Check):
        name = "listener"

        def clipped(self, clip):
            clips.append(clip.limit)

    def clip_and_go_on(x):
        CLIPS[name](model)
        return x + 1

    model = two_layers()
    with watching(checks=[Listener]):
        backward(model)
        make_fx(clip_and_go_on)(torch.ones(1))
        assert clips == []
        clip_and_go_on(torch.ones(1))
    assert len(clips) == 1
