"""What is noted of each sampled parameter, and of those that go to an oracle together."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ....oracles.arrays import Array
from ....oracles.comparison import Observed
from ....oracles.rounding import Precision
from ...script.numpy_values import numpy_classes
from ...tensors.readable import scalar
from ...tensors.sampling import Gather, Rows, SparseTickets, Stride, Ticket


class Number(NamedTuple):
    """A one-element tensor on its way from an accelerator."""

    ticket: Ticket


def noted(value: Any, gather: Gather) -> Any:
    """A setting or count as it is now. A scheduler changes a tensor lr in place."""
    if type(value) in (float, bool, int):
        return value
    if (tensor := scalar(value)) is not None:
        return float(tensor) if tensor.is_cpu else Number(gather.add(tensor.reshape(1).float()))
    if type(value) in (tuple, list):
        return tuple(noted(item, gather) for item in value)
    if isinstance(value, numpy_classes("number")):  # its arithmetic may warn
        return value.item()
    return value


def resolved(value: Any, arrays: Sequence[Array]) -> Any:
    if isinstance(value, Number):
        return float(value.ticket.read(arrays)[0])
    return tuple(resolved(item, arrays) for item in value) if type(value) is tuple else value


@dataclass
class Side:
    """One parameter, before or after the step."""

    samples: dict[str, Ticket | SparseTickets] = field(default_factory=dict)
    numbers: dict[str, Any] = field(default_factory=dict)


@dataclass
class Row:
    """One sampled parameter. It holds no tensor of the script's."""

    param: int  # its position among the optimizer's
    group: int
    address: int
    shape: tuple[int, ...]
    is_matrix: bool
    dtype: str
    device: str
    precision: Precision
    selection: Stride | Rows
    dims: tuple[int, ...] | None  # a `Stride` runs over this permutation, if there is one
    before: Side = field(default_factory=Side)
    after: Side = field(default_factory=Side)


@dataclass(frozen=True)
class Batch:
    rows: list[Row]
    observed: Observed  # each of its arrays holds the rows' elements end to end

    @functools.cached_property
    def starts(self) -> list[int]:
        return [0, *itertools.accumulate(row.selection.size for row in self.rows[:-1])]

    @functools.cached_property
    def row_numbers(self) -> torch.Tensor:
        """For each element, the position of its row."""
        marks = torch.zeros_like(self.observed.before.weight.value, dtype=torch.int64)
        return marks.index_fill_(0, marks.new_tensor(self.starts), 1).cumsum(0) - 1

    def sums(self, values: torch.Tensor) -> list[float]:
        """One for each row."""
        return self.row_numbers.bincount(values.double()).tolist()
