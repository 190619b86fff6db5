"""Records that a probe holds back for its next batch."""

import os

import pytest

from engine.probe.control.link import RunnerLink
from engine.records.loop import Logged
from engine.records.tail import read_ahead, tail_path
from engine.runner.transport import Listener


@pytest.fixture
def ends():
    listener = Listener()
    probe = RunnerLink(listener.path)
    probe.open()
    probe.open_tail()
    runner = listener.accept()
    runner.tail_path = tail_path(listener.path, os.getpid())
    yield probe, runner
    probe.close()
    runner.close()
    listener.close()


def hold(probe, *steps):
    for step in steps:
        probe.send(Logged(step=step, values={}))
        assert probe.hold()


def received(runner):
    return [record.step for record in runner.receive()]


def test_each_record_arrives_once_whether_read_ahead_sent_or_left_by_a_kill(ends):
    probe, runner = ends
    hold(probe, 0, 1)
    assert (received(runner), received(runner)) == ([0, 1], [])
    hold(probe, 2)
    probe.flush()
    hold(probe, 3, 4)
    probe.close()
    assert (received(runner), received(runner), runner.closed) == ([2], [3, 4], True)


def test_a_half_written_tail_is_left_for_later(ends):
    probe, runner = ends
    hold(probe, 0)
    assert read_ahead(runner.tail_path, 0)
    with open(runner.tail_path, "r+b") as file:
        file.seek(20)
        file.write(b"torn")
    assert read_ahead(runner.tail_path, 0) == b""
