"""A failure of a check, or of the probe's core, is listed and never reaches the script."""

import signal

import pytest
import torch

from engine.probe.checks.registry import CHECKS
from engine.probe.training.check import Check
from tests.support.models import mlp, sgd, train_step
from tests.support.watching import watching


def train(model, steps=10):
    optimizer = sgd(model, momentum=0.9)
    for _ in range(steps):
        train_step(model, optimizer)


def trained(**options):
    torch.manual_seed(0)
    model = mlp()
    with watching(strict=False, **options) as run:
        train(model)
    return run, model[0].weight


@pytest.mark.parametrize("lagged", [False, True])
@pytest.mark.parametrize("hook", ["__init__", "forward_began", "backward_began", "step_measured"])
def test_a_check_that_raises_is_listed_and_changes_nothing(hook, lagged):
    broken = type("Broken", (Check,), {"name": "broken", hook: lambda *_: 1 / 0})
    run, weight = trained(checks=(broken, *CHECKS), lagged=lagged)
    assert torch.equal(weight, trained()[1])
    assert len(run.steps) == 10
    assert [text for text in run.unchecked if "broken: switched off" in text]


def test_a_core_that_keeps_failing_gives_up_and_changes_nothing(monkeypatch):
    expected = trained()[1]
    monkeypatch.setattr("engine.probe.training.backwards.walk", lambda _: 1 / 0)
    run, weight = trained()
    assert torch.equal(weight, expected)
    assert [text for text in run.unchecked if text.startswith("everything from step")]


def test_an_error_from_the_scripts_signal_handler_is_the_scripts():
    def out_of_time(*_):
        raise TimeoutError

    hook = {
        "name": "interrupted",
        "backward_began": lambda *_: signal.raise_signal(signal.SIGUSR1),
    }
    earlier = signal.signal(signal.SIGUSR1, out_of_time)
    try:
        with watching(checks=(type("Interrupted", (Check,), hook),)), pytest.raises(TimeoutError):
            train(mlp())
    finally:
        signal.signal(signal.SIGUSR1, earlier)


def test_ranks_with_no_declared_replicas_say_so(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert [text for text in trained()[0].unchecked if "nothing declares it a replica" in text]


@pytest.mark.parametrize("name", ["backward_begun", "before_backward", "helper"])
def test_a_misspelt_hook_is_an_error(name):
    with pytest.raises(TypeError, match=f"Misspelt.{name} is none of the hooks: .*backward_began"):
        type("Misspelt", (Check,), {"name": "misspelt", name: lambda self, event: None})


@pytest.mark.parametrize("lagged", [False, True])
def test_a_check_that_rests_wakes_in_time_for_a_steps_forward(lagged):
    seen = []

    class Resting(Check):
        name = "resting"

        def forward_began(self, call):
            seen.append("forward")

        def backward_began(self, backward):
            seen.append(backward.facts.step)
            self.context.rest(3)

        def script_ended(self, ending):
            seen.append("end")

    model = torch.nn.Linear(2, 1)
    with watching(checks=[Resting], lagged=lagged):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(10):
            for _ in range(2):
                model(torch.ones(2)).sum().backward()
            optimizer.step()
    assert seen == ["forward", 0, "forward", 4, "forward", 8, "end"]
