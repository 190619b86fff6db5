"""Takes small CPU tensors together, since an op on each would cost more to call than to run."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...bounded import BoundedDict
from .readable import PLAIN_CLASSES, all_have_memory

SMALL_ELEMENTS = 1 << 14  # past this, copying costs more than a call
MAX_PACKED_ELEMENTS = 1 << 21
FEWEST_STACKED = 4  # fewer tensors of one shape are read where they are
STACK_ELEMENTS = 1 << 17  # at most, so that a stack stays in the cache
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

    def spread(self, norms: list[Any]) -> list[Any]:
        """Those of the singles and stacks in the order of all, with None for the `others`."""
        if self.places is None:
            return norms
        norms += [None] * len(self.others)
        return list(map(norms.__getitem__, self.places))


_plans: BoundedDict[tuple[int, ...], Plan] = BoundedDict(MAX_PLANS)


class Unpackable(RuntimeError):
    """Some small tensor is not plain, dense and on the CPU, or is not as its copy was."""


def small_norms(tensors: Sequence[Any]) -> tuple[list[Any], Sequence[int]]:
    """The norms, and the indices of those that are left to be read one by one."""
    if len(tensors) == 1:  # as where each parameter has an optimizer of its own
        (only,) = tensors
        is_small = type(only) is Tensor and 0 < only.numel() <= SMALL_ELEMENTS
        if is_small and _kind(only) in _WIDE_ON_HOST and all_have_memory(tensors):
            return [_norm(only).item()], ()
    if plan := plan_for(tensors):
        try:
            norms = list(map(Tensor.item, map(_norm, _singles(plan, tensors))))
            for indices in plan.stacks:
                norms += _norm(_stack(indices, tensors), 2, 1).tolist()
            return plan.spread(norms), plan.others
        except Unpackable:
            pass
    return [None] * len(tensors), range(len(tensors))


class SmallCopies:
    __slots__ = ("_singles", "_stacks", "plan")

    def __init__(self, plan: Plan, tensors: Sequence[Tensor]) -> None:
        self.plan = plan
        self._singles = list(map(Tensor.clone, _singles(plan, tensors)))
        self._stacks = [_stack(indices, tensors) for indices in plan.stacks]

    def subtract(self, tensors: Sequence[Tensor]) -> tuple[list[Any], list[Any]]:
        """Gives the norms of the differences, which it keeps, and those of the tensors."""
        plan = self.plan
        if _sizes(tensors) != plan.sizes:
            raise Unpackable
        singles = _singles(plan, tensors)
        deltas = list(map(Tensor.item, map(_norm, map(Tensor.sub_, self._singles, singles))))
        norms = list(map(Tensor.item, map(_norm, singles)))
        for indices, before in zip(plan.stacks, self._stacks, strict=True):
            now = _stack(indices, tensors)
            norms += _norm(now, 2, 1).tolist()
            deltas += _norm(before.sub_(now), 2, 1).tolist()
        return plan.spread(deltas), plan.spread(norms)

    def piece(self, index: int) -> Tensor | None:
        """One of the copies, perhaps flattened."""
        for indices, rows in zip(self.plan.stacks, self._stacks, strict=True):
            if index in indices:
                return rows[indices.index(index)]
        return dict(zip(self.plan.singles, self._singles, strict=True)).get(index)


def plan_for(tensors: Sequence[Any]) -> Plan | None:
    """None for a list that begins on an accelerator."""
    if not tensors or (type(tensors[0]) in PLAIN_CLASSES and not tensors[0].is_cpu):
        return None
    sizes = _sizes(tensors)
    return _plans.get(sizes) or _make_plan(sizes, tensors)


def _sizes(tensors: Sequence[Any]) -> tuple[int, ...]:
    if PLAIN_CLASSES.issuperset(map(type, tensors)):
        return tuple(map(Tensor.numel, tensors))
    return tuple(t.numel() if type(t) in PLAIN_CLASSES else 0 for t in tensors)


def _singles(plan: Plan, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    singles = tensors if plan.places is None else list(map(tensors.__getitem__, plan.singles))
    if singles and not all_have_memory(singles):
        raise Unpackable
    return singles if _WIDE_ON_HOST.issuperset(map(_kind, singles)) else list(map(_wide, singles))


def _stack(indices: list[int], tensors: Sequence[Tensor]) -> Tensor:
    """A copy with a row for each of these."""
    group = list(map(tensors.__getitem__, indices))
    if not (group[0].is_cpu and all_have_memory(group)):
        raise Unpackable
    try:
        return _wide(torch.stack(group).reshape(len(group), -1))
    except RuntimeError:  # the plan was made for other shapes, or they are on several devices
        return torch.stack([_wide(tensor).reshape(-1) for tensor in group])


def _wide(tensor: Tensor) -> Tensor:
    if _kind(tensor) in _WIDE_ON_HOST:
        return tensor
    if not (tensor.is_cpu and tensor.is_floating_point()):
        raise Unpackable
    return tensor.float()


def _make_plan(sizes: tuple[int, ...], tensors: Sequence[Tensor]) -> Plan:
    by_shape: dict[Any, list[int]] = {}
    others, room = [], MAX_PACKED_ELEMENTS
    for index, size in enumerate(sizes):
        if 0 < size <= min(SMALL_ELEMENTS, room) and not tensors[index].is_nested:
            by_shape.setdefault(tensors[index].shape, []).append(index)
            room -= size
        else:
            others.append(index)
    stacks = [
        group[start : start + rows]
        for group in by_shape.values()
        if len(group) >= FEWEST_STACKED
        for rows in [STACK_ELEMENTS // sizes[group[0]]]
        for start in range(0, len(group), rows)
    ]
    singles = sorted(i for group in by_shape.values() if len(group) < FEWEST_STACKED for i in group)
    order = [*singles, *itertools.chain(*stacks), *others]
    places = sorted(range(len(order)), key=order.__getitem__) if stacks or others else None
    _plans[sizes] = plan = Plan(sizes, singles, stacks, others, places)
    return plan
