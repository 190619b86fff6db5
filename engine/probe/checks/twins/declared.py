"""`engine.compare`: twins that the script declares."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ....records.updates import TensorDistance, Twin
from ....records.wording import describe_distance
from ...compat.modes import unobserved
from ...compat.tensors import local_shard
from ...script.frames import user_place
from ...tensors.precision import PRODUCTS, Product, product_format
from ...tensors.readable import PLAIN_CLASSES, local
from ...training.context import Context, LoopView
from . import distance
from .distance import Distance, nan_first
from .pairs import Pair, pair_up

MAX_LISTED_TENSORS = 8  # a record a step; the worst few say where to look
MAX_HIGHLIGHTED = 200
_UNMEASURED = Distance(math.inf, math.inf, math.inf, 0.0)


@dataclass
class _Entry:
    name: str
    note: str
    params: list[int]
    chunks: list[torch.Tensor]
    distance: Distance = _UNMEASURED
    products: str = ""

    def summary(self) -> TensorDistance:
        return TensorDistance(
            name=self.name,
            max_abs_diff=self.distance.max_abs,
            max_rel_diff=self.distance.max_rel,
            within=self.distance.within,
            note=self.note,
        )


def measure(
    loop: LoopView | None,
    name: str,
    actual: Any,
    expected: Any,
    rtol: float | None,
    atol: float | None,
) -> Twin | None:
    """A wrong call raises. It waits for the device, since the script has asked for a verdict."""
    if not isinstance(name, str):
        raise TypeError(f"engine.compare takes a name first, not {type(name).__name__}")
    for label, tolerance in (("rtol", rtol), ("atol", atol)):
        if tolerance is not None and not (isinstance(tolerance, numbers.Real) and tolerance >= 0):
            raise ValueError(f"engine.compare: {label} must be 0 or more, not {tolerance!r}")
    pairs = list(pair_up(actual, expected))
    if not pairs and not hasattr(actual, "param_groups"):  # before its first step it has no state
        raise ValueError(f'engine.compare: "{name}" holds no tensors. Is it a spent generator?')
    entries = _entries(loop, pairs, rtol, atol)
    return (
        _twin(name, entries, step=loop.step if loop else 0, place=user_place()) if entries else None
    )


def report(context: Context, twin: Twin | None) -> None:
    if twin:
        context.emit(twin)
        if not twin.within:
            context.alarm()


def raise_if_apart(twin: Twin | None) -> None:
    if twin and not twin.within:
        lines = [describe_distance(tensor) for tensor in twin.worst if not tensor.within]
        if twin.tolerance is not None:
            lines[0] += f", where {twin.tolerance:.2g} is allowed"
        count = f"{twin.tensors_off} of {twin.tensors} tensors are out of tolerance"
        raise AssertionError("\n  ".join([f'The twins of "{twin.name}" parted: {count}', *lines]))


@unobserved
def _entries(
    loop: LoopView | None, pairs: list[Pair], rtol: float | None, atol: float | None
) -> list[_Entry]:
    kinds = _products_in_use(loop, pairs)
    entries = [_entry(loop, pair, rtol, atol, kinds) for pair in pairs]
    for entry in entries:  # only now, so that all the work is queued before the first wait
        if not entry.note:
            entry.distance = Distance.of_chunks([chunk.tolist() for chunk in entry.chunks])
    return entries


def _products_in_use(loop: LoopView | None, pairs: list[Pair]) -> Sequence[Product]:
    """cuDNN has TF32 on by default, which must not blunt a run that never calls it."""
    tensors = [t for pair in pairs for t in (pair.actual, pair.expected) if t is not None]
    models = loop.called_models if loop else []
    if not models or not product_format(tensor.device for tensor in tensors):
        return PRODUCTS
    tensors += [weight for model in models for weight in nn.Module.parameters(model)]
    layers = (layer for model in models for layer in nn.Module.modules(model))
    may_call_it = any(t.dim() > 2 for t in tensors) or any(
        isinstance(m, nn.RNNBase) for m in layers
    )
    return PRODUCTS if may_call_it else ("matmul",)


def _entry(
    loop: LoopView | None,
    pair: Pair,
    rtol: float | None,
    atol: float | None,
    kinds: Sequence[Product],
) -> _Entry:
    owners = pair.owners or [t for t in (pair.actual, pair.expected) if t is not None]
    params = [param for t in owners if loop and (param := loop.find(t))]
    name = pair.name or (params[0].name if params else "the tensor")
    if pair.owners and params and "state[" in name:
        name = f"{params[0].name}.{name.rpartition('].')[2]}"
    entry = _Entry(name, pair.note, [param.id for param in params if param.info], [])
    if pair.actual is not None and pair.expected is not None:
        actual, expected = _local(name, pair.actual, pair.expected)
        singles = (t for t in (actual, expected) if t.dtype.to_real() == torch.float32)
        entry.products = product_format((tensor.device for tensor in singles), kinds)
        entry.chunks = distance.measure(actual, expected, rtol, atol, entry.products)
    return entry


def _local(name: str, actual: torch.Tensor, expected: torch.Tensor) -> Sequence[torch.Tensor]:
    """Each rank compares its own shards: gathering them would add a collective."""
    if actual.is_meta or expected.is_meta:
        raise ValueError(f"engine.compare: {name} is on the meta device, and has no values")
    if any(type(t) in PLAIN_CLASSES and local(t) is None for t in (actual, expected)):
        raise ValueError(f"engine.compare: {name} has no values to read, as if its memory is freed")
    if getattr(actual, "placements", None) != getattr(expected, "placements", None):
        raise ValueError(
            f"engine.compare: {name} is sharded otherwise than its twin; pass its full_tensor()"
        )
    return [t if (shard := local_shard(t)) is None else shard for t in (actual, expected)]


def _twin(name: str, entries: list[_Entry], **fields: Any) -> Twin:
    ranked = sorted(entries, key=lambda e: nan_first(e.distance.over_tolerance), reverse=True)
    parted = [entry for entry in ranked if not entry.distance.within]
    measured = [entry.distance for entry in entries if not entry.note] or [_UNMEASURED]
    return Twin(
        name=name,
        max_abs_diff=max((distance.max_abs for distance in measured), key=nan_first),
        max_rel_diff=max((distance.max_rel for distance in measured), key=nan_first),
        within=not parted,
        tolerance=None if ranked[0].note else ranked[0].distance.tolerance,
        worst=[entry.summary() for entry in ranked[:MAX_LISTED_TENSORS]],
        params=[*dict.fromkeys(p for entry in parted for p in entry.params)][:MAX_HIGHLIGHTED],
        tensors=len(entries),
        tensors_off=len(parted),
        products=ranked[0].products,
        **fields,
    )
