"""Notices how a script ends, while the frames that it ends in still hold their locals."""

import contextlib
import functools
import gc
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any

from ..compat.tracebacks import hide_own_frame, set_traceback

listeners: list[Callable[[TracebackType], None]] = []
_errors: list[str] = []


def last_error() -> str:
    """Such as "ValueError: bad batch", if that is what ends this process."""
    return _errors[0] if _errors else _describe(getattr(sys, "last_value", None))


def _describe(error: BaseException | None) -> str:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return ""
    import traceback

    return traceback.format_exception_only(error)[0].strip().partition("\n")[0][:300]


def reporting(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with whatever it raises shown to the listeners on its way up."""

    @functools.wraps(function)
    def report(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            hide_own_frame(error)
            _errors[:] = [_describe(error)]
            _tell(error.__traceback__)
            raise

    return report


def watch_module_run() -> None:
    """For `python -m`, which the interpreter starts by looking up this name."""
    runpy: Any = __import__("runpy")
    runpy._run_module_as_main = reporting(runpy._run_module_as_main)


def watch_spawned_ranks() -> None:
    """`mp.spawn` catches a rank's exception itself, so no hook of the interpreter's sees it."""
    from ..compat.training_calls import wrap_spawned_function  # it imports torch

    wrap_spawned_function(reporting)


def watch_script_run() -> None:
    """No hook sees a SystemExit leave a script, and by atexit its traceback is gone. But as the
    main module ends, the interpreter flushes stderr with the traceback still alive."""
    stream = sys.stderr
    flush = getattr(stream, "flush", None)
    if flush is None:
        return

    def flush_and_look() -> None:
        if sys._getframe().f_back is None:
            vars(stream).pop("flush", None)
            _tell(_main_traceback())
        try:
            flush()
        except BaseException as error:
            set_traceback(error, None)
            raise

    with contextlib.suppress(AttributeError):
        stream.flush = flush_and_look  # type: ignore[method-assign]


def _main_traceback() -> TracebackType | None:
    namespace = getattr(sys.modules.get("__main__"), "__dict__", None)
    found = [
        item
        for item in gc.get_objects()
        if type(item) is TracebackType
        and item.tb_frame.f_globals is namespace
        and item.tb_frame.f_code.co_name == "<module>"
    ]
    return max(found, key=lambda traceback: traceback.tb_lasti, default=None)


def _tell(traceback: TracebackType | None) -> None:
    for listener in listeners if traceback else ():
        listener(traceback)  # type: ignore[arg-type]
