"""Runs code under the probe in this process, with the rules judging its records."""

import contextlib
import io
import runpy
import sys
from collections import deque
from pathlib import Path

import torch

from engine.probe.checks.registry import CHECKS
from engine.probe.session import Probe
from engine.records import codec, wire
from engine.records.commands import Go, Settings, Stop, Verdict, Welcome
from engine.records.loop import Backward, Step, TestStarted
from engine.records.names import Names
from engine.records.run import AwaitingVerdict, Hello, Paused, RunEnded, RunStarted, Unchecked
from engine.rules.judge import Judge


class Watched:
    """Stands in for the probe's link, and holds what the run gave."""

    def __init__(self, go, on_pause):
        self.records, self.judge, self.names = [], Judge(), Names()
        self.closed, self.stdout, self.error, self.namespace = False, "", None, {}
        self._go, self._on_pause, self._inbox = go, on_pause, deque()
        self._errors, self.problem = 0, ""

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
        return self.judge.findings

    @property
    def rules(self):
        return sorted({finding.rule for finding in self.findings})

    @property
    def unchecked(self):
        return list({record.key: record.text for record in self.of(Unchecked)}.values())

    def take(self, record):
        self.names.observe(record)
        self.records += [record, *self.judge.feed(record)]

    def send(self, record):
        if isinstance(record, TestStarted):
            return
        self.take(*wire.FrameReader(codec.build_record).feed(wire.frame(record)))
        if isinstance(record, Hello):
            self._inbox.append(Welcome(rank=0, go=self._go))
        elif isinstance(record, AwaitingVerdict):
            errors = sum(finding.severity == "error" for finding in self.findings)
            self._inbox.append(Verdict(action="pause" if errors > self._errors else "continue"))
            self._errors = errors
        elif isinstance(record, Paused):
            self._inbox.extend(self._on_pause(record) if self._on_pause else [Go()])

    def receive(self, wait):
        return self._inbox.popleft() if self._inbox else Stop() if wait else None

    def hold(self):
        return False

    def open(self):
        pass

    flush = close = open_tail = open

    def another(self):
        return self


@contextlib.contextmanager
def watching(*, go=None, on_pause=None, lagged=False, checks=CHECKS, strict=True, **settings):
    """`on_pause(paused)` returns the commands to send. `lagged` makes values as late as a GPU's.
    With `strict`, a failure of the probe or of a rule fails the test."""
    run = Watched(go or Go(), on_pause)
    command = ["tui", "run", "train.py", "--seed", "1"]
    run.take(RunStarted(argv=["train.py"], cwd="/", started_at=0, seed=1, command=command))
    probe = run.probe = Probe(Settings(socket="", **settings), run)
    probe.state.readback.lags_on_host = lagged
    probe.install(checks)
    try:
        yield run
    except BaseException as error:
        probe.script_ending(error.__traceback__)
        raise
    finally:
        probe.script_ending(None)
        probe.finish()
        probe.uninstall()
        run.take(RunEnded(status="completed", exit_code=0))
    failures = [
        r.text
        for r in run.of(Unchecked)
        if r.key.startswith(("core", "check ", "rule ", "unwatched"))
    ]
    assert not (strict and failures), failures


@contextlib.contextmanager
def as_script(path, args):
    """Undoes what scripts commonly do to the process."""
    argv, modules, stdout = sys.argv, set(sys.modules), io.StringIO()
    sys.argv = [str(path), *args]
    sys.path.insert(0, str(Path(path).parent))
    try:
        with contextlib.redirect_stdout(stdout):
            yield stdout
    finally:
        sys.argv = argv
        sys.path.remove(str(Path(path).parent))
        for name in set(sys.modules) - modules:
            if str(vars(sys.modules[name]).get("__file__")).startswith(str(Path(path).parent)):
                del sys.modules[name]
        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(False)
        torch.autograd.set_detect_anomaly(False)
        torch.set_grad_enabled(True)
        if dynamo := sys.modules.get("torch._dynamo"):
            dynamo.config.error_on_recompile = False


def run_plain(path, *args):
    """The script's output with no probe."""
    with as_script(path, args) as stdout, contextlib.suppress(SystemExit):
        runpy.run_path(str(path), run_name="__main__")
    return stdout.getvalue()


def run_script(path, *args, **options):
    """Run a script under `watching`. A SystemExit is kept in `.error`; other errors propagate."""
    with as_script(path, args) as stdout, watching(**options) as run:
        try:
            run.namespace = runpy.run_path(str(path), run_name="__main__")
        except SystemExit as error:
            run.error = error
            run.probe.script_ending(error.__traceback__)
    run.stdout = stdout.getvalue()
    return run
