"""How far a tensor is from its twin, worked out on its own device."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...tensors.pieces import pieces
from ...tensors.precision import EPS

CHUNK_ELEMENTS = 1 << 20  # bounds the temporary memory at some tens of MB

# (rtol, atol). Twins sum in different orders and the difference builds up over a run, so float32's
# are wider than those of torch.testing, which compares one operation.
DEFAULT_TOLERANCES = {
    torch.float64: (1e-7, 1e-9),
    torch.float32: (1e-5, 1e-6),
    torch.float16: (2e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
}
EIGHT_BIT_TOLERANCE = (0.25, 1e-3)
# Where products are rounded, an element's error is that of the terms which were summed into it,
# however far they cancelled. So it may be off by this many eps of the largest value around.
ROUNDED_PRODUCT_EPS = 4
MASK_SIZE = 9e3  # -1e4 is the smallest in common use


class _Tolerance(NamedTuple):
    rtol: float
    atol: float
    of_largest: float  # the share of a chunk's largest value that is added to `atol`


class Distance(NamedTuple):
    max_abs: float
    max_rel: float
    over_tolerance: float  # at the worst element; above 1, or NaN, is a failure
    tolerance: float  # there

    @property
    def within(self) -> bool:
        return self.over_tolerance <= 1

    @classmethod
    def of_chunks(cls, chunks: Sequence[Sequence[float]]) -> "Distance":
        parts = [cls(*map(float, chunk)) for chunk in chunks] or [cls(0.0, 0.0, 0.0, 0.0)]
        worst = max(parts, key=lambda part: nan_first(part.over_tolerance))
        return worst._replace(
            max_abs=max((part.max_abs for part in parts), key=nan_first),
            max_rel=max((part.max_rel for part in parts), key=nan_first),
        )


def nan_first(value: float) -> tuple[bool, float]:
    """A key under which NaN is the largest."""
    return math.isnan(value), value


def default_tolerance(*dtypes: torch.dtype) -> tuple[float, float]:
    """That of the coarser dtype. Two integer tensors must be equal."""
    inexact = [d.to_real() for d in dtypes if d.is_floating_point or d.is_complex]
    return max(
        (DEFAULT_TOLERANCES.get(d, EIGHT_BIT_TOLERANCE) for d in inexact), default=(0.0, 0.0)
    )


def measure(
    actual: torch.Tensor,
    expected: torch.Tensor,
    rtol: float | None,
    atol: float | None,
    products: str,
) -> list[torch.Tensor]:
    """For each chunk, the four numbers of a `Distance`.

    `products` is the format, if any, that they may have been multiplied in. It widens the defaults.
    """
    default_rtol, default_atol = default_tolerance(actual.dtype, expected.dtype)
    slack = ROUNDED_PRODUCT_EPS * EPS.get(products, 0.0)
    tolerance = _Tolerance(
        max(default_rtol, slack) if rtol is None else rtol,
        default_atol if atol is None else atol,
        slack if atol is None else 0.0,
    )
    if actual.is_cpu != expected.is_cpu:  # a copy to the accelerator does not wait for it
        device = expected.device if actual.is_cpu else actual.device
        device = torch.device("cpu") if device.type == "mps" else device  # it has no float64
    else:
        device = actual.device
    first, second = (_dense(tensor) for tensor in (actual, expected))
    dtype = _working_dtype(first.dtype, second.dtype, device)
    chunks = zip(pieces(first, CHUNK_ELEMENTS), pieces(second, CHUNK_ELEMENTS), strict=True)
    return [
        _measure_chunk(a.to(device).reshape(-1), b.to(device).reshape(-1), dtype, tolerance)
        for a, b in chunks
        if a.numel()
    ]


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _working_dtype(a: torch.dtype, b: torch.dtype, device: torch.device) -> torch.dtype:
    narrow = all(d.to_real().is_floating_point and d.to_real().itemsize <= 4 for d in (a, b))
    real = torch.float32 if narrow or device.type == "mps" else torch.float64
    return real.to_complex() if a.is_complex or b.is_complex else real


def _measure_chunk(
    actual: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype, tolerance: _Tolerance
) -> torch.Tensor:
    a, b = actual.to(dtype), expected.to(dtype)
    if actual.dtype == expected.dtype == torch.int64:  # beyond 2^53 they would round together
        gap = (actual - expected).to(dtype).abs()
    else:
        gap = (a - b).abs().masked_fill(a == b, 0)  # equal infinities, as in a mask, agree
    size = b.abs().nan_to_num(posinf=0.0)
    allowed = tolerance.atol + tolerance.rtol * size
    if tolerance.of_largest:  # a mask of huge finite values must not hide the rest
        allowed += tolerance.of_largest * size.masked_fill(size > MASK_SIZE, 0).max()
    equal = gap == 0
    over, worst = (gap / allowed).masked_fill(equal, 0).max(dim=0, keepdim=True)
    relative = (gap / size).masked_fill(equal, 0).max()
    return torch.stack([gap.max(), relative, over[0], allowed.gather(0, worst)[0]])
