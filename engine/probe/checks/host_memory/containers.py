"""Counts the items in the script's containers and caches, and names those that have grown."""

import functools
import linecache
import re
import sys
from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....records.base import Place
from ....records.trends import GrowingContainer
from ...compat import modules
from ...script.frames import is_user_file, place_at, user_frames
from ...script.numpy_values import numpy_classes
from ...script.variables import CONTAINERS, attribute, attributes, is_a, variables
from ...tensors.readable import local

MAX_OBJECTS = 2_000  # that a census looks at, those nearest the script's variables first
MAX_DEPTH = 3  # such as `trainer.model.metric.scores`
MAX_KEYS = 32  # a dict with more holds data, not named parts
MAX_PARTS = 200  # of one item, that are weighed
MAX_REPORTED = 3
MIN_BYTES_A_STEP = 1_000  # a list of losses grows too, and is never the cause
_Cache = type(functools.cache(len))
_GROWABLE = (list, deque, dict)
_OPAQUE = (Tensor, ModuleType, type, FunctionType, str, bytes, int, float, type(None))


class _Found(NamedTuple):
    name: str
    value: Any
    file: str  # in which it is likely to be filled


class Census:
    def __init__(self) -> None:
        self._step = 0
        self._counts: dict[str, int] = {}

    def growing(self, step: int) -> list[GrowingContainer]:
        """Since the last call, the fastest first."""
        before, steps = self._counts, step - self._step
        self._counts, self._step = {}, step
        grown = []
        for found in _containers():
            if found.name in self._counts:
                continue
            kind, items, limit = _count(found.value)
            self._counts[found.name] = items
            if (rate := (items - before.get(found.name, items)) / steps) > 0:
                host, device = (0, 0) if kind == "cache" else _weigh(_newest(found.value))
                if kind == "cache" or rate * (host + device) >= MIN_BYTES_A_STEP:
                    entry = GrowingContainer(
                        name=found.name,
                        kind=kind,
                        items=items,
                        items_a_step=rate,
                        max_items=limit,
                        item_host_bytes=host,
                        item_device_bytes=device,
                        place=_filled_at(found),
                    )
                    grown.append(entry)
        grown.sort(key=lambda c: -c.items_a_step * (c.item_host_bytes + c.item_device_bytes))
        return grown[:MAX_REPORTED]


def _containers() -> Iterator[_Found]:
    level = [
        _Found(name, value, frame.f_code.co_filename)
        for frame in reversed(list(user_frames()))  # outer ones have the better names
        for name, value in {**frame.f_globals, **variables(frame)}.items()
        if type(name) is str and not name.startswith("__")
    ]
    seen: set[int] = set()
    for _ in range(MAX_DEPTH + 1):
        deeper: list[_Found] = []
        for found in level:
            if len(seen) < MAX_OBJECTS and id(found.value) not in seen:
                if not _is_opaque(found.value):
                    seen.add(id(found.value))
                    deeper += _named_parts(found)
                if is_a(found.value, (*_GROWABLE, _Cache)):
                    yield found
        level = deeper


def _is_opaque(value: Any) -> bool:
    return is_a(value, _OPAQUE) or is_a(value, numpy_classes("ndarray"))


def _named_parts(found: _Found) -> list[_Found]:
    name, value, file = found
    if is_a(value, dict):
        entries = list(dict.items(value)) if dict.__len__(value) <= MAX_KEYS else []
        named = ((key, item) for key, item in entries if type(key) is str and key.isidentifier())
        return [_Found(f"{name}[{key!r}]", item, file) for key, item in named]
    if is_a(value, (*CONTAINERS, _Cache)):
        return []
    home = attribute(sys.modules.get(type(value).__module__), "__file__")
    file = home if type(home) is str and is_user_file(home) else file
    parts = attributes(value).items()
    return [_Found(f"{name}.{key}", v, file) for key, v in parts if key not in modules.REGISTRIES]


def _count(value: Any) -> tuple[str, int, int | None]:
    """Its kind, its items, and the most that it will take. No subclass's method is called."""
    if is_a(value, _Cache):
        info = _Cache.cache_info(value)
        return "cache", info.currsize, info.maxsize
    kind: Any = next(kind for kind in _GROWABLE if is_a(value, kind))
    return kind.__name__, kind.__len__(value), value.maxlen if type(value) is deque else None


def _newest(value: Any) -> Any:
    kind: Any = next(kind for kind in _GROWABLE if is_a(value, kind))
    try:
        return next(
            reversed(dict.values(value)) if kind is dict else kind.__reversed__(value), None
        )
    except RuntimeError:  # another thread has just changed it
        return None


def _weigh(item: Any) -> tuple[int, int]:
    """The bytes that it holds on the host, and on a device."""
    host = device = 0.0
    parts, seen = [(item, 1.0)], set()  # each with the number of parts that it stands for
    for part, times in islice(parts, MAX_PARTS):  # the list grows
        if id(part) in seen:
            continue
        seen.add(id(part))
        if is_a(part, Tensor):
            tensor = local(part)
            if tensor is not None and tensor.layout is torch.strided:
                size = times * tensor.untyped_storage().nbytes()  # a view keeps all of it
                host, device = (host + size, device) if tensor.is_cpu else (host, device + size)
        elif type(part) in numpy_classes("ndarray"):
            host += times * part.nbytes
        elif type(part) in (str, bytes, bytearray, float):
            host += times * sys.getsizeof(part)
        elif is_a(part, CONTAINERS):
            kind: Any = next(kind for kind in CONTAINERS if is_a(part, kind))
            some = list(
                islice(dict.values(part) if kind is dict else kind.__iter__(part), MAX_KEYS)
            )
            host += times * kind.__sizeof__(part)
            parts += ((inner, times * kind.__len__(part) / len(some)) for inner in some)
        elif not _is_opaque(part):
            parts += ((inner, times) for inner in attributes(part).values())
    return round(host), round(device)


def _filled_at(found: _Found) -> Place | None:
    if is_a(found.value, _Cache):
        function = attribute(found.value, "__wrapped__")
        code = function.__code__ if type(function) is FunctionType else None
        is_users = code is not None and is_user_file(code.co_filename)
        return place_at(code.co_filename, code.co_firstlineno) if code and is_users else None
    word = re.escape(found.name.partition("[")[0].rpartition(".")[2])
    adds = re.compile(rf"\b{word}((\[.*\])?\s*(\+=|\.(append|extend|setdefault))|\[.*\]\s*=[^=])")
    lines = enumerate(linecache.getlines(found.file), 1)
    return next((place_at(found.file, at) for at, text in lines if adds.search(text)), None)
