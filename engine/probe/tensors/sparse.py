"""Reads sparse gradients without `coalesce`, which makes the host wait for an accelerator."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...bounded import BoundedDict
from ..compat.tensors import sparse_indices, sparse_values

SAMPLED_ROWS = 256
FEW_ROWS = 512
# A step reads each gradient three times, so the repeats of the latest few on the CPU are kept.
MAX_KEPT_TABLES = 16
MAX_KEPT_ROWS = 1 << 15


class _Repeats(NamedTuple):
    numbers: Tensor
    leaders: Tensor
    places: Tensor  # of those that are not their own leaders


_latest: BoundedDict[torch.Size, _Repeats] = BoundedDict(MAX_KEPT_TABLES)  # by the table's shape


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
    if not values.is_cpu:
        leaders = _leaders_by_sorting(row_numbers(sparse))
        return torch.zeros_like(values).index_add_(0, leaders, values)
    _, leaders, repeats = _repeats_on_host(sparse)
    if not len(repeats):
        return values
    is_half = values.is_floating_point() and values.element_size() == 2
    summed = values.float() if is_half else values.clone()  # a norm would widen it anyway
    summed.index_add_(0, leaders.index_select(0, repeats), summed.index_select(0, repeats))
    return summed.index_fill_(0, repeats, 0)


def _repeats_on_host(sparse: Tensor) -> _Repeats:
    """Here they can be counted with no wait, and only they need to be moved."""
    numbers, known = row_numbers(sparse), _latest.get(sparse.shape)
    if known and torch.equal(known.numbers, numbers):
        return known
    places = torch.arange(len(numbers), device="cpu")
    is_few = len(numbers) < FEW_ROWS
    leaders = _leaders_by_sorting(numbers) if is_few else _leaders_by_hashing(numbers, places)
    found = _Repeats(numbers.clone(), leaders, (leaders != places).nonzero().view(-1))
    if len(numbers) <= MAX_KEPT_ROWS:
        _latest[sparse.shape] = found
    return found


def _leaders_by_hashing(numbers: Tensor, places: Tensor) -> Tensor:
    """On the CPU that is several times as fast as sorting, which only those that collide need."""
    size = 4 << len(numbers).bit_length()
    slots, table = numbers & (size - 1), numbers.new_empty(size, dtype=torch.int32)
    leaders = table.scatter_(0, slots, places.int()).index_select(0, slots).long()
    collided = (numbers.index_select(0, leaders) != numbers).nonzero().view(-1)
    among = _leaders_by_sorting(numbers.index_select(0, collided))
    return leaders.index_copy_(0, collided, collided.index_select(0, among))


def _leaders_by_sorting(numbers: Tensor) -> Tensor:
    """For each number, the place of one that is equal to it. Equal numbers get the same place."""
    ordered, order = numbers.sort()
    return order.index_select(0, torch.searchsorted(ordered, numbers))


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
        if named.is_cpu:
            leaders = _repeats_on_host(grad).leaders
            counts = leaders.bincount()
        else:  # where `bincount` would wait
            leaders = _leaders_by_sorting(named)
            counts = torch.zeros_like(leaders).index_add_(0, leaders, torch.ones_like(leaders))
        mentions = counts.index_select(0, leaders[stride // 2 :: stride])
        self._factors = (mentions * (len(rows) / max(len(named), 1))).rsqrt()

    def view(self, table: Tensor) -> Tensor:
        return table.reshape(-1, self._width).index_select(0, self._rows).view(-1)

    def standing_for_all(self, change: Tensor) -> Tensor:
        """Scales the change of the sample so that its norm estimates that of the whole table's."""
        return change.view(-1, self._width) * self._factors[:, None]
