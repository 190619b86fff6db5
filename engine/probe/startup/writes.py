"""Notes which paths the script writes, so that a restart from the dashboard can ask about them.

Python's own audit events tell of its files and folders. Code that writes from C++ or Rust raises
none, so it has to be reported through `note_written`.
"""

import functools
import os
import sys
from typing import Any, TypeGuard

from ..compat.imports import after_import
from ..compat.tracebacks import hide_own_frame

MAX_PATHS = 100_000
_PATH_ARGUMENT = {"os.mkdir": 0, "os.rename": 1, "os.link": 1, "sqlite3.connect": 0}

_log = ""
_noted: set[bytes] = set()


def watch_writes(log: str) -> None:
    """Each path is appended to the file `log`, absolute and ended by a zero byte."""
    global _log
    _log = log
    _noted.add(os.fsencode(log))
    sys.addaudithook(audit)
    after_import("safetensors", _watch_safetensors)


def note_written(path: object) -> None:
    """Does nothing in a run with no dashboard, or for what is no path, such as an open file."""
    if not _log or not _is_path(path) or len(_noted) > MAX_PATHS:
        return
    try:
        name = os.fsencode(os.path.abspath(path))
        if name not in _noted:
            _noted.add(name)
            with open(_log, "ab", buffering=0) as log:
                log.write(name + b"\0")
    except (OSError, TypeError, ValueError):  # the script's own call reports a bad path
        pass


def _is_path(value: object) -> TypeGuard[str | bytes | os.PathLike[Any]]:
    return isinstance(value, str | bytes | os.PathLike)


def audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        # For a temporary file, Python gives the folder that it shares with everyone else's.
        path, _, flags = arguments
        if flags & (os.O_WRONLY | os.O_RDWR) and _is_path(path) and not os.path.isdir(path):
            note_written(path)
    elif event in _PATH_ARGUMENT:
        note_written(arguments[_PATH_ARGUMENT[event]])


def _watch_safetensors() -> None:
    package: Any = sys.modules["safetensors"]
    if not (serialize := getattr(package, "serialize_file", None)):
        return

    @functools.wraps(serialize)
    def serialize_file(*args: Any, **kwargs: Any) -> Any:
        note_written(args[1] if len(args) > 1 else kwargs.get("filename"))
        try:
            return serialize(*args, **kwargs)
        except BaseException as error:
            hide_own_frame(error)
            raise

    package.serialize_file = serialize_file
