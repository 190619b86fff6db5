"""Which steps, parameters and elements get checked."""

import random
from collections import Counter

import pytest
import torch
from torch import optim

from engine.probe.checks.updates import budget, check
from engine.probe.checks.updates.budget import (
    FIRST_UPDATES_ALLOWANCE,
    RUN_ALLOWANCE,
    TRACK_ALLOWANCE,
    Allowances,
    Budget,
)
from engine.probe.tensors.sampling import SAMPLE_ELEMENTS, Stride
from engine.probe.training.scheduler import Income, Pace
from engine.records.updates import UpdateChecked
from tests.support.optimizers import own_adamw, train
from tests.support.watching import watching


class EarningBudget(Budget):
    """Each step earns what one over these parameters would in a run."""

    def __init__(self):
        self.income = Income()
        allowance = Allowances(
            Pace(self.income, allowance=FIRST_UPDATES_ALLOWANCE),
            Pace(self.income, share=0.0, allowance=RUN_ALLOWANCE),
        )
        super().__init__(Pace(self.income, allowance=TRACK_ALLOWANCE), allowance, random.Random(0))

    def choose(self, active, elements, regrouped):
        self.income.add_step(len(active), elements)
        return super().choose(active, elements, regrouped)


def spent_budget(active):
    spent = EarningBudget()
    for step in range(300):
        spent.choose(active, 0, regrouped=step == 0)
    return spent


def test_the_first_steps_of_a_large_model_are_checked_in_full():
    fresh, active = EarningBudget(), list(range(5000))
    counts = [len(fresh.choose(active, 0, regrouped=step == 0)) for step in range(5)]
    assert counts[:3] == [5000] * 3 and counts[4] < 500


@pytest.mark.parametrize(("tensors", "within_steps"), [(6, 35), (50, 50), (1200, 70)])
def test_rotation_reaches_every_parameter_soon(tensors, within_steps):
    active = list(range(tensors))
    rotating = spent_budget(active)
    chosen = [rotating.choose(active, 0, False) for _ in range(within_steps)]
    assert {index for part in chosen for index in part} == set(active)
    assert sum(map(len, chosen)) < 0.1 * tensors * within_steps


def test_new_groups_and_the_first_updates_of_a_parameter_are_checked():
    rotating, active = spent_budget(list(range(150))), list(range(200))
    assert [rotating.choose(active, 0, False) for _ in range(3)] == [active[150:]] * 3
    assert len(rotating.choose(active, 0, True)) == 200
    assert len(rotating.choose(active, 0, False)) < 200


def test_an_active_set_that_always_changes_is_checked_in_rotation():
    rotating, chance, checked = spent_budget(list(range(200))), random.Random(1), []
    for _ in range(200):
        active = chance.sample(range(200), 100)
        checked += [active[at] for at in rotating.choose(active, 0, False)]
    assert len(set(checked)) == 200 and len(checked) < 0.05 * 200 * 100


def test_an_optimizer_for_each_parameter_does_not_multiply_the_checks():
    weights = [torch.ones(2, requires_grad=True) for _ in range(60)]
    with watching() as run:
        optimizers = [optim.SGD([weight], lr=0.01) for weight in weights]
        for _ in range(20):
            torch.cat(weights).square().sum().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    checked = Counter(each.step for each in run.of(UpdateChecked))
    assert checked[2] == 60 and checked[19] <= 4


def test_a_loop_that_keeps_building_optimizers_does_not_multiply_the_checks(monkeypatch):
    for module in (budget, check):
        monkeypatch.setattr(module, "FIRST_UPDATES_ALLOWANCE", 2 * TRACK_ALLOWANCE)
    monkeypatch.setattr(check, "RUN_ALLOWANCE", 0)
    weight = torch.ones(2, requires_grad=True)
    with watching(checks=[check.UpdateCheck]) as run:
        for _ in range(30):
            optimizer = optim.SGD([weight], lr=0.01)
            for _ in range(10):
                optimizer.zero_grad()
                weight.square().sum().backward()
                optimizer.step()
    checked = Counter(each.track for each in run.of(UpdateChecked))
    assert checked[0] == 10 and sum(checked[track] for track in range(20, 30)) < 10


def test_a_late_fault_is_caught_soon_and_the_coverage_is_reported():
    late = own_adamw("no decay", when=lambda count: count > 400)
    run = train(lambda model: late(model.parameters()), steps=440)
    assert 400 <= run.findings[0].step < 440
    checks = run.of(UpdateChecked)
    assert [each.step for each in checks[:100]] == list(range(100))
    assert checks[-1].checked_updates == 4 * len(checks) < checks[-1].updates
    assert run.unchecked == []


def test_a_group_added_later_is_checked():
    def unfreeze(step, model, optimizer):
        if step == 2:
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.3})

    run = train(lambda model: optim.Adam(model[2].parameters()), after_step=unfreeze)
    assert [len(check.groups) for check in run.of(UpdateChecked)] == [1, 1, 1, 2, 2, 2]
    assert not run.findings


@pytest.mark.parametrize("shape", [(129,), (256, 128), (30, 7, 3), (1000, 1)])
def test_the_sample_moves_over_the_whole_tensor(shape):
    chance, numbers = random.Random(0), torch.arange(torch.Size(shape).numel()).reshape(shape)
    other_layout = numbers.transpose(0, -1).contiguous().transpose(0, -1)
    seen = set()
    for _ in range(400):
        stride = Stride.over(shape, chance)
        sample = stride.view(numbers).tolist()
        assert sample == stride.view(other_layout).tolist()
        assert sample == [stride.position(index) for index in range(SAMPLE_ELEMENTS)]
        assert len({number % shape[-1] for number in sample}) == min(shape[-1], SAMPLE_ELEMENTS)
        seen.update(sample)
    assert len(seen) > 0.5 * numbers.numel() and numbers.numel() - 1 in seen
