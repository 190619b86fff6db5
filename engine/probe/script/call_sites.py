"""Says where in the script a module is being called, and what that code does."""

import dis
import functools
import itertools
import sys
from collections.abc import Hashable
from types import CodeType, FrameType

from ..compat.module_calls import CALLER
from .frames import user_frames
from .variables import variables

MAX_FRAMES = 16
SPLIT_FRAMES = 3
SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}

Splits = frozenset[tuple[str, str]]  # variables, with their values


def call_site() -> Hashable:
    """The user's lines on the stack. A helper that training and evaluation share is two sites."""
    frames = itertools.islice(user_frames(), MAX_FRAMES)
    return tuple([(frame.f_code.co_filename, frame.f_lineno) for frame in frames])


def splits_in_scope() -> Splits:
    """The variables that name a part of the data, as in `for split in ("train", "val")`."""
    return frozenset(
        (name, value)
        for frame in itertools.islice(user_frames(), SPLIT_FRAMES)
        for name, value in variables(frame).items()
        if type(value) is str and value in SPLITS
    )


def result_is_discarded() -> bool:
    """The innermost module call that is running is a statement of its own, or assigns to `_`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not CALLER:
        frame = frame.f_back
    caller = frame and frame.f_back
    return caller is not None and _discards(caller.f_code, caller.f_lasti)


@functools.lru_cache(maxsize=256)
def _discards(code: CodeType, offset: int) -> bool:
    following = next((each for each in dis.get_instructions(code) if each.offset > offset), None)
    if following is None:
        return False
    is_stored = following.opname.startswith("STORE")
    return following.opname == "POP_TOP" or (is_stored and following.argval == "_")
