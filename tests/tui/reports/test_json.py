import json
import math
from dataclasses import replace

import pytest

from engine.records.loop import Backward, GroupInfo, ParamInfo, Params, Step, Track
from engine.records.run import AwaitingVerdict, Finding, Output, RunEnded, Source, Unchecked
from tui.reports.jsonl import MAX_LINE_CHARACTERS, JsonLines
from tui.reports.outcome import MAX_UNCHECKED, Outcome
from tui.reports.report import Report

END = RunEnded(status="completed", exit_code=0, backward_calls=6, optimizer_steps=3)
FINDING = Finding(rule="zero-lr", severity="warning", step=3, message="m", params=[7])
FINDING_FIELDS = {"rule", "severity", "step", "count", "subjects", "message", "file", "line"}


def rows(*records):
    chunks = []
    sink = JsonLines(chunks.append)
    for record in records:
        sink(record)
    text = "".join(chunks)
    assert text.isascii()
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


def test_non_finite_numbers_are_strings_and_missing_ones_null():
    values = {"loss": math.nan, "grad_norm": math.inf, "grad_norms": [-math.inf, None]}
    (row,) = rows(Backward(step=0, microbatch=0, saved_bytes=None, **values))
    assert (row["type"], row["rank"], row["step"], row["saved_bytes"]) == ("backward", 0, 0, None)
    assert (row["loss"], row["grad_norm"], row["grad_norms"]) == ("nan", "inf", ["-inf", None])


def test_parameters_go_by_name():
    info = ParamInfo(id=7, name="a.weight", model="Net", shape=[1], dtype="float32", device="cpu")
    values = {"loss": None, "grad_norm": 1.0, "delta_norm": 1.0, "params": [7], "estimated": [7]}
    params, track, step = rows(
        Params(params=[info]),
        Track(track=0, name="SGD", optimizer="SGD", groups=[GroupInfo(name="0", params=[7])]),
        Step(step=0, track=0, track_step=0, **values),
    )
    assert params["params"][0]["name"] == "a.weight"
    assert track["groups"][0]["params"] == step["params"] == step["estimated"] == ["a.weight"]


def test_plumbing_is_left_out():
    assert rows(AwaitingVerdict(), Source(file="a.py", text="")) == []


def test_output_comes_a_line_a_record_and_loses_nothing():
    long = "x" * MAX_LINE_CHARACTERS
    chunks = ["a", 'b\n{"type": "end"}\u2028\n', long, "tail"]
    *outputs, _ = rows(*(Output(text=chunk) for chunk in chunks), END)
    assert [row["text"] for row in outputs] == ["ab\n", '{"type": "end"}\u2028\n', long, "tail"]


def test_a_finding_is_written_when_found_and_with_its_final_count():
    first, last, _ = rows(*(replace(FINDING, count=count) for count in (1, 2, 4, 5)), END)
    assert (first["count"], last["count"], first["file"], first["op"]) == (1, 5, None, None)


def test_the_report_has_the_last_word_on_each_finding(tmp_path):
    report = Report(tmp_path / "report.json", pytest.fail)
    withdrawn = replace(FINDING, id=1)
    notes = [Unchecked(key="a", text="old"), Unchecked(key="a", text="new")]
    notes.append(Unchecked(key="a", text="new", rank=1))
    updates = [replace(FINDING, count=9), replace(withdrawn, withdrawn=True)]
    for record in FINDING, withdrawn, *updates, *notes, END:
        report(record)
    document = json.loads((tmp_path / "report.json").read_text())
    (finding,) = document["findings"]
    assert finding["count"] == 9 and finding.keys() >= FINDING_FIELDS
    assert (document["unchecked"], document["optimizer_steps"]) == (["new"], 3)


def test_a_report_that_cannot_be_written_gives_a_warning(tmp_path):
    warnings = []
    Report(tmp_path / "gone" / "report.json", warnings.append)(END)
    assert len(warnings) == 1 and "No such file" in warnings[0]


def test_a_warning_fails_a_run_only_when_asked_to():
    outcome = Outcome()
    outcome(FINDING)
    assert [outcome.exit_status(level) for level in ("error", "warning", "never")] == [0, 1, 0]


def test_what_is_unchecked_is_bounded_and_says_so():
    outcome = Outcome()
    for index in range(3 * MAX_UNCHECKED):
        outcome(Unchecked(key=str(index), text=str(index)))
    assert outcome.unchecked[MAX_UNCHECKED:] == ["more than these 1,000 things"]
