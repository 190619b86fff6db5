"""Copies the same few elements out of a weight, its gradient and its state, in few kernels."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..compat.tensors import sparse_values
from .memory_order import dims_by_memory
from .readable import local
from .sparse import row_numbers

# Reading costs the same up to about this many, and a fault in 4% of a tensor shows in 99% of reads.
SAMPLE_ELEMENTS = 128
TAIL_SHARE = 0.25  # of samples end on the last element, which kernels treat apart from the rest
MAX_COPIED_ELEMENTS = 1 << 18  # up to here, one copy is cheaper than the kernels of indexing
SPARSE_COLUMNS = 8
SPARSE_IDLE_ROWS = 4  # beside those that the gradient names, to see that the rest stay put


class Ticket(NamedTuple):
    """Where a piece will be among the arrays that `Gather.tensors` become."""

    bucket: int
    start: int
    stop: int

    def read(self, arrays: Sequence[torch.Tensor]) -> torch.Tensor:
        return arrays[self.bucket][self.start : self.stop]


class Gather:
    """Collects one-dimensional views, and copies them with one `cat` for each device and dtype."""

    def __init__(self) -> None:
        self._buckets: dict[tuple[torch.device, torch.dtype], int] = {}
        self._pieces: list[list[torch.Tensor]] = []
        self._sizes: list[int] = []

    def add(self, piece: torch.Tensor) -> Ticket:
        bucket = self._buckets.setdefault((piece.device, piece.dtype), len(self._pieces))
        if bucket == len(self._pieces):
            self._pieces.append([])
            self._sizes.append(0)
        self._pieces[bucket].append(piece)
        start = self._sizes[bucket]
        self._sizes[bucket] = stop = start + piece.numel()
        return Ticket(bucket, start, stop)

    def tensors(self) -> list[torch.Tensor]:
        """The copies. It lets go of the views."""
        pieces, self._pieces = self._pieces, []
        return [torch.cat(bucket) for bucket in pieces]


def local_real(tensor: torch.Tensor) -> torch.Tensor | None:
    """As `local`, with a complex number as two real ones. None if it cannot be sampled."""
    found = local(tensor)
    if found is None or not found.is_complex():
        return found
    return torch.view_as_real(found.resolve_conj()) if found.layout is torch.strided else None


def dense_real(tensor: torch.Tensor) -> torch.Tensor | None:
    found = local_real(tensor)
    return found if found is not None and found.layout is torch.strided else None


def spread_sample(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """About `size` elements from all over a tensor, the same ones each time. They are taken in
    the order of memory, so that a transposed or channels-last tensor needs no copy."""
    by_memory = tensor.permute(dims) if (dims := dims_by_memory(tensor)) else tensor
    count = tensor.numel()
    stride = max(count // size, 1)
    while math.gcd(stride, count) != 1:  # or the sample would keep to a few columns
        stride += 1
    return Stride(0, stride, (count - 1) // stride + 1).view(by_memory)


class Stride(NamedTuple):
    """Evenly spaced elements in row-major order, whatever the layout in memory."""

    start: int
    stride: int
    size: int

    @classmethod
    def over(
        cls, shape: Sequence[int], chance: random.Random | None, size: int = SAMPLE_ELEMENTS
    ) -> "Stride":
        """Without `chance`, the same elements each time."""
        elements = math.prod(shape)
        if elements <= size:
            return cls(0, 1, elements)
        stride = elements // size
        while math.gcd(stride, shape[-1]) > 1:  # or it would keep to a few columns
            stride -= 1
        last_start = elements - 1 - stride * (size - 1)
        if chance is None:
            return cls(last_start // 2, stride, size)
        if chance.random() < TAIL_SHARE:
            return cls(last_start, stride, size)
        return cls(chance.randint(0, last_start), stride, size)

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_contiguous():
            offset = int(tensor.storage_offset()) + self.start
            return tensor.as_strided((self.size,), (self.stride,), offset)
        stop = self.start + self.stride * self.size
        if tensor.numel() <= MAX_COPIED_ELEMENTS:
            return tensor.reshape(-1)[self.start : stop : self.stride]
        index = torch.arange(self.start, stop, self.stride, device=tensor.device)
        coordinates = []
        for length in reversed(tensor.shape):  # `take` is missing on MPS
            coordinates.append(index % length)
            index = index // length
        return tensor[tuple(reversed(coordinates))]

    def position(self, sampled: int) -> int:
        return self.start + self.stride * sampled


class SparseTickets(NamedTuple):
    total: Ticket
    magnitude: Ticket  # the sum of the entries' absolute values
    terms: Ticket


class Rows:
    """A few columns of rows that a sparse gradient names, found without coalescing or a sync."""

    def __init__(self, grad: torch.Tensor, chance: random.Random) -> None:
        self._width = math.prod(grad.shape[grad.sparse_dim() :])
        self._columns = Stride.over((self._width,), chance, SPARSE_COLUMNS)
        named = row_numbers(grad)
        picked = Stride.over(named.shape, chance, SAMPLE_ELEMENTS // self._columns.size)
        idle = Stride.over((grad.numel() // self._width,), chance, SPARSE_IDLE_ROWS)
        others = torch.arange(idle.size, device=named.device) * idle.stride + idle.start
        self._rows = torch.cat([picked.view(named), others]).sort().values
        self.size = len(self._rows) * self._columns.size

    def close(self) -> None:
        """Frees its memory on the device."""
        del self._rows

    def _narrowed(self, rows: torch.Tensor) -> torch.Tensor:
        start, stride, size = self._columns
        return rows[:, start : start + stride * size : stride]

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._narrowed(tensor.reshape(-1, self._width))[self._rows].reshape(-1)

    def add_sparse(self, sparse: torch.Tensor, gather: Gather) -> SparseTickets:
        numbers = row_numbers(sparse)
        slots = torch.searchsorted(self._rows, numbers).clamp(max=len(self._rows) - 1)
        values = self._narrowed(sparse_values(sparse).reshape(len(numbers), self._width))
        is_picked = self._rows.index_select(0, slots) == numbers
        if values.is_cpu:  # where the few that count can be listed with no wait
            kept = is_picked.nonzero().view(-1)
            values, slots, is_picked = (t.index_select(0, kept) for t in (values, slots, is_picked))
        values = values.float()
        entries = torch.stack([values, values.abs(), torch.ones_like(values)])
        entries = entries.where(is_picked[:, None], 0.0)
        sums = entries.new_zeros(3, len(self._rows), self._columns.size).index_add_(
            1, slots, entries
        )
        sums = sums[:, torch.searchsorted(self._rows, self._rows)]  # a row may be picked twice
        return SparseTickets(*(gather.add(part.reshape(-1)) for part in sums))
