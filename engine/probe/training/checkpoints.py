"""Reads state dicts: where their tensors lie, and what they say of an optimizer."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..compat import modules
from ..script.naming import join
from ..script.variables import is_a
from ..tensors.readable import PLAIN_CLASSES, local

MAX_DEPTH = 4  # of a checkpoint's nested dicts and lists
MAX_ITEMS = 20_000  # that are looked at in one checkpoint; more would be a data set


class SavedOptimizer(NamedTuple):
    """An optimizer's state dict. The rates are its first group's."""

    params: int
    state: dict[Any, Any]  # of one parameter; empty if it never stepped, or keeps none
    lr: float | None
    initial_lr: float | None  # a scheduler puts it there


def saved_optimizer(value: Any) -> SavedOptimizer | None:
    if not is_a(value, dict):
        return None
    states, groups = dict.get(value, "state"), dict.get(value, "param_groups")
    if not (is_a(states, dict) and type(groups) is list and groups):
        return None
    if not all(type(group) is dict and type(group.get("params")) is list for group in groups):
        return None
    rates = (groups[0].get(key) for key in ("lr", "initial_lr"))
    lr, initial_lr = (float(rate) if isinstance(rate, float) else None for rate in rates)
    params = sum(len(group["params"]) for group in groups)
    return SavedOptimizer(params, first_state(states), lr, initial_lr)


def first_state(states: Any) -> dict[Any, Any]:
    """Of an optimizer's states by parameter, the first that holds anything."""
    dicts = (state for state in dict.values(states) if type(state) is dict)
    return next((state for state in dicts if any(v is not None for v in state.values())), {})


def contents(checkpoint: Any) -> Iterator[Any]:
    """It, and all that it holds in dicts and lists, the shallowest first."""
    found = [(checkpoint, 0)]
    for value, depth in found:
        yield value
        if depth < MAX_DEPTH and (is_a(value, dict) or type(value) in (list, tuple)):
            items = dict.values(value) if is_a(value, dict) else value
            found += ((item, depth + 1) for item in itertools.islice(items, MAX_ITEMS - len(found)))


def storage_of(value: Any) -> torch.UntypedStorage | None:
    """It stands for a loaded tensor under any later name. A weak reference to the tensor itself
    would break `swap_tensors`."""
    is_dense = type(value) in PLAIN_CLASSES and value.layout is torch.strided
    return value.untyped_storage() if is_dense and local(value) is not None else None


def tensors_by_key(module: nn.Module) -> dict[str, Tensor]:
    """As `state_dict`, but it runs no hook, and gives the module's own tensors."""
    found = {}
    waiting = [("", module, {id(module)})]  # each with the modules above it, against a cycle
    for path, part, above in waiting:
        found.update({join(path, k): t for k, t in modules.persistent_tensors(part).items()})
        for name, child in modules.children(part).items():
            if child is not None and id(child) not in above:
                waiting.append((join(path, name), child, above | {id(child)}))
    return found
