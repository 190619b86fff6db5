"""Runs before the script, and waits for it to import torch."""

import json
import os
import sys
from contextlib import suppress

from ..compat.imports import after_import
from .engine_name import EngineFinder
from .seeds import seed_process
from .writes import watch_writes

_SETTINGS_VARIABLE = "TORCH_TUI_SETTINGS"  # records.commands would cost every process msgspec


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
    after_import("torch", lambda: _attach(text, settings["socket"]))


def _attach(settings: str, socket_path: str) -> None:
    try:
        from ..session import attach

        attach(settings)
    except Exception as error:  # another environment's Python, say, with no msgspec
        cause = f"{type(error).__name__}: {str(error)[:300]}"
        _tell_unwatched(socket_path, f"the probe could not start in {sys.executable} ({cause})")


def _tell_unwatched(socket_path: str, text: str) -> None:
    """Sends an `Unchecked` in a frame that is packed by hand, since msgspec may be what failed."""
    import socket

    body = b"\x83"  # msgpack's map of three pairs
    for word in ("type", "unchecked", "key", "unwatched", "text", text):
        data = word.encode(errors="backslashreplace")
        body += b"\xdb" + len(data).to_bytes(4, "big") + data
    with suppress(OSError), socket.socket(socket.AF_UNIX) as runner:  # it may have gone
        runner.settimeout(None)  # whatever default the script has set
        runner.connect(socket_path)
        frame = len(body).to_bytes(4, "little") + body
        runner.sendall(frame, getattr(socket, "MSG_NOSIGNAL", 0))
