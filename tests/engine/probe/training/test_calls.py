"""The events for loss functions, evaluations and deleted models."""

import gc
import pickle
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from engine.probe.training.check import Check
from tests.support.watching import watching


@pytest.fixture
def seen():
    events = []

    class Listener(Check):
        name = "listener"

        def loss_computed(self, call):
            events.append((call.function, call.place.line))

        def evaluation_began(self):
            events.append("began")

        def evaluation_ended(self):
            events.append("ended")

        def model_deleted(self, model):
            events.extend(weight.shape for weight in model.parameters())

    with watching(checks=[Listener]):
        yield events


def test_each_loss_is_seen_once_with_its_line(seen):
    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    def losses(x):
        nn.L1Loss()(x, x)
        with Mode():
            F.mse_loss(x, x)

    losses(torch.ones(2))
    line = losses.__code__.co_firstlineno
    assert seen == [("l1_loss", line + 1), ("mse_loss", line + 3)]


class Scored(nn.Module):
    def forward(self, x):
        return F.mse_loss(x, 2 * x)


def test_a_loss_can_still_be_scripted_traced_and_pickled(seen):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        made = [torch.jit.script(Scored()), torch.fx.symbolic_trace(Scored())]
    assert [module(torch.ones(2)).item() for module in made] == [1.0, 1.0]
    assert pickle.loads(pickle.dumps(F.mse_loss)) is F.mse_loss


def test_a_run_of_calls_with_no_grad_is_one_evaluation(seen):
    model, criterion, x = nn.Linear(2, 2), nn.Identity(), torch.ones(2)
    for _ in range(2):
        loss = model(x).sum()
        with torch.no_grad():
            output = model(model(x))
        criterion(output)
        seen.append("still")
        loss.backward()
    assert seen == ["began", "still", "ended"] * 2


@pytest.mark.parametrize("in_cycle", [False, True])
def test_a_deleted_model_is_seen_whole_and_then_freed(seen, in_cycle):
    model = nn.Linear(2, 3)
    model.me = [model] * in_cycle
    model(torch.ones(2)).sum().backward()
    storage = weakref.ref(model.weight.untyped_storage())
    del model
    gc.collect()
    assert (seen, storage()) == ([(3, 2), (3,)], None)
