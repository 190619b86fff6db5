"""`tui run` with its dashboard on a real terminal: how it begins, and every way it can end."""

import json
import os
import signal
import sys
from contextlib import suppress

import pytest

from tests.support.processes import TUI, Terminal, alive, wait_until

SCRIPT = """
    with open("starts", "a") as file:
        file.write(f"{os.getpid()} {hash('a')}\\n")
    try:
        probe = FakeProbe()
        probe.train(2)
        Path("training").write_text("!")
        probe.train_until("go")
        for _ in range(3000):
            print("x" * 99)
        Path("done").write_text("trained")
    finally:
        Path("finally").write_text("ran")
"""
BROKEN_DASHBOARD = """
import tui.dashboard, tui.launch
tui.dashboard.show = lambda *args, **kwargs: 1 / 0
tui.launch.main()
"""
LEAVES_THE_DASHBOARD = "\x1b[?1049l"


@pytest.fixture
def start(work):
    terminals = []

    def started(*options, source=SCRIPT, command=TUI):
        files = ["--report", "report.json", "--record", "run.rec"]
        script = work.write_fake(source)
        terminals.append(Terminal(work, "run", script, *files, *options, command=command))
        return terminals[-1]

    yield started
    work.touch("go")
    for terminal in terminals:
        terminal.process.kill()
        with suppress(OSError):
            terminal.wait()


def script_pid(work):
    return int(work.read("starts").split()[0])


def left_on_screen(terminal):
    return terminal.seen.decode(errors="replace").rpartition(LEAVES_THE_DASHBOARD)[2]


def test_quitting_stops_the_script_and_leaves_a_summary(work, start):
    terminal = start()
    terminal.expect("paused")
    terminal.type("q")
    assert terminal.wait() == 0
    assert (work.report()["status"], work.report()["optimizer_steps"]) == ("stopped", 1)
    assert "stopped by the user" in left_on_screen(terminal)
    assert work.read("finally") == "ran" and not alive(script_pid(work))


def test_a_crash_leaves_its_traceback_and_exit_status(work, start):
    terminal = start(source="raise ValueError('no data')")
    terminal.expect("failed")
    terminal.type("q")
    assert terminal.wait() == 1
    assert "ValueError: no data" in left_on_screen(terminal)


def test_a_restart_has_the_same_seed_and_is_the_run_that_is_reported(work, start):
    terminal = start("--break-at", "1")
    terminal.expect("paused")
    terminal.type("r")
    terminal.expect("starts over")
    terminal.type("\r")
    terminal.expect("1 file")
    terminal.type("y\r")
    terminal.expect("2 files")  # its `finally` block has written one more
    terminal.type("y\r")
    wait_until(lambda: work.read("starts").count("\n") == 2)
    (first, hashed), (second, again) = (line.split() for line in work.read("starts").splitlines())
    terminal.expect("the losses repeat the earlier run up to step 1")
    terminal.type("q")
    assert terminal.wait() == 0
    assert hashed == again and (work.folder / "run.try1.rec").exists()
    assert work.report()["message"] == "stopped by the user"
    assert not alive(int(first)) and not alive(int(second))


def test_our_own_files_are_no_reason_to_ask_before_a_restart(work, start):
    source = """
        probe = FakeProbe()
        Path(f"{probe.settings.socket}.shared").write_text("as the real probe has")
        probe.train(5)
    """
    terminal = start(source=source)
    terminal.expect("paused")
    terminal.type("r")
    terminal.expect("starts over")
    terminal.type("2\r")
    terminal.expect("the losses repeat the earlier run")


@pytest.mark.parametrize("loss", ["terminal", "tui"])
def test_a_running_script_trains_to_its_end_after_the_loss_of(loss, work, start):
    terminal = start("--play")
    terminal.expect("running")
    work.read("training")
    terminal.hang_up() if loss == "terminal" else terminal.process.kill()
    work.touch("go")
    assert work.read("done") == "trained"
    if loss == "terminal":
        assert (terminal.wait(), work.report()["status"]) == (0, "completed")
    first = work.tui("export", "run.rec", "--to", "jsonl").stdout.splitlines()[0]
    assert json.loads(first)["argv"] == ["train.py"]


@pytest.mark.parametrize("loss", ["terminal", "tui"])
def test_a_paused_script_is_stopped_after_the_loss_of(loss, work, start):
    terminal = start()
    terminal.expect("paused")
    terminal.hang_up() if loss == "terminal" else terminal.process.kill()
    wait_until(lambda: not alive(script_pid(work)))
    assert work.read("finally") == "ran" and not (work.folder / "training").exists()
    if loss == "terminal":
        assert (terminal.wait(), work.report()["message"]) == (0, "the terminal closed")


def test_under_the_dashboard_a_script_leads_a_group_and_cannot_reach_our_terminal(work, start):
    source = """
        import getpass
        os.setpgrp()
        Path("typed").write_text(getpass.getpass("key? "))
    """
    terminal = start(source=source)
    terminal.expect("press i")
    terminal.type("i")
    terminal.expect("Esc leaves")
    terminal.type("abc\r")
    assert work.read("typed") == "abc"


def test_killing_our_group_kills_a_script_under_the_dashboard(work, start):
    terminal = start("--play")
    work.read("training")
    os.killpg(terminal.process.pid, signal.SIGKILL)
    wait_until(lambda: not alive(script_pid(work)))


def test_after_a_dashboard_exception_the_run_goes_on_headless(work, start):
    terminal = start("--play", command=[sys.executable, "-c", BROKEN_DASHBOARD])
    terminal.expect("the dashboard failed with ZeroDivisionError")
    work.touch("go")
    assert (terminal.wait(), work.report()["status"]) == (0, "completed")
    assert b"x" * 99 in terminal.seen and b"completed after" in terminal.seen


def test_a_background_job_is_headless(work, start):
    work.touch("go")
    terminal = start(command=["/bin/sh", "-mc", '"$@" & wait $!', "sh", *TUI])
    assert (terminal.wait(), work.report()["status"]) == (0, "completed")
    assert LEAVES_THE_DASHBOARD.encode() not in terminal.seen


def test_keys_still_answer_under_a_flood_of_invalid_output(work, start):
    source = """
        probe = FakeProbe()
        while True:
            probe.train(1)
            sys.stdout.buffer.write((b"\\xff\\x1b[2J" + b"x" * 994 + b"\\n") * 100)
            if probe.step == 100:
                Path("flooded").write_text("!")
    """
    terminal = start("--play", source=source)
    terminal.expect("running")
    work.read("flooded")
    terminal.type("q")
    assert (terminal.wait(), work.report()["status"]) == (0, "stopped")


def test_sigterm_ends_the_script_and_gives_the_terminal_back(work, start):
    terminal = start("--play")
    terminal.expect("running")
    work.read("training")
    terminal.process.send_signal(signal.SIGTERM)
    assert terminal.wait() == 143
    assert "killed by SIGTERM" in left_on_screen(terminal)


def test_a_terminal_that_takes_nothing_does_not_hold_up_training(work, start):
    source = """
        probe = FakeProbe()
        probe.train_until("go")
        for step in range(5000):
            probe.train(1)
            print(step, "x" * 99)
    """
    terminal = start("--play", source=source)
    terminal.expect("running")
    terminal.stall()
    work.touch("go")
    assert json.loads(work.read("report.json"))["optimizer_steps"] >= 5000
