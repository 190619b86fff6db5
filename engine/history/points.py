"""Which numbers of a record are charted, and in which series."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ..records.base import Record
from ..records.loop import Backward, DeviceMemory, Logged, ManualUpdate, SkippedStep, Step
from ..records.updates import Twin, UpdateChecked

Metric = Literal[
    "loss",
    "grad_norm",
    "saved_bytes",  # `name` lists the other tracks that the backward reached
    "delta_norm",
    "weight_norm",
    "lr",  # `name` is the group's index
    "step_s",
    "loss_scale",
    "skipped",  # a point, at the scale, for each step that GradScaler skipped
    "update_error",  # the worst error over its tolerance
    "log",  # `name` is the logged name
    "twin",  # `name` is the twins'
    "twin_tolerance",
    "paired_twin",  # an estimate, whose x axis is `track_step`
    "allocated_bytes",  # `name` is the device
    "peak_bytes",
]
MAX_GROUPS = 16  # layer-wise decay makes hundreds, and a chart can tell few lines apart


class SeriesKey(NamedTuple):
    metric: str
    rank: int = 0
    track: int | None = None  # None: no optimizer is involved
    name: str = ""


class Point(NamedTuple):
    step: int
    value: float  # may be NaN or Inf


class Bucket(NamedTuple):
    """Steps `first` to `last`. The figures are over the finite values, and None without any."""

    first: int
    last: int
    low: float | None
    high: float | None
    mean: float | None
    non_finite: Point | None  # the first NaN or Inf


# Plain tuples hash like `SeriesKey`, and cost a fifth as much to make.
Key = tuple[str, int, int | None, str]
Sample = tuple[Key, int, float | None]


def samples(record: Record) -> Iterator[Sample]:
    """The series, the step and the value, which may be missing."""
    rank = record.rank
    if isinstance(record, Step):
        step, track = record.step, record.track
        yield ("loss", rank, track, ""), step, record.loss
        yield ("grad_norm", rank, track, ""), step, record.grad_norm
        yield ("delta_norm", rank, track, ""), step, record.delta_norm
        yield ("weight_norm", rank, track, ""), step, record.weight_norm
        yield ("step_s", rank, track, ""), step, record.step_s
        yield ("loss_scale", rank, track, ""), step, record.loss_scale
        for group, lr in enumerate(record.lrs[:MAX_GROUPS]):
            yield ("lr", rank, track, str(group)), step, lr
    elif isinstance(record, Backward):
        yield from _backward_samples(record)
    elif isinstance(record, ManualUpdate):
        yield ("delta_norm", rank, None, ""), record.step, record.delta_norm
    elif isinstance(record, SkippedStep):
        yield ("skipped", rank, record.track, ""), record.step, record.loss_scale
        yield ("loss_scale", rank, record.track, ""), record.step, record.loss_scale
    elif isinstance(record, UpdateChecked):
        ratios = [g.error_ratio for g in record.groups if g.error_ratio is not None]
        yield ("update_error", rank, record.track, ""), record.step, max(ratios, default=None)
    elif isinstance(record, Logged):
        for name, value in record.values.items():
            yield ("log", rank, None, name), record.step, value
    elif isinstance(record, Twin) and record.declared:
        yield ("twin", rank, None, record.name), record.step, record.max_abs_diff
        yield ("twin_tolerance", rank, None, record.name), record.step, record.tolerance
    elif isinstance(record, Twin):
        x = record.step if record.track_step is None else record.track_step
        yield ("paired_twin", rank, None, record.name), x, record.max_abs_diff
    elif isinstance(record, DeviceMemory):
        yield ("allocated_bytes", rank, None, record.device), record.step, record.allocated_bytes
        yield ("peak_bytes", rank, None, record.device), record.step, record.peak_bytes


def _backward_samples(record: Backward) -> Iterator[Sample]:
    rank, step, tracks = record.rank, record.step, record.tracks
    if not tracks:
        yield ("loss", rank, None, ""), step, record.loss
        yield ("grad_norm", rank, None, ""), step, record.grad_norm
        yield ("saved_bytes", rank, None, ""), step, record.saved_bytes
        return
    others = ",".join(map(str, tracks[1:MAX_GROUPS]))
    yield ("saved_bytes", rank, tracks[0], others), step, record.saved_bytes
    # A run that pauses or dies before the update has no `Step` to carry the mark.
    if record.loss is not None and not math.isfinite(record.loss):
        yield ("loss", rank, tracks[0], ""), step, record.loss
    norm = record.grad_norm
    if norm is not None and not math.isfinite(norm) and record.loss_scale is None:
        yield ("grad_norm", rank, tracks[0], ""), step, norm
