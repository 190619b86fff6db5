"""Decides what `import engine` means in a watched script."""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_OUR_ROOT = os.path.realpath(os.path.join(__file__, *[os.pardir] * 4))  # the folder of `engine`


class EngineFinder:
    """Lets the user's own `engine` win, even a folder with no `__init__.py`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        if name != "engine":
            return None
        paths = [path for path in sys.path if os.path.realpath(path) != _OUR_ROOT]
        spec = PathFinder.find_spec(name, paths)
        if spec and spec.origin is None:
            folders = spec.submodule_search_locations or ()
            spec = spec if any(map(_holds_python, folders)) else None
        return spec


def _holds_python(folder: str) -> bool:
    return any(name.endswith(".py") for _, _, names in os.walk(folder) for name in names)
