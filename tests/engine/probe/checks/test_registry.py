"""No check depends on its place in the list, on which others run, or on how late values come."""

import functools

import pytest
import torch

from engine.probe.checks.registry import CHECKS
from tests.support.corpus import CASES, CORPUS, cases
from tests.support.origins import SCRIPTS, run
from tests.support.processes import thorough

FAULTS = [c for c in CASES if c["script"].startswith("faults/") and c["suite"] != "ranks"]
BY_NAME = {check.__name__: check for check in CHECKS}
# The check that gathers each rule's evidence. The others read only the core's records.
CHECK_OF = {
    "non-finite": "NonFiniteCheck",
    "wrong-backward": "GradcheckFlag",
    "update-mismatch": "UpdateCheck",
    "update-lost": "UpdateCheck",
    "stale-gradient": "StaleGradientCheck",
    "lost-gradient": "LostGradientCheck",
    "no-gradient": "NoGradientCheck",
    "scaled-clip": "ScaledClipCheck",
    "eval-mode": "EvalModeCheck",
    "graph-leak": "GraphLeakCheck",
}
STEPS_TO_SHOW = 25  # each script is stopped this long after its fault begins
SLOW_RULES = ("graph-leak", "wrong-backward")  # a second a run: too dear to drop checks one by one
SAVED_IN_TRAIN_MODE = "faults/schedule_free_saved_in_train_mode.py"


def owner(case):
    name = "ScheduleFreeCheck" if case["script"] == SAVED_IN_TRAIN_MODE else None
    return BY_NAME.get(name or CHECK_OF.get(case["rule"]))


LATEST_FIRST = sorted((c for c in FAULTS if c["step"] is not None), key=lambda c: -c["step"])
ONE_A_CHECK = list({owner(case): case for case in LATEST_FIRST}.values())  # its earliest fault


@functools.cache
def findings(script, checks, **settings):
    torch.manual_seed(0)
    return run(script, checks=checks, **settings).findings


def findings_of(case, checks):
    gradcheck = "--gradcheck" in case.get("flags", ())
    max_steps = None if case["step"] is None else case["step"] + STEPS_TO_SHOW
    script = CORPUS / case["script"]
    return findings(script, tuple(checks), gradcheck=gradcheck, max_steps=max_steps)


NANS = [path for path in SCRIPTS if "compiled" not in path.stem]


@pytest.mark.parametrize(
    "script",
    [thorough(path) if at % 4 else path for at, path in enumerate(NANS)],
    ids=lambda path: path.stem,
)
def test_a_nan_is_found_alike_with_the_checks_reversed(script):
    assert findings(script, CHECKS[::-1]) == findings(script, CHECKS) != []


@pytest.mark.parametrize(
    "case",
    [case if case in ONE_A_CHECK else thorough(case) for case in FAULTS],
    ids=lambda case: case["script"],
)
def test_a_fault_is_found_alike_with_the_checks_reversed(case):
    assert findings_of(case, CHECKS[::-1]) == findings_of(case, CHECKS) != []


@cases(lambda case: case in ONE_A_CHECK)
def test_a_fault_is_found_alike_by_its_own_check_alone(case):
    assert findings_of(case, filter(None, [owner(case)])) == findings_of(case, CHECKS) != []


@cases(lambda case: case in ONE_A_CHECK and case["rule"] not in SLOW_RULES)
def test_a_fault_is_found_alike_with_others_dropped(case):
    expected = findings_of(case, CHECKS)
    assert [finding.rule for finding in expected] == [case["rule"]]
    for dropped in (CHECKS[0::3], CHECKS[1::3], CHECKS[2::3]):
        rest = [check for check in CHECKS if check not in dropped or check is owner(case)]
        assert findings_of(case, rest) == expected, rest


@cases(lambda case: case in ONE_A_CHECK and case["rule"] not in ("non-finite", *SLOW_RULES))
def test_late_values_give_the_same_evidence_of_a_step(case):
    def counts(lagged):
        torch.manual_seed(0)
        watched = run(CORPUS / case["script"], lagged=lagged, max_steps=case["step"] + 5)
        dated = (record for record in watched.records if hasattr(record, "track_step"))
        return {(type(each), each.step, each.track, each.track_step) for each in dated}

    assert counts(lagged=True) == counts(lagged=False) != set()
