"""Memory of the runner's history and recorder, bytes a step, and the time to open a long run.

python -m tests.benchmarks.recordings [STEPS]
"""

import os
import resource
import sys
import tempfile
import time
from pathlib import Path

from engine.history import History, SeriesKey
from engine.recording import Recorder
from tests.support.processes import Terminal, Workspace, wait_until
from tests.support.runs import run, write

PARAMETERS = 6
OPENINGS = 5
BRAILLE = b"\xe2\xa3"  # how the characters of a chart's lowest dots begin in UTF-8


def peak_mib():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def record_long_run(path, steps):
    history, recorder = History(), Recorder(str(path), False, print)
    started, early_mib = time.process_time(), None
    for record in run(steps, PARAMETERS, noisy=True):
        history.feed(record)
        recorder.feed(record)
        if early_mib is None and getattr(record, "step", 0) >= steps // 10:
            early_mib = peak_mib()
    recorder.close()
    step_us = (time.process_time() - started) / steps * 1e6
    print(f"peak memory at {steps // 10:,} steps: {early_mib:.0f} MiB")
    print(f"peak memory at {steps:,} steps: {peak_mib():.0f} MiB ({peak_mib() / early_mib:.2f}x)")
    print(f"making, keeping and recording a step: {step_us:.0f} us of CPU")
    print(f"bytes a step, {PARAMETERS} parameters: {path.stat().st_size / steps:.0f}")
    assert history.value(SeriesKey("loss", 0, 0)).step == steps - 1


def time_to_first_chart(workspace, path):
    started = time.perf_counter()
    terminal = Terminal(workspace, "open", path)
    wait_until(lambda: BRAILLE in terminal.seen)
    elapsed_s = time.perf_counter() - started
    terminal.type("q")
    terminal.wait()
    return elapsed_s


def thinned_bytes_a_step(folder, parameters, steps):
    """The growth from `steps` to twice as many, by when the first allowance is spent."""
    sizes = [
        write(folder / "wide.tui", run(count, parameters, noisy=True, end=None)).stat().st_size
        for count in (steps, 2 * steps)
    ]
    print(
        f"bytes a step, {parameters:,} parameters: {(sizes[1] - sizes[0]) / steps:.0f}"
        f" once thinned, after {sizes[0] / 2**20:.0f} MiB for the first {steps:,} steps"
    )


def main():
    steps = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["XDG_STATE_HOME"] = str(folder / "state")
        record_long_run(folder / "long.tui", steps)
        times = sorted(time_to_first_chart(Workspace(folder), "long.tui") for _ in range(OPENINGS))
        print(f"tui open to the first chart: median {times[OPENINGS // 2]:.2f} s")
        thinned_bytes_a_step(folder, 300, 4_096)
        thinned_bytes_a_step(folder, 3_000, 2_048)


if __name__ == "__main__":
    main()
