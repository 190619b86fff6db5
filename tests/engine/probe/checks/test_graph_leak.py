"""The graph-leak check collects garbage only where the script's own collector might have."""

import gc

import pytest

from engine.probe.checks.graph_leak.check import LIVE_STEPS
from tests.support.models import loss_of, mlp, sgd
from tests.support.watching import watching


@pytest.fixture
def collections():
    """The generation of each collection that begins. The collector is on again afterwards."""
    begun = []

    def note(phase, details):
        if phase == "start":
            begun.append(details["generation"])

    gc.callbacks.append(note)
    yield begun
    gc.callbacks.remove(note)
    gc.enable()


def train(fate):
    """Each loss is kept in a list, or else left in a cycle that only a collection can free."""
    model, history = mlp(), []
    optimizer = sgd(model)
    for _ in range(3 * LIVE_STEPS):
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        holder = history if fate == "kept" else []
        holder.append(loss)
        if fate == "garbage":
            holder.append(holder)


@pytest.mark.parametrize(("fate", "rules"), [("kept", ["graph-leak"]), ("garbage", [])])
def test_nothing_is_collected_while_the_collector_is_off(collections, fate, rules):
    gc.disable()
    collections.clear()
    with watching() as run:
        train(fate)
    assert (collections, gc.isenabled()) == ([], False)
    assert run.rules == rules


def test_with_the_collector_on_a_leak_is_confirmed_by_a_full_collection(collections):
    with watching() as run:
        train("kept")
    assert run.rules == ["graph-leak"] and 2 in collections
