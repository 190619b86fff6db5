"""A torch that lacks one private name costs only the feature that rests on that name."""

import importlib
import json
import pkgutil

import pytest

from engine.probe import compat
from engine.probe.checks.registry import CHECKS
from engine.probe.compat.features import MISSING, NAMES, Feature
from engine.records.run import UNWATCHED
from tests.support.processes import ROOT

for module in pkgutil.iter_modules(compat.__path__):  # each adds its names on import
    importlib.import_module(f"{compat.__name__}.{module.name}")

HIDER = ROOT / "tests" / "support" / "hidden_name.py"
SCRIPT = ROOT / "tests" / "fixtures" / "many_features.py"
NAN_STEP, COUNTS = 3, [5, 10]  # backwards, and optimizer steps
NAN_LINE = SCRIPT.read_text().splitlines().index("    loss = spread.sqrt().mean()") + 1
# These features are used only under a flag.
SETTINGS = {
    Feature.TRACE: {"trace_step": NAN_STEP},
    Feature.GRADCHECK: {"gradcheck": True},
    Feature.REDIRECTION: {"device": "cpu"},
}
ESSENTIAL = (Feature.BACKWARD, Feature.STEPS)
FOR_ORIGINS = (Feature.ORIGINS, Feature.LINES, Feature.SAVED_TENSORS)


@pytest.fixture(scope="module")
def without(forked, tmp_path_factory):
    """Gives what the probe saw, once the script's output has been found unchanged."""
    plain, report = forked.plain(SCRIPT), tmp_path_factory.mktemp("hidden") / "report.json"
    assert plain.returncode == 0 and f"{NAN_STEP} nan" in plain.stdout

    def run(name, **settings):
        done = forked.plain(HIDER, name, json.dumps(settings), str(SCRIPT), str(report))
        assert (done.returncode, done.stderr, done.stdout) == (0, plain.stderr, plain.stdout)
        return json.loads(report.read_text())

    return run


@pytest.fixture(scope="module")
def usual(without):
    seen = without("nothing")
    assert (seen["findings"], seen["counts"]) == ([["non-finite", NAN_STEP, NAN_LINE]], COUNTS)
    return seen


def keys_for(feature):
    if feature is Feature.OPTIONAL:
        return set()
    own = UNWATCHED if feature in ESSENTIAL else feature.value
    return {own} | {f"needs {check.name}" for check in CHECKS if feature in check.needs}


def test_this_torch_has_every_name_that_a_feature_needs():
    assert [name for name, feature in MISSING.items() if feature is not Feature.OPTIONAL] == []


@pytest.mark.parametrize("name", sorted(NAMES))
def test_a_hidden_name_costs_only_its_own_feature(name, without, usual):
    feature = NAMES[name]
    seen = without(name, **SETTINGS.get(feature, {}))
    added = {key: text for key, text in seen["unchecked"].items() if key not in usual["unchecked"]}
    assert added.keys() == keys_for(feature), added
    assert all(f"has no {name}" in text for text in added.values())
    if feature in ESSENTIAL:
        assert {rule for rule, _, _ in seen["findings"]} <= {"non-finite"}
        return
    ((rule, step, line),) = seen["findings"]
    assert (rule, step, seen["counts"]) == ("non-finite", NAN_STEP, COUNTS)
    assert line == NAN_LINE or feature in FOR_ORIGINS


@pytest.mark.parametrize("feature", SETTINGS, ids=lambda feature: feature.name)
def test_what_only_a_flag_needs_is_not_missed_without_the_flag(feature, without, usual):
    assert without(next(name for name in NAMES if NAMES[name] is feature)) == usual
