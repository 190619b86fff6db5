"""FSDP1 on two ranks, with and without `use_orig_params`."""

import json

import pytest

from engine.records.loop import Params
from tests.support.processes import ROOT

SCRIPT = ROOT / "tests" / "fixtures" / "stacks" / "fsdp1.py"


@pytest.mark.parametrize(
    "options",
    ["nested accumulate", "orig nested no-sync", "orig accumulate fp16", "orig nested clip"],
)
def test_healthy_training_is_quiet_and_its_norms_are_whole(forked, options):
    run = forked.watched(SCRIPT, *options.split())
    assert (run.returncode, run.findings, run.failures) == (0, [], []), run.stderr
    truth = json.loads(run.stdout)
    norms = [step["grad_norm"] for step in truth]
    given = [min(norm, 0.4) for norm in norms] if "clip" in options else norms
    assert (given != norms) == ("clip" in options)
    for rank in (0, 1):
        steps = [step for step in run.steps if step.rank == rank]
        assert [step.grad_norm_before_clip for step in steps] == pytest.approx(norms, rel=1e-4)
        assert [step.grad_norm for step in steps] == pytest.approx(given, rel=1e-4)
    losses = [step.loss for step in run.steps if step.rank == 0]
    assert losses == pytest.approx([step["loss"] for step in truth])
    if "orig" in options:
        names = {info.name for record in run.of(Params) for info in record.params}
        assert names == {f"{layer}.{name}" for layer in "024" for name in ("weight", "bias")}


@pytest.mark.parametrize(
    ("fault", "rule"),
    [("nan", "non-finite"), ("left-out", "not-optimized"), ("never-cleared", "stale-gradient")],
)
def test_faults_are_still_found(forked, fault, rule):
    run = forked.watched(SCRIPT, "orig", fault)
    assert ([finding.rule for finding in run.findings], run.failures) == ([rule], [])
