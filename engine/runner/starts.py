"""Keeps, beside each full capsule, how its process was started.

A replay runs that command, so it must come from this user's own run. A recording could claim
anything. This file is signed instead, with a key that never leaves the user's state folder.
"""

import hmac
import json
import os
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from ..recording.folders import state_folder
from ..records.base import Record
from ..records.capsules import Capsule
from ..records.run import RunEnded
from ..records.starts import ProcessStart
from .credentials import is_secret_setting
from .plan import BOOT_FOLDER, RunPlan
from .redaction import Redactor

SUFFIX = ".start"
KEY_FILE = "replay.key"
KEY_BYTES = 32
# Variables of a terminal, a login or a job, which is over by the time of a replay.
_PASSING = (
    *("TORCH_TUI_", "_TORCH_TUI_", "SLURM", "PBS_", "LSB_", "SSH_", "TMUX", "STY", "XDG_RUNTIME"),
    *("DBUS_", "DISPLAY", "TMPDIR", "PWD", "OLDPWD", "COLUMNS", "LINES", "PYTEST_"),
)


class Start(msgspec.Struct, frozen=True, kw_only=True):
    """It holds no secret that the redactor knows."""

    command: list[str]
    script: str  # its file; empty for a module or a launcher
    is_alone: bool  # or else the process cannot start alone, and this is the run's whole command
    is_launcher: bool  # the command may be any program, and need not be Python
    cwd: str
    inherited: dict[str, str]  # variables that `tui run` had
    exported: dict[str, str]  # those that a launcher added or changed
    device: str | None
    ignores: list[tuple[str, str]]
    repeat: list[str]  # the `tui run ...` that repeats the whole run
    step: int  # the capsule's, as the whole run counts
    started_at: float  # Unix time
    ended_at: float | None = None  # None if the run goes on, or was killed


class StartKeeper:
    """A sink."""

    def __init__(self, plan: RunPlan) -> None:
        self._plan = plan
        self._processes: dict[int, ProcessStart] = {}
        self._kept: dict[str, Start] = {}

    def __call__(self, record: Record) -> None:
        if isinstance(record, ProcessStart):
            self._processes[record.rank] = record
        elif isinstance(record, Capsule) and record.kind == "full":
            if process := self._processes.get(record.rank):
                self._kept[record.path] = self._start(process, record.step)
                self._write(record.path, self._kept[record.path])
        elif isinstance(record, RunEnded):
            for capsule, start in self._kept.items():
                self._write(capsule, msgspec.structs.replace(start, ended_at=time.time()))

    def _start(self, process: ProcessStart, step: int) -> Start:
        plan, alone = self._plan, bool(process.command)
        variables = dict(process.environment if alone else os.environ)
        paths = variables.pop("PYTHONPATH", "").split(os.pathsep)
        if own := [path for path in paths if path and path != str(BOOT_FOLDER)]:
            variables["PYTHONPATH"] = os.pathsep.join(own)
        redactor = Redactor.for_run(plan.argv, variables)
        command = redactor.arguments(process.command or plan.command_line())
        kept = _without_secrets(variables, redactor)
        return Start(
            command=command,
            script=process.script,
            is_alone=alone,
            is_launcher=not alone and plan.launcher is not None,
            cwd=process.cwd if alone else os.getcwd(),
            inherited={name: text for name, text in kept.items() if os.environ.get(name) == text},
            exported={name: text for name, text in kept.items() if os.environ.get(name) != text},
            device=plan.device,
            ignores=[(ignore.rule, ignore.glob) for ignore in plan.ignores],
            repeat=redactor.arguments(plan.command),
            step=step,
            started_at=process.started_at,
        )

    def _write(self, capsule: str, start: Start) -> None:
        """Without the file, a replay asks for the command."""
        body = json.dumps(msgspec.to_builtins(start)).encode()  # a path need not be UTF-8
        with suppress(OSError):
            _make_key()
            signed = _signature(capsule, body) + b"\n" + body
            _write_private(Path(capsule + SUFFIX), signed, os.O_TRUNC)


def _without_secrets(variables: Mapping[str, str], redactor: Redactor) -> dict[str, str]:
    return {
        name: text
        for name, text in variables.items()
        if not (name.startswith(_PASSING) or is_secret_setting(name, text))
        and redactor.text(text) == text
    }


def _write_private(path: Path, data: bytes, flag: int) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | flag, 0o600), "wb") as file:
        file.write(data)


def _make_key() -> None:
    path, key = state_folder() / KEY_FILE, secrets.token_bytes(KEY_BYTES)
    try:
        _write_private(path, key, os.O_EXCL)
    except FileExistsError:
        if path.stat().st_size < KEY_BYTES:  # as a full disk leaves it
            _write_private(path, key, os.O_TRUNC)


def _signature(capsule: str, body: bytes) -> bytes:
    """It covers the capsule's place, so that a copy of someone's whole state folder fails too."""
    path = state_folder() / KEY_FILE
    info = path.stat()
    if info.st_uid != os.geteuid() or info.st_size < KEY_BYTES:  # anyone can sign with an empty key
        raise PermissionError(path)
    message = os.fsencode(os.path.realpath(capsule)) + b"\0" + body
    return hmac.new(path.read_bytes(), message, "sha256").hexdigest().encode()


def own_start(capsule: str) -> Start | None:
    """None unless a run of this user's wrote it, in this very place."""
    path = Path(capsule + SUFFIX)
    with suppress(OSError, ValueError):
        signature, _, body = (path.read_bytes() if path.is_file() else b"").partition(b"\n")
        if hmac.compare_digest(signature, _signature(capsule, body)):
            return msgspec.convert(json.loads(body), Start)
    return None
