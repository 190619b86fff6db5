"""A live run driven as the dashboard drives it."""

import os
import signal
from pathlib import Path

import pytest

from engine.conditions import ConditionError
from engine.records.commands import Go
from engine.records.inspection import Evaluation, Inspection
from engine.records.run import Finding, Hello, Output, Paused, RunStarted, Unchecked
from engine.runner import dead_ranks, shutdown
from engine.runner.console import Console
from engine.runner.live import LiveRun
from engine.runner.plan import RunPlan
from engine.runner.streams import Streams
from tests.support.processes import PATIENCE_S, Workspace, alive, wait_until

TRAINS = """
    import atexit
    atexit.register(print, "atexit")
    try:
        FakeProbe().train(50, microbatches=3)
    finally:
        print("finally")
"""
# Ranks with a launcher that does nothing about the death of one.
TWO_RANKS = """
    if len(sys.argv) == 1:
        ranks = [subprocess.Popen([sys.executable, __file__, rank]) for rank in "01"]
        sys.exit(any([rank.wait() for rank in ranks]))
    FakeProbe(int(sys.argv[1]), world_size=2).train_until("enough")
"""


class Watched:
    def __init__(self, work, source, first_go):
        self.records, self.said = [], []
        plan = RunPlan(argv=[work.write_fake(source)], seed=1, first_go=first_go)
        nowhere = os.open(os.devnull, os.O_WRONLY)
        self.run = LiveRun(
            plan,
            Streams.own_terminal(),
            Console(nowhere, nowhere),
            self.said.append,
            self.said.append,
        )
        self.run.start([self.records.append], screen=lambda record: None)
        self._pauses = 0

    def of(self, kind):
        return [record for record in self.records if isinstance(record, kind)]

    def pause(self):
        self._pauses += 1
        paused = wait_until(lambda: self.of(Paused)[self._pauses - 1 :])[0]
        return paused.step, paused.point, paused.microbatch

    def output(self):
        return "".join(record.text for record in self.of(Output))

    def end(self):
        assert self.run.wait(PATIENCE_S)
        return self.records[-1]


@pytest.fixture
def watch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shutdown, "ANSWER_S", PATIENCE_S)
    started = []

    def start(source, step=0):
        started.append(Watched(Workspace(tmp_path), source, Go(step=step)))
        return started[-1]

    yield start
    for watched in started:
        watched.run.signal_all(signal.SIGKILL)
        watched.end()


def test_stepping_then_running_to_the_end(watch):
    watched = watch(TRAINS)
    assert watched.pause() == (0, "step", 3)
    watched.run.controls.next_microbatch()
    assert watched.pause() == (1, "backward", 1)
    watched.run.controls.next_step()
    assert watched.pause() == (1, "step", 3)
    watched.run.controls.run_to(20)
    assert watched.pause() == (20, "step", 3)
    with pytest.raises(ConditionError):
        watched.run.controls.run_until("loss >")
    watched.run.controls.resume()
    end = watched.end()
    assert (end.status, end.backward_calls, end.optimizer_steps) == ("completed", 150, 50)
    assert isinstance(watched.records[0], RunStarted)


def test_an_error_pauses_the_run_where_it_is_found(watch):
    watched = watch("probe = FakeProbe(); probe.train(4); probe.fail_comparison()", step=None)
    assert watched.pause() == (4, "before-update", 0)
    assert [finding.rule for finding in watched.of(Finding)] == ["twin-mismatch"]


def test_stopping_lets_finally_and_atexit_run(watch):
    watched = watch(TRAINS)
    watched.pause()
    watched.run.stop()
    end = watched.end()
    assert (end.status, end.exit_code, end.optimizer_steps) == ("stopped", 0, 1)
    assert watched.output().split() == ["finally", "atexit"]


def test_a_script_that_has_not_begun_to_train_is_interrupted(watch):
    watched = watch("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            print("loading"); time.sleep(600)
        finally:
            print("cleaned up")
    """)
    wait_until(watched.output)
    watched.run.stop()
    assert (watched.end().status, watched.end().exit_code) == ("stopped", 0)
    assert "cleaned up" in watched.output()


def test_a_slow_shutdown_is_waited_for_until_the_user_asks_again(watch, monkeypatch):
    monkeypatch.setattr(shutdown, "ANSWER_S", 0.5)
    watched = watch("""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: print(signal.Signals(number).name))
        print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
        try:
            FakeProbe().train(5)
        finally:
            time.sleep(600)
    """)
    watched.pause()
    watched.run.stop()
    assert "waiting for the script to end" in wait_until(lambda: watched.said)[0]
    assert "SIG" not in watched.output()
    watched.run.stop()
    wait_until(lambda: "SIGTERM" in watched.output())
    watched.run.stop()
    assert (watched.end().status, watched.end().signal) == ("stopped", "SIGKILL")
    assert not alive(int(watched.output().split()[0]))


def test_a_paused_script_gets_a_signal_and_then_runs_on_to_act_on_it(watch):
    watched = watch("""
        signal.signal(signal.SIGTERM, lambda *_: Path("told").touch())
        FakeProbe().train_until("told")
        print("saved")
    """)
    watched.pause()
    watched.run.pass_on(signal.SIGTERM)
    watched.run.detach("a signal closed the dashboard")
    assert (watched.end().status, watched.output().split()) == ("completed", ["saved"])


def test_input_and_breakpoint_are_answered_through_the_terminal(watch):
    watched = watch("name = input('name? ')\nbreakpoint()\nprint('bye', sys.stdout.isatty())")
    wait_until(lambda: "name? " in watched.output())
    watched.run.controls.send_input("ada\n")
    wait_until(lambda: "(Pdb)" in watched.output())
    watched.run.controls.send_input("p name * 2\nc\n")
    assert watched.end().status == "completed"
    assert "'adaada'" in watched.output() and "bye True" in watched.output()


def test_losing_the_dashboard_stops_a_paused_script(watch):
    watched = watch(TRAINS)
    watched.pause()
    watched.run.detach("the terminal closed")
    assert (watched.end().status, watched.end().message) == ("stopped", "the terminal closed")


def test_losing_the_dashboard_drops_breakpoints_and_ends_input(watch):
    watched = watch("probe = FakeProbe(); print(repr(sys.stdin.read())); probe.train(9)", step=3)
    wait_until(lambda: watched.of(Hello))
    watched.run.detach("the terminal closed")
    assert (watched.end().status, watched.end().optimizer_steps) == ("completed", 9)


def test_a_question_for_a_rank_that_is_not_there_is_answered(watch):
    watched = watch("time.sleep(600)")
    requests = watched.run.controls.evaluate("1"), watched.run.controls.inspect(0, rank=5)
    inspection = wait_until(lambda: watched.of(Inspection))[0]
    (evaluation,) = watched.of(Evaluation)
    assert (evaluation.request, inspection.request) == requests
    assert evaluation.failed and inspection.error


def test_a_frame_that_is_no_record_is_skipped_and_said(watch):
    source = r"probe = FakeProbe(); probe.socket.sendall(b'\1\0\0\0\xc1' * 2); probe.train(3)"
    watched = watch(source, step=None)
    assert watched.end().optimizer_steps == 3 and len(watched.of(Unchecked)) == 1


@pytest.mark.skipif(not os.path.exists("/proc/self"), reason="the cause of death is read there")
def test_a_dead_rank_is_named_and_the_rest_are_left_to_their_launcher(watch, monkeypatch):
    monkeypatch.setattr(dead_ranks, "ABANDONED_S", 0.0)
    watched = watch(TWO_RANKS, step=2)
    assert watched.pause() == watched.pause() == (2, "step", 1)
    pids = {hello.rank: hello.pid for hello in watched.of(Hello)}
    os.kill(pids[1], signal.SIGKILL)
    fate = f"at step 2, rank 1 (pid {pids[1]}) was killed by SIGKILL"
    assert wait_until(lambda: watched.said)[0].startswith(fate)
    watched.run.controls.run_to(30)
    assert watched.pause() == (30, "step", 1)
    Path("enough").touch()
    watched.run.controls.resume()
    assert (watched.end().status, watched.end().message) == ("failed", fate)
