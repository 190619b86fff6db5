"""Keeps a folder on the PYTHONPATH of child processes, where the script gives them another.

`os.environ`, and a dict that the script passes, still hold what the script put there.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from .imports import after_import
from .tracebacks import hide_own_frame

_ENV_POSITION = 7  # among the arguments of `Popen._execute_child`, with `self`


def keep_on_childrens_path(folder: str) -> None:
    def with_folder(path: Any) -> str:
        entries = os.fsdecode(path).split(os.pathsep) if path else []
        return os.pathsep.join([folder, *(entry for entry in entries if entry != folder)])

    def in_own_environment(args: list[Any]) -> None:
        if len(args) == 2 and args[0] == b"PYTHONPATH":  # as `os.environ` spells it
            args[1] = with_folder(args[1])

    def in_given_environment(args: list[Any]) -> None:
        given = args[_ENV_POSITION] if len(args) > _ENV_POSITION else None
        # One that was made from scratch does not belong to the run.
        if isinstance(given, dict) and "TORCH_TUI_SETTINGS" in given:
            path = given.get("PYTHONPATH", "")
            if isinstance(path, str | bytes | os.PathLike):
                args[_ENV_POSITION] = {**given, "PYTHONPATH": with_folder(path)}

    def edit_popen() -> None:
        popen = getattr(sys.modules["subprocess"], "Popen", None)
        if hasattr(popen, "_execute_child"):
            _edit_arguments(popen, "_execute_child", in_given_environment)

    _edit_arguments(os, "putenv", in_own_environment)
    after_import("subprocess", edit_popen)


def _edit_arguments(owner: Any, name: str, edit: Callable[[list[Any]], None]) -> None:
    function = getattr(owner, name)

    @functools.wraps(function)
    def edited(*args: Any, **kwargs: Any) -> Any:
        edit(positional := list(args))
        try:
            return function(*positional, **kwargs)
        except BaseException as error:
            hide_own_frame(error)
            raise

    setattr(owner, name, edited)
