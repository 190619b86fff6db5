"""A pretrained model's spare parts are no fault, nor heads that wait their turn. Other idle
parameters are."""

import random

import pytest
import torch
from torch import nn

from engine.records.evidence import IdleParams
from engine.records.loop import Track
from engine.records.run import Finding
from tests.support.models import sgd
from tests.support.watching import watching


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.pooler = nn.Linear(4, 64), nn.Linear(64, 8), nn.Linear(8, 2)

    def forward(self, x, cut=False):
        hidden = self.first(x)
        hidden = self.second(hidden.detach() if cut else hidden)
        return hidden, self.pooler(hidden)


# As if it were defined in an installed package.
LibraryEncoder = type("LibraryEncoder", (Encoder,), {"__module__": pytest.__name__})


def loaded(kind=LibraryEncoder):
    model = kind()
    model.load_state_dict(kind().state_dict())
    return model


def with_a_new_head():
    model = loaded()
    model.classifier = nn.Linear(8, 2)
    return model


def with_only_the_ends_trainable():
    model = loaded()
    model.first.requires_grad_(False)
    model.second.weight.requires_grad_(False)
    return model


def idle_modules(build, loss_at=lambda model, x, step: model(x)[0]):
    with watching() as run:
        model = build()
        optimizer = sgd(model)
        for step in range(30):
            optimizer.zero_grad()
            loss_at(model, torch.randn(8, 4), step).square().mean().backward()
            optimizer.step()
    found = " ".join(f.message for f in run.findings if f.rule == "no-gradient")
    return {name for name, _ in model.named_children() if f"{name}." in found}


@pytest.mark.parametrize(
    ("build", "idle"),
    [
        pytest.param(loaded, set(), id="pretrained"),
        pytest.param(LibraryEncoder, {"pooler"}, id="never loaded"),
        pytest.param(lambda: loaded(Encoder), {"pooler"}, id="the user's own class"),
        pytest.param(with_a_new_head, {"classifier"}, id="a head added under a wrong name"),
        pytest.param(with_only_the_ends_trainable, {"pooler"}, id="much of what is trainable"),
    ],
)
def test_an_unused_pooler(build, idle):
    assert idle_modules(build) == idle


def test_a_cut_graph_in_a_pretrained_model():
    assert "first" in idle_modules(loaded, lambda model, x, _: model(x, cut=True)[0])


def test_a_part_that_was_used_is_no_longer_spare():
    assert idle_modules(loaded, lambda model, x, step: model(x)[step == 3]) == {"pooler"}


def tasks_at_random(tasks, steps, unused=0, cut=False):
    """Each step trains one task's head, and every tenth runs them all with no grad."""
    chance = random.Random(0)
    with watching() as run:
        model = nn.ModuleList(nn.Linear(4, 4) for _ in range(1 + tasks + unused))
        optimizer, heads = sgd(model), model[1 : 1 + tasks]
        for step in range(steps):
            hidden = model[0](torch.randn(8, 4))
            optimizer.zero_grad()
            chance.choice(heads)(hidden.detach() if cut else hidden).square().mean().backward()
            optimizer.step()
            with torch.no_grad():
                for head in heads if step % 10 == 9 else ():
                    head(hidden)
    return run


def test_heads_that_are_still_waiting_for_their_first_turn_are_never_announced():
    assert tasks_at_random(100, steps=120).of(Finding) == []


def test_a_layer_that_runs_with_no_gradient_does_not_wait_for_them():
    (finding,) = tasks_at_random(100, steps=21, cut=True).findings
    assert (finding.rule, finding.step, len(finding.params)) == ("no-gradient", 0, 2)


def test_a_head_that_is_never_used_is_found_once_the_others_have_had_their_turn():
    run = tasks_at_random(8, steps=150, unused=1)
    (finding,), (group,) = run.findings, run.of(Track)[0].groups
    assert (finding.step, finding.count, finding.params) == (0, 1, group.params[-2:])


def test_taking_turns_sends_nothing_once_each_head_has_had_one():
    chance = random.Random(0)
    with watching() as run:
        heads = nn.ModuleList(nn.Linear(4, 1) for _ in range(8))
        optimizer = sgd(heads)
        for head in (*heads, *chance.choices(heads, k=30)):
            optimizer.zero_grad()
            head(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
    assert [len(record.params) for record in run.of(IdleParams)] == list(range(14, -1, -2))


def test_heads_with_optimizers_of_their_own_wait_for_each_other():
    chance = random.Random(0)
    with watching() as run:
        heads = nn.ModuleList(nn.Linear(4, 1) for _ in range(12))
        optimizers = list(map(sgd, heads))
        for _ in range(60):
            heads.zero_grad()
            chance.choice(heads)(torch.randn(8, 4)).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
    assert run.of(Finding) == []


class Conditioned(nn.Linear):
    """Now and then a learned null embedding takes the place of its condition."""

    def __init__(self):
        super().__init__(4, 1)
        self.null = nn.Parameter(torch.zeros(4))

    def forward(self, x, is_dropped):
        return super().forward(x + self.null if is_dropped else x)


@pytest.mark.parametrize(("steps", "found_at"), [(80, []), (110, [33])], ids=["rare", "ended"])
def test_a_parameter_that_has_come_back_from_a_wait_gets_longer(steps, found_at):
    with watching() as run:
        model = Conditioned()
        optimizer = sgd(model)
        for step in range(steps):
            optimizer.zero_grad()
            model(torch.randn(8, 4), step in (0, 10, 20, 32)).square().mean().backward()
            optimizer.step()
    assert [finding.step for finding in run.of(Finding)] == found_at
