"""Notes which line of the user's code made each autograd node.

Nodes are numbered as they are made, so it is enough to read that counter at each line. The trace
function is installed only while its slot is free, and gives up on code that makes no nodes.
"""

import sys
from types import FrameType
from typing import Any

import torch

from ..compat.state import never_compiled
from ..script.frames import is_user_file, user_frame, user_frames, variables
from .spans import Spans

# Imports, compilation and data loading run this many events with no node, in about 10 ms.
MAX_IDLE_EVENTS = 20_000

_next_number = torch._C._autograd._get_sequence_nr

# A file and line. A compiled function runs no lines, and gives its first one negated.
Line = tuple[str, int]


class LineLog:
    """For one thread, as are the counter and the trace function."""

    def __init__(self) -> None:
        self.events = 0
        self.spans: Spans[Line] = Spans()
        self._number = _next_number()
        self._line: Line | None = None
        self._give_up_at = 0
        self._on_call, self._on_line = self._call, self._step  # one identity each

    @property
    def tracing(self) -> bool:
        return sys.gettrace() is self._on_call

    def start(self) -> None:
        self._give_up_at = self.events + MAX_IDLE_EVENTS
        if sys.gettrace() is not None:
            return
        for frame in user_frames():
            if frame.f_trace is None:
                frame.f_trace = self._on_line
                if _is_compiled(frame):
                    frame.f_trace_lines = False
        self._number, self._line = _next_number(), _line_of(user_frame())
        sys.settrace(self._on_call)

    def stop(self, in_callback: bool = False) -> None:
        """A frame's locals are left alone in a callback, after which Python writes them back."""
        if self.tracing:
            sys.settrace(None)
            self._reach(None)
            for frame in user_frames():
                if frame.f_trace is self._on_line:
                    frame.f_trace = None
                    if not in_callback:
                        variables(frame)  # empties a copy of its locals taken while it was traced

    def note_op(self) -> None:
        """For a traced step under a debugger: an op is running, and its node has been made."""
        if not self.tracing and _next_number() != self._number:
            self._number = max(self._number, _next_number() - 2)  # the op, and a copy of its input
            self._line = _line_of(user_frame())
            self._reach(None)

    def _reach(self, line: Line | None) -> None:
        number = _next_number()
        if number != self._number:
            if self._line is not None:
                self.spans.add(self._number, number, self._line)
            self._number, self._give_up_at = number, self.events + MAX_IDLE_EVENTS
        self._line = line

    def _stop_if_idle(self) -> None:
        self._reach(self._line)
        if self.events > self._give_up_at:
            self.stop(in_callback=True)

    @never_compiled
    def _call(self, frame: FrameType, event: str, argument: Any) -> Any:
        self.events += 1
        if self.events > self._give_up_at:
            self._stop_if_idle()
        if not is_user_file(frame.f_code.co_filename) or not self.tracing:
            return None
        if _is_compiled(frame):
            frame.f_trace_lines = False
            self._reach(_line_of(frame))
        return self._on_line

    @never_compiled
    def _step(self, frame: FrameType, event: str, argument: Any) -> None:
        if sys.gettrace() is not self._on_call:  # a debugger has taken over, or a generator resumed
            frame.f_trace = None
            return
        self.events += 1
        if event == "return":
            caller = frame.f_back
            self._reach(_line_of(caller and next(user_frames(caller), None)))
        else:
            self._reach(_line_of(frame))
        if self.events > self._give_up_at:
            self._stop_if_idle()


def _line_of(frame: FrameType | None) -> Line | None:
    if frame is None:
        return None
    code = frame.f_code
    return code.co_filename, (frame.f_lineno or 0) if frame.f_trace_lines else -code.co_firstlineno


def _is_compiled(frame: FrameType) -> bool:
    """Dynamo runs code of its own making under the user's file name."""
    return frame.f_code in getattr(sys.modules.get("torch._dynamo.utils"), "orig_code_map", ())
