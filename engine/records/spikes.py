"""Steps whose loss or gradient norm stands far above its neighbours'."""

from collections.abc import Hashable
from typing import Literal

from .base import StepRecord


class Spike(StepRecord, tag="spike"):
    """It is no finding, since healthy runs have them."""

    PUBLIC = True

    step: int
    of: Literal["loss", "grad_norm"]
    value: float
    usual: float
    rows: list[int] = []  # of the batch, worst first
    samples: list[int] | None = None  # their dataset indices
    layer: str | None = None  # the first to jump, in forward order
    layer_times: float | None = None  # its output, or else its gradient, over the usual
    batch_size: int | None = None
    share: float | None = None  # of the loss, from `rows`
    microbatch: int | None = None  # the one that `rows` are of, where a step has several
    is_one_shard: bool = False  # the gradient norms cover only this rank's shards
    track: int | None = None

    def identity(self) -> Hashable:
        return self.rank, self.track, self.step, self.of
