"""Runs before the script, and waits for it to import torch."""

import json
import os
import sys
from contextlib import suppress
from typing import Any

from ..compat.imports import after_import
from .engine_name import EngineFinder
from .seeds import seed_process
from .writes import watch_writes

_SETTINGS_VARIABLE = "TORCH_TUI_SETTINGS"  # importing the records would slow every process


def start() -> None:
    text = os.environ.get(_SETTINGS_VARIABLE)
    if not text:
        return
    settings = json.loads(text)
    sys.meta_path.insert(0, EngineFinder())
    if settings.get("seed") is not None:
        seed_process(settings["seed"], settings["runner_pid"])
    if settings.get("writes_log"):
        watch_writes(settings["writes_log"])
    if "-m" in sys.argv[:1]:
        from .endings import watch_module_run

        watch_module_run()
    after_import("torch", lambda: _attach(settings))


def _attach(settings: dict[str, Any]) -> None:
    try:
        from ...records.commands import Settings
        from ..session import attach

        attach(Settings(**settings))
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error)[:300]}"
        text = f"the probe could not start in {sys.executable} ({cause})"
        _tell_unwatched(settings["socket"], text)


def _tell_unwatched(socket_path: str, text: str) -> None:
    import socket

    from ...records.run import UNWATCHED, Unchecked
    from ...records.wire import frame

    with suppress(OSError), socket.socket(socket.AF_UNIX) as runner:  # it may have gone
        runner.settimeout(None)  # whatever default the script has set
        runner.connect(socket_path)
        message = frame(Unchecked(key=UNWATCHED, text=text))
        runner.sendall(message, getattr(socket, "MSG_NOSIGNAL", 0))
