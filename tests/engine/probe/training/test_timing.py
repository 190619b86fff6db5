"""A step's time is split into its phases. The clock is one that only the script moves."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from engine.probe.training import clock
from tests.support.watching import watching


class Time:
    now_s = 0.0

    def passes(self, seconds):
        self.now_s += seconds


@pytest.fixture
def time(monkeypatch):
    time = Time()
    monkeypatch.setattr(clock, "wall_s", lambda: time.now_s)
    return time


def slow_model(time):
    """Its forward takes 2 s, and its backward 4 s."""
    model = nn.Linear(2, 1)
    model.register_forward_hook(lambda *_: time.passes(2))
    model.weight.register_hook(lambda _: time.passes(4))
    return model


def slow_optimizer(time, parameters):
    optimizer = torch.optim.SGD(parameters, lr=0.01)
    optimizer.register_step_pre_hook(lambda *_: time.passes(8))
    return optimizer


def slow_loader(time, batches):
    return DataLoader(range(batches), collate_fn=lambda _: time.passes(1) or torch.ones(2))


def phases(step):
    return step.data_s, step.forward_s, step.backward_s, step.optimizer_s


@pytest.mark.parametrize("lagged", [False, True])
def test_logging_and_evaluation_belong_to_no_phase(time, lagged):
    with watching(lagged=lagged) as run:
        model = slow_model(time)
        optimizer = slow_optimizer(time, model.parameters())
        for _ in range(2):
            for index, batch in enumerate(slow_loader(time, 4)):
                model(batch).sum().backward()
                if index % 2:
                    optimizer.step()
                    optimizer.zero_grad()
                    time.passes(100)
            with torch.no_grad():
                for batch in slow_loader(time, 3):
                    model(batch)
    assert [phases(step) for step in run.steps] == [(2, 4, 8, 8)] * 4


def test_with_no_loader_the_time_before_the_forward_is_the_datas(time):
    with watching() as run:
        model = slow_model(time)
        optimizer = slow_optimizer(time, model.parameters())
        for _ in range(3):
            time.passes(1)
            optimizer.zero_grad()
            model(torch.ones(2)).sum().backward()
            optimizer.step()
    assert [phases(step) for step in run.steps] == [(None, 2, 4, 8), (1, 2, 4, 8), (1, 2, 4, 8)]


def test_optimizers_inside_a_backward_are_part_of_it(time):
    with watching() as run:
        model = slow_model(time)
        optimizers = {p: slow_optimizer(time, [p]) for p in model.parameters()}
        for p in optimizers:
            p.register_post_accumulate_grad_hook(
                lambda p: optimizers[p].step() or optimizers[p].zero_grad()
            )
        for _ in range(2):
            time.passes(1)
            model(torch.ones(2)).sum().backward()
    assert [phases(step) for step in run.steps[2:]] == [(1, 2, 20, None), (None,) * 4]
