"""Looks at the script's variables without running any of its code."""

import inspect
import math
from collections.abc import Iterator, Mapping
from itertools import islice
from types import ModuleType
from typing import Any

import numpy
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from ..tensors.non_finite import level, readable

MISSING = object()
MAX_ITEMS = 2_000  # of one container; a larger one is a data set, and is not judged
MAX_DEPTH = 2
_SEQUENCES = (list, tuple)


def _is(value: Any, kinds: Any) -> bool:
    """`isinstance` would call a proxy's `__class__`."""
    return issubclass(type(value), kinds)


def _attributes(value: Any) -> Mapping[str, Any]:
    try:
        own = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    if _is(value, nn.Module):
        tables = (own.get(table, {}) for table in ("_modules", "_parameters", "_buffers"))
        return {**own, **{name: item for table in tables for name, item in table.items()}}
    return own


def attribute(owner: Any, name: str) -> Any:
    if owner is MISSING or _is(owner, Tensor):
        return MISSING
    own = _attributes(owner)
    return own[name] if name in own else inspect.getattr_static(owner, name, MISSING)


def tensors_in(variables: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Tensors with the variable that holds them, be it in a container or as an attribute."""
    for name, value in list(variables.items()):
        yield from _tensors(str(name), value, MAX_DEPTH)


def _tensors(name: str, value: Any, depth: int) -> Iterator[tuple[str, Tensor]]:
    if _is(value, Tensor):
        yield name, value
    elif depth and not name.startswith("__") and not _is(value, (ModuleType, type)):
        if _is(value, _SEQUENCES) or _is(value, dict):
            for item in _items(value)[:MAX_ITEMS]:
                yield from _tensors(name, item, depth - 1)
        elif depth == MAX_DEPTH:
            for key, item in list(_attributes(value).items()):
                if key not in ("_modules", "_parameters", "_buffers"):
                    yield from _tensors(f"{name}.{key}", item, depth - 1)


def _items(container: Any) -> list[Any]:
    kind = next(kind for kind in (dict, list, tuple) if _is(container, kind))
    items = dict.values(container) if kind is dict else kind.__iter__(container)
    return list(islice(items, MAX_ITEMS + 1))


def is_finite(value: Any, depth: int = MAX_DEPTH) -> bool | None:
    """None where that cannot be told."""
    if value is None or _is(value, (int, str, range, slice, numpy.integer)):
        return True
    if _is(value, (float, numpy.floating)):
        return math.isfinite(value)
    if _is(value, Tensor):
        if readable(value) is None:
            return None if value.is_floating_point() else True
        return not level(value)
    if type(value) is numpy.ndarray:
        return bool(numpy.isfinite(value).all()) if value.dtype.kind in "biufc" else None
    if type(value) is DataLoader and type(value.dataset) is TensorDataset:
        plain = getattr(value.collate_fn, "__module__", "").startswith("torch.")
        return is_finite(value.dataset.tensors) if plain else None
    if depth and (_is(value, _SEQUENCES) or _is(value, dict)):
        items = _items(value)
        states = {is_finite(item, depth - 1) for item in items[:MAX_ITEMS]}
        if False in states:
            return False
        return True if states == {True} and len(items) <= MAX_ITEMS else None
    return None


def has_no_zero(value: Any) -> bool:
    if _is(value, (int, float)):
        return bool(value != 0)
    return (_is(value, Tensor) or type(value) is numpy.ndarray) and bool((value != 0).all())
