"""What the autograd graph shows: non-finite values, saved tensors and wrong backwards."""

from collections.abc import Hashable
from typing import Literal

from .base import Part, Place, Record, StepRecord
from .run import Certainty, Phase


class BadValue(Part):
    index: list[int]
    value: float


class TensorSummary(Part):
    """A tensor near the origin of a NaN. The range covers its finite values."""

    name: str = ""
    dtype: str
    shape: list[int]
    nans: int = 0
    positive_infs: int = 0
    negative_infs: int = 0
    negatives: int = 0
    zeros: int = 0
    low: float | None = None
    high: float | None = None
    first_bad: list[BadValue] = []
    bad_rows: list[int] = []  # the first few, along dimension 0
    bad_row_count: int = 0


class BadRows(Part):
    """The rows of a batch that a NaN or Inf came from."""

    rows: list[int]  # the first few
    count: int
    batch_size: int
    samples: list[int] | None = None  # their dataset indices


# "op": made from finite values. "mask": an op met a deliberate -inf. "block": somewhere inside
# code that the graph shows as one node. "outside": in a tensor computed with no graph.
# "scale": a loss scale's overflow, for which no step was skipped.
Culprit = Literal["op", "mask", "block", "outside", "data", "weight", "update", "state", "scale"]
# "harm": the script trains on the value, dies of it, or holds it in its weights or buffers.
# "harmless": so far it has done none of that. "undone": this record tells of no new value, but that
# the script has restored all that the earlier ones spoilt, and has trained on.
Outcome = Literal["harm", "harmless", "undone"]


class NonFinite(Record, tag="non_finite"):
    """A NaN or Inf has reached a loss, gradient, weight, buffer or optimizer state.

    With `certainty` unknown, `op` and `place` say where it was first seen, not where it arose.
    """

    step: int = 0
    microbatch: int = 0
    # Or "gradient", "weight", "buffer", "optimizer state", "unused loss", "evaluation", "exit".
    reached: str = "loss"
    phase: Phase
    certainty: Certainty
    culprit: Culprit = "op"
    params: list[int] = []  # those that now hold a non-finite gradient or value
    weight: int | None = None  # the parameter in which it began
    op: str | None = None
    module: str | None = None
    place: Place | None = None
    output: TensorSummary | None = None
    inputs: list[TensorSummary] = []
    notes: list[str] = []
    repeat: bool = False  # it follows from the last one, and was not looked into
    scaled: bool = False  # under a loss scale, so the step may yet be skipped
    traced: bool = False  # in the step of --trace-step
    can_trace: bool = True  # --trace-step could find its origin
    maybe_remote: bool = False  # no cause on this rank, whose gradients are shared with others
    outcome: Outcome = "harm"
    holders: list[str] = []  # the names of weights and buffers in which it was found at rest
    rows: BadRows | None = None


class SavedTensor(Part):
    module: str  # "" outside any module
    op: str
    shape: list[int]
    dtype: str
    saved_bytes: int  # of its storage; each storage is listed once
    is_weight: bool


class SavedTensors(StepRecord, tag="saved_tensors"):
    """What one backward's graph kept, largest first. Sent when that changes, not every step."""

    step: int
    tracks: list[int]
    tensors: list[SavedTensor]
    saved_bytes: int
    blind_spots: list[str] = []  # why the figure is "at least"

    def identity(self) -> Hashable:
        return self.rank, tuple(self.tracks)


class GradientMismatch(Part):
    """Two values for the slope of the output along one direction of one input."""

    input: str
    order: int  # 2 for the backward's own derivative
    from_backward: float
    from_differences: float
    hint: str = ""


class GradientChecked(Record, tag="gradcheck"):
    step: int
    function: str
    passed: bool
    explicit: bool  # by `engine.gradcheck`, not by the flag
    place: Place | None = None
    mismatches: list[GradientMismatch] = []
    error: str = ""  # what the backward raised
    first_order_only: bool = False
    dtype: str = "float64"  # in which it was checked
