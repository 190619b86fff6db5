"""Replaces attributes of torch, and can put them all back."""

import functools
from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling

from ..script.frames import hide_our_frames
from .state import never_compiled, transparent

never_compiled(hide_our_frames)


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self.on_undo(functools.partial(setattr, owner, name, vars(owner)[name]))
        else:
            self.on_undo(functools.partial(delattr, owner, name))
        setattr(owner, name, value)

    def observe(
        self,
        owner: Any,
        name: str,
        before: Callable[..., Any],
        after: Callable[[Any, Any], None] | None = None,
    ) -> None:
        self.set(owner, name, observed(getattr(owner, name), before, after))

    def on_undo(self, action: Callable[[], None]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


def observed(
    function: Callable[..., Any],
    before: Callable[..., Any],
    after: Callable[[Any, Any], None] | None = None,
) -> Callable[..., Any]:
    """`function`, with `before(*args, **kwargs)` ahead of it. If that returns a token other than
    None, `after(token, result)` follows. Neither may raise by mistake: see `Probe.guarded`."""
    never_compiled(getattr(before, "__func__", before))
    if after:
        never_compiled(getattr(after, "__func__", after))

    @functools.wraps(function)
    @transparent
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return function(*args, **kwargs)
        try:
            token = before(*args, **kwargs)
            result = function(*args, **kwargs)
            if after and token is not None:
                after(token, result)
        except BaseException as error:
            hide_our_frames(error)
            raise
        return result

    return wrapper
