"""param_groups, schedule_free and fused_sgd: quiet when healthy, and caught when not."""

from pathlib import Path

import pytest
import torch

from engine.records.updates import Twin
from tests.support.optimizers import assert_checked, fused_sgd_is_broken
from tests.support.watching import run_plain, run_script

SCENARIOS = Path(__file__).parents[2] / "scenarios"
PARAM_GROUPS, SCHEDULE_FREE = SCENARIOS / "param_groups.py", SCENARIOS / "schedule_free.py"
ON_CPU = {"device": "cpu"}


def assert_healthy(run):
    assert run.error is None
    assert_checked(run)


def test_param_groups_in_every_combination():
    run = run_script(PARAM_GROUPS, "--steps", "2", **ON_CPU)
    assert_healthy(run)
    assert len(run.stdout.splitlines()) == 24
    assert len([twin for twin in run.of(Twin) if twin.name == "optimizer vs by hand"]) == 48


@pytest.mark.parametrize(
    ("fault", "rules"),
    [
        ("default-lr", ["twin-mismatch"]),
        ("half-accumulate", ["twin-mismatch"]),
        ("stale-master", ["twin-mismatch", "update-lost"]),
    ],
)
def test_param_groups_faults(fault, rules):
    args = ["--fault", fault, "--dtype", "bf16", "--microbatches", "3", "--groups", "several"]
    assert [finding.rule for finding in run_script(PARAM_GROUPS, *args, **ON_CPU).findings] == rules
    with pytest.raises(AssertionError, match="parted"):
        run_plain(PARAM_GROUPS, *args)


def test_schedule_free_forms_agree():
    torch.compiler.reset()  # other scripts in this process may have compiled a step
    with torch._dynamo.config.patch(error_on_recompile=False):
        run = run_script(SCHEDULE_FREE, "--steps", "8", **ON_CPU)
    assert_healthy(run)
    assert len({twin.name for twin in run.of(Twin) if twin.declared}) == 10


def test_schedule_free_with_the_wrong_momentum():
    args = ["--fault", "momentum", "--cases", "sgd", "--steps", "6"]
    (finding,) = run_script(SCHEDULE_FREE, *args, **ON_CPU).findings
    assert finding.rule == "twin-mismatch" and "sgd closure vs sgd plain" in finding.message


@pytest.mark.skipif(not fused_sgd_is_broken(), reason="this PyTorch has fixed its fused SGD")
def test_fused_sgd_is_caught_with_no_reference_run():
    (finding,) = run_script(SCENARIOS / "fused_sgd.py", "--steps", "15", **ON_CPU).findings
    assert (finding.rule, finding.severity, finding.step) == ("update-mismatch", "error", 0)
    assert "not updated at all" in finding.message


def test_fused_sgd_fixed():
    assert_healthy(run_script(SCENARIOS / "fused_sgd.py", "--fixed", **ON_CPU))
