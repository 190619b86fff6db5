"""Works on values that have arrived on the host, without starting torch's threads.

Once those have started, a forked process hangs in its first parallel op. Most ops keep to the
calling thread up to 32,768 elements. But `sqrt`, `exp`, `log`, `@` and indexing by a tensor do not,
and so would start the threads in a script whose own tensors are too small for that.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .sampling import Ticket


def joined(tickets: Iterable[Ticket], arrays: Sequence[Tensor]) -> Tensor:
    """The pieces end to end. That costs one op for those that were gathered one after another."""
    runs: list[list[int]] = []
    for bucket, start, stop in tickets:
        if runs and runs[-1][0] == bucket and runs[-1][2] == start:
            runs[-1][2] = stop
        else:
            runs.append([bucket, start, stop])
    pieces = [arrays[bucket][start:stop] for bucket, start, stop in runs]
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0]


def median(values: Tensor) -> Tensor:
    """Along the first dimension. Torch's own takes the lower one of two middle values."""
    ordered = values.sort(0).values
    return (ordered[len(values) // 2] + ordered[(len(values) - 1) // 2]) / 2


def log(values: Tensor) -> Tensor:
    return torch.xlogy(1.0, values)


def exp(values: Tensor) -> Tensor:
    return (values * math.log2(math.e)).exp2_()
