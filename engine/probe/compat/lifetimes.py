"""Keeps alive what it would do harm to free, such as a device's memory in a forked process."""

import ctypes

_add_reference = ctypes.pythonapi.Py_IncRef


def never_free(*objects: object) -> None:
    """Not even Python's exit frees them, as it would a list that held them."""
    _add_reference(ctypes.py_object(objects))
