"""Decides what `import engine` means in a watched script."""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_OUR_ROOT = os.path.realpath(os.path.join(__file__, *[os.pardir] * 4))  # the folder of `engine`


class EngineFinder:
    """Lets the user's own `engine` win, even a folder with no `__init__.py`. Otherwise it is ours,
    which the script's environment need not have installed."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        if name != "engine":
            return None
        return _on_the_path(name) or self._installed(name) or _ours(name)

    def _installed(self, name: str) -> ModuleSpec | None:
        """An editable install may have a finder of its own."""
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        others = (f for f in later if f is not PathFinder and hasattr(f, "find_spec"))
        return next(filter(None, (finder.find_spec(name, None) for finder in others)), None)


def _on_the_path(name: str) -> ModuleSpec | None:
    paths = [path for path in sys.path if os.path.realpath(path) != _OUR_ROOT]
    spec = PathFinder.find_spec(name, paths)
    if spec and spec.origin is None:
        return spec if any(map(_holds_python, spec.submodule_search_locations or ())) else None
    return spec


def _ours(name: str) -> ModuleSpec | None:
    return PathFinder.find_spec(name, [_OUR_ROOT])


def _holds_python(folder: str) -> bool:
    return any(name.endswith(".py") for _, _, names in os.walk(folder) for name in names)
