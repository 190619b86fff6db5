"""A progress bar gives the run's length only where it really tracks the run's steps."""

import textwrap

import pytest

from engine.history.progress import Progress
from engine.records.logs import PlannedSteps
from engine.records.loop import Backward
from tests.support.watching import run_script

START = """
import functools, io, torch, tqdm.auto
bar = functools.partial(tqdm.auto.tqdm, file=io.StringIO())
weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
def train(steps=1):
    for _ in range(steps):
        weight.sum().backward()
        optimizer.step()
def epoch():
    for batch in bar(range(10)):
        train()
def evaluate():
    for batch in bar(range(7)):
        pass
"""
KNOWN = {
    "steps": """
        for i, step in enumerate(bar(range(40))):
            train()
            evaluate()""",
    "accumulation": """
        for batch in bar(range(120)):
            weight.sum().backward()
            if batch % 3 == 2:
                optimizer.step()""",
    "by hand": """
        steps = bar(range(40))
        for _ in range(4):
            for _ in range(10):
                train()
                steps.update()""",
    "by hand, ahead of the step, in samples": """
        with bar(total=320) as samples:
            for _ in range(40):
                samples.update(8)
                train()""",
    "epochs": """
        for _ in bar(range(5)):
            train(8)""",
    "epochs and batches": """
        for _ in bar(range(4)):
            epoch()
            evaluate()""",
}
UNKNOWN = {
    "a bar for each epoch": """
        for _ in range(3):
            epoch()""",
    "in a comprehension": "[epoch() for _ in range(3)]",
    "made before the loop that it is in": """
        bars = bar(range(10)), bar(range(10))
        while bars:
            batches, *bars = bars
            for batch in batches:
                train()""",
    "data preparation, left open": """
        files = bar(total=50)
        files.update(20)
        for _ in range(3):
            epoch()""",
    "episodes of any length": """
        for length in bar([3, 5, 2, 6, 4, 4, 4, 7]):
            train(length)""",
    "no total": """
        for step in bar(enumerate(range(20))):
            train()""",
}


def plans_of(source, tmp_path):
    path = tmp_path / "train.py"
    path.write_text(START + textwrap.dedent(source))
    return run_script(path, checks=[]).of(PlannedSteps)


@pytest.mark.parametrize("name", KNOWN)
def test_a_bar_that_tracks_the_run(name, tmp_path):
    (plan,) = plans_of(KNOWN[name], tmp_path)
    assert (plan.source, plan.total_steps, plan.script_step) == ("tqdm", 40, None)
    assert plan.step == (16 if name == "epochs" else 2)


@pytest.mark.parametrize("name", UNKNOWN)
def test_a_bar_that_does_not(name, tmp_path):
    assert plans_of(UNKNOWN[name], tmp_path) == []


def test_a_resumed_bar_gives_its_own_step(tmp_path):
    (plan,) = plans_of("for _ in bar(range(30, 40), initial=30, total=40):\n train()", tmp_path)
    assert (plan.total_steps, plan.script_step - plan.step) == (40, 30)


@pytest.mark.parametrize(
    "source",
    [
        "for step in bar(range(100)):\n train(1 if step < 5 else 3)",
        "for step in bar(range(100)):\n train()\n if step == 5: break\ntrain(3)",
    ],
)
def test_a_plan_is_taken_back_when_the_run_leaves_it(source, tmp_path):
    assert [plan.total_steps for plan in plans_of(source, tmp_path)] == [100, None]


def test_the_best_plan_that_still_holds_gives_the_progress():
    progress = Progress()

    def after(step, *plans, limit=None):
        measured = {"microbatch": 0, "loss": 1.0, "grad_norm": 1.0, "saved_bytes": 0}
        for record in (*plans, Backward(step=step, time_s=step, **measured)):
            progress.feed(record)
        state = progress.state(None, None, limit, False)
        return state.total_steps, state.progress, state.time_left_s, state.script_step

    assert after(0) == (None, None, None, None)
    assert after(2, PlannedSteps(total_steps=20, source="scheduler")) == (20, 0.1, 18, None)
    resumed = PlannedSteps(total_steps=100, source="trainer", script_step=93, step=3)
    assert after(4, resumed) == (10, 0.94, 6, 94)
    assert after(4, limit=8) == (8, 0.5, 4, 94)
    assert after(10) == (20, 0.5, 10, None)
    assert after(11, PlannedSteps(total_steps=None, source="scheduler"))[0] is None
