"""Updates checked against their rule, and twins against each other."""

from collections.abc import Hashable, Iterator
from typing import Literal

from .base import Metric, Part, Place, Record, Sample, StepRecord


class GroupCheck(Part):
    group: int
    state: Literal["checked", "mismatch", "unchecked"]
    expected_norm: float | None = None  # L2 of the update over the sampled elements
    actual_norm: float | None = None
    error_ratio: float | None = None  # the worst error over its tolerance
    reason: str = ""  # why it is unchecked


class UpdateChecked(StepRecord, tag="update_check"):
    METRICS = (Metric("update_error", "update error / tolerance", field="worst_error_ratio"),)

    step: int
    track: int
    groups: list[GroupCheck]
    checked_updates: int = 0  # updates of one parameter in one step, so far on this track
    updates: int = 0  # of how many
    is_variant: bool = False  # its class has proved to follow a rule of its own

    @property
    def worst_error_ratio(self) -> float | None:
        return max((g.error_ratio for g in self.groups if g.error_ratio is not None), default=None)

    def identity(self) -> Hashable:
        return self.rank, self.track


class UpdateMismatch(Record, tag="update_mismatch"):
    """Parameters whose step departed from the rule, with the worst element of the first."""

    step: int
    track: int
    optimizer: str  # the class's name
    algorithm: str
    known: bool  # an installed class or a registered oracle, not a match by name
    group: str
    params: list[int]
    quantity: str  # "weight", or a key of the optimizer's state
    expected: float
    actual: float
    tolerance: float
    before: float | None = None
    element: list[int] | None = None
    elements_off: int = 0
    elements: int = 0  # sampled from the first parameter
    also: list[str] = []  # the other quantities that are off
    slip: str = ""  # the known mistake that reproduces the numbers
    kernel: str = ""  # such as "fused, bfloat16, cpu"
    place: Place | None = None


class UpdatesLost(Record, tag="updates_lost"):
    """Low-precision weights that rounding has kept in place since `step`. Worst first."""

    step: int
    track: int
    dtype: str
    params: list[int]
    shares: list[float]  # of the movement that the rule asked for
    typical_update: float  # of the first parameter
    typical_spacing: float  # between neighbouring values of its dtype, at its weights
    place: Place | None = None


class StaleModel(Record, tag="stale_model"):
    """Model tensors that have stood still since `step` while their master weights moved away."""

    step: int
    track: int
    params: list[int]
    steps: int
    max_abs_diff: float
    place: Place | None = None


class TensorDistance(Part):
    name: str
    max_abs_diff: float
    max_rel_diff: float
    within: bool = True
    note: str = ""  # why it could not be measured: one side lacks it, or the shapes differ


class Twin(StepRecord, tag="twin"):
    PUBLIC = True
    METRICS = (
        Metric("twin", "{name}", legend="distance", log_scale=True),
        Metric("twin_tolerance", "{name}"),
        Metric("paired_twin", "", legend="distance"),
    )

    name: str
    step: int
    max_abs_diff: float
    max_rel_diff: float | None = None
    declared: bool = True  # by `engine.compare`; else paired by equal first weights, and estimated
    track_step: int | None = None  # the x axis of a pair that was not declared
    within: bool = True
    tolerance: float | None = None  # atol + rtol * |reference| at the worst element
    worst: list[TensorDistance] = []  # worst first, a bounded number
    params: list[int] = []  # those out of tolerance
    tensors: int = 0  # how many were compared
    tensors_off: int = 0
    products: str = ""  # "tf32" or "bf16", if the worst tensor's device may multiply in that
    place: Place | None = None

    def identity(self) -> Hashable:
        return self.rank, self.name

    def points(self) -> Iterator[Sample]:
        distance, tolerance, paired = ((m.key, self.rank, None, self.name) for m in self.METRICS)
        if self.declared:
            yield distance, self.step, self.max_abs_diff
            yield tolerance, self.step, self.tolerance
        else:
            x = self.step if self.track_step is None else self.track_step
            yield paired, x, self.max_abs_diff
