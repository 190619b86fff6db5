"""Finds the script's values by path, such as a frame, `batch`, `"labels"`, and puts others there.

A slot is a place that holds a number, a short text, a tensor, an array or a random generator.
Finding and reading one runs none of the script's code.
"""

import ctypes
import functools
import pickle
import random
import sys
import weakref
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import modules
from ..compat.tensors import version
from ..compat.trainers import counter_paths
from ..script.frames import is_user_class
from ..script.variables import MISSING, attributes, is_a, variables
from ..tensors.readable import is_plain

Path = tuple[Any, ...]  # the name of a root, and then keys, indices and names of attributes
Slots = dict[Path, Any]

MAX_DEPTH = 4  # beneath a root
MAX_ITEMS = 64  # a longer container within a root holds a data set or a log
MAX_ATTRIBUTES = 256
MAX_VISITS = 20_000
MAX_TEXT = 256
MAX_ARRAY_BYTES = 1 << 20
SCALARS = {bool, int, float, str, type(None)}
_STATE = "generator state"
_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}
_NAMESPACES = ("SimpleNamespace", "Namespace")


def members(value: Any) -> Mapping[Any, Any]:
    """What lies directly within it, by key, index or name."""
    kind = type(value)
    if kind is dict and set(map(type, value)) <= {str}:
        return value.copy()
    if issubclass(kind, dict):
        pairs = list(dict.items(value))  # to hash another key could run the script's code
        return {key: item for key, item in pairs if type(key) in (str, int)}
    if issubclass(kind, list | tuple):
        return dict(enumerate((list if issubclass(kind, list) else tuple).__iter__(value)))
    if kind is FrameType:
        return variables(value)
    if issubclass(kind, nn.Module):
        own = vars(value)
        found = {name: own[name] for name in sorted(own.keys() - _OF_EVERY_MODULE)}
        return {**found, **modules.buffers(value), **modules.children(value)}
    return {} if issubclass(kind, Tensor | ModuleType | FunctionType | type) else attributes(value)


def member(value: Any, key: Any) -> Any:
    """One of its `members`. It goes through no container, which may have grown without end."""
    kind = type(value)
    if issubclass(kind, dict):
        return dict.get(value, key, MISSING)
    if issubclass(kind, list | tuple):
        base: Any = list if issubclass(kind, list) else tuple
        is_there = type(key) is int and 0 <= key < base.__len__(value)
        return base.__getitem__(value, key) if is_there else MISSING
    if issubclass(kind, nn.Module) and key in vars(value):
        return vars(value)[key]
    return members(value).get(key, MISSING)


def follow(value: Any, keys: Iterable[Any]) -> Any:
    return functools.reduce(member, keys, value)


def slots_in(roots: Mapping[str, Any]) -> Iterator[tuple[Path, Any]]:
    """The shallowest come first. Parameters are none, and nor are the numbers of a library's
    objects, since a loader or a trainer with another's counts could hang."""
    seen = set(map(id, roots.values()))
    holders: list[tuple[Path, Any, bool]] = [((name,), root, True) for name, root in roots.items()]
    visits = 0
    for path, holder, is_users in holders:
        for keys in counter_paths(holder):
            yield (*path, *keys), follow(holder, keys)
        held = members(holder)
        visits += len(held) + 1
        if visits > MAX_VISITS:
            return
        for key, value in held.items():
            if str(key).startswith("__"):
                continue
            if type(value) in SCALARS:
                if is_users and (type(value) is not str or len(value) <= MAX_TEXT):
                    yield (*path, key), value
            elif is_a(value, Tensor):
                if not is_a(value, nn.Parameter):
                    yield (*path, key), value
            elif _is_array(value) or _is_generator(value):
                yield (*path, key), value
            elif len(path) < MAX_DEPTH and id(value) not in seen and _is_small(value):
                seen.add(id(value))
                holders.append(((*path, key), value, is_users and _holds_users_numbers(value)))


def _is_small(value: Any) -> bool:
    for kind in (dict, list, tuple):
        if is_a(value, kind):
            return 0 < kind.__len__(value) <= MAX_ITEMS
    return type(value) is not FrameType and 0 < len(members(value)) <= MAX_ATTRIBUTES


def _holds_users_numbers(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, dict | list | tuple | nn.Module) or UserDict in kind.__mro__:
        return True
    return kind.__name__ in _NAMESPACES or is_user_class(kind)


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    if numpy is None or not (type(value) is numpy.ndarray or is_a(value, numpy.generic)):
        return False
    return value.dtype.kind in "bif" and value.nbytes <= MAX_ARRAY_BYTES


def _is_generator(value: Any) -> bool:
    kinds = [torch.Generator, random.Random]
    if numpy := sys.modules.get("numpy.random"):
        kinds += [numpy.Generator, numpy.RandomState]
    return type(value) in kinds


def generator_state(generator: Any) -> dict[str, Any]:
    if type(generator) is random.Random:
        return {_STATE: generator.getstate()}
    if type(generator) is torch.Generator:
        return {_STATE: generator.get_state()}
    bits = getattr(generator, "bit_generator", None)
    return {_STATE: bits.state if bits else generator.get_state(legacy=False)}


def is_generator_state(kept: Any) -> bool:
    return type(kept) is dict and _STATE in kept


def set_generator_state(generator: Any, kept: dict[str, Any]) -> None:
    if type(generator) is random.Random:
        generator.setstate(kept[_STATE])
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = kept[_STATE]
    elif _is_generator(generator):
        generator.set_state(kept[_STATE])


def value_now(value: Any) -> Any:
    """What a slot holds, safe from later changes unless it is a tensor. MISSING if it is no slot's
    value, or a tensor with a graph, which would keep the whole model alive."""
    if type(value) in SCALARS:
        return value
    if is_a(value, Tensor):
        return value if is_plain(value) and value.is_leaf else MISSING
    if _is_array(value):
        return value.copy() if type(value).__name__ == "ndarray" else value.item()
    return generator_state(value) if _is_generator(value) else MISSING


def token_of(value: Any) -> Any:
    """Equal for a slot at two moments only if its value is the same. It keeps no tensor alive."""
    if type(value) in SCALARS:
        return type(value), repr(value) if type(value) is float else value  # for a NaN
    value = value_now(value)
    if is_a(value, Tensor):
        storage, writes = value.untyped_storage(), 0 if value.is_inference() else version(value)
        return weakref.ref(storage), writes, value.storage_offset(), value.shape
    if is_generator_state(value) and is_a(value[_STATE], Tensor):
        return _STATE, bytes(value[_STATE].tolist())
    return None if value is MISSING else (None, hash(pickle.dumps(value)))


def is_of_a_scalar(token: Any) -> bool:
    return type(token[0]) is type


def put(holder: Any, keys: Path, replace: Callable[[Any], Any]) -> Any:
    """Puts what `replace` makes of the slot's value in its place. Returns the holder, or a new one
    for a tuple. A path that leads nowhere is passed over."""
    key, rest = keys[0], keys[1:]
    old = member(holder, key)
    if not rest:
        new = replace(old)
    elif old is None and rest[0] == 0:  # as the state that a recurrent model carries starts
        new = put((), rest, replace)
    else:
        new = old if old is MISSING or old is None else put(old, rest, replace)
    return holder if new is old else _with_member(holder, key, new)


def _with_member(holder: Any, key: Any, value: Any) -> Any:
    if is_a(holder, list | tuple):
        if type(key) is not int or key > len(holder):
            return holder
        items = [*holder[:key], value, *holder[key + 1 :]]
        if is_a(holder, tuple):
            return tuple.__new__(type(holder), items) if hasattr(holder, "_replace") else (*items,)
        holder[:] = items
    elif is_a(holder, dict):
        holder[key] = value
    elif type(holder) is FrameType:
        holder.f_locals[key] = value
        if sys.version_info < (3, 13):  # until then, `f_locals` is a copy
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(holder), ctypes.c_int(0))
    elif is_a(holder, nn.Module) and key in modules.buffers(holder):
        setattr(holder, key, value)
    elif attributes(holder) and type(key) is str:
        vars(holder)[key] = value
    return holder
