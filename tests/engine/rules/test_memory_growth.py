"""Steady growth is told from jumps, teeth, buffers that fill and batches that get longer."""

import pytest

from engine.records.base import Place
from engine.records.evidence import LiveGraphs
from engine.records.loop import Backward, DeviceMemory
from engine.records.loop import TestStarted as NewTest
from engine.records.run import RunEnded
from engine.records.trends import GrowingContainer, HostMemory, MemoryCensus
from engine.rules.graph_leak import GraphLeak
from engine.rules.judge import Judge
from engine.rules.memory_growth import MemoryGrowth

MIB = 1 << 20
LINE = Place(file="/train.py", line=7)


def readings(used, reserved=None, saved=lambda _: 0, steps=range(10, 1_011, 20), device=None):
    """The functions give MiB, beyond the 300 that the process starts with."""
    for step in steps:
        size, asked = (int((300 + at(step)) * MIB) for at in (used, reserved or used))
        fields = {"microbatch": 0, "loss": 1.0, "grad_norm": 1.0, "time_s": step}
        yield Backward(step=step, saved_bytes=int(saved(step) * MIB), **fields)
        if device:
            yield DeviceMemory(step=step, device=device, allocated_bytes=size, peak_bytes=size)
        else:
            yield HostMemory(step=step, resident_bytes=size, reserved_bytes=asked)


def judged(*parts):
    judge = Judge(rules=[MemoryGrowth, GraphLeak])
    for record in (*(r for part in parts for r in part), RunEnded(status="completed", exit_code=0)):
        assert not any("internal error" in getattr(new, "text", "") for new in judge.feed(record))
    return judge.findings


def steady(step):
    return step / 2


def census(**fields):
    fields = {"item_host_bytes": MIB // 2, "kind": "list", **fields}
    container = GrowingContainer(name="kept", items=9, items_a_step=1, place=LINE, **fields)
    limits = {"host_limit_bytes": 10_300 * MIB, "device_limit_bytes": 1_300 * MIB}
    return [MemoryCensus(step=9, growing=[container], **limits)]


def test_it_says_how_much_what_holds_it_and_when_it_would_run_out():
    (finding,) = judged(census(), readings(steady))
    assert (
        finding.message == "Host memory has grown by 500 MiB since step 10, about 512 KiB a step."
    )
    assert (finding.step, finding.line, finding.subjects) == (10, 7, ["host"])
    assert "near step 20,000, in about 5 h" in finding.evidence[1]
    assert "list kept" in finding.evidence[2]


def test_a_container_that_is_too_small_is_not_blamed():
    (finding,) = judged(census(item_host_bytes=2_000), readings(steady))
    assert finding.line is None and "kept" not in str(finding)


def test_growth_on_a_device_and_its_part_on_the_host_are_one_finding():
    held = census(item_host_bytes=0, item_device_bytes=MIB // 2)
    (finding,) = judged(held, readings(steady, device="cuda:1"), readings(steady))
    assert (finding.subjects, finding.line) == (["cuda:1"], 7)
    assert "near step 2,000" in finding.evidence[1]


@pytest.mark.parametrize(
    "records",
    [
        pytest.param(readings(lambda n: 40 * (n // 150)), id="stairs"),
        pytest.param(readings(lambda n: n / 4 + n % 100), id="under teeth"),
        pytest.param(readings(lambda n: n / 2 + 900 * (n > 100)), id="after a jump"),
        pytest.param(readings(lambda n: 60 * n, steps=range(10, 70, 6)), id="fast"),
        pytest.param(readings(lambda n: n / 100, steps=range(10, 30_000, 50)), id="slow and long"),
    ],
)
def test_growth_is_found(records):
    assert [finding.rule for finding in judged(records)] == ["memory-growth"]


@pytest.mark.parametrize(
    "records",
    [
        pytest.param(readings(lambda n: n / 20), id="little"),
        pytest.param(readings(lambda n: 20_000 + n / 2), id="little for its size"),
        pytest.param(readings(lambda n: 500 * (n > 400)), id="one jump"),
        pytest.param(readings(lambda n: n % 340), id="teeth"),
        pytest.param(readings(lambda n: min(n, 600)), id="a buffer that fills"),
        pytest.param(readings(lambda n: min(n, 920)), id="one that has just filled"),
        pytest.param(readings(steady, reserved=lambda _: 900), id="allocated at the start"),
        pytest.param(readings(steady, saved=lambda n: n / 5), id="longer sequences"),
        pytest.param(readings(lambda n: 3 * n, steps=range(10, 120, 6)), id="warming up"),
    ],
)
def test_look_alikes_are_quiet(records):
    assert judged(records) == []


@pytest.mark.parametrize(("max_items", "findings"), [(5_000, 0), (1_000_000, 1)])
def test_a_bounded_buffer_is_quiet_if_it_will_fit(max_items, findings):
    assert len(judged(census(kind="deque", max_items=max_items), readings(steady))) == findings


def test_what_each_pytest_test_leaves_behind_does_not_add_up():
    tests = (
        [NewTest(name=str(start)), *readings(steady, steps=range(start, start + 100, 10))]
        for start in range(0, 1_000, 100)
    )
    assert judged(*tests) == []


def test_it_gives_way_to_a_graph_leak():
    leak = LiveGraphs(step=1_010, first_step=0, steps=1_000, holders=["total"])
    assert [finding.rule for finding in judged(readings(steady), [leak])] == ["graph-leak"]
