"""Takes the small copies and sums by which a layer's inputs are judged, and works on them."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ....records.evaluations import InputScale
from ...compat import modules
from ...tensors.host import median
from ...tensors.readable import plain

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


def scale_of(rows: Tensor) -> InputScale | None:
    spread, deviation = float(median(rows.std(1, correction=0))), float(rows.std(correction=0))
    if not (0 < spread < math.inf and 0 < deviation < math.inf):
        return None
    return InputScale(rows=len(rows), spread=spread, mean=float(rows.mean()), deviation=deviation)


def pool_scales(scales: Sequence[InputScale]) -> InputScale:
    mean = statistics.fmean(each.mean for each in scales)
    about_mean = [math.hypot(each.deviation, each.mean - mean) for each in scales]
    return InputScale(
        rows=sum(each.rows for each in scales),
        spread=statistics.median(each.spread for each in scales),
        mean=mean,
        deviation=math.hypot(*about_mean) / math.sqrt(len(scales)),
    )


class Moments(NamedTuple):
    """Of each channel of a batch norm's input, beside what the layer holds."""

    size: int  # the values of one channel
    mean: Tensor
    variance: Tensor
    running_mean: Tensor
    running_variance: Tensor
    weight: Tensor | None = None

    @property
    def shift(self) -> float:
        """Channels that do not vary are left out."""
        distances = (self.mean - self.running_mean).abs() * self.variance.rsqrt()
        return _median_where(self.variance > 0, distances, 0.0)

    @property
    def variance_ratio(self) -> float:
        varies = (self.variance > 0) & (self.running_variance > 0)
        return _median_where(varies, self.variance / self.running_variance, 1.0)

    @property
    def is_untouched(self) -> bool:
        has_moved = self.weight is not None and self.weight.min() < self.weight.max()
        is_as_built = not self.running_mean.any() and (self.running_variance == 1).all()
        return bool(has_moved and is_as_built)


def _median_where(counts: Tensor, values: Tensor, default: float) -> float:
    return float(median(values.masked_select(counts))) if counts.any() else default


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
    size = sum(each.size for each in batches)
    means = torch.stack([each.mean for each in batches])
    variances = torch.stack([each.variance for each in batches])
    shares = means.new_tensor([[each.size / size] for each in batches])
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    return batches[-1]._replace(size=size, mean=mean, variance=variance)
