"""Setups, spikes, evaluations and plans, in the log and the report."""

import json
from dataclasses import replace

from engine.records.evaluations import EvaluationPass
from engine.records.logs import PlannedSteps
from engine.records.loop import Step
from engine.records.trends import Suspicion
from tests.support.sample_records import SETUP, SPIKE
from tests.tui.reports.test_text_log import END, FINDING, START, logged
from tui.reports.outcome import MAX_SPIKES, Outcome
from tui.reports.report import Report


def step(number):
    values = {"loss": 0.5, "grad_norm": 2.0, "delta_norm": 0.1, "time_s": 2.0 * number}
    return Step(step=number, track=0, track_step=number, **values)


def reported(tmp_path, records):
    report = Report(tmp_path / "report.json", print)
    for record in (START, *records, END):
        report(record)
    return json.loads((tmp_path / "report.json").read_text())


def test_a_setup_and_its_change():
    thawed = [replace(row, trainable=True, dtype="float32") for row in SETUP.modules]
    later = replace(SETUP, step=40, trainable=2_008_000, frozen=0, modules=thawed)
    assert logged([SETUP, replace(SETUP, rank=1), later]) == [
        "tui: model: 2.01M weights, 0.40% trainable",
        "tui:   trainable  8,000 float32 in layers.0-3.{q,v}.lora",
        "tui:   frozen     2M bfloat16 in embed, layers.0-3.mlp",
        "tui:   batch      ids int64[8, 24] 0 to 150000; weight float32[2]",
        "tui:   labels     38% ignored",
        "tui: from step 40, model: 2.01M weights, all trainable, float32",
    ]
    assert logged([SETUP, SPIKE], every=0) == []


def test_a_thousand_models_or_changes_give_a_few_lines():
    assert 0 < len(logged(replace(SETUP, model=f"net#{n}", step=n) for n in range(1000))) < 15
    assert 0 < len(logged(replace(SETUP, step=n) for n in range(1000))) < 25


def test_spikes_are_told_briefly_and_fail_nothing(tmp_path):
    spikes = [replace(SPIKE, step=n) for n in range(7, 507)]
    lines = logged([step(3), *spikes, END])
    assert lines[0] == (
        "tui: spike at step 7: loss 6.91, usually 2.1; 2 of 32 rows give 71% of the loss: "
        "samples 4811 and 90212; layer blocks.2.attn jumped first"
    )
    assert len(lines) < 10 and lines[-1].endswith("no findings")
    report = reported(tmp_path, spikes)
    assert (len(report["spikes"]), report["spike_count"]) == (MAX_SPIKES, 500)
    assert report["spikes"][0]["samples"] == [4811, 90212] and report["findings"] == []


def test_a_suspicion_says_and_fails_nothing():
    suspicion, outcome = Suspicion(finding=FINDING), Outcome()
    outcome(suspicion)
    assert logged([suspicion]) == [] and outcome.exit_status("warning") == 0


def test_a_findings_samples_are_in_the_log_and_the_report(tmp_path):
    finding = replace(FINDING, samples=list(range(10, 17)))
    assert "tui:   from samples 10, 11, 12, 13, 14 and 2 more of the dataset" in logged([finding])
    assert reported(tmp_path, [finding])["findings"][0]["samples"] == finding.samples
    told = replace(finding, message="It comes from samples 10 to 16.")
    assert "dataset" not in "".join(logged([told]))


def test_evaluations_thin_out_as_steps_do_and_the_last_is_shown():
    records = [
        r for n in range(130) for r in (step(n), EvaluationPass(step=n, batches=4, loss=1.5))
    ]
    lines = [line for line in logged([*records, END]) if "evaluation" in line]
    assert lines[0] == "tui: evaluation at step 0  loss 1.5  4 batches"
    assert [int(line.split()[4]) for line in lines] == [*range(11), 20, 50, 100, 129]
    assert logged([EvaluationPass(step=0, batches=4, loss=None)]) == []


def test_a_planned_run_says_how_far_it_is():
    plan = PlannedSteps(total_steps=40, source="trainer")
    assert logged([plan, *map(step, range(11))])[-1].endswith("  27% of 40, 58.0 s left")
    resumed = replace(plan, script_step=20)
    assert logged([resumed, *map(step, range(11))])[-1].endswith("(trainer 31/40)")
