"""Keeps `torch.compile` away from our code, and recognises the code that it has made."""

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

from .features import Feature, find, private

Function = TypeVar("Function", bound=Callable[..., Any])

DYNAMO = "torch._dynamo"
_UTILS, _COMPILED_AUTOGRAD = f"{DYNAMO}.utils", f"{DYNAMO}.compiled_autograd"
_set_strategy = private("_C._dynamo.eval_frame.set_code_exec_strategy", Feature.COMPILED)
_Strategy = private("_C._dynamo.eval_frame._FrameExecStrategy", Feature.COMPILED)
_Action = private("_C._dynamo.eval_frame._FrameAction", Feature.COMPILED)


def _skip_in_dynamo(function: Function, callees: str) -> Function:
    if _set_strategy and _Strategy and _Action:
        _set_strategy(function.__code__, _Strategy(_Action.SKIP, getattr(_Action, callees)))
    return function


def transparent(function: Function) -> Function:
    """For a wrapper: Dynamo leaves its frame alone, and still compiles what it calls."""
    return _skip_in_dynamo(function, "DEFAULT")


def never_compiled(function: Function) -> Function:
    """For a callback: Dynamo leaves its frame alone, and all that it calls."""
    return _skip_in_dynamo(function, "SKIP")


def is_dynamo_loaded() -> bool:
    return find("_dynamo.reset") is not None


def is_generated(code: CodeType) -> bool:
    """Dynamo runs code of its own making under the user's file name."""
    return code in getattr(sys.modules.get(_UTILS), "orig_code_map", ())


def is_autograd_compiled() -> bool:
    """Dynamo would then trace the hooks that we put on autograd's nodes."""
    return bool(getattr(sys.modules.get(_COMPILED_AUTOGRAD), "compiled_autograd_enabled", False))
