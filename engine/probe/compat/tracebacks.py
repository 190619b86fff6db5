"""Takes our frames out of the traceback of an error that is about to be raised again."""

import ctypes
import sys
from types import TracebackType


def set_traceback(error: BaseException, entry: TracebackType | None) -> None:
    """Call it in the `except` block that has caught `error`, before a bare `raise`."""
    error.__traceback__ = entry
    if sys.version_info < (3, 11):  # `raise` then uses a copy that the thread keeps
        handled = [ctypes.py_object(part) for part in (type(error), error, entry)]
        for part in handled:  # the next call takes over these references
            ctypes.pythonapi.Py_IncRef(part)
        ctypes.pythonapi.PyErr_SetExcInfo(*handled)


def hide_own_frame(error: BaseException) -> None:
    """As `set_traceback`, for the one frame that has caught `error`."""
    set_traceback(error, error.__traceback__ and error.__traceback__.tb_next)
