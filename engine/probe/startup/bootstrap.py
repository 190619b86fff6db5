"""Runs before the script, and waits for it to import torch."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..compat.children import keep_on_childrens_path
from ..compat.imports import after_import
from .engine_name import EngineFinder
from .seeds import seed_process
from .writes import watch_writes

OLDEST_TORCH = (2, 4)
WRONG_USAGE = 2  # the exit status


def start(settings: dict[str, Any], tell: Callable[..., None]) -> None:
    """`settings` are the fields of `Settings`: importing the records would slow every process.

    `tell` leaves word for the runner.
    """
    sys.meta_path.insert(0, EngineFinder())
    if settings.get("seed") is not None:
        settings["seed"] = seed_process(
            settings["seed"], settings["launched"], _run_folder(settings)
        )
    from ..script import process_start  # noqa: F401  it notes what the script may yet change

    if settings.get("replay"):
        from .protection import protect

        protect()
    if settings.get("writes_log"):
        watch_writes(settings["writes_log"])
    if "-m" in sys.argv[:1]:
        from .endings import watch_module_run

        watch_module_run()
    for folder in settings["boot_path"]:
        keep_on_childrens_path(folder)
    after_import("torch", lambda: _attach(settings, tell))


def _run_folder(settings: dict[str, Any]) -> str:
    return os.path.dirname(settings["socket"])


def _attach(settings: dict[str, Any], tell: Callable[..., None]) -> None:
    version = str(getattr(sys.modules["torch"], "__version__", ""))
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if numbers and numbers < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        tell(version, f"it has torch {version}, and we need {oldest} or later")
        return
    tell(version)
    try:
        from ...records.commands import Settings
        from ..session import attach
        from .devices import absence

        # For a script that `tui run` starts itself, it has asked already.
        if settings["launched"] and (why := absence(settings["device"])):
            tell(version, why)
            print(f"tui: {why}", file=sys.stderr)
            raise SystemExit(WRONG_USAGE)
        attach(Settings(**settings | _own_steps(settings)))
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error)[:300]}"
        text = f"the probe could not start in {sys.executable} ({cause})"
        _tell_unwatched(settings["socket"], text)


def _own_steps(settings: dict[str, Any]) -> dict[str, Any]:
    """The options count the run's steps, and a probe those of its own script."""
    try:
        with open(os.path.join(_run_folder(settings), "earlier-steps"), "rb") as file:
            earlier = int(file.read())
    except (OSError, ValueError):
        return {}
    limit, traced = settings["max_steps"], settings["trace_step"]
    return {
        "max_steps": None if limit is None else max(limit - earlier, 0),
        "trace_step": None if traced is None or traced < earlier else traced - earlier,
    }


def _tell_unwatched(socket_path: str, text: str) -> None:
    import socket

    from ...records.run import UNWATCHED, Unchecked
    from ...records.wire import frame

    with suppress(OSError), socket.socket(socket.AF_UNIX) as runner:  # it may have gone
        runner.settimeout(None)  # whatever default the script has set
        runner.connect(socket_path)
        message = frame(Unchecked(key=UNWATCHED, text=text))
        runner.sendall(message, getattr(socket, "MSG_NOSIGNAL", 0))
