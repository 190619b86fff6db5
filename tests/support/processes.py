"""Runs the `tui` command as a user would, on pipes or on a terminal."""

import json
import os
import signal
import subprocess
import sys
import termios
import textwrap
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

from engine.runner.streams import set_size

ROOT = Path(__file__).resolve().parents[2]
TUI = [str(Path(sys.executable).with_name("tui"))]
PATIENCE_S = 120
LOGIN = """
import fcntl, os, sys, termios
os.setsid()
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
os.dup2(0, 1)
os.dup2(0, 2)
os.execv(sys.argv[1], sys.argv[1:])
"""
FAKE_PROBE = f"""\
import os, signal, subprocess, sys, time
from pathlib import Path
sys.path.insert(0, {str(Path(__file__).parent)!r})
from fake_probe import FakeProbe
del sys.path[0]
"""

# A test run in the background, or under nohup, would hand these on as ignored.
for _number, _handler in {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGHUP: signal.SIG_DFL,
    signal.SIGQUIT: signal.SIG_DFL,
}.items():
    if signal.getsignal(_number) == signal.SIG_IGN:
        signal.signal(_number, _handler)


def thorough(*values):
    """A case that only `make test-all` runs, since others of its kind are slow enough."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def alive(pid):
    """A zombie counts as dead: in a container, nothing may ever wait for an orphan."""
    try:
        os.kill(pid, 0)
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except ProcessLookupError:
        return False
    except FileNotFoundError:
        return not Path("/proc/self").exists()


class Workspace:
    """A user's folder, with a state folder of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {**os.environ, "XDG_STATE_HOME": str(folder / "state"), "TERM": "xterm-256color"}
        for name in ("PYTHONUNBUFFERED", "PYTHONHASHSEED", "NO_COLOR", "RANK"):
            self.env.pop(name, None)

    def write(self, source, name="train.py"):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return name

    def write_fake(self, source, name="train.py"):
        """A script that has `FakeProbe` and some standard modules at hand."""
        return self.write(FAKE_PROBE + textwrap.dedent(source), name)

    def start(self, *args, command=TUI, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {"cwd": self.folder, "env": self.env, **pipes, **options}
        return subprocess.Popen([*command, *args], **options)

    def tui(self, *args, input=b"", **options):
        return finish(self.start(*args, **options), input)

    def python(self, *args, **options):
        return self.tui(*args, command=[sys.executable], **options)

    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    def read(self, name):
        """The text of a file, once the script has written it."""
        path = self.folder / name
        return wait_until(lambda: path.exists() and path.read_text())

    def touch(self, name):
        (self.folder / name).touch()


def finish(process, input=None):
    try:
        stdout, stderr = process.communicate(input, timeout=PATIENCE_S)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def scripts_lines(data):
    return b"".join(line for line in data.splitlines(True) if not line.startswith(b"tui: "))


class Terminal:
    """A command on a pseudo-terminal that is its controlling one, as under ssh."""

    def __init__(self, workspace, *args, command=TUI):
        self.fd, theirs = os.openpty()
        set_size(self.fd, 120, 40)
        os.set_blocking(self.fd, False)
        self.seen = bytearray()
        self._open = True
        self._name = os.ttyname(theirs)
        login = [sys.executable, "-Sc", LOGIN]
        streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
        self.process = workspace.start(*args, command=[*login, *command], **streams)
        os.close(theirs)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with suppress(OSError):
            while self._open:
                try:
                    data = os.read(self.fd, 65536)
                except BlockingIOError:
                    data = b""
                self.seen += data
                if not data:
                    time.sleep(0.01)

    def expect(self, text):
        wait_until(lambda: text.encode() in self.seen)

    def type(self, text):
        os.write(self.fd, text.encode())

    def stall(self):
        """As Ctrl-S does: from now on every write to the terminal waits."""
        theirs = os.open(self._name, os.O_RDWR | os.O_NOCTTY)
        termios.tcflow(theirs, termios.TCOOFF)
        os.close(theirs)

    def hang_up(self):
        self._open = False
        self._reader.join()
        os.close(self.fd)

    def wait(self):
        code = self.process.wait(PATIENCE_S)
        self._reader.join(PATIENCE_S)
        if self._open:
            self.hang_up()
        return code
