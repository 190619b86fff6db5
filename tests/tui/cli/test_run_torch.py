"""The processes that torch starts: DataLoader workers and the ranks of torchrun."""

import signal

from tests.support.processes import Terminal, alive, finish

REPORT = ("--report", "report.json")
LOADER = """
    import os, time, torch
    from pathlib import Path

    class Pids(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                yield os.getpid()

    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    pids = {os.getpid()}
    try:
        loader = torch.utils.data.DataLoader(Pids(), num_workers=2, multiprocessing_context="fork")
        for pid in loader:
            pids.add(int(pid))
            model(torch.ones(1)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    finally:
        Path("pids").write_text(" ".join(map(str, pids)))
"""
RANKS = """
    import os, signal, sys, torch
    from pathlib import Path

    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    signal.signal(signal.SIGUSR1, lambda *_: Path(f"signalled{rank}").write_text(str(sys.argv)))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(10**9):
        model(torch.ones(1)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 3:
            Path(f"pid{rank}").write_text(str(os.getpid()))
        if rank == 1 and Path("die").exists():
            os.kill(os.getpid(), signal.SIGKILL)
"""


def test_quitting_runs_finally_and_leaves_no_dataloader_worker(work):
    terminal = Terminal(work, "run", work.write(LOADER), "--break-at", "3", *REPORT)
    terminal.expect("paused")
    terminal.type("q")
    assert terminal.wait() == 0
    assert (work.report()["status"], work.report()["optimizer_steps"]) == ("stopped", 4)
    assert [alive(int(pid)) for pid in work.read("pids").split()] == [False] * 3


def test_ranks_get_their_arguments_and_signals_and_a_dead_one_is_named(work):
    process = work.start("run", work.write(RANKS), "--nproc", "2", *REPORT, "--", "--r", "--", "x")
    pids = [int(work.read(f"pid{rank}")) for rank in (0, 1)]
    process.send_signal(signal.SIGUSR1)
    assert work.read("signalled0") == work.read("signalled1") == "['train.py', '--r', '--', 'x']"
    work.touch("die")
    assert finish(process).returncode == 1
    assert work.report()["status"] == "failed"
    assert f"rank 1 (pid {pids[1]})" in work.report()["message"]
    assert not any(map(alive, pids))


def test_the_step_limit_holds_after_we_are_killed(work):
    script = work.write("""
        import os, time, torch
        from pathlib import Path

        weight = torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1)
        try:
            for step in range(100):
                weight.sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                Path("pid").write_text(str(os.getpid()))
                while not os.path.exists("go"):
                    time.sleep(0.01)
                time.sleep(0.03)  # slower than the batches in which the probe looks for the runner
        finally:
            Path("reached").write_text(str(step))
    """)
    process = work.start("run", script, "--max-steps", "10")
    work.read("pid")
    process.kill()
    process.wait()
    work.touch("go")
    finish(process)
    assert int(work.read("reached")) in (9, 10)
