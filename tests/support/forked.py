"""Runs a script in a process of its own, plain or watched, without importing torch again.

A watched script gets the environment that `tui run` gives it, so the real boot attaches the real
probe, which talks to the runner's own socket and rules. Unlike under `tui run`, torch and Dynamo
are imported before the probe starts. A test of start-up itself needs `processes.py`.
"""

import argparse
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

from engine.records.commands import SETTINGS_VARIABLE
from engine.records.loop import Backward, Step
from engine.records.run import Finding, RunEnded, RunStarted, Unchecked
from engine.rules.judge import Ignore
from engine.runner.pipeline import Pipeline
from engine.runner.plan import RunPlan
from engine.runner.probes import Probes

SEED = 1
PATIENCE_S = 120
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # a pool of threads does not survive a fork
UNSET = ("PYTHONUNBUFFERED", "PYTHONHASHSEED", "PYTEST_CURRENT_TEST", "RANK")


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
        ours = ("core", "check ", "rule ", "unreadable record")
        return [record.text for record in self.of(Unchecked) if record.key.startswith(ours)]


class ForkServer:
    """Runs one script at a time, each in an empty working directory."""

    def __init__(self):
        # Python flushes stderr when a main file ends, and the probe takes that for the end of the
        # script. With -c there is no main file before the script.
        server = str(Path(__file__).with_name("fork_server.py"))
        self._server = subprocess.Popen(
            [sys.executable, "-c", f"exec(open({server!r}).read())"],
            env={**os.environ, **ONE_THREAD, "PYTHONHASHSEED": str(SEED), "PYTHONUNBUFFERED": ""},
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
        plan = _plan([str(script), *args], flags)
        records, pipeline = [], Pipeline(plan.ignores)
        pipeline.sinks.append(records.append)
        command = ["tui", "run", Path(script).name, "--seed", str(SEED)]
        pipeline.judge(RunStarted(argv=plan.argv, cwd="", started_at=0, seed=SEED, command=command))
        with selectors.DefaultSelector() as selector:
            probes = Probes(selector, pipeline, None, lambda pid: None)
            try:
                run = self._run(plan.argv, self._environment(plan, probes), selector)
            finally:
                probes.close()
        pipeline.flush()
        status = "failed" if run.returncode else "completed"
        pipeline.judge(RunEnded(status=status, exit_code=run.returncode))
        run.records = records
        return run

    def _environment(self, plan, probes):
        """The probe takes the runner for the script's parent, which here is the server."""
        given = plan.environment(probes.listener.path)
        added = {name: value for name, value in given.items() if os.environ.get(name) != value}
        settings = {**json.loads(given[SETTINGS_VARIABLE]), "runner_pid": self._server.pid}
        return {**_users_environment(), **added, SETTINGS_VARIABLE: json.dumps(settings)}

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
    return {name: value for name, value in os.environ.items() if name not in UNSET} | ONE_THREAD


def _plan(argv, flags):
    parser = argparse.ArgumentParser(prog="a forked run")
    parser.add_argument("--device")
    parser.add_argument("--gradcheck", action="store_true")
    parser.add_argument("--trace-step", type=int)
    parser.add_argument("--ignore", action="append", default=[])
    options = vars(parser.parse_args(flags))
    ignores = tuple(Ignore(*text.split(":", 1)) for text in options.pop("ignore"))
    return RunPlan(argv=argv, seed=SEED, ignores=ignores, **options)
