"""Whole scripts that make a NaN, each beside its healthy twin."""

import os
import time

import pytest

from engine.probe.compat import old_saved
from tests.support.corpus import CASES, CORPUS
from tests.support.origins import FOLDER, SCRIPTS, non_finite, origin_of, run

FROM_CORPUS = [case for case in CASES if case["suite"] == "non-finite"]
each_script = pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
AFTER_A_LONG_RUN = """\
import runpy
import torch

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(2_001):
    optimizer.zero_grad()
    (model(torch.randn(4, 2)) - torch.randn(4, 1)).square().mean().backward()
    optimizer.step()
runpy.run_path({script!r}, run_name="__main__")
"""


def only_finding(script, **options):
    (finding,) = run(script, **options).findings
    assert (finding.rule, finding.severity) == ("non-finite", "error")
    return finding


@each_script
def test_the_first_run_is_right_or_says_that_it_does_not_know(script):
    origin, finding = origin_of(script), only_finding(script)
    if finding.certainty == "unknown":
        assert origin.needs_trace or (old_saved.IS_NEEDED and script.stem == "checkpoint_forward")
        assert finding.step == origin.step
        assert f"tui run train.py --seed 1 --trace-step {origin.step}" in finding.remedy
    else:
        assert origin.mismatch(finding) is None


@pytest.mark.parametrize(
    "name", ["norm_by_hand", "rmse_zero", "checkpoint_backward", "recurrent_varying_length"]
)
def test_origins_are_found_after_thousands_of_steps(name, tmp_path):
    """By then the probe has stopped looking as closely as it does at the start of a run."""
    script, both = FOLDER / f"{name}.py", tmp_path / "train.py"
    both.write_text(AFTER_A_LONG_RUN.format(script=str(script)))
    origin, finding = origin_of(script), only_finding(both)
    assert finding.step > 2_000
    assert (finding.phase, finding.file, finding.line) == (origin.phase, str(script), origin.line)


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
    finding = only_finding(script, lagged=True)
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
