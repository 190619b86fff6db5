import pytest

from engine.records.loop import Backward
from engine.records.run import Hello, Leaving, Stopping
from engine.runner.ranks import Ranks

NO_SUCH_PID = 2**30


@pytest.fixture
def ranks(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    return Ranks()


def hello(rank=None, job=""):
    distributed = rank is not None
    return Hello(pid=NO_SUCH_PID, rank=rank or 0, distributed=distributed, world_size=2, job=job)


def backward(step):
    return Backward(step=step, microbatch=0, loss=None, grad_norm=None, saved_bytes=None)


def place(ranks, hello):
    """Its rank, its stage and its first step."""
    rank, _ = ranks.join(hello)
    return rank.number, rank.stage.number, rank.stage.offsets.steps


def test_a_script_that_follows_counts_on_and_those_side_by_side_get_ranks(ranks):
    assert place(ranks, hello(job="a")) == (0, 0, 0)
    ranks.count(0, backward(4))
    ranks.leave(0)
    assert place(ranks, hello(job="b")) == (0, 1, 5)
    ranks.count(0, backward(5))
    assert [place(ranks, hello(job=job)) for job in "cc"] == [(1, 2, 5), (2, 2, 5)]
    assert ranks.counts() == (2, 0)


def test_distributed_processes_keep_their_ranks_and_the_lowest_is_counted(ranks):
    assert [place(ranks, hello(rank))[:2] for rank in (1, 0, 0)] == [(1, 0), (0, 0), (2, 1)]
    for number in (0, 1, 1):
        ranks.count(number, backward(0))
    assert ranks.counts() == (1, 0)


def test_a_rank_may_come_after_its_partner_has_left_but_a_restart_is_a_new_stage(ranks):
    places = []
    for number in (0, 1, 1, 0):
        places.append(place(ranks, hello(number)))
        ranks.count(number, backward(places[-1][2] + 2))
        ranks.leave(number)
    assert places == [(0, 0, 0), (1, 0, 0), (1, 1, 3), (0, 1, 3)]


@pytest.mark.parametrize(
    ("departures", "expected"),
    [
        ([(1, 5, None), (0, 5, "RuntimeError: peer")], "at step 5, rank 1 (pid 1073741824) died"),
        ([(1, 5, "KeyError: 3"), (0, 5, "RuntimeError: peer")], "1073741824) raised KeyError: 3"),
        ([(1, 9, ""), (0, 9, "OSError: full")], "raised OSError: full, after rank 1 had exited"),
        (
            [(1, 2, ""), (0, 3, "RuntimeError: peer")],
            "rank 1 (pid 1073741824) was the first to exit",
        ),
    ],
)
def test_the_rank_that_failed_first_is_blamed(ranks, departures, expected):
    for number, step, error in departures:
        ranks.join(hello(number))
        ranks.count(number, backward(step))
        if error is not None:
            ranks.count(number, Leaving(error=error))
        ranks.leave(number)
    assert ranks.first_failure().endswith(expected)


@pytest.mark.parametrize(
    ("last", "abandoned"), [(Leaving(error="E"), True), (Leaving(), False), (backward(0), False)]
)
def test_ranks_count_as_abandoned_only_after_a_certain_failure(ranks, last, abandoned):
    ranks.join(hello(0))
    ranks.join(hello(1))
    ranks.count(1, last)
    ranks.leave(1)
    assert ranks.abandoned() == abandoned


def test_a_job_winds_down_while_a_rank_that_was_stopped_is_still_there(ranks):
    ranks.join(hello(0))
    ranks.join(hello(1))
    states = [ranks.are_winding_down(script_pid=1)]
    ranks.count(0, Stopping(reason="q"))
    states.append(ranks.are_winding_down(script_pid=1))
    for number in (0, 1):
        ranks.leave(number)
        states.append(ranks.are_winding_down(script_pid=1))
    assert states == [False, True, False, True]
