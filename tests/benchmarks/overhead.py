"""Step time and peak memory over plain Python: headless, with the dashboard, and in anomaly mode.

    python -m tests.benchmarks.overhead [WORKLOAD ...] [--turns N] [--device cuda]

The four processes take turns at short blocks of steps on one core, so that drift cancels. Linux.
On a GPU, the peak is that of the tensors there.
"""

import argparse
import json
import os
import random
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.workloads import LARGE_WORKLOADS, WORKLOADS
from tests.support.processes import PATIENCE_S, Terminal, Workspace

SCRIPT = str(Path(__file__).with_name("workloads.py"))
WARM_UP_TURNS = 5
# The first steps are the dearest, and are all that a short run has.
SPANS = {
    "during warm-up": slice(WARM_UP_TURNS),
    "from the first step": slice(None),
    "after warm-up": slice(WARM_UP_TURNS, None),
}
# Otherwise glibc gives large blocks back in some processes and not in others.
MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(1 << 25), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}


def measure(name, device, folder, turns):
    work = Workspace(folder)
    work.env.update(MALLOC)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    python = {"command": [sys.executable, SCRIPT], **quiet}
    starts = {
        "plain": lambda *args: work.start(*args, **python),
        "headless": lambda *args: work.start("run", SCRIPT, "--", *args, **quiet),
        "dashboard": lambda *args: Terminal(work, "run", SCRIPT, "--play", "--", *args),
        "anomaly": lambda *args: work.start(*args, "anomaly", **python),
    }
    servers, running, lines = {}, {}, {}
    for mode, start in starts.items():
        servers[mode] = socket.create_server(str(folder / mode), family=socket.AF_UNIX)
        running[mode] = start(name, device, str(folder / mode))
    for mode, server in servers.items():
        with server:
            server.settimeout(PATIENCE_S)
            lines[mode] = server.accept()[0]
        peer = lines[mode].getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        os.sched_setaffinity(struct.unpack("3i", peer)[0], {min(os.sched_getaffinity(0))})
    step_s, peak_kib, order = {mode: [] for mode in starts}, {}, random.Random(0)
    for _ in range(WARM_UP_TURNS + turns):
        for mode in order.sample(list(starts), len(starts)):
            lines[mode].sendall(b"!")
            seconds, peak_kib[mode] = json.loads(lines[mode].recv(256))
            step_s[mode].append(seconds)
    for line in lines.values():
        line.close()
    running["dashboard"].type("q")
    for process in running.values():
        process.wait()
    return step_s, peak_kib


def summary(name, step_s, peak_kib):
    """`step_s` has each mode's seconds a step, block by block."""
    lines = [f"{name}: peak memory {peak_kib['headless'] / peak_kib['plain']:.2f}x"]
    for span, blocks in SPANS.items():
        means = {mode: statistics.fmean(seconds[blocks]) for mode, seconds in step_s.items()}
        plain_s = means.pop("plain")
        ratios = "  ".join(f"{mode} {seconds / plain_s:.2f}x" for mode, seconds in means.items())
        lines.append(f"  {span:<19}  plain {plain_s * 1e3:6.3g} ms  {ratios}")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help="by default, all")
    parser.add_argument("--turns", type=int, default=30, help="blocks after the warm-up")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    names = [*LARGE_WORKLOADS, *WORKLOADS] if options.device == "cuda" else [*WORKLOADS]
    if options.turns < 1 or not set(options.workloads) <= set(names):
        parser.error(f"give 1 turn or more, and workloads among: {', '.join(names)}")
    print("every process runs with", *(f"{name}={value}" for name, value in MALLOC.items()))
    for name in options.workloads or names:
        with tempfile.TemporaryDirectory() as scratch:
            measured = measure(name, options.device, Path(scratch), options.turns)
        print(summary(name, *measured), flush=True)


if __name__ == "__main__":
    main()
