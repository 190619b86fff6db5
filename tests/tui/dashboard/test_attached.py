"""What differs for a viewer that has attached: it may only look, and leaving harms no job."""

import pytest

from engine.records.run import Resumed
from engine.records.viewers import Seat
from tests.support.dashboard import FakeRun, watching


def attached(**seat):
    run = FakeRun(3)
    run.feed(Resumed(), Seat(is_attached=True, **seat))
    return run


async def test_a_second_viewer_is_told_who_drives_and_can_take_over_later():
    run = attached(drives=False, other_driver="the viewer on /dev/pts/3")
    async with watching(run, (80, 24)) as user:
        await user.press("space", "x", "p")
        await user.sees("only looking: the viewer on /dev/pts/3 drives", "once the other viewer")
        assert run.calls == []
        run.feed(Seat(is_attached=True, drives=False))
        await user.sees("Nobody drives now")
        assert "once the other viewer" not in user.text()
        await user.press("space", "q")
        await user.until(lambda: user.app.session.detached)
    assert run.calls == [("pause",)]


@pytest.mark.parametrize("key", ["D", "ctrl+c"])
async def test_a_running_job_is_stopped_only_by_a_yes(key):
    run = attached()
    async with watching(run, (80, 24)) as user:
        await user.sees("D detach")
        await user.press("q")
        await user.sees("stop the running job?")
        await user.press("enter", key)
        await user.until(lambda: user.app.session.detached)
    assert run.calls == []


async def test_a_yes_stops_it():
    run = attached()
    async with watching(run) as user:
        await user.answer("q", "y")
        await user.sees("Waiting for the script to end")
    assert run.calls == [("stop",)]
