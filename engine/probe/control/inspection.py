"""Describes one tensor for the inspector, a piece at a time so that memory stays bounded."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...records.inspection import TensorView
from ..compat.tensors import local_shard
from ..tensors.pieces import pieces
from ..tensors.readable import dtype_name, local

PIECE_ELEMENTS = 2**18  # 2 MiB in float64
BINS = 48
HEAT_ROWS = 24
HEAT_COLUMNS = 96


def view_tensor(role: str, tensor: Tensor) -> TensorView:
    """Complex values count by their magnitude, and a sharded tensor by this rank's shard.

    The heat map's rows run along the first dimension, and its columns along all the others.
    """
    with torch.no_grad():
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


def _plain(tensor: Any) -> Tensor:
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


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Flat, in order. Each is several whole rows, or lies within one."""
    for view in pieces(tensor, PIECE_ELEMENTS):
        piece = (
            (view.dequantize() if view.is_quantized else view).cpu().resolve_conj().resolve_neg()
        )
        if piece.is_complex():
            values = piece.to(torch.complex128).ravel()
            yield values.abs().masked_fill_(values.isnan(), math.nan)
        else:
            yield piece.to(torch.float64).ravel()


def _described(view: TensorView, stored: Tensor, heat: Tensor) -> TensorView:
    unstored = zeros = view.elements - stored.numel()
    nans = infs = 0
    low, high = (0.0, 0.0) if unstored else (math.inf, -math.inf)
    for piece in _pieces(stored):
        finite = _finite(piece)
        piece_nans = int(piece.isnan().sum()) if len(finite) < len(piece) else 0
        nans += piece_nans
        infs += len(piece) - len(finite) - piece_nans
        zeros += len(finite) - int(finite.count_nonzero())
        if len(finite):
            low, high = min(low, float(finite.min())), max(high, float(finite.max()))
    view = replace(view, zeros=zeros, nans=nans, infs=infs, heat=heat.tolist())
    count = view.elements - nans - infs
    if not count:
        return view

    # Sums are over values scaled into -1..1, since float64's own would overflow.
    scale = max(abs(low), abs(high)) or 1.0
    floor, span = low / scale, high / scale - low / scale
    histogram = heat.new_zeros(BINS if span else 1, dtype=torch.int64)
    sums = heat.new_zeros(4)

    def add(values: Tensor, times: int) -> None:
        scaled = values / scale
        above = scaled - floor
        sums[:] += times * torch.stack([x.sum() for x in (scaled, scaled**2, above, above**2)])
        bins = (above * (BINS / (span or 1.0))).long().clamp(0, len(histogram) - 1)
        histogram[:] += times * bins.bincount(minlength=len(histogram))

    for piece in _pieces(stored):
        add(_finite(piece), 1)
    if unstored:
        add(heat.new_zeros(1), unstored)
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


def _finite(piece: Tensor) -> Tensor:
    finite = piece.isfinite()
    return piece if finite.all() else piece.masked_select(finite)


def _heat(tensor: Tensor) -> Tensor:
    rows = tensor.shape[0] if tensor.dim() > 1 else 1
    columns = tensor.numel() // rows
    height, width = min(rows, HEAT_ROWS), min(columns, HEAT_COLUMNS)
    heat = torch.zeros(height, width, dtype=torch.float64, device="cpu")
    if tensor.is_sparse:
        for places, piece in _sparse_pieces(tensor):
            down, across = places // columns * height // rows, places % columns * width // columns
            heat.view(-1).scatter_reduce_(0, down * width + across, piece.abs(), "amax")
        return heat
    for band in range(height):
        first, last = (-(-edge * rows // height) for edge in (band, band + 1))
        done = 0
        for piece in _pieces(tensor[first:last] if tensor.dim() > 1 else tensor):
            largest = piece.abs().reshape(-1, min(columns, len(piece))).amax(0)
            across = _positions(done % columns, largest) * width // columns
            heat[band].scatter_reduce_(0, across, largest, "amax")
            done += len(piece)
    return heat


def _sparse_pieces(tensor: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The stored values, with their flat indices in the whole tensor."""
    block = math.prod(tensor.shape[tensor.sparse_dim() :])
    strides = [math.prod(tensor.shape[dim + 1 :]) for dim in range(tensor.sparse_dim())]
    done = 0
    for piece in _pieces(tensor.values()):
        stored, first = _positions(done, piece), done // block
        indices = tensor.indices()[:, first : (done + len(piece)) // block + 1].cpu()
        starts = (indices.new_tensor(strides)[:, None] * indices).sum(0)
        yield starts.index_select(0, stored // block - first) + stored % block, piece
        done += len(piece)


def _positions(start: int, values: Tensor) -> Tensor:
    return torch.arange(start, start + len(values), device="cpu")
