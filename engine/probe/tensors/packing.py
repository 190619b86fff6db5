"""Takes small CPU tensors together, since an op on each would cost more to call than to run."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...bounded import BoundedDict
from ..compat.tensors import subtract_from_each
from .readable import PLAIN_CLASSES, all_have_memory

SMALL_ELEMENTS = 1 << 14  # past this, copying costs more than a call
MAX_PACKED_ELEMENTS = 1 << 21
FEWEST_STACKED = 4  # fewer tensors of one shape are read where they are
MAX_PLANS = 128

_WIDE_ON_HOST = {(torch.float32, True), (torch.float64, True)}
_norm = torch.linalg.vector_norm
_kind = operator.attrgetter("dtype", "is_cpu")


class Plan(NamedTuple):
    """How to take any list of tensors that have these sizes. The lists hold indices."""

    sizes: tuple[int, ...]
    singles: list[int]
    stacks: list[list[int]]
    others: list[int]  # too large, or not plain
    places: list[int] | None  # of each tensor among those three. None if all are singles.


_plans: BoundedDict[tuple[int, ...], Plan] = BoundedDict(MAX_PLANS)


class Packed:
    __slots__ = ("parts", "plan")

    def __init__(self, plan: Plan, parts: Any) -> None:
        """`parts` are the singles, and then a copy of each stack with a row for each tensor."""
        self.plan, self.parts = plan, parts

    def keep(self) -> None:
        """From now on, a write to the originals does not show here."""
        count = len(self.plan.singles)
        self.parts = [*map(Tensor.clone, self.parts[:count]), *self.parts[count:]]

    def subtract(self, other: "Packed") -> None:
        subtract_from_each(self.parts, other.parts)

    def piece(self, index: int) -> Tensor | None:
        """One of the tensors, perhaps flattened."""
        singles = self.plan.singles
        for stack, rows in zip(self.plan.stacks, self.parts[len(singles) :], strict=True):
            if index in stack:
                return rows[stack.index(index)]
        return self.parts[singles.index(index)] if index in singles else None

    def norms(self) -> list[Any]:
        """In the order of all the tensors, with None for the `others`."""
        plan, parts = self.plan, self.parts
        if plan.places is None:
            return list(map(Tensor.item, map(_norm, parts)))
        count = len(plan.singles)
        norms: list[Any] = list(map(Tensor.item, map(_norm, parts[:count])))
        for rows in parts[count:]:
            norms += _norm(rows, 2, 1).tolist()
        norms += [None] * len(plan.others)
        return list(map(norms.__getitem__, plan.places))


def pack(tensors: Sequence[Any], like: Plan | None = None) -> Packed | None:
    """The small ones. None unless they are plain, dense, on the CPU, and fit `like`."""
    if not PLAIN_CLASSES.issuperset(map(type, tensors)):
        sizes = tuple(t.numel() if type(t) in PLAIN_CLASSES else 0 for t in tensors)
    elif tensors and tensors[0].is_cpu:
        sizes = tuple(map(Tensor.numel, tensors))
    else:
        return None
    if like and like.sizes != sizes:
        return None
    plan = like or _plans.get(sizes) or _make_plan(sizes, tensors)
    parts = tensors if plan.places is None else _parts(plan, tensors)
    if not (parts and all_have_memory(parts)):
        return None
    if _WIDE_ON_HOST.issuperset(map(_kind, parts)):
        return Packed(plan, parts)
    if all(part.is_cpu and part.is_floating_point() for part in parts):
        return Packed(plan, [p if p.dtype is torch.float64 else p.float() for p in parts])
    return None


def _parts(plan: Plan, tensors: Sequence[Tensor]) -> list[Tensor]:
    parts = list(map(tensors.__getitem__, plan.singles))
    for indices in plan.stacks:
        group = list(map(tensors.__getitem__, indices))
        if not (group[0].is_cpu and all_have_memory(group)):
            return []
        try:
            parts.append(_stacked(group))
        except RuntimeError:  # they are on several devices
            return []
    return parts


def _stacked(group: list[Tensor]) -> Tensor:
    try:
        return torch.stack(group).reshape(len(group), -1)
    except RuntimeError:  # the plan was made for tensors of the same sizes in other shapes
        return torch.stack([tensor.reshape(-1) for tensor in group])


def _make_plan(sizes: tuple[int, ...], tensors: Sequence[Tensor]) -> Plan:
    by_shape: dict[Any, list[int]] = {}
    others, room = [], MAX_PACKED_ELEMENTS
    for index, size in enumerate(sizes):
        if 0 < size <= min(SMALL_ELEMENTS, room) and not tensors[index].is_nested:
            by_shape.setdefault(tensors[index].shape, []).append(index)
            room -= size
        else:
            others.append(index)
    stacks = [group for group in by_shape.values() if len(group) >= FEWEST_STACKED]
    singles = sorted(i for group in by_shape.values() if len(group) < FEWEST_STACKED for i in group)
    order = [*singles, *itertools.chain(*stacks), *others]
    places = sorted(range(len(order)), key=order.__getitem__) if stacks or others else None
    _plans[sizes] = plan = Plan(sizes, singles, stacks, others, places)
    return plan
