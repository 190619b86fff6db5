"""Replaces functions that are built into Python, in every module that has taken them already."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

Function = Callable[..., Any]


class _StandIn:
    """Like a built-in function, and unlike ours, it does not become a method in a class."""

    def __init__(self, real: Function, function: Function) -> None:
        functools.update_wrapper(self, real)
        self.__module__ = "io" if real.__name__ == "open" and real.__module__ != "posix" else "os"
        self._function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return vars(self)["__name__"]


def replace_everywhere(functions: Mapping[Function, Function]) -> None:
    """The modules `posix` and `_io` keep the real ones, for our own use."""
    stand_ins = {id(real): _StandIn(real, function) for real, function in functions.items()}
    owners: list[Any] = [m for name, m in sys.modules.items() if name not in ("posix", "_io")]
    if pathlib := sys.modules.get("pathlib"):  # in Python 3.10, a class there holds them
        owners += [value for value in vars(pathlib).values() if isinstance(value, type)]
    for owner in owners:
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            if id(value) in stand_ins:
                setattr(owner, name, stand_ins[id(value)])
