"""Recordings and CI reports of real training."""

import json
import re
import socket
import sys
from xml.etree import ElementTree

import pytest

from tests.support.processes import TUI, finish

RANKS = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    for step in range(8):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        if step >= 3 and dist.get_rank() == 1:
            model.module.weight.grad *= 2
        optimizer.step()
    print("done on", dist.get_rank())
    dist.destroy_process_group()
"""
TESTS = """
    import torch

    def train(scale):
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        (scale * model(torch.ones(2)).abs()).sqrt().sum().backward()
        optimizer.step()

    def test_healthy():
        train(1.0)

    def test_faulty():
        print("\\n::error::forged")
        train(-1.0)
"""
LOOP = """
    import sys, torch
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(10):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        if sys.argv[1:] and step == 6:
            model[1].bias.grad *= 2
            input()
        optimizer.step()
"""


@pytest.mark.thorough
def test_two_launchers_write_one_folder_whose_ranks_are_judged_together(work):
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--no-python"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    run = [*TUI, "run", work.write(RANKS), "--headless", "--record", "job/"]
    launchers = [work.start(f"--node-rank={node}", *run, command=torchrun) for node in (0, 1)]
    for result in [finish(launcher) for launcher in launchers]:
        assert result.returncode == 0, result.stderr

    opened = work.tui("open", "job")
    assert opened.returncode == 1
    assert sorted(re.findall(rb"done on .", opened.stdout)) == [b"done on 0", b"done on 1"]
    assert b"rank-divergence at step 3" in opened.stderr
    lines = map(json.loads, work.tui("export", "job", "--to", "jsonl").stdout.splitlines())
    steps = sorted((line["step"], line["rank"]) for line in lines if line["type"] == "step")
    assert steps == [(step, rank) for step in range(8) for rank in (0, 1)]


def test_ci_reports_name_the_pytest_test_and_ignore_forged_commands(work):
    work.env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "GITHUB_WORKSPACE": str(work.folder)}
    work.env["GITHUB_STEP_SUMMARY"] = "summary.md"
    tests = work.write(TESTS, "test_net.py")
    result = work.tui("run", "-m", "pytest", "--format=github", "--junit=j.xml", "--", "-s", tests)
    assert result.returncode == 1
    commands = [line for line in result.stdout.decode().splitlines() if line.startswith("::")]
    stop, forged, resume, annotation = commands
    assert (forged, resume) == ("::error::forged", f"::{stop.removeprefix('::stop-commands::')}::")
    assert annotation.startswith("::error file=test_net.py,line=7,title=non-finite")
    assert "test_faulty" in annotation and "test_faulty" in work.read("summary.md")
    (case,) = ElementTree.parse(work.folder / "j.xml").iterfind(".//testcase[failure]")
    assert case.get("classname") == "test_net.py::test_faulty"


def test_following_a_job_and_then_finding_where_it_parted(work):
    script = work.write(LOOP)
    job = work.start("run", script, "--record", "b.tui", "--", "nudged")
    assert work.tui("run", script, "--record", "a.tui").returncode == 0
    follower = work.start("open", "b.tui", "--follow", bufsize=0)
    assert any(b"step 5" in line for line in follower.stderr) and job.poll() is None
    assert finish(job, b"\n").returncode == 0
    assert b"10 optimizer steps" in finish(follower).stderr

    result = work.tui("diff", "a.tui", "b.tui")
    assert result.returncode == 1 and b"part at step 6, in 1.bias" in result.stdout
