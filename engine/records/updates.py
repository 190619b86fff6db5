"""Updates checked against their rule, and twins against each other."""

from typing import Literal

from .base import Part, Place, Record


class GroupCheck(Part, frozen=True, kw_only=True):
    group: int
    state: Literal["checked", "mismatch", "unchecked"]
    expected_norm: float | None = None  # L2 of the update over the sampled elements
    actual_norm: float | None = None
    error_ratio: float | None = None  # the worst error over its tolerance
    reason: str = ""  # why it is unchecked


class UpdateChecked(Record, frozen=True, kw_only=True, tag="update_check"):
    step: int
    track: int
    groups: list[GroupCheck]


class TensorDistance(Part, frozen=True, kw_only=True):
    name: str
    max_abs_diff: float
    max_rel_diff: float
    within: bool = True


class Twin(Record, frozen=True, kw_only=True, tag="twin"):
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
    place: Place | None = None
