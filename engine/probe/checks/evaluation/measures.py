"""Takes the small copies and sums by which a layer's inputs are judged, and works on them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ....records.evaluations import InputScale
from ...compat import modules
from ...tensors.readable import plain
from ...tensors.readback import Values

SAMPLE_ROWS = 32
SAMPLE_COLUMNS = 512
MIN_COLUMNS = 4  # the spread within a narrower row says nothing


def sample_rows(given: Tensor) -> Tensor | None:
    """A copy of evenly spaced rows, thinned along their longest axes so that each channel stays."""
    batch = given if given.dim() > 1 else given[None]
    if math.prod(batch.shape[1:]) < MIN_COLUMNS:
        return None
    lengths, steps = list(batch.shape[1:]), [1] * (batch.dim() - 1)
    while math.prod(lengths) > SAMPLE_COLUMNS:
        longest = lengths.index(max(lengths))
        steps[longest] *= 3  # an even step would keep to one phase of many patterns
        lengths[longest] = math.ceil(lengths[longest] / 3)
    picks = (slice(None, None, step) for step in (math.ceil(len(batch) / SAMPLE_ROWS), *steps))
    return batch[tuple(picks)].clone(memory_format=torch.contiguous_format).flatten(1)


def scale_of(rows: Values) -> InputScale | None:
    with np.errstate(all="ignore"):
        spread, deviation = float(np.median(rows.std(1))), float(rows.std())
    if not (0 < spread < math.inf and 0 < deviation < math.inf):
        return None
    return InputScale(rows=len(rows), spread=spread, mean=float(rows.mean()), deviation=deviation)


def pool_scales(scales: Sequence[InputScale]) -> InputScale:
    means = np.array([each.mean for each in scales])
    within = np.mean([each.deviation**2 for each in scales])
    return InputScale(
        rows=sum(each.rows for each in scales),
        spread=float(np.median([each.spread for each in scales])),
        mean=float(means.mean()),
        deviation=math.sqrt(within + means.var()),
    )


class Moments(NamedTuple):
    """Of each channel of a batch norm's input, beside what the layer holds."""

    size: int  # the values of one channel
    mean: Values
    variance: Values
    running_mean: Values
    running_variance: Values
    weight: Values | None = None

    @property
    def shift(self) -> float:
        """Channels that do not vary are left out."""
        varies = self.variance > 0
        distances = abs(self.mean - self.running_mean)[varies] / np.sqrt(self.variance[varies])
        return float(np.median(distances)) if varies.any() else 0.0

    @property
    def variance_ratio(self) -> float:
        varies = (self.variance > 0) & (self.running_variance > 0)
        ratios = self.variance[varies] / self.running_variance[varies]
        return float(np.median(ratios)) if varies.any() else 1.0

    @property
    def is_untouched(self) -> bool:
        has_moved = self.weight is not None and np.ptp(self.weight) > 0
        return bool(has_moved and not self.running_mean.any() and all(self.running_variance == 1))


def take_moments(norm: nn.Module, given: Tensor) -> Tensor | None:
    """The arrays of `Moments`, stacked."""
    held = {**modules.parameters(norm), **modules.buffers(norm)}
    found = (plain(held.get(name)) for name in ("running_mean", "running_var", "weight"))
    own = [
        each
        for each in found
        if each is not None and each.shape == given.shape[1:2] and each.device == given.device
    ]
    if len(own) < 2 or given.dim() < 2:
        return None
    variance, mean = torch.var_mean(given, [0, *range(2, given.dim())], correction=0)
    return torch.stack([mean, variance, *own])


def pool_moments(batches: Sequence[Moments]) -> Moments:
    sizes = [each.size for each in batches]
    mean = np.average([each.mean for each in batches], 0, sizes)
    variance = np.average([each.variance + (each.mean - mean) ** 2 for each in batches], 0, sizes)
    return Moments(sum(sizes), mean, variance, *batches[-1][3:])
