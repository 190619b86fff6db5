"""Tells what the value of a variable rules out."""

import math
import sys
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from ....script.numpy_values import numpy_classes
from ....script.variables import CONTAINERS, MAX_DEPTH, MAX_ITEMS, is_a, items_of
from ....tensors.non_finite import level
from ....tensors.readable import floating, readable


def is_finite(value: Any, depth: int = MAX_DEPTH) -> bool | None:
    """None where that cannot be told."""
    if value is None or is_a(value, (int, str, range, slice, *numpy_classes("integer"))):
        return True
    if is_a(value, (float, *numpy_classes("floating"))):
        return math.isfinite(value)
    if is_a(value, Tensor):
        if floating(value) is None:
            return None if value.is_floating_point() else True
        return not level(value)
    if type(value) in numpy_classes("ndarray"):
        is_numeric = value.dtype.kind in "biufc"
        return bool(sys.modules["numpy"].isfinite(value).all()) if is_numeric else None
    if type(value) is DataLoader and type(value.dataset) is TensorDataset:
        plain = getattr(value.collate_fn, "__module__", "").startswith("torch.")
        return is_finite(value.dataset.tensors) if plain else None
    if depth and is_a(value, CONTAINERS):
        items = items_of(value)
        states = {is_finite(item, depth - 1) for item in items[:MAX_ITEMS]}
        if False in states:
            return False
        return True if states == {True} and len(items) <= MAX_ITEMS else None
    return None


def has_no_zero(value: Any) -> bool:
    if is_a(value, (int, float)):
        return bool(value != 0)
    values: Any = readable(value) if is_a(value, Tensor) else value
    return (is_a(values, Tensor) or type(values) in numpy_classes("ndarray")) and bool(values.all())
