"""What a script logs by itself, with the real packages."""

import gc
import importlib
import io
import json
import sys
import weakref

import numpy as np
import pytest
import torch
from tqdm import tqdm

import engine
from engine.probe.compat.imports import after_import
from engine.probe.control.breakpoint import Breakpoint
from engine.records.commands import Go
from engine.records.evaluations import EvaluationPass
from engine.records.logs import MAX_LOGGED_NAMES, AwaitedNames, PlannedSteps
from engine.records.loop import Logged
from engine.records.run import Hello, Paused
from tests.support.loops import each_lag
from tests.support.processes import ROOT
from tests.support.watching import watching

FIXTURES = ROOT / "tests" / "fixtures" / "logs"


class Loop:
    def __init__(self):
        self.model, self.bar = torch.nn.Linear(2, 1), tqdm(file=io.StringIO())
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)

    def forward(self):
        return torch.nn.functional.mse_loss(self.model(torch.ones(1, 2)), torch.full((1, 1), 9.0))

    def step(self, loss=None):
        self.optimizer.zero_grad()
        (self.forward() if loss is None else loss).backward()
        self.optimizer.step()


def series(run, name):
    return [(r.step, r.values[name]) for r in run.of(Logged) if name in r.values]


@pytest.fixture(scope="module")
def trainers(forked):
    run = forked.watched(FIXTURES / "trainers.py")
    assert (run.returncode, run.failures) == (0, []), run.stderr
    return run, json.loads(run.stdout.splitlines()[-1])


def test_trainers_values_come_once_at_their_steps(trainers):
    run, told = trainers
    for name in ("loss", "eval_loss", "learning_rate"):
        expected = [(row["step"] - 1, row[name]) for row in told["trainer"] if name in row]
        assert [point for point in series(run, name) if point[0] < 6] == expected != []
    others = {(r.source, *r.values) for r in run.of(Logged) if r.source != "trainer"}
    assert {other for other in others if other[0] != "lightning"} == {("tensorboard", "doubled")}


@pytest.mark.parametrize(
    ("package", "first"), [("lightning.pytorch", 6), ("pytorch_lightning", 11)]
)
def test_lightnings_values_are_those_that_it_reduced(trainers, package, first):
    run, told = trainers
    losses = told[package]["losses"]
    assert series(run, f"{package}/loss") == list(enumerate(losses, first))
    means = [(first + n + 2, pytest.approx(sum(losses[n : n + 3]) / 3)) for n in (0, 3)]
    assert series(run, f"{package}/loss_epoch") == means
    (step, _), last = series(run, f"{package}/error")  # and none from the sanity check
    assert (step, last) == (first + 2, (first + 5, told[package]["error"]))
    assert len({name for r in run.of(Logged) for name in r.values if package in name}) == 3


def test_trainers_give_their_total_and_their_own_step(trainers):
    """A new optimizer's first update joins the step that is going on."""
    plans = [p for p in trainers[0].of(PlannedSteps) if p.total_steps and p.source != "scheduler"]
    assert [(p.source, p.step, p.script_step, p.total_steps) for p in plans] == [
        ("trainer", 0, None, 6),
        ("trainer", 6, 5, 6),  # resumed
        ("lightning", 7, 1, 6),
        ("lightning", 12, 1, 6),
        ("lightning", 19, None, 22),  # two optimizers, stepped by hand
    ]


def test_experiment_trackers(forked):
    run = forked.watched(FIXTURES / "trackers.py")
    assert (run.returncode, run.failures) == (0, []), run.stderr
    expected = []
    for name in ("torch", "x"):
        expected += [("tensorboard", {f"{name}/one": 1})]
        expected += [("tensorboard", {f"{name}/two": 2, f"{name}/three": 3})]
    for mode in ("offline", "disabled"):
        expected += [("wandb", {f"{mode}.four": 4}), ("wandb", {f"{mode}/five": 5})]
    expected += [("mlflow", {"six": 6}), ("mlflow", {"seven": 7})]
    assert [(record.source, record.values) for record in run.of(Logged)] == expected


@each_lag
@pytest.mark.parametrize("is_early", [False, True])
def test_a_loss_has_its_own_step_before_or_after_the_update_and_is_not_kept(lagged, is_early):
    with watching(checks=[], lagged=lagged) as run:
        loop = Loop()
        for _ in range(4):
            loss = loop.forward()
            for is_turn in (is_early, not is_early):
                loop.bar.set_postfix(loss=loss) if is_turn else loop.step(loss)
        kept, loss = weakref.ref(loss), None
        gc.collect()
        assert kept() is None
    assert series(run, "loss") == [(step.step, step.loss) for step in run.steps]


def test_only_numbers_are_taken_and_no_code_of_the_scripts_runs():
    class Lazy:
        def __float__(self):
            raise AssertionError

    odd = {"list": [1], "lazy": Lazy(), "word": "high", "row": torch.ones(2), "none": None}
    odd |= {"meta": torch.ones((), device="meta"), "complex": torch.tensor(1j)}
    with watching(checks=[]) as run:
        loop = Loop()
        loop.step()
        loop.bar.set_postfix(odd, a="93.5%", b="1e-3", c=np.float32(2), d=np.ones(1), refresh=False)
    assert [r.values for r in run.of(Logged)] == [{"a": 93.5, "b": 0.001, "c": 2, "d": 1}]


def test_a_process_that_never_trains_stays_silent():
    with watching(checks=[]) as run:
        for n in tqdm(range(3), file=io.StringIO()):
            Loop().bar.set_postfix(n=n)
    assert run.of(Hello | Logged | PlannedSteps) == []


@each_lag
def test_an_evaluations_bar_gives_its_last_values_and_leaves_the_training_loss_alone(lagged):
    with watching(checks=[], lagged=lagged) as run:
        loop = Loop()
        for epoch in range(2):
            loop.step()
            for batch in (batches := tqdm(range(3), file=io.StringIO())):
                with torch.no_grad():
                    loop.forward()
                if batch == 0:
                    loop.bar.set_postfix(loss=epoch)
                batches.set_postfix(loss=99, accuracy=10 * epoch + batch)
    assert series(run, "loss") == [(0, 0), (1, 1)]
    assert series(run, "accuracy") == [(0, 2), (1, 12)]


def test_a_name_is_taken_from_the_logger_that_gets_it_most_often():
    with watching(checks=[]) as run:
        loop = Loop()
        for step in range(7):
            loop.step()
            if step % 3 == 0:
                run.probe.state.logbook.write("wandb", [("loss", step)])
            loop.bar.set_postfix(loss=step)
    assert series(run, "loss") == [(step, step) for step in range(7)]
    assert [record.source for record in run.of(Logged)] == ["wandb", *["tqdm"] * 6]


def test_a_loop_that_only_logs_is_thinned():
    with watching(checks=[]) as run:
        loop = Loop()
        loop.step()
        for n in range(1, 1500):
            loop.bar.set_postfix(n=n, refresh=False)
        loop.bar.set_postfix(score=1)
    assert [n for _, n in series(run, "n")] == [*range(1, 257), 512, 1024]
    assert series(run, "score") == [(0, 1)]


@each_lag
def test_an_evaluation_gives_eval_loss_unless_the_script_logs_it(lagged):
    with watching(checks=[], lagged=lagged, go=Go(condition="eval_loss < 1")) as run:
        loop = Loop()
        for step, loss in enumerate([2.0, 0.5, 0.5]):
            loop.step()
            run.probe.connection.emit(EvaluationPass(step=step, batches=1, loss=loss))
    assert [pause.step for pause in run.of(Paused)] == [1]
    assert not Breakpoint("eval_loss < 1", ["eval/loss"]).is_met_by(run.of(EvaluationPass)[1])


def test_names_past_the_limit_are_left_out_and_that_is_said():
    with watching(checks=[]) as run:
        engine.log(**{f"n{n}": n for n in range(MAX_LOGGED_NAMES + 5)})
        engine.log(n0=1, late=1)
    assert [len(record.values) for record in run.of(Logged)] == [MAX_LOGGED_NAMES, 1]
    (text,) = run.unchecked
    assert f"first {MAX_LOGGED_NAMES} names" in text


@each_lag
@pytest.mark.parametrize("condition", ["val_top_1 > 2", "val/top_1 > 2 and loss > 0 or typo > 0"])
def test_a_condition_on_a_logged_name(lagged, condition):
    with watching(checks=[], lagged=lagged, go=Go(condition=condition)) as run:
        loop = Loop()
        for step in range(6):
            loop.step()
            loop.bar.set_postfix({"val/top-1": step})
    (pause,) = run.of(Paused)
    # The loss is known only with a backward.
    assert (pause.step, pause.reason) == (4 if "loss" in condition else 3, condition)
    typos = ["typo"] * ("typo" in condition)
    assert [r.names for r in run.of(AwaitedNames)][:2] == [[*typos, "val_top_1"], typos]


def test_a_module_that_is_half_imported_is_acted_on_once_it_is_whole(tmp_path, monkeypatch):
    asks = "import sys; sys.ask(); whole = True"
    (tmp_path / "half_imported.py").write_text(asks)
    (tmp_path / "imported_next.py").write_text("")
    seen = []

    def ask():
        after_import("half_imported", lambda: seen.append(sys.modules["half_imported"].whole))

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "ask", ask, raising=False)
    for name in ("half_imported", "imported_next"):
        importlib.import_module(name)
    assert seen == [True]
