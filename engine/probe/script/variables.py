"""Looks at the script's variables without running any of its code."""

import ctypes
import inspect
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from types import FrameType, ModuleType
from typing import Any

from torch import Tensor, nn

from ..compat import modules
from .frames import user_frames

MISSING = object()
MAX_ITEMS = 2_000  # of one container; a larger one is a data set, and is not judged
MAX_DEPTH = 2
CONTAINERS = (dict, list, tuple, deque)


def variables(frame: FrameType) -> dict[str, Any]:
    """A copy of the frame's locals that leaves no trace.

    Before Python 3.13, `f_locals` refills one dict that stays on the frame. That dict would keep
    tensors alive, and the script may hold it, from `locals()` or `inspect`. So it is put back.
    """
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED or sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    before = _last_locals(frame)
    if before is None:
        return {}
    refilled = frame.f_locals
    copy = dict(refilled)
    refilled.clear()
    refilled.update(before)
    return copy


_FRAME_FIELDS = {
    (3, 10): "references type size back code builtins globals locals",  # of the frame object
    (3, 11): "function globals builtins locals code",  # of its `_PyInterpreterFrame`
    (3, 12): "code previous function globals builtins locals",
}.get(sys.version_info[:2], "")


class _Frame(ctypes.Structure):
    """The start of the structure in which CPython keeps a frame's state."""

    _fields_ = [(name, ctypes.c_void_p) for name in _FRAME_FIELDS.split()]


def _last_locals(frame: FrameType) -> dict[str, Any] | None:
    """What that dict holds now, which no API gives without refilling it. None on an interpreter
    whose frames are laid out in some other way."""
    if sys.version_info < (3, 11):
        state = _Frame.from_address(id(frame))
    else:
        f_frame = id(frame) + object.__basicsize__ + ctypes.sizeof(ctypes.c_void_p)  # past `f_back`
        state = ctypes.POINTER(_Frame).from_address(f_frame).contents
    if (state.code, state.globals) != (id(frame.f_code), id(frame.f_globals)):
        return None
    return dict(ctypes.cast(state.locals, ctypes.py_object).value) if state.locals else {}


def variable_names(objects: Iterable[Any]) -> dict[int, str]:
    """By id, what the frames of the user's code call these objects. Outer frames win."""
    wanted = {id(item) for item in objects}
    names: dict[int, str] = {}
    for frame in user_frames():
        local = variables(frame)
        for scope in (_own_attributes(local.pop("self", None)), local, dict(frame.f_globals)):
            found = {id(v): k for k, v in reversed(scope.items()) if id(v) in wanted}
            names.update({key: name for key, name in found.items() if name != "_"})
    return names


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance` would call a proxy's `__class__`."""
    return issubclass(type(value), kinds)


def _own_attributes(value: Any) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def attributes(value: Any) -> Mapping[str, Any]:
    own = _own_attributes(value)
    if is_a(value, nn.Module):
        own |= {**modules.children(value), **modules.parameters(value), **modules.buffers(value)}
    return own


def attribute(owner: Any, name: str) -> Any:
    if owner is MISSING or is_a(owner, Tensor):
        return MISSING
    own = attributes(owner)
    return own[name] if name in own else inspect.getattr_static(owner, name, MISSING)


def tensors_in(held: Mapping[str, Any], depth: int = MAX_DEPTH) -> Iterator[tuple[str, Tensor]]:
    """Tensors with the variable that holds them, be it in a container or as an attribute."""
    for name, value in list(held.items()):
        if is_a(value, (Tensor, ModuleType, type, *CONTAINERS)):
            yield from _tensors(str(name), value, depth)
        elif not str(name).startswith("__"):
            for key, item in attributes(value).items():
                if key not in modules.REGISTRIES:
                    yield from _tensors(f"{name}.{key}", item, depth - 1)


def _tensors(name: str, value: Any, depth: int) -> Iterator[tuple[str, Tensor]]:
    if is_a(value, Tensor):
        yield name, value
    elif depth and not name.startswith("__") and is_a(value, CONTAINERS):
        for item in items_of(value)[:MAX_ITEMS]:
            yield from _tensors(name, item, depth - 1)


def items_of(container: Any) -> list[Any]:
    """At most one more than `MAX_ITEMS`. A subclass's own `__iter__` is not called."""
    kind: Any = next(kind for kind in CONTAINERS if is_a(container, kind))
    items = dict.values(container) if kind is dict else kind.__iter__(container)
    return list(islice(items, MAX_ITEMS + 1))
