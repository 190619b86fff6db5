import pytest
import torch

import engine
from engine.records.commands import Evaluate, Go, Inspect, Stop
from engine.records.inspection import Evaluation, Inspection
from engine.records.run import Paused, Stopping
from tests.support.models import loss_of, mlp, sgd, train_step
from tests.support.watching import watching


def train(model, steps=5, bad_step=None):
    optimizer = sgd(model, momentum=0.9)
    for step in range(steps):
        optimizer.zero_grad()
        for _ in range(3):
            (loss_of(model) * (torch.inf if step == bad_step else 1 + 99 * (step == 3))).backward()
        optimizer.step()


def pauses(run):
    return [(pause.step, pause.microbatch, pause.point) for pause in run.of(Paused)]


@pytest.mark.parametrize("lagged", [False, True])
def test_each_target_pauses_where_it_says(lagged):
    targets = iter([Go(backward_calls=4), Go(track=0), Go(condition="loss > 20"), Go()])
    with watching(go=Go(step=0), on_pause=lambda _: [next(targets)], lagged=lagged) as run:
        train(mlp())
    assert pauses(run) == [(0, 3, "step"), (1, 1, "backward"), (1, 3, "step"), (3, 1, "backward")]
    assert run.of(Paused)[0].place.file == __file__


def test_a_step_ends_after_all_its_tracks_and_comparisons():
    first, second, done = mlp(), mlp(), []
    with watching(go=Go(step=1), on_pause=lambda _: [done.append("paused") or Go()]):
        optimizers = sgd(first), sgd(second)
        for step in range(3):
            train_step(first, optimizers[0])
            train_step(second, optimizers[1])
            done.append(step)
            engine.compare("same", first, first)
    assert done == [0, 1, "paused", 2]


@pytest.mark.parametrize("lagged", [False, True])
def test_a_nan_pauses_before_the_optimizer_writes(lagged):
    model, finite = mlp(), []

    def look(_):
        finite.append(bool(model[0].weight.isfinite().all()))
        return [Go()]

    with watching(on_pause=look, await_verdicts=True, lagged=lagged) as run:
        train(model, bad_step=2)
    assert finite == [True]
    assert (run.of(Paused)[0].step, run.of(Paused)[0].reason) == (2, "finding")


def test_max_steps_ends_the_script_after_that_many():
    with pytest.raises(SystemExit) as ending, watching(max_steps=2) as run:
        train(mlp())
    assert (ending.value.code, len(run.steps), len(run.backwards)) == (0, 2, 6)
    assert "--max-steps 2" in run.of(Stopping)[0].reason


def test_a_stop_that_is_swallowed_comes_again():
    model, exits = mlp(), 0
    with watching(go=Go(step=0), on_pause=lambda _: [Stop()]) as run:
        optimizer = sgd(model)
        for _ in range(3):
            try:
                train_step(model, optimizer)
            except SystemExit:
                exits += 1
    assert (exits, len(run.steps)) == (3, 1)


def test_questions_while_paused_do_not_count_as_training():
    model = mlp()
    questions = [
        Evaluate(request=1, source="loss_of(model).backward(); step"),
        Inspect(request=2, param=0),
        Inspect(request=3, param=99),
        Go(),
    ]
    with watching(go=Go(step=1), on_pause=lambda _: questions, await_verdicts=True) as run:
        train(model, steps=2)
    found, missing = run.of(Inspection)
    assert (run.of(Evaluation)[0].text.strip(), len(run.backwards)) == ("1", 6)
    assert [v.role for v in found.views] == ["weight", "gradient", "last update", "momentum_buffer"]
    assert found.views[2].norm == pytest.approx(run.steps[1].delta_norms[0], rel=1e-5)
    assert missing.error


@pytest.mark.parametrize(("enabled", "reasons"), [(True, ["look"]), (False, [])])
def test_the_scripts_own_pause(enabled, reasons):
    with watching(go=Go(script_pauses=enabled)) as run:
        engine.pause("look")
    assert [pause.reason for pause in run.of(Paused)] == reasons
