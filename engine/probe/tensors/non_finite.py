"""Reads tensors for NaN and Inf. Every function here waits for the device.

A NaN often shows in the largest tensor of a run that is short of memory, so all go piece by piece.
"""

import math
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from ...records.autograd import BadValue, TensorSummary
from .memory_order import flat_view
from .pieces import pieces
from .readable import dtype_name, floating

SHOWN_VALUES = 4
SHOWN_ROWS = 8
PIECE_ELEMENTS = 1 << 20  # a piece's temporaries come to some 20 MB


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
    flat = None if tensor.is_conj() else flat_view(tensor)
    if flat is not None:
        low, high = torch.aminmax(_real(flat))
    else:  # the reduction would copy it
        ends = [end for part in pieces(tensor, PIECE_ELEMENTS) for end in _real(part).aminmax()]
        low, high = torch.stack(ends).aminmax()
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


def same_places(a: Tensor, b: Tensor, a_as: torch.dtype | None = None) -> bool:
    """Flattened, the two are bad at the same elements. `a_as` is a dtype to cast the first to."""
    if a.numel() != b.numel():
        return False
    a, b = (a.view(b.shape), b) if a.is_contiguous() else (a, b.reshape(a.shape))
    pairs = zip(pieces(a, PIECE_ELEMENTS), pieces(b, PIECE_ELEMENTS), strict=True)
    return all(
        torch.equal(x.to(a_as or x.dtype).isfinite().cpu(), y.isfinite().cpu()) for x, y in pairs
    )


def bad_rows(tensor: Tensor) -> Tensor:
    """A mask along the first dimension, on the CPU."""
    tensor = torch.atleast_1d(tensor)
    rows, start = torch.zeros(len(tensor), dtype=torch.bool, device="cpu"), 0
    for piece in pieces(tensor, PIECE_ELEMENTS) if tensor.numel() else ():
        first, found = _rows_of(~piece.isfinite(), start, tensor)
        rows[first : first + len(found)] |= found
        start += piece.numel()
    return rows


def _rows_of(bad: Tensor, start: int, whole: Tensor) -> tuple[int, Tensor]:
    """For the mask of a piece that begins at that element: its first row, and a flag for each."""
    width = whole.numel() // len(whole)
    return start // width, bad.reshape(-1, min(width, bad.numel())).any(1).cpu()


def summarize(value: Any, name: str = "") -> TensorSummary | None:
    tensor = floating(value)
    if tensor is None:
        return None
    tally = _Tally(tensor)
    for piece in pieces(tensor, PIECE_ELEMENTS) if tensor.numel() else ():
        tally.add(piece.abs() if piece.is_complex() else piece)
    nans, positive_infs, negative_infs, negatives, zeros = tally.counts.tolist()
    has_finite = tally.low <= tally.high
    return TensorSummary(
        name=name,
        dtype=dtype_name(tensor.dtype),
        shape=list(tensor.shape),
        nans=nans,
        positive_infs=positive_infs,
        negative_infs=negative_infs,
        negatives=negatives,
        zeros=zeros,
        low=tally.low if has_finite else None,
        high=tally.high if has_finite else None,
        first_bad=tally.first_bad,
        bad_rows=tally.rows,
        bad_row_count=tally.row_count,
    )


class _Tally:
    """Takes the pieces of one tensor, in order."""

    def __init__(self, whole: Tensor) -> None:
        self.counts = torch.zeros(5, dtype=torch.int64, device="cpu")
        self.low, self.high = math.inf, -math.inf  # of the finite values
        self.first_bad: list[BadValue] = []
        self.rows: list[int] = []
        self.row_count = 0
        self._whole, self._start, self._last_row = whole, 0, -1

    def add(self, piece: Tensor) -> None:
        masks = piece.isnan(), piece.isposinf(), piece.isneginf(), piece < 0, piece == 0
        counts = torch.stack([mask.count_nonzero() for mask in masks]).cpu()
        self.counts += counts
        low = piece.nan_to_num(math.inf, math.inf, math.inf).min()
        high = piece.nan_to_num(-math.inf, -math.inf, -math.inf).max()
        self.low, self.high = min(self.low, low.item()), max(self.high, high.item())
        if counts[:3].any():
            bad = ~piece.isfinite()
            if len(self.first_bad) < SHOWN_VALUES:
                self._note_values(piece, bad)
            if self._whole.dim():
                self._note_rows(bad)
        self._start += piece.numel()

    def _note_values(self, piece: Tensor, bad: Tensor) -> None:
        positions = bad.flatten().nonzero().flatten()[: SHOWN_VALUES - len(self.first_bad)]
        values = piece.flatten()[positions].tolist()
        for position, value in zip(positions.tolist(), values, strict=True):
            index: list[int] = []
            position += self._start
            for size in reversed(self._whole.shape):
                position, rest = divmod(position, size)
                index.insert(0, rest)
            self.first_bad.append(BadValue(index=index, value=value))

    def _note_rows(self, bad: Tensor) -> None:
        first, flags = _rows_of(bad, self._start, self._whole)
        rows = flags.nonzero().flatten() + first
        if int(rows[-1]) > self._last_row:  # a long row comes in several pieces
            self.rows += rows[: SHOWN_ROWS - len(self.rows)].tolist()
            self.row_count += len(rows)
            self._last_row = int(rows[-1])
