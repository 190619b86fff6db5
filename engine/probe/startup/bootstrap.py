"""Runs before the script, and waits for it to import torch."""

import json
import os
import sys

from ..compat.imports import after_import
from .engine_name import EngineFinder
from .seeds import seed_on_import

_SETTINGS_VARIABLE = "TORCH_TUI_SETTINGS"  # records.commands would cost every process msgspec


def start() -> None:
    text = os.environ.get(_SETTINGS_VARIABLE)
    if not text:
        return
    settings = json.loads(text)
    sys.meta_path.insert(0, EngineFinder())
    if settings.get("seed") is not None:
        seed_on_import(settings["seed"], settings["runner_pid"])
    if "-m" in sys.argv[:1]:
        from .endings import watch_module_run

        watch_module_run()
    after_import("torch", lambda: _attach(text, os.getppid() == settings["runner_pid"]))


def _attach(settings: str, is_first_process: bool) -> None:
    try:
        from ..session import attach

        attach(settings)
    except Exception as error:  # another environment's Python, say, with no msgspec
        if is_first_process:
            print(f"tui: cannot watch this script, which runs on: {error!r}", file=sys.stderr)
