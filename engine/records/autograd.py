"""What the autograd graph shows: non-finite values, saved tensors and wrong backwards."""

from .base import Part, Place, Record
from .run import Certainty, Phase


class NonFinite(Record, frozen=True, kw_only=True, tag="non_finite"):
    """A NaN or Inf has reached a loss, gradient, weight or optimizer state."""

    step: int
    microbatch: int
    reached: str  # "loss", "gradient", "weight" or "optimizer state"
    phase: Phase
    certainty: Certainty
    params: list[int] = []
    op: str | None = None
    module: str | None = None
    place: Place | None = None


class SavedTensor(Part, frozen=True, kw_only=True):
    module: str  # "" outside any module
    op: str
    shape: list[int]
    dtype: str
    saved_bytes: int  # of its storage; each storage is listed once
    is_weight: bool


class SavedTensors(Record, frozen=True, kw_only=True, tag="saved_tensors"):
    """What one backward's graph kept, largest first. Sent when that changes, not every step."""

    step: int
    tracks: list[int]
    tensors: list[SavedTensor]
    saved_bytes: int
    blind_spots: list[str] = []  # why the figure is "at least"


class GradientChecked(Record, frozen=True, kw_only=True, tag="gradcheck"):
    step: int
    function: str
    passed: bool
    explicit: bool  # by `engine.gradcheck`, not by the flag
    place: Place | None = None
