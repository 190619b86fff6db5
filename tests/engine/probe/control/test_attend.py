"""What a viewer that comes in the middle of a run, or `--pause-on`, changes in the probe."""

import pytest

from engine.records.batches import BatchContents
from engine.records.commands import Attend, Go, Inspect, ShowBatch
from engine.records.inspection import Inspection
from engine.records.run import AwaitingVerdict, Paused, Stopping
from tests.support.models import mlp, sgd, train_step
from tests.support.watching import watching


def train(steps, then=lambda step: None):
    model = mlp()
    optimizer = sgd(model)
    for step in range(steps):
        train_step(model, optimizer)
        then(step)


def test_the_batch_and_the_update_are_held_only_while_a_viewer_is_there():
    def ask(paused):
        attend = Attend(verdicts="never", keeps_step=paused.step == 0)
        return [ShowBatch(request=1), Inspect(request=2, param=0), attend, Go(step=paused.step + 1)]

    with watching(go=Go(step=0), on_pause=ask, checks=[]) as run:
        train(3)
    assert [bool(batch.rows) for batch in run.of(BatchContents)] == [False, True, False]
    roles = [[view.role for view in answer.views] for answer in run.of(Inspection)]
    assert ["last update" in each for each in roles[:2]] == [False, True]


def test_a_script_can_be_told_to_wait_before_each_update_and_to_pause_there():
    commands = iter([[Attend(verdicts="updates", keeps_step=True), Go(update=True)], [Go()]])
    with watching(go=Go(step=0), on_pause=lambda _: next(commands), checks=[]) as run:
        train(4)
    assert [(p.step, p.point) for p in run.of(Paused)] == [(0, "step"), (1, "before-update")]
    assert len(run.of(AwaitingVerdict)) == 3


@pytest.mark.parametrize("is_driven", [False, True])
def test_an_end_that_is_asked_for_pauses_first_for_a_driver(is_driven):
    with pytest.raises(SystemExit), watching(go=Go(script_pauses=is_driven), checks=[]) as run:
        train(5, lambda step: run.probe.safe_points.end_soon("replayed"))
    assert [paused.reason for paused in run.of(Paused)] == ["replayed"] * is_driven
    assert (len(run.steps), run.of(Stopping)[0].reason) == (1, "replayed")
