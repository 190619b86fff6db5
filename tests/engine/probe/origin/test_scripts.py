"""Whole scripts that make a NaN, each beside its healthy twin."""

import functools
import os
import time

import pytest

from engine.probe.compat import old_saved
from engine.probe.graph import sites
from tests.support.origins import FOLDER, SCRIPTS, non_finite, origin_of, run
from tests.support.watching import CASES, CORPUS

FROM_CORPUS = [case for case in CASES if case["suite"] == "non-finite"]
AT_ONCE_SHARE = 0.8
each_script = pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)


@pytest.fixture(autouse=True)
def _late_in_a_run(monkeypatch):
    """Lines must then come from an earlier graph of the same layout."""
    monkeypatch.setattr(sites, "FIRST_EVENTS", 0)


def only_finding(script, **options):
    (finding,) = run(script, **options).findings
    assert (finding.rule, finding.severity) == ("non-finite", "error")
    return finding


@each_script
def test_the_first_run_is_right_or_says_that_it_does_not_know(script):
    origin, finding = origin_of(script), only_finding(script)
    if origin.needs_trace or (old_saved.IS_NEEDED and script.stem == "checkpoint_forward"):
        assert (finding.certainty, finding.step) == ("unknown", origin.step)
        assert f"tui run train.py --seed 1 --trace-step {origin.step}" in finding.remedy
    else:
        assert finding.certainty != "unknown"
        assert origin.mismatch(finding) is None


def test_most_origins_need_no_traced_run():
    at_once = [not origin_of(script).needs_trace for script in SCRIPTS]
    assert sum(at_once) >= AT_ONCE_SHARE * len(at_once)


@each_script
def test_a_traced_step_finds_the_origin(script):
    origin = origin_of(script)
    finding = only_finding(script, trace_step=origin.step)
    assert finding.certainty != "unknown"
    assert origin.mismatch(finding) is None


@each_script
def test_the_fixed_script_is_quiet(script):
    watched = run(script, "--fixed")
    assert (watched.error, watched.findings) == (None, [])


@pytest.mark.parametrize("name", ["norm_by_hand", "rmse_zero", "checkpoint_reentrant_backward"])
def test_origins_are_found_when_values_arrive_late_as_from_an_accelerator(name):
    script = FOLDER / f"{name}.py"
    finding = only_finding(script, batched=True)
    assert finding.certainty != "unknown"
    assert origin_of(script).mismatch(finding) is None


@pytest.mark.parametrize("case", FROM_CORPUS, ids=lambda case: case["script"])
def test_the_corpus(case):
    finding = only_finding(CORPUS / case["script"])
    assert finding.certainty != "unknown"
    assert finding.phase in case["phases"]
    assert case["step"] in (None, finding.step)
    assert finding.line == case.get("line", finding.line)


@pytest.mark.parametrize(
    "name", ["nan_marked_missing_labels", "empty_buffers_and_best_inf", "fp16_gradscaler_overflow"]
)
@pytest.mark.parametrize("trace_step", [None, 0])
def test_healthy_look_alikes(name, trace_step):
    watched = run(CORPUS / "healthy" / f"{name}.py", trace_step=trace_step)
    assert (watched.error, non_finite(watched)) == (None, [])


@functools.cache
def scenario(*args):
    return run(FOLDER.parents[2] / "scenarios" / "nonfinite.py", *args)


def test_the_scenario_takes_the_root_of_negative_predictions():
    (finding,) = scenario().findings
    assert (finding.step, finding.phase, finding.op, finding.count) == (0, "forward", "sqrt", 200)
    assert any("4 of 4 inputs are negative" in line for line in finding.evidence)
    assert scenario("--fixed").findings == []


def test_the_scenario_has_a_late_fault_in_backward_alone():
    watched = scenario("--fault", "late-backward")
    (finding,) = watched.findings
    assert (finding.step, finding.phase, finding.op) == (137, "backward", "SqrtBackward0")
    assert watched.backwards[137].loss < 1


def test_a_script_edited_during_the_run_is_not_read_for_an_origin(tmp_path):
    source = (FOLDER / "class_weights_per_batch.py").read_text()
    script = tmp_path / "train.py"
    script.write_text(f"{source}\n")
    os.utime(script, (0, 0))
    assert only_finding(script).certainty == "inferred"
    os.utime(script, (0, time.time() + 3600))
    assert only_finding(script).certainty == "unknown"
