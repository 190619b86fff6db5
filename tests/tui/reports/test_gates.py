import json
from dataclasses import replace
from math import inf, nan
from xml.etree import ElementTree

import pytest

from engine.records.evaluations import TRAINING_SPLIT, EvaluationPass
from engine.records.loop import Backward, Logged, ManualUpdate
from engine.records.run import UNWATCHED, Hello, Unchecked
from tests.support.runs import END, START, finding, run, step_records
from tui.reports.gates import MAX_LISTED_NAMES, Gate, Gates
from tui.reports.github import MAX_ANNOTATIONS, GitHub
from tui.reports.junit import JUnit
from tui.reports.outcome import Outcome
from tui.reports.report import Report
from tui.reports.text import TextLog

LOST = Unchecked(key=UNWATCHED, text="the probe gave up")


def feed(records, *sinks):
    for record in records:
        for sink in sinks:
            sink(record)


def judge(kind, condition, records):
    gates = Gates([Gate(kind, condition)])
    feed(records, gates)
    return gates.results[0]


def step(number, **changes):
    return step_records(number, **changes)[1]


def backward(number, **changes):
    fields = {"microbatch": 0, "loss": 1.0, "grad_norm": 1.0, "saved_bytes": 8, "tracks": [0]}
    return Backward(step=number, **fields | changes)


def logged(number, rank=0, **values):
    return Logged(step=number, rank=rank, values=values)


@pytest.mark.parametrize(
    ("kind", "condition", "status", "message"),
    [
        ("fail-when", "loss < 0.3", "failed", "held at step 3, with loss = 0.25"),
        ("fail-when", "loss > 5", "passed", "never held"),
        ("fail-when", "saved_bytes > 1 and lr > 0", "failed", "lr = 0.1, saved_bytes = 64"),
        ("fail-when", "val_acc == 0.5", "failed", "held at step 1, with val_acc = 0.5"),
        ("fail-when", "val_acc > 0.8 and loss < 1", "failed", "held at step 4, with loss = 0.2"),
        ("expect", "loss < 0.21 and val/acc > 0.8", "passed", "loss = 0.2, val_acc = 0.9"),
        ("expect", "loss > 0.21", "failed", "did not hold in the end, at step 4, with loss = 0.2"),
        ("expect", "early < 1", "failed", "at step 1, with early = 2"),
        ("expect", "step >= 4", "passed", "at step 4"),
        ("expect", "loss < 1 or val_ac > 0", "failed", "(did you mean val_acc?)"),
        ("fail-when", "top1 > 0", "failed", "top1 never appeared. These did: delta_norm, early,"),
    ],
)
def test_gates_on_a_run(kind, condition, status, message):
    extra = {
        1: [logged(1, early=2, **{"val/acc": 0.5})],
        4: [logged(4, loss=9, **{"val/acc": 0.9})],
    }
    result = judge(kind, condition, run(5, extra=extra))
    assert result.status == status and message in result.message


@pytest.mark.parametrize(
    ("kind", "condition", "status"),
    [
        ("fail-when", "loss > 5", "failed"),
        ("fail-when", "loss > 5 and step > 10", "passed"),
        ("expect", "loss < 5", "failed"),
        ("expect", "loss != 0", "failed"),
        ("expect", "loss < 5 or lr > 0", "passed"),
    ],
)
def test_a_nan_counts_against_the_gate(kind, condition, status):
    assert judge(kind, condition, run(3, changes={2: {"loss": nan}})).status == status


def test_only_what_is_charted_counts():
    aside = [backward(1, loss=9.0), backward(1, grad_norm=inf, loss_scale=2.0)]
    aside.append(backward(1, loss=9.0, tracks=[]))
    records = [step(0), *aside, step(1), END]
    assert judge("fail-when", "loss > 5 or grad_norm > 99", records).status == "passed"
    assert judge("fail-when", "loss > 5", [step(0), backward(1, loss=inf), END]).step == 1


def test_a_run_that_skips_its_last_steps_for_a_nan_meets_no_expectation():
    skipped = [step(0), backward(1, loss=nan, loss_scale=2.0)]
    assert "step 1, with loss = NaN" in judge("expect", "loss < 5", [*skipped, END]).message
    assert judge("expect", "loss < 5", [*skipped, step(2), END]).status == "passed"


def test_a_script_with_no_optimizer_is_judged_by_its_backwards():
    records = [backward(0, tracks=[]), ManualUpdate(step=0, delta_norm=3.0)]
    records += [backward(1, loss=0.5, tracks=[]), END]
    assert judge("expect", "loss == 0.5 and delta_norm == 3", records).status == "passed"


def test_each_optimizer_of_the_last_step_must_meet_an_expectation():
    retired, good = step(0, track=2, loss=9.0), step(1, grad_norm_before_clip=1.0)
    condition = "loss < 1 and grad_norm_before_clip < 2"
    assert judge("expect", condition, [retired, good, step(1, track=1), END]).status == "passed"
    bad = step(1, track=1, loss=3.0)
    assert judge("expect", condition, [bad, good, END]).values["loss"] == 3


def test_each_rank_counts_and_one_may_log_for_all():
    records = [step(0), step(0, rank=1, loss=3.0), logged(0, acc=1.0), END]
    assert judge("expect", "acc == 1 and loss < 4", records).status == "passed"
    for kind, condition in ("expect", "loss < 2"), ("fail-when", "loss > 2"):
        assert "at step 0 on rank 1, with loss = 3" in judge(kind, condition, records).message


def test_a_rank_of_an_earlier_script_has_no_say_in_the_end():
    later = [Hello(pid=1, stage=1, first_step=1), step(1, loss=1.0), END]
    records = [step(0, loss=3.0), step(0, rank=1, loss=3.0), *later]
    assert judge("expect", "loss < 2", records).status == "passed"


@pytest.mark.parametrize(("rank", "status"), [(0, "failed"), (1, "skipped")])
def test_a_name_that_never_appeared_is_left_to_rank_0(rank, status):
    records = [Hello(rank=rank, pid=1, distributed=True, world_size=2), step(0, rank=rank), END]
    assert judge("expect", "acc > 0", records).status == status


def test_eval_loss_is_the_scripts_own_or_else_the_latest_validation():
    passes = [
        EvaluationPass(step=0, batches=1, loss=2.0),
        EvaluationPass(step=0, batches=1, loss=1.0, name=TRAINING_SPLIT),
    ]
    for before, value in ([], 2), ([logged(0, eval_loss=3.0)], 3):
        result = judge("expect", "eval_loss < 9", [step(0), *before, *passes, END])
        assert result.values == {"eval_loss": value}


def test_the_list_of_names_is_bounded():
    many = logged(0, **{f"n{n}": 1.0 for n in range(MAX_LISTED_NAMES + 7)})
    assert judge("expect", "loss < 1", [many, END]).message.endswith(", and 7 more")
    assert "no training was seen" in judge("expect", "loss < 1", [START, END]).message


@pytest.mark.parametrize(
    ("ending", "status", "exit_status"),
    [
        ([END], "passed", 0),
        ([replace(END, status="stopped")], "passed", 0),
        ([replace(END, status="failed", exit_code=7)], "skipped", 7),
        ([LOST, END], "unknown", 3),
        ([], "unknown", 3),
        ([step(1, loss=9.0), LOST], "failed", 1),
    ],
)
def test_the_exit_status_follows_the_gates_whatever_findings_may_do(ending, status, exit_status):
    gates = Gates([Gate("fail-when", "loss > 5")])
    feed([step(0), finding(), *ending], gates, outcome := Outcome(gates))
    assert (gates.results[0].status, outcome.exit_status("never")) == (status, exit_status)


def test_every_report_has_the_gates(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    breach, unmet = Gate("fail-when", "loss > 5"), Gate("expect", "lr > 1")
    gates = Gates([breach, unmet, Gate("expect", "loss < 1"), breach])
    lines, commands = [], []
    log = TextLog(lines.append, every=0, gates=gates)
    gates.on_failure = log.gate_failed
    errors = [finding(id=n) for n in range(MAX_ANNOTATIONS)]
    feed(
        run(4, changes={1: {"loss": nan}, 2: {"loss": 6.0}}, extra={3: errors}),
        gates,
        log,
        JUnit(tmp_path / "junit.xml", "never", pytest.fail, gates),
        Report(tmp_path / "report.json", pytest.fail, gates),
        GitHub(commands.append, pytest.fail, gates),
    )

    held = "gate failed: fail-when 'loss > 5': held at step 1, with loss = NaN"
    assert lines.count(f"tui: {held}") == 1 and sum("lr > 1" in line for line in lines) == 1
    assert any(line.endswith("10 errors, 2 gates failed, 1 gate passed") for line in lines)
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    failed = [case.get("name") for case in suite if case.find("failure") is not None]
    assert failed == ["fail-when 'loss > 5'", "expect 'lr > 1'"]
    assert suite.get("failures") == "2" and suite[3].get("name") == "expect 'loss < 1'"
    first, *others = json.loads((tmp_path / "report.json").read_text())["gates"]
    assert (first["step"], first["rank"], first["values"]) == (1, 0, {"loss": "nan"})
    assert [result["status"] for result in others] == ["failed", "passed"]
    assert f"::error title=torch-tui::{held}\n" in commands
    assert sum(command.startswith("::error") for command in commands) == MAX_ANNOTATIONS
    assert held in (tmp_path / "summary.md").read_text()
