"""Runs a script in a process of its own, plain or watched, without importing torch again.

In a watched script the real boot attaches the real probe, which talks over its real socket. Unlike
under `tui run`, torch and Dynamo are imported before the probe starts. A test of start-up, or of
the runner, needs `processes.py`.
"""

import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from engine.records.loop import Backward, Step
from engine.records.run import Finding, Unchecked
from tests.support.small_runner import SEED, SmallRunner

PATIENCE_S = 120
# A pool of threads does not survive a fork, and a child cannot change the server's hash seed.
FIXED = {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": str(SEED)}
UNSET = ("PYTHONUNBUFFERED", "PYTEST_CURRENT_TEST", "RANK")


@dataclass
class Run:
    """What a script did. A plain run has no records."""

    returncode: int  # -N after signal N
    stdout: str
    stderr: str
    folder: str  # its working directory, which is gone by now
    records: list = field(default_factory=list)

    def of(self, kind):
        return [record for record in self.records if isinstance(record, kind)]

    @property
    def backwards(self):
        return self.of(Backward)

    @property
    def steps(self):
        return self.of(Step)

    @property
    def findings(self):
        latest = {finding.id: finding for finding in self.of(Finding)}
        return [finding for finding in latest.values() if not finding.withdrawn]

    @property
    def unchecked(self):
        return list({record.key: record.text for record in self.of(Unchecked)}.values())

    @property
    def failures(self):
        """What is unchecked because the probe, a check or a rule raised."""
        ours = ("core", "check ", "rule ")
        return [record.text for record in self.of(Unchecked) if record.key.startswith(ours)]


class ForkServer:
    """Runs one script at a time, each in an empty working directory."""

    def __init__(self):
        # Python flushes stderr when a main file ends, and the probe takes that for the end of the
        # script. With -c there is no main file before the script.
        server = str(Path(__file__).with_name("fork_server.py"))
        self._server = subprocess.Popen(
            [sys.executable, "-c", f"exec(open({server!r}).read())"],
            env=_users_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )

    def close(self):
        self._server.communicate()

    def plain(self, script, *args):
        with selectors.DefaultSelector() as selector:
            return self._run([str(script), *args], _users_environment(), selector)

    def watched(self, script, *args, flags=()):
        """`flags` are those of `tui run`."""
        argv = [str(script), *args]
        with selectors.DefaultSelector() as selector, SmallRunner(argv, flags, selector) as runner:
            env = runner.environment(_users_environment())
            run = self._run(argv, env, selector)
            run.records = runner.finish(run.returncode)
        return run

    def _run(self, argv, env, selector):
        if not os.path.isfile(argv[0]) or not os.path.isabs(argv[0]):
            raise FileNotFoundError(f"{argv[0]} is not the absolute path of a script")
        with tempfile.TemporaryDirectory() as folder:
            cwd, stdout, stderr = (os.path.join(folder, name) for name in ("cwd", "out", "err"))
            os.mkdir(cwd)
            request = {"argv": argv, "cwd": cwd, "env": env, "stdout": stdout, "stderr": stderr}
            self._server.stdin.write(json.dumps(request).encode() + b"\n")
            returncode = self._wait(self._answer(), selector)
            texts = (Path(path).read_text(errors="backslashreplace") for path in (stdout, stderr))
            return Run(returncode, *texts, folder=cwd)

    def _answer(self):
        line = self._server.stdout.readline()
        if not line:
            raise ChildProcessError(f"the fork server exited with status {self._server.wait()}")
        return int(line)

    def _wait(self, pid, selector):
        """Serves the probes until the child has exited and all that they sent has been read."""
        selector.register(self._server.stdout, selectors.EVENT_READ)
        returncode, deadline = None, time.monotonic() + PATIENCE_S
        try:
            while (ready := selector.select(1 if returncode is None else 0)) or returncode is None:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the script did not end in {PATIENCE_S} s")
                for key, _ in ready:
                    if key.fileobj is self._server.stdout:
                        returncode = self._answer()
                    else:
                        key.data()
        finally:
            if returncode is None:
                os.killpg(pid, signal.SIGKILL)
                self._answer()
        return returncode


def _users_environment():
    return {name: value for name, value in os.environ.items() if name not in UNSET} | FIXED
