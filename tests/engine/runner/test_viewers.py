"""Viewers on the socket of a live run."""

import os
import signal
import socket
import threading
from pathlib import Path

import pytest

from engine.recording import Recorder, Recording
from engine.records.commands import Go
from engine.records.inspection import Inspection
from engine.records.loop import Step
from engine.records.run import Finding, Output, Paused, RunEnded, RunStarted, Source
from engine.records.viewers import Notice, Seat
from engine.records.wire import frame
from engine.runner import attachment, viewer_socket
from engine.runner.attachment import Attachment, Unreachable
from engine.runner.console import Console
from engine.runner.live import LiveRun
from engine.runner.plan import RunPlan
from engine.runner.streams import Streams
from tests.support.processes import PATIENCE_S, Workspace, wait_until

TRAINS = "FakeProbe().train_until('enough')"
KEY = "hf_" + "aB3d" * 9


class Client:
    def __init__(self, run, name="one", reads=True, **options):
        self.attachment = Attachment(run.viewers_socket, name, **options)
        self.controls, self.records = self.attachment.controls, []
        self.reader = threading.Thread(target=self._read, daemon=True)
        if reads:
            self.reader.start()

    def _read(self):
        for record in self.attachment.records():
            self.records.append(record)

    def awaits_the_end(self):
        self.reader.join(PATIENCE_S)
        assert not self.reader.is_alive(), "the run has kept the connection open"

    def of(self, kind):
        return [record for record in self.records if isinstance(record, kind)]

    def awaits_seat(self, drives, other=""):
        seat = Seat(drives=drives, other_driver=other, is_attached=True)
        wait_until(lambda: self.of(Seat)[-1:] == [seat])


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = []

    def started(source=TRAINS, record="run.tui", **planned):
        plan = RunPlan(argv=[Workspace(tmp_path).write_fake(source)], seed=1, **planned)
        nowhere = os.open(os.devnull, os.O_WRONLY)
        console, recorder = Console(nowhere, nowhere), Recorder(record, True, pytest.fail)
        run = LiveRun(plan, Streams.passed_through(console), console, print, print)
        run.records = []
        run.start([recorder.feed, run.records.append], recorded_so_far=recorder.so_far)
        runs.append((run, recorder))
        wait_until(lambda: steps(run.records))
        return run

    yield started
    for run, recorder in runs:
        run.signal_all(signal.SIGKILL)
        assert run.wait(PATIENCE_S)
        recorder.close()


def steps(records):
    return [record.step for record in records if isinstance(record, Step)]


def goes_on(run):
    before = len(steps(run.records))
    return wait_until(lambda: len(steps(run.records)) > before + 3)


def test_the_recording_and_the_socket_give_each_step_once(start):
    run = start()
    client = Client(run)
    goes_on(run)
    client.controls.stop()
    client.awaits_the_end()
    past = client.attachment.start
    history = Recording(Path(past.recording)).load_start(past.size_bytes)
    assert history.state().state == "running"
    assert [*range(history.steps()[0].step + 1), *steps(client.records)] == steps(run.records)
    assert client.of(RunEnded)[0].message == "stopped by the user"


def test_one_viewer_drives_and_another_can_take_over_once_it_has_gone(start):
    run = start()
    first, second = Client(run), Client(run, "two")
    second.awaits_seat(False, "one")
    second.controls.stop()
    request = second.controls.inspect(0, rank=7)  # it may look
    assert wait_until(lambda: second.of(Inspection))[0].request == request
    first.controls.pause()
    wait_until(lambda: second.of(Paused))
    first.attachment.close()
    second.awaits_seat(False)
    assert goes_on(run) and not run.stop_reason
    second.controls.pause()
    second.awaits_seat(True)
    Client(run, "three", takes_over=True)
    second.awaits_seat(False, "three")


def test_a_viewer_that_reads_nothing_is_dropped_and_holds_nothing_up(start, monkeypatch):
    monkeypatch.setattr(viewer_socket, "MAX_UNSENT_BYTES", 100_000)
    run = start("""
        probe = FakeProbe()
        probe.train_until("flood")
        print(("x" * 999 + "\\n") * 2000)
        probe.train_until("enough")
    """)
    stuck = Client(run, reads=False)
    Path("flood").touch()
    wait_until(lambda: sum(len(r.text) for r in run.records if isinstance(r, Output)) > 2e6)
    stuck.reader.start()
    stuck.awaits_the_end()
    assert sum(len(record.text) for record in stuck.of(Output)) < 1e6 and goes_on(run)


def test_a_driver_that_falls_silent_loses_its_pause(start, monkeypatch):
    run = start()
    client = Client(run)
    client.controls.pause()
    wait_until(lambda: client.of(Paused))
    monkeypatch.setattr(viewer_socket, "SILENCE_S", 0.0)
    assert goes_on(run)


@pytest.mark.parametrize("record", ["run.tui", os.devnull])
def test_a_late_viewer_gets_the_hold_and_the_whole_source_less_its_secrets(start, record):
    source = "probe = FakeProbe(); probe.train(2); probe.fail_comparison(line=6)"
    run = start(source + "\n" * 30 + f"key = {KEY!r}", record, pause_on="error")
    wait_until(lambda: any(isinstance(record, Paused) for record in run.records))
    client = Client(run)
    client.awaits_seat(True)
    assert "key = '<redacted>'" in client.of(Source)[0].text
    assert client.of(Paused)[0].point == "before-update"
    told = [bool(client.of(kind)) for kind in (Notice, RunStarted, Finding)]
    assert told == [record == os.devnull] * 3  # a recording has these


@pytest.mark.parametrize("junk", [b"\3\0\0\0abc", frame(Go(step="x")), frame(Go(condition="("))])
def test_a_malformed_command_costs_only_its_sender(start, junk):
    run = start()
    client = Client(run)
    client.attachment._socket.sendall(junk)
    client.awaits_the_end()
    assert goes_on(run)


def test_each_end_takes_only_its_own_user(start, monkeypatch):
    run = start()
    assert os.stat(os.path.dirname(run.viewers_socket)).st_mode & 0o077 == 0
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(Unreachable, match="another user's"):
        Client(run)
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.connect(run.viewers_socket)
        assert stranger.recv(1) == b""


def test_a_run_that_does_not_answer_is_given_up(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(attachment, "ANSWER_S", 0.01)
    with socket.socket(socket.AF_UNIX) as stalled:
        stalled.bind("socket")
        stalled.listen()
        with pytest.raises(Unreachable, match="does not answer"):
            Attachment("socket", "one")
