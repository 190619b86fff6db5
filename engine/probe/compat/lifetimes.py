"""Keeps alive what it would do harm to free, such as a device's memory in a forked process."""

import ctypes


def never_free(*objects: object) -> None:
    """Not even Python's exit frees them, as it would a list that held them."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))
