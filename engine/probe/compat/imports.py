"""Acts on a module once the script has imported it."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _AfterImport:
    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[], None]]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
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
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise
            for action in self.actions.pop(name, ()):
                action()

        loader.exec_module = exec_module
        return spec


_after_import = _AfterImport()


def after_import(name: str, action: Callable[[], None]) -> None:
    """Importing it ourselves would come before the script has set its environment variables."""
    if name in sys.modules:
        action()
        return
    _after_import.actions.setdefault(name, []).append(action)
    if _after_import not in sys.meta_path:
        sys.meta_path.insert(0, _after_import)
