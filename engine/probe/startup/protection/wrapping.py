"""Stands in for functions of packages that the script may or may not import."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from ...compat.imports import after_import

Around = Callable[..., Any]  # gets the real function, and then the arguments of the call


def wrap(module: str, name: str, around: Around) -> None:
    """`name` may be that of a method, as in "File.__init__". One that is missing is passed over."""

    def install() -> None:
        *path, last = name.split(".")
        owner: Any = sys.modules[module]
        for part in path:
            owner = getattr(owner, part, None)
        if owner is None or not (real := getattr(owner, last, None)):
            return

        @functools.wraps(real, updated=())
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            return around(real, *args, **kwargs)

        is_static = isinstance(vars(owner).get(last), staticmethod)
        setattr(owner, last, staticmethod(stand_in) if is_static else stand_in)

    after_import(module, install)


def changing(position: int, keyword: str, change: Callable[[Any], Any]) -> Around:
    """Changes one argument, if the call has it."""

    def around(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            args = (*args[:position], change(args[position]), *args[position + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = change(kwargs[keyword])
        return real(*args, **kwargs)

    return around


def forcing(**forced: Any) -> Around:
    """Sets these arguments, whatever the call gives for them."""

    def around(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        import inspect

        names = list(inspect.signature(real).parameters)[: len(args)]
        given = [forced.get(name, value) for name, value in zip(names, args, strict=False)]
        rest = {name: value for name, value in forced.items() if name not in names}
        return real(*given, *args[len(given) :], **kwargs | rest)

    return around


def refusal(what: str) -> PermissionError:
    """It is printed too, since many callers swallow such an error."""
    print(f"tui: a replay does not {what}", file=sys.stderr)
    return PermissionError(13, f"a replay does not {what}")
