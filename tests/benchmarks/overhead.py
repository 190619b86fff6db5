"""Step time and peak memory over plain Python: headless, with the dashboard, and in anomaly mode.

    python -m tests.benchmarks.overhead [WORKLOAD ...]

The four processes take turns at short blocks of steps on one core, so that drift cancels. Linux.
"""

import json
import os
import random
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.processes import PATIENCE_S, Terminal, Workspace

SCRIPT = str(Path(__file__).with_name("workloads.py"))
NAMES = ("transformer", "wide", "deep", "mlp")
WARM_UP_TURNS, TURNS = 5, 30
# Otherwise glibc gives large blocks back in some processes and not in others.
MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(1 << 25), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}


def measure(name, folder):
    work, address = Workspace(folder), str(folder / "turns")
    work.env.update(MALLOC)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    python = {"command": [sys.executable, SCRIPT], **quiet}
    starts = {
        "plain": lambda: work.start(name, address, **python),
        "headless": lambda: work.start("run", SCRIPT, "--", name, address, **quiet),
        "dashboard": lambda: Terminal(work, "run", SCRIPT, "--play", "--", name, address),
        "anomaly": lambda: work.start(name, address, "anomaly", **python),
    }
    running, lines = {}, {}
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(address)
        server.listen()
        server.settimeout(PATIENCE_S)
        for mode, start in starts.items():
            running[mode] = start()
            lines[mode] = server.accept()[0]
            peer = lines[mode].getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            os.sched_setaffinity(struct.unpack("3i", peer)[0], {min(os.sched_getaffinity(0))})
    step_s, peak_kib, order = dict.fromkeys(starts, 0.0), {}, random.Random(0)
    for turn in range(WARM_UP_TURNS + TURNS):
        for mode in order.sample(list(starts), len(starts)):
            lines[mode].sendall(b"!")
            seconds, peak_kib[mode] = json.loads(lines[mode].recv(256))
            step_s[mode] += seconds / TURNS * (turn >= WARM_UP_TURNS)
    for line in lines.values():
        line.close()
    running["dashboard"].type("q")
    for process in running.values():
        process.wait()
    ratios = "  ".join(f"{m} {step_s[m] / step_s['plain']:.2f}x" for m in starts if m != "plain")
    memory = peak_kib["headless"] / peak_kib["plain"]
    print(
        f"{name}: plain {step_s['plain'] * 1e3:.3g} ms  {ratios}  memory {memory:.2f}x", flush=True
    )


if __name__ == "__main__":
    for workload in sys.argv[1:] or NAMES:
        with tempfile.TemporaryDirectory() as scratch:
            measure(workload, Path(scratch))
