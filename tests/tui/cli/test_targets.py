"""What a command line asks `tui run` to start. Nothing is started here."""

import shlex
import shutil
import sys
import venv

import pytest
from click.testing import CliRunner

from tui.cli import cli, interpreter, run

BASH = shutil.which("bash")


@pytest.fixture
def typed(work, monkeypatch):
    """Gives the plan of a line, or the words of its refusal."""
    plans = []

    class Supervisor:
        def __init__(self, plan, *_):
            plans.append(plan)

        def run(self):
            return 0

    monkeypatch.setattr(run, "Supervisor", Supervisor)
    monkeypatch.chdir(work.folder)
    work.write("parser.add_argument('--seed')")
    work.write("python train.py", "plain.sh")
    work.write('#!/bin/sh -e\npython train.py "$@"', "run.sh")
    work.write("#!/no/such/shell\n", "broken.sh")
    work.write("#!/bin/\0\0", "damaged.sh")
    work.write("#!/usr/bin/env python\n", "extensionless")
    work.write("all:\n\trm -r out", "Makefile")
    (work.folder / work.write("ls -l", "job")).chmod(0o755)

    def plan(line):
        result = CliRunner().invoke(cli, ["run", *shlex.split(line)])
        assert result.exit_code == (0 if plans else 2), result.output
        return plans.pop() if plans else result.stderr

    return plan


@pytest.mark.parametrize(
    ("line", "started"),
    [
        ("-- sh -c 'a; b' --seed", ["sh", "-c", "a; b", "--seed"]),
        ("plain.sh --seed 1", [BASH, "plain.sh"]),
        ("run.sh --headless -- a", ["/bin/sh", "-e", "run.sh", "a"]),
        ("job", [BASH, "job"]),
        ("env python train.py --lr 1 --play -m", ["env", "python", "train.py", "--lr", "1", "-m"]),
        ("-- A=1 python train.py", ["env", "A=1", "python", "train.py"]),
        ("-- train.py --seed 1", [sys.executable, "train.py", "--seed", "1"]),
        ("-- -m train x", [sys.executable, "-m", "train", "x"]),
        ("extensionless", [sys.executable, "extensionless"]),
        ("Makefile", [sys.executable, "Makefile"]),  # a SyntaxError, and no line of it is run
    ],
)
def test_what_is_started_and_the_line_that_repeats_it(typed, line, started):
    plan = typed(line)
    assert plan.command_line() == started
    again = typed(shlex.join(plan.command[2:]))
    assert (again.command_line(), again.seed) == (started, plan.seed)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-- acelerate launch train.py", "no command, file or scenario is called 'acelerate'"),
        ("-- ./rnu.sh", "no such file: ./rnu.sh. Did you mean './run.sh'?"),
        ("-- 'sh run.sh'", "the command is in quotes"),
        ("broken.sh", "its first line names /no/such/shell"),
        ("damaged.sh", "its first line names /bin/"),
        ("--nproc 2 -- sh run.sh", "--nproc needs a Python script"),
        ("env python train.py --seed 3", "For the script: tui run env python train.py -- --seed 3"),
        ("run.sh --seed 3", "both tui and the script take --seed"),
        ("--report train.py -- sh run.sh", "would overwrite the script"),
    ],
)
def test_refusals(typed, line, expected):
    assert expected in typed(line)


def test_without_torch_of_our_own_the_active_environment_runs_the_script(typed, work, monkeypatch):
    venv.create(work.folder / "env", symlinks=True)
    monkeypatch.setattr(interpreter, "find_spec", lambda name: None)
    monkeypatch.setenv("PATH", str(work.folder / "env" / "bin"))
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)
    assert "found no Python with torch" in typed("train.py")
    (next(work.folder.glob("env/lib/*/site-packages")) / "torch.py").touch()
    assert typed("train.py").command_line() == [str(work.folder / "env/bin/python"), "train.py"]
