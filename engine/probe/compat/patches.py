"""Wraps functions of torch so that the script cannot tell, and can put them all back."""

import functools
import operator
import os
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, NamedTuple, Protocol

from torch.compiler import is_compiling

from .compiler import Function, never_compiled, transparent
from .tracebacks import set_traceback

OUR_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))) + os.sep
# `warnings` and `logging` leave a frame out of their count if its file name has these two words.
_UNCOUNTED = " (not counted, like importlib._bootstrap)"


class Observer(NamedTuple):
    """`before(args, kwargs)` may edit both. If it returns a token other than None, the call is
    followed by `after(token, result)` or by `failed(token, error)`."""

    before: Callable[[list[Any], dict[str, Any]], Any]
    after: Callable[[Any, Any], None] | None = None
    failed: Callable[[Any, BaseException], None] | None = None


def argument(args: list[Any], kwargs: dict[str, Any], position: int, name: str) -> Any:
    """Of a call that an observer sees. None if it was left out."""
    return args[position] if len(args) > position else kwargs.get(name)


class Guard(Protocol):
    """Runs callbacks so that their errors never reach the script."""

    active: bool

    def enter(self, callback: Callable[..., Any], *args: Any) -> Any:
        """As `run`, but does nothing while inactive, or for a call that the probe itself made."""

    def run(self, callback: Callable[..., Any], *args: Any) -> Any: ...


class Patches:
    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self._undo: list[Callable[[], None]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self.on_undo(functools.partial(setattr, owner, name, vars(owner)[name]))
        else:
            self.on_undo(functools.partial(delattr, owner, name))
        setattr(owner, name, value)

    def observe(self, owner: Any, name: str, observer: Observer) -> None:
        """The function's own module gets the wrapper too, since pickle looks for it there."""
        function = getattr(owner, name)
        wrapper = self.wrap(function, observer)
        home = sys.modules.get(function.__module__)
        for holder in {owner, home} if getattr(home, name, None) is function else {owner}:
            self.set(holder, name, wrapper)

    def wrap(self, function: Callable[..., Any], observer: Observer) -> Callable[..., Any]:
        guard, (before, after, failed) = self.guard, observer

        @functools.wraps(function)
        @transparent
        @uncounted
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return function(*args, **kwargs)
            given, token = [*args], None
            try:
                token = guard.enter(before, given, kwargs)
                result = function(*given, **kwargs)
                if after and token is not None:
                    completed, token = token, None
                    guard.run(after, completed, result)
                return result
            except BaseException as error:
                hide_our_frames(error)
                if failed and token is not None:
                    guard.run(failed, token, error)
                raise

        return wrapper

    def on_undo(self, action: Callable[[], None]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


def uncounted(function: Function) -> Function:
    """Keeps a wrapper's frame out of the count of a warning's `stacklevel`."""
    function.__code__ = _renamed(function.__code__)
    return function


def is_wrapper(function: Any) -> bool:
    return isinstance(function, FunctionType) and function.__code__.co_filename.endswith(_UNCOUNTED)


@functools.cache
def _renamed(code: CodeType) -> CodeType:
    return code.replace(co_filename=code.co_filename + _UNCOUNTED)


@never_compiled
def hide_our_frames(error: BaseException) -> None:
    """Call it in a wrapper's `except` block, before a bare `raise`."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_code.co_filename.startswith(OUR_FOLDER):
        entry = entry.tb_next
    set_traceback(error, entry)


def reduced_to(original: Any) -> tuple[Any, ...]:
    """A result for `__reduce_ex__`: the pickle holds `original`, and names nothing of ours."""
    return operator.getitem, ((original,), 0)
