"""Tells the user's own code from libraries and from ours."""

import ctypes
import functools
import os
import signal
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ...records.base import Place

OUR_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

_OURS = os.path.join(OUR_FOLDER, "")
_SCENARIOS = os.path.join(os.path.dirname(OUR_FOLDER), "tui", "_scenarios", "")
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")
_INSTALLED = ("site-packages", "dist-packages")
_START_FOLDER = os.getcwd()


@functools.lru_cache(maxsize=4096)
def is_user_file(filename: str) -> bool:
    if filename.startswith(("<", _OURS)) or "torchinductor" in filename:
        return False
    if filename.startswith(_SCENARIOS):
        return True
    if filename.startswith(_torch_folder()):
        return False
    parts = filename.split(os.sep)
    if any(folder in parts for folder in _INSTALLED):
        return False
    return not filename.startswith(_STANDARD) and not _is_console_script(filename)


def _torch_folder() -> str:
    """A torch built from source lies outside site-packages."""
    return os.path.join(os.path.dirname(sys.modules["torch"].__file__ or ""), "")


def _is_console_script(filename: str) -> bool:
    return os.path.dirname(filename) == sysconfig.get_path("scripts")


def user_frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """From the innermost outwards, starting at `frame` or at the caller."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def user_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


@functools.lru_cache(maxsize=4096)
def place_at(filename: str, line: int) -> Place:
    return Place(file=os.path.normpath(os.path.join(_START_FOLDER, filename)), line=line)


def user_place() -> Place | None:
    """The innermost line of the user's own code on this thread's stack."""
    frame = user_frame()
    return frame and place_at(frame.f_code.co_filename, frame.f_lineno or 0)


def variables(frame: FrameType) -> dict[str, Any]:
    """A copy of the frame's locals that leaves no trace in the frame.

    Before Python 3.13, `f_locals` refills a dict that stays on the frame. It would keep tensors
    alive, and it is the very dict that a script gets from `locals()`.
    """
    is_function = frame.f_code.co_flags & 1
    if not is_function or sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    if {"locals", "vars", "exec", "eval"} & set(frame.f_code.co_names):
        return {}
    snapshot = frame.f_locals
    copy = dict(snapshot)
    tracer = frame.f_trace
    if tracer is None or getattr(tracer, "__module__", "").startswith(
        __package__.rpartition(".")[0]
    ):  # not pdb's
        # This marks the dict as unused. Or else a tracer would fill it again, and one that is
        # running now would, as it returns, delete every variable that the empty dict lacks.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        snapshot.clear()
    return copy


def is_from_signal_handler(error: BaseException) -> bool:
    """Python runs a script's handler wherever it happens to be, and so in our code too."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    functions = (getattr(handler, "func", handler) for handler in handlers if callable(handler))
    codes = {
        getattr(f, "__code__", None) or getattr(type(f).__call__, "__code__", None)
        for f in functions
    }
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def hide_our_frames(error: BaseException) -> None:
    """Call in a wrapper's `except` block, before a bare `raise`."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_code.co_filename.startswith(_OURS):
        entry = entry.tb_next
    error.__traceback__ = entry
