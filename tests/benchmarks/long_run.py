"""Peak memory of both processes after 1,000,000 real training steps, over that after 100,000.

python -m tests.benchmarks.long_run
"""

import tempfile
import time
from pathlib import Path

from tests.support.processes import Terminal, Workspace

TRAINING = """
import os, sys, torch

def peak_kib(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(line.split()[1] for line in status if line.startswith("VmHWM"))

torch.set_num_threads(1)
model, x = torch.nn.Linear(2, 1), torch.randn(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
for step in range(1, 1_000_001):
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()
    if step in (100_000, 1_000_000):
        with open(sys.argv[1], "a") as file:
            print(peak_kib(os.getpid()), peak_kib(os.getppid()), file=file)
"""


def report(work, mode):
    while len(lines := work.read(mode).splitlines()) < 2:
        time.sleep(1)
    early, late = (map(int, line.split()) for line in lines)
    for name, before, after in zip(("the script", "tui"), early, late, strict=True):
        sizes = f"{before // 1024} MiB, then {after // 1024} MiB"
        print(f"{mode}, {name}: {sizes} ({after / before:.2f}x)", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        work = Workspace(Path(folder))
        script = work.write(TRAINING)
        terminal = Terminal(work, "run", script, "--play", "--", "dashboard")
        work.start("run", script, "--", "headless").communicate()
        report(work, "headless")
        report(work, "dashboard")
        terminal.type("q")
        terminal.wait()
