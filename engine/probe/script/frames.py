"""Tells the user's own code from libraries and from ours."""

import functools
import os
import signal
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType, TracebackType
from typing import Any

from ...bounded import BoundedDict
from ...records.base import Place
from ..compat.patches import OUR_FOLDER

Frames = list[tuple[FrameType, int]]  # innermost first, each with the line that it is at

STACK_ROOM_FRAMES = 100
MAX_KNOWN_CALLS = 64
_SCENARIOS = os.path.normpath(os.path.join(OUR_FOLDER, os.pardir, "tui", "_scenarios")) + os.sep
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")
_CONSOLE_SCRIPTS = sysconfig.get_path("scripts")
_INSTALLED = ("site-packages", "dist-packages")
_START_FOLDER = os.getcwd()


@functools.lru_cache(maxsize=4096)
def is_user_file(filename: str) -> bool:
    if filename.startswith(("<", OUR_FOLDER)) or "torchinductor" in filename:
        return False
    if filename.startswith(_SCENARIOS):
        return True
    if filename.startswith(_torch_folder()):
        return False
    parts = filename.split(os.sep)
    if any(folder in parts for folder in _INSTALLED):
        return False
    return not filename.startswith(_STANDARD) and os.path.dirname(filename) != _CONSOLE_SCRIPTS


def is_user_class(kind: type) -> bool:
    if kind.__module__ in ("__main__", "__mp_main__"):
        return True
    module = sys.modules.get(kind.__module__)
    if module is None:  # run from a path or a string, and forgotten since
        return True
    # Asking for a missing `__file__` could run a lazy module's own code.
    return is_user_file(str(getattr(module, "__dict__", {}).get("__file__") or "<built in>"))


def _torch_folder() -> str:
    """A torch built from source lies outside site-packages."""
    return os.path.join(os.path.dirname(sys.modules["torch"].__file__ or ""), "")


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


class PlaceFinder:
    """A quicker `user_place` for one function of ours that runs on every step. It goes straight to
    the frame in which it last found the user, and searches only if that is at another call."""

    def __init__(self) -> None:
        self._depth = 0
        # By the id of a code and the place in it. The code is held, so that its id is not reused.
        self._known: BoundedDict[tuple[int, int, int], tuple[Place, CodeType]]
        self._known = BoundedDict(MAX_KNOWN_CALLS)

    def find(self) -> Place | None:
        frame: Any
        try:
            frame = sys._getframe(self._depth)
            return self._known[id(frame.f_code), frame.f_lasti, self._depth][0]
        except (KeyError, ValueError):  # the latter if the stack is not that deep
            frame, depth = sys._getframe(1), 1
        while frame is not None and not is_user_file(frame.f_code.co_filename):
            frame, depth = frame.f_back, depth + 1
        if frame is None:
            return None
        place, self._depth = place_at(frame.f_code.co_filename, frame.f_lineno or 0), depth
        self._known[id(frame.f_code), frame.f_lasti, depth] = place, frame.f_code
        return place


def has_stack_room() -> bool:
    """False near the recursion limit, where a few more frames of ours could end the script."""
    try:
        sys._getframe(max(sys.getrecursionlimit() - STACK_ROOM_FRAMES, 0))
    except ValueError:  # the stack is not that deep
        return True
    return False


def live_frames(thread: int | None = None) -> Frames:
    """Without our own, which would hold the list in a cycle, and with it the script's tensors."""
    frames = []
    is_ours = thread in (None, threading.get_ident())
    frame = sys._getframe(1) if is_ours else sys._current_frames().get(thread or 0)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(OUR_FOLDER):
            frames.append((frame, frame.f_lineno or 0))
        frame = frame.f_back
    return frames


def frames_of(entry: TracebackType | None) -> Frames:
    return list(traceback.walk_tb(entry))[::-1]


def users(frames: Frames) -> Frames:
    """Up to the script's own module: what lies beyond it only launched the script."""
    own = []
    for frame, line in frames:
        if is_user_file(frame.f_code.co_filename):
            own.append((frame, line))
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
                break
    return own


def is_from_signal_handler(error: BaseException) -> bool:
    """Python runs a script's handler wherever it happens to be, and so in our code too."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    functions = (getattr(handler, "func", handler) for handler in handlers if callable(handler))
    codes = {
        getattr(f, "__code__", None) or getattr(type(f).__call__, "__code__", None)
        for f in functions
    }
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
