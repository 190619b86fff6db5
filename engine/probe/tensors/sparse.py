"""Reads sparse gradients without `coalesce`, which makes the host wait for an accelerator."""

import math

import torch
from torch import Tensor

from ..compat.tensors import sparse_indices, sparse_values

SAMPLED_ROWS = 256
FEW_ROWS = 512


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
    leaders = _leaders(row_numbers(sparse))
    if not values.is_cpu:
        return torch.zeros_like(values).index_add_(0, leaders, values)
    # Here the repeats can be counted with no wait, and only they need to be moved.
    repeats = (leaders != torch.arange(len(leaders), device="cpu")).nonzero().view(-1)
    if not len(repeats):
        return values
    summed = values.index_add(0, leaders[repeats], values.index_select(0, repeats))
    return summed.index_fill_(0, repeats, 0)


def _leaders(numbers: Tensor) -> Tensor:
    """For each number, the place of one that is equal to it. Equal numbers get the same place."""
    if not numbers.is_cpu or len(numbers) < FEW_ROWS:
        return _leaders_by_sorting(numbers)
    # On the CPU a hash table is several times as fast. Only those that collide in it are sorted.
    size = 8 << len(numbers).bit_length()
    slots, places = numbers & (size - 1), torch.arange(len(numbers), device="cpu")
    leaders = numbers.new_empty(size).scatter_(0, slots, places).index_select(0, slots)
    collided = (numbers.index_select(0, leaders) != numbers).nonzero().view(-1)
    return leaders.index_copy_(0, collided, collided[_leaders_by_sorting(numbers[collided])])


def _leaders_by_sorting(numbers: Tensor) -> Tensor:
    ordered, order = numbers.sort()
    return order[torch.searchsorted(ordered, numbers)]


class NamedRows:
    """A sample of the rows that a sparse gradient names."""

    def __init__(self, grad: Tensor) -> None:
        named = row_numbers(grad)
        self._width = math.prod(grad.shape[grad.sparse_dim() :])
        stride = max(len(named) // SAMPLED_ROWS, 1)
        while len(named) and math.gcd(stride, len(named)) > 1:  # or it could keep to one feature
            stride += 1
        self._rows = rows = named[stride // 2 :: stride].contiguous()
        # A row that is named k times is k times as likely to be picked, and moves only once.
        leaders = _leaders(named)
        counts = torch.zeros_like(leaders).index_add_(0, leaders, torch.ones_like(leaders))
        mentions = counts[leaders[stride // 2 :: stride]]
        self._factors = (mentions * (len(rows) / max(len(named), 1))).rsqrt()

    def view(self, table: Tensor) -> Tensor:
        return table.reshape(-1, self._width).index_select(0, self._rows).view(-1)

    def standing_for_all(self, change: Tensor) -> Tensor:
        """Scales the change of the sample so that its norm estimates that of the whole table's."""
        return change.view(-1, self._width) * self._factors[:, None]
