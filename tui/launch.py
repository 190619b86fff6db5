"""The `tui` command's entry point."""

import importlib.util
import sys
from pathlib import Path


def main() -> None:
    if sys.platform == "win32":
        print("tui: Windows is not supported. Run it under WSL, or on Linux.", file=sys.stderr)
        sys.exit(2)
    _load_our_engine()
    from .cli import cli

    cli(prog_name="tui")


def _load_our_engine() -> None:
    """Many projects have an `engine` of their own, which wins under `PYTHONPATH=.`."""
    path = Path(__file__).resolve().parent.parent / "engine" / "__init__.py"
    spec = importlib.util.spec_from_file_location("engine", path)
    assert spec and spec.loader
    sys.modules["engine"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
