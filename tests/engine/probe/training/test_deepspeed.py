"""The real DeepSpeed, on the CPU. Importing it is slow, so one process trains many times."""

import json
import math

import pytest

from engine.records.loop import SkippedStep
from tests.support.processes import ROOT

SCRIPT = ROOT / "tests" / "fixtures" / "stacks" / "deepspeed_zero.py"
HEALTHY = [f"{stage},{dtype}" for stage in "123" for dtype in ("fp16", "bf16")]
HEALTHY += ["3,fp16,groups,half-loss"]
STEPS = 25  # that each run attempts


def results(run):
    assert run.returncode == 0, run.stderr
    return [json.loads(line) for line in run.stdout.splitlines() if line.startswith("{")]


def line_of(text):
    return next(n for n, line in enumerate(SCRIPT.read_text().splitlines(), 1) if text in line)


def test_healthy_training_is_quiet_true_and_unchanged(forked):
    run = forked.watched(SCRIPT, *HEALTHY)
    assert (run.findings, run.failures) == ([], [])
    assert results(run) == results(forked.plain(SCRIPT, *HEALTHY))
    latest = list({step.track: step for step in run.steps}.values())
    for options, truth in zip(HEALTHY, results(run), strict=True):
        steps = [latest.pop(0) for _ in range(2 if "groups" in options else 1)]
        assert {step.track_step for step in steps} == {STEPS - truth["skipped"] - 1}
        assert {step.step for step in steps} == {steps[0].step}
        assert steps[0].loss == pytest.approx(sum(truth["losses"][-2:]) / 2, rel=1e-3)
        norm = math.hypot(*(step.grad_norm for step in steps))
        assert norm == pytest.approx(min(truth["norm"], 1.0), rel=1e-4)  # it is clipped
        before = math.hypot(*(step.grad_norm_before_clip for step in steps))
        assert before == pytest.approx(truth["norm"], rel=1e-4)
        skips = [skip for skip in run.of(SkippedStep) if skip.track == steps[0].track]
        assert len(skips) == truth["skipped"] and bool(skips) == ("fp16" in options)
        assert steps[0].loss_scale == (skips[-1].loss_scale / 2 if skips else None)
    assert latest == []


def test_faults_are_still_found(forked):
    run = forked.watched(SCRIPT, "3,bf16,left-out", "3,fp16,nan-loss", "2,fp16,nan-gradient")
    assert run.failures == []
    assert [(finding.rule, finding.line) for finding in run.findings] == [
        ("not-optimized", line_of("AdamW")),
        ("non-finite", line_of(".log()")),
        ("non-finite", line_of(".sqrt()")),
    ]
