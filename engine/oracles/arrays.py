"""Arithmetic that is the same for an array and for a plain number, and gives NaN or Inf where
Python would raise.

An array is a float64 tensor on the CPU, with one dimension. An op on one costs as much as fifty
on plain numbers, so whatever can stay a plain number does.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Array = Tensor
Mask = Tensor  # of bools


def is_array(values: Any) -> bool:
    return type(values) is Tensor


def at(values: Any, element: int) -> float:
    """A plain number holds for every element."""
    return float(values[element] if is_array(values) else values)


def _tensor(values: Any) -> Tensor:
    """The script may have changed torch's default dtype and device."""
    if is_array(values):
        return values
    return torch.scalar_tensor(values, dtype=torch.float64, device="cpu")


def _by_torch(op: Callable[..., Tensor], *operands: Any) -> Any:
    result = op(*map(_tensor, operands))
    return result if result.dim() else result.item()


def maximum(a: Any, b: Any) -> Any:
    if is_array(a) or is_array(b):
        return _by_torch(torch.maximum, a, b)
    return b if math.isnan(b) else max(a, b)


def sign(values: Any) -> Any:
    return _by_torch(lambda x: torch.where(x.isnan(), x, x.sign()), values)


def where(holds: Any, a: Any, b: Any) -> Any:
    if is_array(holds):
        return torch.where(holds.bool(), _tensor(a), _tensor(b))
    return a if holds else b


def positive_part(values: Any) -> Any:
    return values.relu() if is_array(values) else max(values, 0.0)


def divide(top: Any, bottom: Any) -> Any:
    try:
        return top / bottom
    except ZeroDivisionError:
        return _by_torch(torch.div, top, bottom)


def power(base: Any, exponent: Any) -> Any:
    if is_array(base) and exponent == 0.5:
        return base.rsqrt().reciprocal_()  # `sqrt` would start torch's threads for a small array
    try:
        result = base**exponent
    except ArithmeticError:
        return _by_torch(torch.pow, base, exponent)
    return math.nan if isinstance(result, complex) else result


def sum_of_products(start: float, *pairs: tuple[Any, Any]) -> Any:
    """`start + a * b + c * d + ...` in one op for each product that involves an array."""
    total = None
    for a, b in pairs:
        if type(b) is not Tensor:
            a, b = b, a
        if type(b) is not Tensor:
            start += a * b
        elif type(a) is Tensor:
            total = b * a if total is None else total.addcmul_(b, a)
        elif a:
            total = b * a if total is None else total.add_(b, alpha=a)
    if total is None:
        return start
    return total.add_(start) if start else total
