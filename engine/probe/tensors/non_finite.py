"""Reads tensors for NaN and Inf. Every function here waits for the device."""

import math
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from ...records.autograd import BadValue, TensorSummary
from .readable import dtype_name, floating

SHOWN_VALUES = 4
SHOWN_ROWS = 8


class Level(IntEnum):
    """An op is an origin when its output is at a higher level than all of its inputs."""

    FINITE = 0
    INF = 1
    NAN = 2


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def extremes(tensor: Tensor) -> tuple[float, float]:
    if tensor.numel() == 0:
        return 0.0, 0.0
    low, high = torch.aminmax(_real(tensor))
    return low.item(), high.item()


def level(value: Any) -> Level:
    """What cannot be read counts as finite."""
    tensor = floating(value)
    if tensor is None:
        return Level.FINITE
    low, high = extremes(tensor)
    if math.isnan(low) or math.isnan(high):
        return Level.NAN
    return Level.INF if math.isinf(low) or math.isinf(high) else Level.FINITE


def looks_like_mask(value: Any) -> bool:
    """Its only non-finite values are -inf."""
    tensor = floating(value)
    if tensor is None:
        return False
    low, high = extremes(tensor)
    return low == -math.inf and high < math.inf


def bad_rows(tensor: Tensor) -> Tensor:
    bad = ~torch.atleast_1d(tensor).isfinite()
    return bad.flatten(1).any(1) if bad.dim() > 1 else bad


def summarize(value: Any, name: str = "") -> TensorSummary | None:
    tensor = floating(value)
    if tensor is None:
        return None
    numbers = tensor.abs() if tensor.is_complex() else tensor
    finite = numbers.isfinite()
    low = high = None
    if finite.any():
        low = numbers.nan_to_num(math.inf, math.inf, math.inf).min().item()
        high = numbers.nan_to_num(-math.inf, -math.inf, -math.inf).max().item()
    rows = bad_rows(numbers).nonzero().flatten() if numbers.dim() else torch.zeros(0)
    return TensorSummary(
        name=name,
        dtype=dtype_name(tensor.dtype),
        shape=list(tensor.shape),
        nans=int(numbers.isnan().count_nonzero()),
        positive_infs=int(numbers.isposinf().count_nonzero()),
        negative_infs=int(numbers.isneginf().count_nonzero()),
        negatives=int((numbers < 0).count_nonzero()),
        zeros=int((numbers == 0).count_nonzero()),
        low=low,
        high=high,
        first_bad=_first_bad(numbers, ~finite),
        bad_rows=rows[:SHOWN_ROWS].tolist(),
        bad_row_count=len(rows),
    )


def _first_bad(tensor: Tensor, bad: Tensor) -> list[BadValue]:
    """One search for each value: `nonzero` on a poisoned model would need gigabytes."""
    flags = bad.flatten().to(torch.uint8)
    found: list[BadValue] = []
    while len(found) < SHOWN_VALUES and flags.any():
        position = int(flags.argmax())
        flags[position] = 0
        index: list[int] = []
        for size in reversed(tensor.shape):
            position, rest = divmod(position, size)
            index.insert(0, rest)
        found.append(BadValue(index=index, value=tensor[tuple(index)].item()))
    return found
