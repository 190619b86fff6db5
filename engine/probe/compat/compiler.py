"""Keeps `torch.compile` away from our code, and recognises the code that it has made."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar, cast

import torch

from .features import Feature, find, private
from .tracebacks import hide_own_frame

Function = TypeVar("Function", bound=Callable[..., Any])

DYNAMO = "torch._dynamo"
_UTILS, _COMPILED_AUTOGRAD = f"{DYNAMO}.utils", f"{DYNAMO}.compiled_autograd"
_FRAMES = "_C._dynamo.eval_frame"
# Before torch 2.7, a frame can be skipped, but not together with all that it calls.
_skip_code = None if find(f"{_FRAMES}.set_code_exec_strategy") else find(f"{_FRAMES}.skip_code")
_set_callback: Any = _skip_code and private(f"{_FRAMES}.set_eval_frame", Feature.COMPILED)
_set_strategy, _Strategy, _Action = (
    None if _skip_code else private(f"{_FRAMES}.{name}", Feature.COMPILED)
    for name in ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction")
)


def _skip_in_dynamo(function: Function, callees: str) -> Function:
    if _skip_code:
        _skip_code(function.__code__)
    elif _set_strategy and _Strategy and _Action:
        _set_strategy(function.__code__, _Strategy(_Action.SKIP, getattr(_Action, callees)))
    return function


def transparent(function: Function) -> Function:
    """For a wrapper: Dynamo leaves its frame alone, and still compiles what it calls."""
    return _skip_in_dynamo(function, "DEFAULT")


def never_compiled(function: Function) -> Function:
    """For a callback: Dynamo leaves its frame alone, and all that it calls.

    Older releases need a wrapper for the latter. A function that looks at its caller's frame gets
    none, so it must do its work through one that does not, such as `Guard.enter`.
    """
    _skip_in_dynamo(function, "SKIP")
    if not _set_callback or "_getframe" in function.__code__.co_names:
        return function

    @functools.wraps(function)
    @transparent
    def without_dynamo(*args: Any, **kwargs: Any) -> Any:
        callback = _set_callback(None)
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            hide_own_frame(error)
            raise
        finally:
            _set_callback(callback)

    return cast(Function, without_dynamo)


def running_eagerly() -> contextlib.AbstractContextManager[Any]:
    """In this block, compiled functions run as they were written."""
    if hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")
    # Before torch 2.6, each of their calls switches Dynamo on through one of these two names.
    undo = contextlib.ExitStack()
    for module in (find(_FRAMES), find("_dynamo.eval_frame")):
        if _set_callback and hasattr(module, "set_eval_frame"):
            undo.callback(setattr, module, "set_eval_frame", module.set_eval_frame)
            module.set_eval_frame = transparent(lambda _: _set_callback(None))
    return undo


def is_dynamo_loaded() -> bool:
    return find("_dynamo.reset") is not None


def is_generated(code: CodeType) -> bool:
    """Dynamo runs code of its own making under the user's file name."""
    return code in getattr(sys.modules.get(_UTILS), "orig_code_map", ())


def is_autograd_compiled() -> bool:
    """Dynamo would then trace the hooks that we put on autograd's nodes."""
    return bool(getattr(sys.modules.get(_COMPILED_AUTOGRAD), "compiled_autograd_enabled", False))
