"""Works out how to start a capsule's script again: as one process, with no launcher."""

import getpass
import os
import shlex
import sys
from dataclasses import replace

from engine.records.capsule_file import CapsuleHeader
from engine.rules.ledger import Ignore
from engine.runner.plan import SEED_LIMIT, RunPlan
from engine.runner.redaction import MARK, Redactor
from engine.runner.starts import Start

from ..text import clean
from . import preflight
from .errors import Refusal
from .interpreter import python_with_torch
from .replay_source import Source
from .targets import find_target

# By these a process would take itself for one of several, and wait for the others.
_OF_A_RANK = ("TORCHELASTIC_", "OMPI_", "PMI_", "PMIX_", "MV2_", "GROUP_", "ROLE_", "NODE_RANK")
_OF_SLURM = ("SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS")
_ALONE = {
    **dict.fromkeys(("RANK", "LOCAL_RANK"), "0"),
    **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "1"),
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",  # any free one, since the job itself may still be running
}


def replay_plan(source: Source, typed: list[str], device: str | None) -> RunPlan:
    """`typed` is a command that the user gave. With none, this enters the run's folder."""
    start = source.start
    if typed:
        plan = _as_typed(typed, start)
    elif start:
        plan = _as_started(source, start)
    else:
        words = shlex.join(source.run.argv) if source.run else "SCRIPT [ARGUMENTS]"
        raise Refusal(
            "this capsule was not made here by a run of yours, so its command is not run unasked. "
            f"If you trust the script, name it: tui replay {shlex.quote(source.path)} -- {words}"
        )
    header = source.header
    is_alone = not start or start.is_alone
    device = device or _device(header, start)
    if device:
        preflight.check_device(device, None, None if plan.launcher else plan.python)
    return replace(
        plan,
        seed=((header.seed or 0) + header.rank * is_alone) % SEED_LIMIT,  # as a rank gets it
        device=device,
        variables=_variables(start, is_rank=is_alone and header.world_size > 1),
        command=source.repeat,
        ignores=tuple(Ignore(*pair) for pair in start.ignores) if start else (),
        replay=source.path,
        trace_step=header.step,
        capsules="off",
    )


def changes_arguments(plan: RunPlan, start: Start | None) -> bool:
    """Secrets apart. Nothing is known of the arguments of another machine's run."""
    now = _arguments(Redactor.for_run(plan.argv, os.environ).arguments(plan.argv))
    before = _arguments(start.command) if start else None
    return now is not None and before is not None and now != before


def _arguments(words: list[str]) -> list[str] | None:
    """Those of the Python script or module that the words name, if they name one."""
    for index, word in enumerate(words):
        if word == "-m" or word.endswith(".py"):
            return words[index + 1 + (word == "-m") :]
    return None


def _as_typed(words: list[str], start: Start | None) -> RunPlan:
    plan = RunPlan(**vars(find_target(words)), seed=0)
    if plan.launcher:
        return plan
    has_python = start and not start.is_launcher and os.path.exists(start.command[0])
    return replace(plan, python=start.command[0] if start and has_python else python_with_torch())


def _as_started(source: Source, start: Start) -> RunPlan:
    python, *argv = start.command
    again = f"tui replay {shlex.quote(source.path)} -- {shlex.join(start.command)}"
    try:
        os.chdir(start.cwd)
    except OSError as error:
        problem = f"cannot enter the run's folder {start.cwd}: {error.strerror}"
        raise Refusal(f"{problem}. From its new place, run: {again}") from None
    for what, path in (("script", start.script), ("Python", "" if start.is_launcher else python)):
        if path and not os.path.exists(path):
            problem = f"the run's {what} is gone: {os.path.abspath(path)}"
            raise Refusal(f"{problem}. Correct its path in: {again}")
    if any(MARK in word for word in argv):
        if not preflight.on_terminal():
            problem = "the run's arguments held a secret, which was not kept"
            raise Refusal(f"{problem}. Fill it in, and run from {start.cwd}: {again}")
        argv = [_filled_in(word, before) for before, word in zip(start.command, argv, strict=False)]
    if start.is_launcher or (argv[0].startswith("-") and argv[0] != "-m"):
        return RunPlan(argv=[python, *argv], launcher=[python, *argv], seed=0)
    return RunPlan(argv=argv, python=python, seed=0)


def _filled_in(word: str, before: str) -> str:
    first, *rest = word.split(MARK)
    prompt = f"tui: the secret in {clean(word if word != MARK else before)} was not kept. Type it: "
    try:
        return first + "".join(getpass.getpass(prompt) + part for part in rest)
    except EOFError:
        raise Refusal("no secret was given") from None


def _device(header: CapsuleHeader, start: Start | None) -> str | None:
    """A step from a GPU runs on one if there is one, and otherwise on the CPU."""
    if start and start.device not in (None, "cuda", "auto"):
        return start.device
    if header.device == "cuda":
        return "cpu" if sys.platform == "darwin" else "auto"
    return "cpu" if header.device == "cpu" and (not start or start.device) else None


def _variables(start: Start | None, is_rank: bool) -> dict[str, str]:
    """The user's present ones win over those that the run inherited, and a launcher's over both."""
    variables = {**start.inherited, **os.environ, **start.exported} if start else dict(os.environ)
    kept = {
        name: text
        for name, text in variables.items()
        if not name.startswith(_OF_A_RANK + _OF_SLURM)
    }
    return kept | _ALONE if is_rank or "RANK" in kept else kept
