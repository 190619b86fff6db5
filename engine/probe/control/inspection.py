"""Describes one tensor for the inspector, a piece at a time so that memory stays bounded."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...records.inspection import TensorView
from ..compat.tensors import local_shard
from ..tensors.pieces import pieces
from ..tensors.readable import dtype_name, local

PIECE_ELEMENTS = 2**18  # 2 MiB in float64
BINS = 48
HEAT_ROWS = 24
HEAT_COLUMNS = 96

Values = NDArray[np.float64]


def view_tensor(role: str, tensor: torch.Tensor) -> TensorView:
    """Complex values count by their magnitude, and a sharded tensor by this rank's shard.

    The heat map's rows run along the first dimension, and its columns along all the others.
    """
    with torch.no_grad(), np.errstate(all="ignore"):
        dtype = dtype_name(tensor.dtype)
        tensor = _plain(tensor)
        view = TensorView(role=role, shape=list(tensor.shape), dtype=dtype, elements=tensor.numel())
        if local(tensor) is None or not tensor.numel():
            return view
        try:
            stored = tensor.values() if tensor.is_sparse else tensor
            return _described(view, stored, _heat(tensor))
        except (NotImplementedError, RuntimeError, TypeError):  # packed dtypes have no conversion
            return view


def _plain(tensor: Any) -> torch.Tensor:
    tensor = tensor.detach()
    if (shard := local_shard(tensor)) is not None:  # using a DTensor may start a collective
        tensor = shard
    if tensor.is_nested:
        return torch.cat([part.reshape(-1) for part in tensor.unbind()] or [torch.empty(0)])
    if tensor.is_quantized and tensor.qscheme() != torch.per_tensor_affine:  # it cannot be sliced
        return tensor.dequantize()
    if tensor.is_mkldnn:
        return tensor.to_dense()
    return tensor if tensor.layout == torch.strided else tensor.to_sparse_coo().coalesce()


def _pieces(tensor: torch.Tensor) -> Iterator[Values]:
    """Flat, in order. Each is several whole rows, or lies within one."""
    for view in pieces(tensor, PIECE_ELEMENTS):
        piece = (
            (view.dequantize() if view.is_quantized else view).cpu().resolve_conj().resolve_neg()
        )
        if piece.is_complex():
            values = piece.to(torch.complex128).numpy().ravel()
            yield np.where(np.isnan(values), np.nan, np.abs(values))
        else:
            yield piece.to(torch.float64).numpy().ravel()


def _described(view: TensorView, stored: torch.Tensor, heat: Values) -> TensorView:
    unstored = zeros = view.elements - stored.numel()
    nans = infs = 0
    low, high = (0.0, 0.0) if unstored else (math.inf, -math.inf)
    for piece in _pieces(stored):
        finite = _finite(piece)
        piece_nans = int(np.isnan(piece).sum()) if len(finite) < len(piece) else 0
        nans += piece_nans
        infs += len(piece) - len(finite) - piece_nans
        zeros += len(finite) - int(np.count_nonzero(finite))
        low, high = float(finite.min(initial=low)), float(finite.max(initial=high))
    view = replace(view, zeros=zeros, nans=nans, infs=infs, heat=heat.tolist())
    count = view.elements - nans - infs
    if not count:
        return view

    # Sums are over values scaled into -1..1, since float64's own would overflow.
    scale = max(abs(low), abs(high)) or 1.0
    floor, span = low / scale, high / scale - low / scale
    histogram = np.zeros(BINS if span else 1, dtype=np.int64)
    sums = np.zeros(4)

    def add(values: Values, times: int) -> None:
        scaled = values / scale
        above = scaled - floor
        sums[:] += times * np.array([x.sum() for x in (scaled, scaled**2, above, above**2)])
        bins = np.minimum((above * (BINS / (span or 1.0))).astype(np.int64), len(histogram) - 1)
        histogram[:] += times * np.bincount(bins, minlength=len(histogram))

    for piece in _pieces(stored):
        add(_finite(piece), 1)
    if unstored:
        add(np.zeros(1), unstored)
    total, squares, total_above, squares_above = sums.tolist()
    variance = max(0.0, squares_above - total_above**2 / count) / max(count - 1, 1)
    return replace(
        view,
        low=low,
        high=high,
        mean=total / count * scale,
        std=math.sqrt(variance) * scale,
        norm=math.sqrt(squares) * scale,
        histogram=histogram.tolist(),
    )


def _finite(piece: Values) -> Values:
    finite = np.isfinite(piece)
    return piece if finite.all() else piece[finite]


def _heat(tensor: torch.Tensor) -> Values:
    rows = tensor.shape[0] if tensor.dim() > 1 else 1
    columns = tensor.numel() // rows
    heat = np.zeros((min(rows, HEAT_ROWS), min(columns, HEAT_COLUMNS)))
    height, width = heat.shape
    if tensor.is_sparse:
        for places, piece in _sparse_pieces(tensor):
            cells = places // columns * height // rows, places % columns * width // columns
            np.maximum.at(heat, cells, np.abs(piece))
        return heat
    for band in range(height):
        first, last = (-(-edge * rows // height) for edge in (band, band + 1))
        done = 0
        for piece in _pieces(tensor[first:last] if tensor.dim() > 1 else tensor):
            largest = np.abs(piece).reshape(-1, min(columns, len(piece))).max(axis=0)
            across = (done % columns + np.arange(len(largest))) * width // columns
            np.maximum.at(heat[band], across, largest)
            done += len(piece)
    return heat


def _sparse_pieces(tensor: torch.Tensor) -> Iterator[tuple[NDArray[np.int64], Values]]:
    """The stored values, with their flat indices in the whole tensor."""
    block = math.prod(tensor.shape[tensor.sparse_dim() :])
    strides = [math.prod(tensor.shape[dim + 1 :]) for dim in range(tensor.sparse_dim())]
    done = 0
    for piece in _pieces(tensor.values()):
        entries, within = np.divmod(done + np.arange(len(piece)), block)
        first = done // block
        indices = tensor.indices()[:, first : (done + len(piece)) // block + 1].cpu().numpy()
        yield (np.array(strides, dtype=np.int64) @ indices)[entries - first] + within, piece
        done += len(piece)
