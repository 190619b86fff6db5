"""What the process holds, and which of the script's containers grow."""

import collections
import functools
import linecache
import mmap
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from engine.probe.checks.host_memory.check import HostMemoryCheck, process_bytes
from engine.probe.checks.host_memory.containers import Census
from engine.records.trends import HostMemory, MemoryCensus
from tests.support.models import mlp, sgd, train_step
from tests.support.watching import watching

MIB = 1 << 20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@on_linux
def test_pages_are_reserved_at_once_and_resident_when_written():
    start = np.array(process_bytes())
    with mmap.mmap(-1, 64 * MIB, flags=mmap.MAP_PRIVATE) as pages:
        assert (process_bytes() - start) / MIB == pytest.approx([0, 64], abs=6)
        pages[:: mmap.PAGESIZE] = b"x" * (len(pages) // mmap.PAGESIZE)
        assert (process_bytes() - start) / MIB == pytest.approx([64, 64], abs=6)


@on_linux
def test_a_run_gives_a_few_readings_and_the_line_that_fills_a_list():
    model, kept = mlp(), []
    optimizer = sgd(model)
    pages = mmap.mmap(-1, 64 * MIB, flags=mmap.MAP_PRIVATE)  # the heap may have room to spare
    with pages, watching(checks=[HostMemoryCheck]) as run:
        for _ in range(64):
            pages.write(bytes(MIB))
            train_step(model, optimizer)
            kept.append(torch.zeros(1_000))
    assert 6 <= len(run.of(HostMemory)) <= 12
    census = run.of(MemoryCensus)[-1]
    assert census.host_limit_bytes > run.of(HostMemory)[-1].resident_bytes
    found = next(container for container in census.growing if container.name == "kept")
    assert (found.items, found.items_a_step, found.item_host_bytes) == (census.step, 1, 4_000)
    assert "kept.append" in linecache.getline(found.place.file, found.place.line)


def grown_by(add):
    census = Census()
    census.growing(1)
    for number in range(5):
        add(number)
    return {container.name: container for container in census.growing(6)}


def test_it_looks_inside_objects_and_dicts():
    trainer = SimpleNamespace(model=torch.nn.Linear(1, 1))
    trainer.model.history = {"scores": [], "losses": []}

    def add(number):
        trainer.model.history["scores"].append({"a": np.zeros(500), "b": torch.zeros(9, 100)[0]})
        trainer.model.history["losses"].append(float(number))

    (found,) = grown_by(add).values()
    assert found.name == "trainer.model.history['scores']"
    assert found.item_host_bytes == pytest.approx(4_000 + 3_600, abs=400)


def test_it_knows_caches_and_limits():
    replay = collections.deque(maxlen=70)

    @functools.cache
    def mask(number):
        replay.append(torch.zeros(1_000))

    grown = grown_by(mask)
    assert {name: (c.kind, c.items, c.max_items) for name, c in grown.items()} == {
        "replay": ("deque", 5, 70),
        "mask": ("cache", 5, None),
    }


def test_it_runs_none_of_the_scripts_code():
    def refuse(*_):
        pytest.fail("the script's code was run")

    names = ("__len__", "__iter__", "__reversed__", "__getattr__", "__sizeof__", "__getitem__")
    wary = type("Wary", (list,), dict.fromkeys(names, refuse))
    held = wary()
    grown = grown_by(
        lambda _: held.append(wary([torch.zeros(1_000), torch.zeros(1, device="meta")]))
    )
    assert grown["held"].items == 5
