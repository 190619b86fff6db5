"""The dashboard on a real pseudo-terminal: first paint, key to paint, and the cost of drawing.

python -m tests.benchmarks.dashboard
"""

import fcntl
import os
import pty
import random
import re
import select
import signal
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
TUI = str(Path(sys.executable).with_name("tui"))
ROWS, COLUMNS = 48, 160
PARAMETERS = 3_000
STEPS = 100_000
STEPS_PER_S = 20
ROUNDS = 15
STARTS = 5
CPU_WINDOW_S = 8
PATIENCE_S = 120
ESCAPES = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-~]")
# Each key, and text that is painted only once the key has had its effect. A key with no text
# is not timed.
JOURNEY = [
    ("\x1b[B", "❯ layer0.bias"),
    ("\x1b[A", "❯ layer0.weight"),
    ("\x1b[D", "viewing step"),
    ("+", "steps "),
    ("0", "viewing step"),
    (">", ""),
    ("2", "error/tol"),
    ("1", "delta/weight"),
    ("v", "▸ layer0"),
    ("v", "layer0.weight"),
    ("l", " log "),
    ("l", ""),
]
FLOOD = "while True:\n    print('a line of output, printed as fast as can be ' * 2)\n"


class Terminal:
    def __init__(self, command, folder):
        self.master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
        environment = os.environ | {"TERM": "xterm-256color", "XDG_STATE_HOME": folder}
        streams = {"stdin": slave, "stdout": slave, "stderr": slave}
        self.process = subprocess.Popen(command, cwd=ROOT, env=environment, **streams)
        os.close(slave)

    def wait_for(self, text):
        seen = b""
        while text.encode() not in ESCAPES.sub(b"", seen):
            if not select.select([self.master], [], [], PATIENCE_S)[0]:
                raise TimeoutError(text)
            seen += os.read(self.master, 1 << 16)

    def drain(self, seconds):
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            if select.select([self.master], [], [], left)[0]:
                os.read(self.master, 1 << 16)

    def key_to_paint_ms(self, key, text):
        self.drain(random.uniform(0.1, 0.3))
        start = time.perf_counter()
        os.write(self.master, key.encode())
        self.wait_for(text)
        return (time.perf_counter() - start) * 1000

    def share_of_a_core(self):
        """Of the thread that draws."""
        stats = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/schedstat")
        before_ns = int(stats.read_text().split()[0])
        self.drain(CPU_WINDOW_S)
        return (int(stats.read_text().split()[0]) - before_ns) / 1e9 / CPU_WINDOW_S

    def close(self):
        self.process.send_signal(signal.SIGTERM)
        try:
            while os.read(self.master, 1 << 16):
                pass
        except OSError:
            self.process.wait()
        os.close(self.master)


def serve_long_run():
    """The child: a dashboard on a long made-up run, which goes on until SIGUSR1 pauses it."""
    sys.path.insert(0, str(ROOT))
    from tests.support.dashboard import FakeRun
    from tui.dashboard import show

    names = [f"layer{i // 2}.{('weight', 'bias')[i % 2]}" for i in range(PARAMETERS)]
    run = FakeRun(names=names, loss=lambda step: random.random() + 100 / (step + 100))
    for _ in range(STEPS // 500):
        run.train(499, columns=False)
        run.train(1)
    paused = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: paused.set())

    def train():
        while not paused.wait(1 / STEPS_PER_S):
            run.train(1)
        run.halt()

    threading.Thread(target=train, daemon=True).start()
    show(run.history, run)


def report_keys(label, times_ms):
    median, p95 = statistics.median(times_ms), statistics.quantiles(times_ms, n=20)[-1]
    print(f"key to paint, {label}: median {median:.0f} ms, 95% under {p95:.0f} ms")


def first_paint(folder):
    script = Path(folder, "train.py")
    script.write_text("import time, torch\ntime.sleep(60)\n")
    paints, imports = [], []
    for _ in range(STARTS):
        start = time.perf_counter()
        terminal = Terminal([TUI, "run", str(script)], folder)
        terminal.wait_for("gradient norm")
        paints.append(time.perf_counter() - start)
        terminal.close()
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import os, torch; os._exit(0)"], check=True)
        imports.append(time.perf_counter() - start)
    paint_s, import_s = statistics.median(paints), statistics.median(imports)
    print(f"first paint: {paint_s:.2f} s, {paint_s / import_s:.2f} of import torch (target 0.5)")


def long_run(folder):
    terminal = Terminal([sys.executable, __file__, "--child"], folder)
    terminal.wait_for("layer0.weight")
    times_ms = []
    for key, text in JOURNEY * ROUNDS:
        elapsed_ms = terminal.key_to_paint_ms(key, text)
        times_ms += [elapsed_ms] if text else []
    report_keys(f"{PARAMETERS:,} parameters, {STEPS:,} steps (target 50, 150)", times_ms)
    print(f"drawing while running: {terminal.share_of_a_core():.1%} of a core")
    terminal.process.send_signal(signal.SIGUSR1)
    terminal.wait_for("paused")
    terminal.drain(1)
    print(f"drawing while paused: {terminal.share_of_a_core():.1%} of a core")
    terminal.close()


def flood(folder):
    script = Path(folder, "flood.py")
    script.write_text(FLOOD)
    terminal = Terminal([TUI, "run", str(script)], folder)
    terminal.wait_for("gradient norm")
    journey = [("6", "as fast as can be"), ("2", "No optimizer")] * ROUNDS
    report_keys("a script that only prints", [terminal.key_to_paint_ms(*key) for key in journey])
    terminal.close()


if __name__ == "__main__":
    random.seed(0)
    if sys.argv[1:] == ["--child"]:
        serve_long_run()
    else:
        with tempfile.TemporaryDirectory() as temporary:
            for measure in (first_paint, long_run, flood):
                measure(temporary)
