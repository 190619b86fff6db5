"""One cause gives one finding, dated at the first time that it showed."""

import copy

import pytest
import torch
from torch import nn

from tests.support.watching import watching


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def loss_of(model):
    return model(torch.randn(6, 4)).square().mean()


def found(run):
    return [(finding.rule, finding.step) for finding in run.findings]


@pytest.mark.parametrize(("batches", "expected"), [(11, [("lost-gradient", 2)]), (12, [])])
def test_leftovers_that_differ_from_epoch_to_epoch(batches, expected):
    """The count of microbatches runs on, so 3, then 2, then 1 of them are lost."""
    with watching() as run:
        model, seen = network(), 0
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(4):
            optimizer.zero_grad()
            for _ in range(batches):
                loss_of(model).backward()
                if (seen := seen + 1) % 4 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
    assert found(run) == expected


def train(rate=lambda step: 0.01, detached=lambda step: False):
    with watching() as run:
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(90):
            optimizer.param_groups[0]["lr"] = rate(step)
            optimizer.zero_grad()
            hidden = model[0](torch.randn(6, 4))
            model[2](hidden.detach() if detached(step) else hidden).square().mean().backward()
            optimizer.step()
    return run


def test_a_fault_that_clears_at_the_start_of_each_epoch():
    assert found(train()) == []
    assert found(train(rate=lambda step: 0.01 * (step % 30 < 15))) == [("zero-lr", 15)]
    (finding,) = train(detached=lambda step: step % 30 >= 5).findings
    assert (finding.rule, finding.step, finding.count) == ("no-gradient", 5, 3)
    assert "now from step 65" in finding.evidence[-1]


def test_a_late_start_is_not_the_first_time_that_the_schedule_ran_out():
    assert found(train(rate=lambda step: 0.01 * (25 <= step < 70))) == [("zero-lr", 70)]


def one_weight(model):
    model[0].weight = nn.Parameter(model[0].weight.detach() * 0.9)


def one_layer(model):
    old, model[2] = model[2], nn.Linear(8, 1)
    return old


def reparametrised(model):
    with pytest.warns(FutureWarning):
        nn.utils.weight_norm(model[0])


def assigned(module):
    module.load_state_dict(copy.deepcopy(module.state_dict()), assign=True)


def replace_and_train(replace, at, cleared_by, rebuilt=False):
    with watching() as run:
        model, kept = network(), []
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        for step in range(at + 25):
            if step == at:
                kept.append(replace(model))
                if rebuilt:
                    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
            (model if cleared_by == "model" else optimizer).zero_grad()
            loss_of(model).backward()
            optimizer.step()
    return found(run)


@pytest.mark.parametrize("cleared_by", ["model", "optimizer"])
@pytest.mark.parametrize("at", [0, 10])
@pytest.mark.parametrize(
    "replace", [one_weight, one_layer, reparametrised, assigned, lambda model: assigned(model[0])]
)
def test_parameters_replaced_behind_the_optimizer(replace, at, cleared_by):
    assert replace_and_train(replace, at, cleared_by) == [("not-optimized", at)]
    assert replace_and_train(replace, at, cleared_by, rebuilt=True) == []
