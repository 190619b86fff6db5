"""The tool that compares two versions must show each real difference, and no other."""

import math
import shutil
import subprocess
import sys

import pytest

from tests.compare.differences import between
from tests.compare.versions import PARTS
from tests.support.processes import ROOT


def result(*records, status=0):
    return {"exit status": status, "records": list(records)}


def step(number, **fields):
    return {"type": "step", "step": number, "loss": 1.0, **fields}


def finding(rule, **fields):
    return {"type": "finding", "rule": rule, "step": 3, "message": "It broke.", **fields}


def test_times_rounding_and_the_order_of_ranks_are_no_difference():
    old = result(step(0, time_s=0.1, norms=[math.nan, 2.0]), step(0, rank=1, loss=5.0))
    new = result(step(0, rank=1, loss=5.0), step(0, time_s=0.7, norms=[math.nan, 2.00001]))
    assert between(old, new) == []


def test_a_missing_record_does_not_shift_the_later_ones():
    old = result(*(step(number, loss=float(number)) for number in range(4)))
    new = result(step(0, loss=0.0), step(2, loss=2.5), step(3, loss=3.5))
    assert between(old, new) == [
        "step: 4 -> 3 records",
        "step loss: 2 -> 2.5 (2 of 4 records, from step 2)",
    ]
    assert between(old, new, findings_only=True) == []


def test_a_record_at_another_step_is_a_difference():
    assert between(result(step(1)), result(step(2))) == [
        "step: 1 now come at other steps, first that of step 1"
    ]


def test_findings_are_compared_as_they_stand_at_the_end():
    old = result(finding("zero-lr"), finding("non-finite", id=1, line=7), step(0))
    new = result(
        step(0, loss=None),
        {"type": "unchecked", "key": "core", "text": "the probe failed"},
        finding("non-finite", line=9),
        finding("zero-lr", id=1),
        finding("zero-lr", id=1, withdrawn=True),
        status=-11,
    )
    assert between(old, new) == [
        "exit status: 0 -> -11",
        "~ non-finite line: 7 -> 9",
        "- zero-lr at step 3: It broke.",
        "+ unchecked: the probe failed",
        "step loss: 1 -> (none) (1 of 1 records, from step 0)",
    ]


@pytest.mark.thorough
def test_each_version_is_judged_by_its_own_rules(tmp_path):
    for part in PARTS:
        shutil.copytree(ROOT / part, tmp_path / part)
    with open(tmp_path / "engine/rules/__init__.py", "a") as file:
        file.write("RULES = ()\n")
    command = [sys.executable, "-m", "tests.compare", tmp_path, "--only", "rmse_zero", "--jobs=1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert done.stdout.startswith("nans/rmse_zero.py\n  + non-finite at step 7: ")
    assert done.stdout.endswith("2 of 3 cases differ\n")
