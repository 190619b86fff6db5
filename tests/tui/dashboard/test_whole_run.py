"""Evaluations, spikes, logged values and progress, on the charts and in the header."""

import csv
import io
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from engine.records.evaluations import EvaluationPass
from engine.records.logs import AwaitedNames, PlannedSteps
from engine.records.loop import Backward, Logged
from engine.records.spikes import Spike
from tests.support.dashboard import FakeRun, chart, watching
from tui.reports.exports import csv as csv_export
from tui.reports.exports import tensorboard as tensorboard_export

sizes = pytest.mark.parametrize("size", [(80, 24), (160, 48)])


@sizes
async def test_the_loss_chart_has_evaluations_and_spikes(size):
    run = FakeRun(41, loss=lambda step: 9.0 if step == 20 else 2.0)
    run.feed(*(EvaluationPass(step=step, batches=2, loss=5.0) for step in (10, 30)))
    run.feed(Spike(step=20, of="loss", value=9.0, usual=2.0))
    async with watching(run, size) as user:
        loss = chart(user, "loss")
        await user.sees("loss  2 ", "● train", "■ eval 5", panel=loss)
        _, _, *body = user.text(loss).split("\n")
        (marks,) = [line for line in body if "■" in line]
        (spike,) = [line for line in body if "▲" in line]
        assert marks.index("■") < spike.index("▲") < marks.rindex("■")
        assert "▲" not in user.text(chart(user, "gradient norm"))


@sizes
async def test_in_mid_step_a_title_says_which_steps_it_has(size):
    run = FakeRun(5)
    run.feed(Spike(step=2, of="loss", value=9.0, usual=2.0))
    run.step += 1
    measured = {"loss": 7.0, "grad_norm": 1.0, "saved_bytes": 0, "tracks": [0]}
    run.feed(Backward(step=5, microbatch=0, **measured))
    run.halt("backward")
    async with watching(run, size) as user:
        await user.sees("its loss 7", panel=user.panes.header)
        await user.sees("loss  0.2 ", "step 4", panel=chart(user, "loss"))


async def test_a_short_legend_keeps_the_validation_split():
    run = FakeRun(5)
    run.feed(*(EvaluationPass(step=2, batches=1, loss=1.0, name=n) for n in ("train", "val")))
    async with watching(run, (80, 24)) as user:
        await user.sees("● train", "■ val", panel=chart(user, "loss"))


@pytest.mark.parametrize(("measured", "drawn"), [(None, "■ val/loss 3"), (5.0, "■ eval 5")])
async def test_a_logged_evaluation_loss_stands_in_for_one_that_is_not_measured(measured, drawn):
    run = FakeRun(5)
    run.feed(EvaluationPass(step=2, batches=1, loss=measured))
    run.feed(Logged(step=2, values={"val/loss_kl": 4.0, "val/loss": 3.0}))
    async with watching(run, (160, 48)) as user:
        await user.sees("● train", drawn, panel=chart(user, "loss"))


async def test_a_logged_loss_is_told_from_ours():
    run = FakeRun(5)
    run.feed(Logged(step=2, values={"loss": 0.5}, source="trainer"))
    async with watching(run, (160, 48)) as user:
        assert user.panes.charts.subjects[-1].title == "logged loss"
        await user.press("c")
        await user.sees("logged loss  0.5", "step 2", panel=user.panes.charts)


async def test_the_header_has_the_plan_and_the_names_that_a_condition_waits_for():
    run = FakeRun(5)
    run.feed(PlannedSteps(total_steps=10, source="tqdm"))
    async with watching(run, (80, 24)) as user:
        await user.sees("step 4/10", "50%", "left", panel=user.panes.header)
        run.feed(PlannedSteps(total_steps=100, source="trainer", script_step=75))
        await user.sees("step 4  trainer 80/100", "80%", panel=user.panes.header)
        run.feed(Logged(step=4, values={"val/acc": 1.0}), AwaitedNames(names=["val_ac"]))
        await user.sees("val_ac, which the script has not logged so far", "val_acc?")
        run.feed(AwaitedNames(names=[]))
        await user.stops_seeing("val_ac,")


def test_exports(tmp_path):
    fields = {"grad_norm_before_clip": 8.0, "data_s": 1.0, "forward_s": 2.0, "backward_s": 3.0}
    fields["optimizer_s"] = 4.0
    run = FakeRun()
    run.train(2, **fields)
    run.feed(EvaluationPass(step=1, batches=2, loss=0.5))
    run.feed(EvaluationPass(step=1, batches=2, loss=0.25, name="train"))
    run.feed(Logged(step=1, values={"val/acc": 0.75}, source="wandb"))

    table, source = io.BytesIO(), SimpleNamespace(records=lambda: iter(run.records))
    csv_export.export(source, table)
    first, second = csv.DictReader(io.StringIO(table.getvalue().decode()))
    expected = fields | {"eval_loss": 0.5, "eval_loss:train": 0.25, "log:val/acc": 0.75}
    assert {name: float(second[name]) for name in expected} == expected
    assert first["eval_loss"] == ""

    with open(tmp_path / "events.out.tfevents.0", "wb") as file:
        tensorboard_export.export(source, file)
    events = EventAccumulator(str(tmp_path)).Reload()
    expected = {f"{name}/adam": value for name, value in fields.items()}
    expected |= {"evaluation_loss": 0.5, "evaluation_loss/train": 0.25, "log/val/acc": 0.75}
    assert {tag: events.Scalars(tag)[-1].value for tag in expected} == expected
