"""Finding the script's values by their paths."""

import collections
import sys
import types

import pytest

from engine.probe.capsules import slots
from engine.probe.script.variables import MISSING


class Log(list):
    def __getitem__(self, index):
        raise AssertionError("the script's own code has run")


@pytest.mark.parametrize(
    ("container", "key", "absent"),
    [
        ({"n": 7}, "n", "m"),
        (collections.Counter({3: 7}), 3, 4),
        (collections.defaultdict(list, n=7), "n", "m"),
        (Log([0, 7]), 1, 2),
        ((7,), 0, "n"),
    ],
    ids=["dict", "Counter", "defaultdict", "list", "tuple"],
)
def test_reading_a_slot_does_not_go_through_its_container(monkeypatch, container, key, absent):
    monkeypatch.setattr(slots, "members", None)
    size = len(container)
    assert slots.follow({"held": container}, ["held", key]) == 7
    assert slots.follow({"held": container}, ["held", absent]) is MISSING
    assert len(container) == size


def test_the_numbers_of_an_object_count_unless_a_library_has_defined_its_class():
    forgotten = type("Settings", (), {"__module__": "run_from_a_path"})
    librarys = type("Settings", (), {"__module__": pytest.__name__})
    assert forgotten.__module__ not in sys.modules
    held = {"own": forgotten(), "librarys": librarys(), "flags": types.SimpleNamespace()}
    for settings in held.values():
        settings.rate = 0.5
    found = dict(slots.slots_in({"root": held}))
    assert found == {("root", "own", "rate"): 0.5, ("root", "flags", "rate"): 0.5}
