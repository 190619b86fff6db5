"""Reads tensors for NaN and Inf. Every function here waits for the device."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from ...records.autograd import BadValue, TensorSummary

SHOWN_VALUES = 4
SHOWN_ROWS = 8
HALF_TYPES = (torch.float16, torch.bfloat16)
_READABLE_TYPES = (*HALF_TYPES, torch.float32, torch.float64, torch.complex64, torch.complex128)
_PLAIN_CLASSES = (Tensor, torch.nn.Parameter)


class Level(IntEnum):
    """An op is an origin when its output is at a higher level than all of its inputs."""

    FINITE = 0
    INF = 1
    NAN = 2


@contextmanager
def unobserved() -> Iterator[None]:
    """Keeps our own arithmetic from the script's modes, autocast and anomaly detection."""
    anomalies = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
    torch.set_anomaly_enabled(False, anomalies[1])
    try:
        with (
            torch.no_grad(),
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch._C._DisableAutocast(),
        ):
            yield
    finally:
        torch.set_anomaly_enabled(*anomalies)


def has_memory(tensor: Tensor) -> bool:
    """False for tensors whose values cannot be read, such as weights that FSDP has freed."""
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        return False
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return False
    if not torch._C._has_storage(tensor) or tensor._is_zerotensor():
        return False
    return tensor.numel() == 0 or tensor.untyped_storage().nbytes() > 0


def readable(value: Any) -> Tensor | None:
    """The floating-point values of a tensor, as a plain tensor outside the graph."""
    if not issubclass(type(value), Tensor):
        return None
    if type(value) not in _PLAIN_CLASSES:
        if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return readable(vars(value).get("_local_tensor"))
        if torch.nn.parameter.is_lazy(value):
            return None
        with torch._C.DisableTorchFunction():
            value = value.detach().as_subclass(Tensor)
    if value.is_sparse:
        value = value.detach()._values()
    if value.dtype not in _READABLE_TYPES or not has_memory(value):
        return None
    return value.detach()


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def extremes(tensor: Tensor) -> tuple[float, float]:
    if tensor.numel() == 0:
        return 0.0, 0.0
    low, high = torch.aminmax(_real(tensor))
    return low.item(), high.item()


def level(value: Any) -> Level:
    """What cannot be read counts as finite."""
    tensor = readable(value)
    if tensor is None:
        return Level.FINITE
    low, high = extremes(tensor)
    if math.isnan(low) or math.isnan(high):
        return Level.NAN
    return Level.INF if math.isinf(low) or math.isinf(high) else Level.FINITE


def looks_like_mask(value: Any) -> bool:
    """Its only non-finite values are -inf."""
    tensor = readable(value)
    if tensor is None:
        return False
    low, high = extremes(tensor)
    return low == -math.inf and high < math.inf


def bad_rows(tensor: Tensor) -> Tensor:
    bad = ~torch.atleast_1d(tensor).isfinite()
    return bad.flatten(1).any(1) if bad.dim() > 1 else bad


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def summarize(value: Any, name: str = "") -> TensorSummary | None:
    tensor = readable(value)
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
