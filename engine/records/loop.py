"""The training loop: parameters, tracks, backwards and steps.

Per-parameter values are columns that line up with `params`, a list of ids. Ids are per rank, and
each is defined by a `Params` record before its first use. A thinned recording has empty columns.
"""

import math
from collections.abc import Hashable, Iterator
from typing import Literal

from .base import MAX_LIST_SERIES, Columnar, Metric, Part, Place, Record, Sample, StepRecord

LOSS = Metric("loss", "loss")
GRAD_NORM = Metric("grad_norm", "gradient norm")
BEFORE_CLIP = Metric("grad_norm_before_clip", "")  # it is drawn on the chart of `GRAD_NORM`
SAVED_BYTES = Metric("saved_bytes", "saved bytes", "bytes")
DELTA_NORM = Metric("delta_norm", "parameter delta")
LOSS_SCALE = Metric("loss_scale", "loss scale", log_scale=True)
PHASES = tuple(
    Metric(f"{phase}_s", "", legend=phase) for phase in ("data", "forward", "backward", "optimizer")
)


class ParamInfo(Part):
    id: int
    name: str  # within its model, as in `named_parameters`
    model: str  # the variable, class or watched name of its model; "" for a bare tensor
    shape: list[int]
    dtype: str
    device: str
    kind: Literal["parameter", "tensor"] = "parameter"  # "tensor": a leaf that is no nn.Parameter
    master_of: int | None = None  # the model tensor that this master weight stands for
    shard_ranks: list[int] = []  # the ranks whose shards make up the whole tensor
    replica_ranks: list[int] = []  # the ranks that must hold equal values


class Params(Record, tag="params"):
    """Defines parameters, or redefines those whose name, device or role has changed."""

    PUBLIC = True

    params: list[ParamInfo]

    def identity(self) -> Hashable:
        return self.rank, hash(tuple(info.id for info in self.params))


class GroupInfo(Part):
    name: str  # the group's "name" key, or its index
    params: list[int]


class Track(Record, tag="track"):
    """Defines a track, or redefines one whose groups or name have changed."""

    PUBLIC = True

    track: int
    name: str
    optimizer: str  # the class's name
    groups: list[GroupInfo]
    place: Place | None = None  # where the optimizer was built

    def identity(self) -> Hashable:
        return self.rank, self.track


class Backward(Columnar, tag="backward"):
    PUBLIC = True
    METRICS = (LOSS, GRAD_NORM, SAVED_BYTES)
    COLUMNS = ("params", "grad_norms")

    step: int
    microbatch: int  # counts from 0 in each step
    loss: float | None
    grad_norm: float | None
    saved_bytes: int | None
    saved_at_least: bool = False  # part of the graph hides what it saves
    saved_estimated: bool = False  # it follows from recent passes with the same ops and shapes
    tracks: list[int] = []  # those whose parameters it reached
    loss_scale: float | None = None  # with one, non-finite gradients need be no fault
    time_s: float = 0.0  # since this process began to train, pauses left out
    params: list[int] = []
    grad_norms: list[float | None] = []

    def identity(self) -> Hashable:
        return self.rank, tuple(self.tracks)

    def points(self) -> Iterator[Sample]:
        """Where there is an optimizer, its `Step` gives the loss and the gradient norm."""
        if not self.tracks:
            yield from super().points()
            return
        rank, step, track = self.rank, self.step, self.tracks[0]
        other_tracks = ",".join(map(str, self.tracks[1:MAX_LIST_SERIES]))
        yield (SAVED_BYTES.key, rank, track, other_tracks), step, self.saved_bytes
        # A run that pauses or dies before the update has no `Step` to carry the mark.
        if self.loss is not None and not math.isfinite(self.loss):
            yield (LOSS.key, rank, track, ""), step, self.loss
        norm = self.grad_norm
        if norm is not None and not math.isfinite(norm) and self.loss_scale is None:
            yield (GRAD_NORM.key, rank, track, ""), step, norm


class Step(Columnar, tag="step"):
    """One optimizer step. The columns cover the parameters that had a gradient."""

    PUBLIC = True
    METRICS = (
        LOSS,
        GRAD_NORM,
        BEFORE_CLIP,
        DELTA_NORM,
        Metric("weight_norm", "weight norm"),
        Metric("step_s", "seconds a step"),
        *PHASES,
        LOSS_SCALE,
        Metric("lr", "learning rate", field="lrs"),
    )
    COLUMNS = ("params", "grad_norms", "delta_norms", "weight_norms", "estimated")

    step: int
    track: int
    track_step: int
    loss: float | None
    grad_norm: float | None  # as the optimizer got it
    grad_norm_before_clip: float | None = None  # None if nothing was clipped
    delta_norm: float | None
    weight_norm: float | None = None
    delta_estimated: bool = False
    lrs: list[float | None] = []  # one a group
    weight_decays: list[float | None] = []
    loss_scale: float | None = None
    step_s: float | None = None  # since this track's last step, pauses left out
    # Where that time went. On an accelerator these are the device's own times.
    data_s: float | None = None
    forward_s: float | None = None
    backward_s: float | None = None
    optimizer_s: float | None = None
    time_s: float = 0.0
    params: list[int] = []
    grad_norms: list[float | None] = []
    delta_norms: list[float] = []
    weight_norms: list[float] = []
    estimated: list[int] = []  # ids whose delta, and maybe weight norm, come from a sample


class ManualUpdate(Columnar, tag="manual_update"):
    """How far parameters that no optimizer holds have moved since the backward of `step`."""

    PUBLIC = True
    METRICS = (DELTA_NORM,)
    COLUMNS = ("params", "delta_norms", "weight_norms", "estimated", "evaluating")

    step: int
    delta_norm: float
    delta_estimated: bool = False
    params: list[int] = []
    delta_norms: list[float] = []
    weight_norms: list[float] = []
    estimated: list[int] = []
    evaluating: list[int] = []  # ids whose modules are in eval mode
    place: Place | None = None  # of that backward


class SkippedStep(StepRecord, tag="skipped_step"):
    """A loss scale overflowed, and the weights were left alone. It is no optimizer step."""

    PUBLIC = True
    METRICS = (Metric("skipped", "", field="loss_scale"), LOSS_SCALE)

    step: int
    track: int
    loss_scale: float
    place: Place | None = None


class Logged(StepRecord, tag="log"):
    """Numbers that the script has given to a logger, or to `engine.log`."""

    PUBLIC = True
    METRICS = (Metric("log", "{name}", field="values"),)

    step: int
    values: dict[str, float]
    source: str = "engine.log"


class DeviceMemory(StepRecord, tag="device_memory"):
    PUBLIC = True
    METRICS = (
        Metric(
            "allocated_bytes",
            "device memory",
            "bytes",
            named_by="device",
            legend="{name} allocated",
        ),
        Metric("peak_bytes", "device memory", "bytes", named_by="device", legend="{name} peak"),
    )

    step: int
    device: str
    allocated_bytes: int
    peak_bytes: int


class TestStarted(Record, tag="test"):
    """The records that follow come from this pytest test."""

    __test__ = False
    PUBLIC = True

    name: str | None
