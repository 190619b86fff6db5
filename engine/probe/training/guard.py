"""Stands between the script and our code, so that our failures stay our own."""

import contextlib
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from ..compat.compiler import never_compiled
from ..script.frames import is_from_signal_handler


def describe_failure(error: Exception) -> str:
    """Raises the error again if it is the script's, from a signal handler that ran in our code."""
    if is_from_signal_handler(error):
        raise error
    frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
    where = f"{os.path.basename(frame.f_code.co_filename)}:{line}"
    return f"{type(error).__name__}: {str(error)[:200]}, in {where}"


class Guard:
    """All of the probe's work runs through it, one thread at a time."""

    def __init__(self, on_failure: Callable[[str], None]) -> None:
        self.active = True
        self.lock = threading.RLock()
        self._on_failure = on_failure
        self._is_on = True
        self._busy_thread: int | None = None

    @never_compiled
    def enter(self, callback: Callable[..., Any], *args: Any) -> Any:
        """As `run`, but does nothing while inactive, or for a call that the probe itself made."""
        if not self.active or self._busy_thread == threading.get_ident():
            return None
        return self.run(callback, *args)

    @never_compiled
    def run(self, callback: Callable[..., Any], *args: Any) -> Any:
        """The callback's result, or None if it raises. SystemExit and KeyboardInterrupt pass."""
        with self.lock:
            outer, self._busy_thread = self._busy_thread, threading.get_ident()
            try:
                return callback(*args)
            except Exception as error:
                self.failed(error)
                return None
            finally:
                self._busy_thread = outer

    def failed(self, error: Exception) -> None:
        with contextlib.suppress(RecursionError):  # the script has left no room on the stack
            self._on_failure(describe_failure(error))

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """What the script's code does in this block, on any thread, is no part of its training."""
        was_active, self.active = self.active, False
        try:
            yield
        finally:
            self.active = was_active and self._is_on

    def switch_off(self) -> None:
        """The wrappers stay, since Dynamo may have guards on them, but they do nothing."""
        self.active = self._is_on = False

    def after_fork(self) -> None:
        self.lock = threading.RLock()
        if self._busy_thread != threading.get_ident():
            self._busy_thread = None
