"""Reads sparse gradients without `coalesce`, which makes the host wait for an accelerator."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..compat.tensors import sparse_indices, sparse_values

SAMPLED_ROWS = 256


def row_numbers(sparse: Tensor) -> Tensor:
    """For each entry, its place among the sparse dimensions, flattened."""
    indices = sparse_indices(sparse)
    numbers = indices[0]
    for dim in range(1, sparse.sparse_dim()):
        numbers = numbers * sparse.shape[dim] + indices[dim]
    return numbers.contiguous()


def summed_entries(sparse: Tensor) -> Tensor:
    """Its values with duplicates added up, and zeros in their place."""
    values = sparse_values(sparse)
    if sparse.is_coalesced() or len(values) < 2 or not sparse.sparse_dim():
        return values
    if values.is_cpu:
        return _summed_on_host(values, row_numbers(sparse).numpy())
    numbers, order = row_numbers(sparse).sort()
    targets = torch.empty_like(order)
    targets[order] = (numbers.diff(prepend=numbers[:1]) != 0).cumsum(0)
    return torch.zeros_like(values).index_add_(0, targets, values)


def _summed_on_host(values: Tensor, numbers: NDArray[np.int64]) -> Tensor:
    """Here the repeats can be counted with no wait, and only they need to be moved."""
    bits = len(numbers).bit_length()
    keys = np.sort(numbers << bits | np.arange(len(numbers)))  # far quicker than `argsort`
    ordered, order = keys >> bits, keys & ((1 << bits) - 1)
    repeats = np.flatnonzero(ordered[1:] == ordered[:-1]) + 1
    if not len(repeats):
        return values
    later = torch.from_numpy(order[repeats])
    first = torch.from_numpy(order[ordered.searchsorted(ordered[repeats])])
    return values.index_add(0, first, values.index_select(0, later)).index_fill_(0, later, 0)


class NamedRows:
    """A sample of the rows that a sparse gradient names."""

    def __init__(self, grad: Tensor) -> None:
        named = row_numbers(grad)
        # On the CPU, numpy sorts ten times as fast.
        named = torch.from_numpy(np.sort(named.numpy())) if named.is_cpu else named.sort().values
        self._width = math.prod(grad.shape[grad.sparse_dim() :])
        stride = max(len(named) // SAMPLED_ROWS, 1)
        self._rows = rows = named[stride // 2 :: stride].contiguous()
        # A row that is named k times is k times as likely to be picked, and moves only once.
        mentions = torch.searchsorted(named, rows, right=True) - torch.searchsorted(named, rows)
        self._factors = (mentions * (len(rows) / max(len(named), 1))).rsqrt()

    def view(self, table: Tensor) -> Tensor:
        return table.reshape(-1, self._width).index_select(0, self._rows).view(-1)

    def standing_for_all(self, change: Tensor) -> Tensor:
        """Scales the change of the sample so that its norm estimates that of the whole table's."""
        return change.view(-1, self._width) * self._factors[:, None]
