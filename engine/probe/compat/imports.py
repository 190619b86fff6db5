"""Acts on a module once the script has imported it."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .tracebacks import hide_own_frame


class _AfterImport:
    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[], None]]] = {}
        self.unfinished: set[str] = set()  # modules that were already being run when asked for

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        for module in [module for module in [*self.unfinished] if _is_imported(module)]:
            self._act(module)
        if name not in self.actions:
            return None
        others = (f for f in sys.meta_path if not isinstance(f, _AfterImport))
        found = (f.find_spec(name, path, target) for f in others if hasattr(f, "find_spec"))
        spec = next(filter(None, found), None)
        loader: Any = spec and spec.loader
        if loader is None or isinstance(loader, type):
            return spec
        load = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            try:
                load(module)
            except BaseException as error:
                hide_own_frame(error)
                raise
            self._act(name)

        loader.exec_module = exec_module
        return spec

    def _act(self, name: str) -> None:
        self.unfinished.discard(name)
        for action in self.actions.pop(name, ()):
            action()


def _is_imported(name: str) -> bool:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return name in sys.modules and not getattr(spec, "_initializing", False)


_after_import = _AfterImport()


def after_import(name: str, action: Callable[[], None]) -> None:
    """Importing it ourselves would come before the script has set its environment variables.

    A module that is the first to import torch is only half run when the probe starts. Its action
    follows at the next import of any other.
    """
    if _is_imported(name):
        action()
        return
    if name in sys.modules:
        _after_import.unfinished.add(name)
    _after_import.actions.setdefault(name, []).append(action)
    if _after_import not in sys.meta_path:
        sys.meta_path.insert(0, _after_import)
