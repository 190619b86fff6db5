"""Step time and peak memory over plain Python: headless, with the dashboard, and in anomaly mode.

    python -m tests.benchmarks.overhead [WORKLOAD ...] [--turns N]

The four processes take turns at short blocks of steps on one core, so that drift cancels. Linux.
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

from tests.benchmarks.workloads import WORKLOADS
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


def measure(name, folder, turns):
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
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--turns", type=int, default=30, help="blocks after the warm-up")
    options = parser.parse_args()
    if options.turns < 1 or not set(options.workloads) <= set(WORKLOADS):
        parser.error(f"give 1 turn or more, and workloads among: {', '.join(WORKLOADS)}")
    print("every process runs with", *(f"{name}={value}" for name, value in MALLOC.items()))
    for name in options.workloads or WORKLOADS:
        with tempfile.TemporaryDirectory() as scratch:
            print(summary(name, *measure(name, Path(scratch), options.turns)), flush=True)


if __name__ == "__main__":
    main()
