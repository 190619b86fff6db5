"""The `tui` process on its own: start-up, records a second, memory over a long run, and output.

python -m tests.benchmarks.runner

Times are CPU time. The script is a stand-in that sends records without torch.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.processes import TUI, Workspace

# Reports the usage of the `tui` process alone, without the script's.
MEASURED = """
import atexit, resource, tui.launch
def note():
    usage = resource.getrusage(resource.RUSAGE_SELF)
    with open("usage", "w") as file:
        print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss, file=file)
atexit.register(note)
tui.launch.main()
"""
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def cpu_s(*command):
    usages = [os.wait4(subprocess.Popen(command, **QUIET).pid, 0)[2] for _ in range(3)]
    return min(usage.ru_utime + usage.ru_stime for usage in usages)


def usage(work, source, *options):
    command = [sys.executable, "-c", MEASURED]
    assert (
        work.start("run", work.write_fake(source), *options, command=command, **QUIET).wait() == 0
    )
    return map(float, work.read("usage").split())


def main(work):
    ratio = cpu_s(*TUI, "--help") / cpu_s(sys.executable, "-c", "import torch")
    print(f"tui --help over import torch: {ratio:.3f} (target 0.1)")
    _, short_peak = usage(work, "FakeProbe().train(100_000)")
    seconds, long_peak = usage(work, "FakeProbe().train(1_000_000)")
    print(f"records judged and recorded: {2_000_000 / seconds:,.0f} a second")
    print(f"headless memory at 1,000,000 steps over 100,000: {long_peak / short_peak:.2f}")
    seconds, _ = usage(work, "FakeProbe().train(100_000)", "--format", "jsonl")
    print(f"the same, written as JSON lines: {200_000 / seconds:,.0f} a second")
    seconds, peak = usage(work, "for _ in range(10**6): print('x' * 99)")
    print(f"output passed on: {100 / seconds:.0f} MB a second, at {peak / short_peak:.2f}x memory")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Workspace(Path(folder)))
