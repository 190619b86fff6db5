"""`tui ls`, `tui attach` and `--pause-on`, as a user meets them."""

import errno
import json
import os
import signal
import socket
import sys
import time
from contextlib import suppress

import pytest
from click.testing import CliRunner

from engine.recording import Recording
from engine.records.run import Paused
from tests.support.processes import PATIENCE_S, Terminal, thorough, wait_until
from tui.cli import attach, cli

NAN = """
    import torch
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(20):
        x = torch.randn(8, 4) / (step != 7)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), torch.ones(8, 1)).backward()
        optimizer.step()
"""
# The hold outlasts the collectives' timeout, so a rank that was left inside one would raise.
RANKS = """
    import datetime, sys, torch, torch._dynamo
    import torch.distributed as dist

    def train(rank):
        dist.init_process_group("gloo", "file://" + sys.argv[2], rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        hasty = dist.new_group(timeout=datetime.timedelta(seconds=4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(8):
            fault = sys.argv[1] if (step, rank) == (3, 1) else ""
            optimizer.zero_grad()
            model(torch.randn(8, 4) / (fault != "input")).square().mean().backward()
            if fault == "gradient":
                model.module.weight.grad[0, 0] = float("nan")
            optimizer.step()
            if step in (3, 4):
                dist.barrier(hasty)

    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
"""
TRAINS = "FakeProbe().train_until('enough')"
FAILS = """
    signal.signal(signal.SIGTERM, lambda *_: Path("enough").touch())
    probe = FakeProbe()
    probe.train(3)
    probe.fail_comparison()
    probe.train_until("enough")
    print("saved")
"""


@pytest.fixture
def job(work):
    """Starts a headless run that logs to the file `log`."""
    processes = []

    def start(*args):
        with open(work.folder / "log", "wb") as log:
            options = ["--report", "report.json"]
            processes.append(work.start("run", *options, *args, stdout=log, stderr=log))
        return processes[-1]

    yield start
    work.touch("enough")
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def terminal(work):
    opened = []
    yield lambda *args: opened.append(Terminal(work, *args)) or opened[-1]
    for each in opened:
        each.process.kill()
        with suppress(OSError):
            each.wait()


def ls(work):
    return [json.loads(line) for line in work.tui("ls", "--format", "jsonl").stdout.splitlines()]


def awaits_state(work, state):
    """Reads the card, since a process for each look would be slow."""
    cards = work.folder / "state" / "torch-tui" / "runs"
    wait_until(
        lambda: [json.loads(c.read_text())["state"] for c in cards.glob("*.json")] == [state]
    )


def logged_id(work):
    return wait_until(lambda: work.read("log").partition("tui attach ")[2].split())[0]


def test_a_job_waits_at_its_nan_and_is_attached_evaluated_detached_and_quit(work, job, terminal):
    hold = ["--pause-on", "error", "--wait", "3600", "--notify", "cat >> events"]
    process = job(work.write(NAN), *hold, "--record", "far/run.tui")
    run_id = logged_id(work)
    assert "paused at step 7 on non-finite, before the optimizer writes" in work.read("log")
    event = json.loads(work.read("events"))
    assert (event["run_id"], event["host"]) == (run_id, socket.gethostname())

    first = terminal("attach")
    first.expect("before the optimizer writes")
    first.type("p")
    first.expect("Esc leaves")
    first.type("kept = 1000 * step + int(model.weight.isfinite().sum()); kept\r")
    first.expect("7004")
    first.seen.clear()
    first.type("\x1b")
    first.expect("detach")
    first.type("D")
    assert first.wait() == 0 and f"tui attach {run_id}".encode() in first.seen
    (listed,) = ls(work)
    expected = {"id": run_id, "state": "paused", "step": 7, "argv": ["train.py"], "errors": 1}
    assert listed.items() >= expected.items()

    second = terminal("attach", run_id)
    second.expect("before the optimizer writes")
    second.type("q")
    assert (second.wait(), process.wait(PATIENCE_S)) == (0, 1)
    assert (work.report()["status"], work.report()["optimizer_steps"]) == ("stopped", 7)
    assert b"error non-finite at step 7" in work.tui("open", run_id).stderr


@pytest.mark.parametrize("loss", [thorough("hang-up"), thorough("kill")])
def test_a_job_that_its_viewer_has_paused_goes_on_without_it(loss, work, job, terminal):
    process = job("--", "sh", "-c", f"'{sys.executable}' {work.write_fake(TRAINS)}")
    awaits_state(work, "running")
    viewer = terminal("attach")
    viewer.expect("detach")
    viewer.type(" ")
    awaits_state(work, "paused")
    viewer.hang_up() if loss == "hang-up" else viewer.process.kill()
    awaits_state(work, "running")
    work.touch("enough")
    assert process.wait(PATIENCE_S) == 0


def test_the_dashboard_of_tui_run_detaches_too(work, terminal):
    own = terminal("run", work.write_fake(TRAINS), "--report", "report.json")
    own.expect("paused")
    own.type("D")
    own.expect("tui attach")
    awaits_state(work, "running")
    own.hang_up()
    work.touch("enough")
    assert (own.wait(), work.report()["status"]) == (0, "completed")


@pytest.mark.parametrize("wait", [thorough("0.3"), "3600"])
def test_a_hold_ends_with_its_time_or_with_a_signal_for_the_script(wait, work, job):
    process = job(work.write_fake(FAILS), "--pause-on", "error", "--wait", wait)
    logged_id(work)
    process.terminate() if wait == "3600" else work.touch("enough")
    assert process.wait(PATIENCE_S) == 1
    assert "the pause is over" in work.read("log") and "saved" in work.read("log")


def test_a_stalled_run_and_a_killed_one_are_listed_as_such(work, job):
    assert b"no run is live" in work.tui("attach").stderr
    process = job(work.write_fake(TRAINS))
    awaits_state(work, "running")
    process.send_signal(signal.SIGSTOP)
    assert ls(work)[0]["state"] == "stalled"
    process.kill()
    process.wait()
    _, line = work.tui("ls").stdout.decode().splitlines()
    run_id, state, *_, script = line.split()
    assert (state, script) == ("killed", "train.py")
    refused = work.tui("attach", run_id)
    assert refused.returncode == 2 and f"tui open {run_id}".encode() in refused.stderr


def test_a_run_on_another_host_says_how_to_get_there(work):
    card = {"id": "abc123", "host": "node17", "socket": "view", "updated_at": time.time()}
    work.write(json.dumps(card), "state/torch-tui/runs/abc123.json")
    assert b"ssh -t node17 tui attach abc123" in work.tui("attach").stderr


@pytest.mark.parametrize(("fault", "step"), [thorough("input", 3), thorough("gradient", 4)])
def test_all_ranks_hold_at_one_step_and_none_in_a_collective(fault, step, work, job):
    options = ["--pause-on", "error", "--wait", "6", "--record", "run.tui"]
    process = job(work.write(RANKS), *options, "--", fault, str(work.folder / "store"))
    assert (process.wait(PATIENCE_S), work.report()["status"]) == (1, "completed")
    records = Recording(work.folder / "run.tui").records()
    last = {r.rank: (r.step, r.point == "step") for r in records if isinstance(r, Paused)}
    assert last == dict.fromkeys((0, 1), (step, False))  # none has made that step's update


def test_a_terminal_with_no_name_is_no_obstacle(work, monkeypatch):
    def unnamed(fd):
        raise OSError(errno.ENODEV, os.strerror(errno.ENODEV))

    monkeypatch.chdir(work.folder)
    monkeypatch.setattr(os, "ttyname", unnamed)
    monkeypatch.setattr(attach, "on_terminal", lambda: True)
    with socket.socket(socket.AF_UNIX) as nobody_listens:
        nobody_listens.bind("view")
        result = CliRunner().invoke(cli, ["attach", "view"], catch_exceptions=False)
    assert result.exit_code == 2 and "Connection refused" in result.stderr
