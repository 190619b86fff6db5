"""Lines up the tensors inside two modules, optimizers or collections."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch

from ...compat import modules
from ...script.numpy_values import numpy_classes

# What DDP, torch.compile and activation checkpointing put into the names of what they wrap.
_WRAPPER_NAMES = {"module", *modules.WRAPPED}
_ABSENT: Any = object()


@dataclass(frozen=True)
class Pair:
    name: str
    actual: torch.Tensor | None = None
    expected: torch.Tensor | None = None
    note: str = ""  # why the two cannot be subtracted
    owners: tuple[torch.Tensor, ...] = ()  # for optimizer state, the parameters it belongs to


def pair_up(actual: Any, expected: Any, name: str = "") -> Iterator[Pair]:
    """A difference in structure is a `Pair` with a note. Raises TypeError for other types."""
    if actual is _ABSENT or expected is _ABSENT:
        yield Pair(name, note=f"is missing from the {'first' if actual is _ABSENT else 'second'}")
    elif actual is None or expected is None or isinstance(actual, str | bytes):
        if type(actual) is not type(expected) or actual != expected:
            yield Pair(name, note=f"is {_brief(actual)} against {_brief(expected)}")
    elif _is_numeric(actual) and _is_numeric(expected):
        yield _tensor_pair(name, actual, expected)
    elif _is_optimizer(actual) and _is_optimizer(expected):
        yield from _state_pairs(actual, expected, name)
    elif all(isinstance(side, torch.nn.Module | Mapping) for side in (actual, expected)):
        first, second = _named(actual), _named(expected)
        if isinstance(actual, torch.nn.Module) or isinstance(expected, torch.nn.Module):
            second = _renamed(second, like=first)
        for key in {**first, **second}:
            sides = first.get(key, _ABSENT), second.get(key, _ABSENT)
            yield from pair_up(*sides, f"{name}.{key}" if name else str(key))
    elif _is_sequence(actual) and _is_sequence(expected):
        for index, sides in enumerate(zip_longest(actual, expected, fillvalue=_ABSENT)):
            yield from pair_up(*sides, f"{name}[{index}]")
    else:
        where = f" at {name}" if name else ""
        raise TypeError(
            "engine.compare takes two tensors, modules, optimizers or collections of them, "
            f"not {type(actual).__name__} and {type(expected).__name__}{where}"
        )


def _is_numeric(value: Any) -> bool:
    return isinstance(
        value, (torch.Tensor, int, float, complex, *numpy_classes("ndarray", "number"))
    )


def _is_optimizer(value: Any) -> bool:
    return hasattr(value, "param_groups") and hasattr(value, "state")  # wrappers are no subclass


def _is_sequence(value: Any) -> bool:
    unordered = set | frozenset | Mapping | str | bytes
    if _is_numeric(value) or isinstance(value, unordered | torch.nn.Module):
        return False
    return isinstance(value, Iterable)


def _brief(value: Any) -> str:
    return repr(value)[:40] if value is None or isinstance(value, str | bytes) else "a value"


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, numpy_classes("ndarray", "number")):
        return torch.from_numpy(sys.modules["numpy"].array(value))
    wide = torch.complex128 if isinstance(value, complex) else torch.float64
    return torch.tensor(value, dtype=None if isinstance(value, int) else wide, device="cpu")


def _tensor_pair(name: str, actual: Any, expected: Any) -> Pair:
    first, second = _as_tensor(actual), _as_tensor(expected)
    if first.shape != second.shape:
        return Pair(name, note=f"has shape {list(first.shape)} against {list(second.shape)}")
    return Pair(name, first, second)


def _named(holder: torch.nn.Module | Mapping[Any, Any]) -> dict[Any, Any]:
    """For a module, what `state_dict` would hold, without running its hooks."""
    if isinstance(holder, Mapping):
        return dict(holder)
    named = {}
    for prefix, module in holder.named_modules(remove_duplicate=False):
        for key, tensor in modules.persistent_tensors(module).items():
            named[f"{prefix}.{key}" if prefix else key] = tensor
    return named


def _renamed(named: dict[Any, Any], like: dict[Any, Any]) -> dict[Any, Any]:
    """Two modules may name the same tensors differently: one is wrapped, or a rewrite."""

    def bare(key: Any) -> str:
        return ".".join(part for part in str(key).split(".") if part not in _WRAPPER_NAMES)

    def shapes(tensors: dict[Any, Any]) -> list[Any]:
        return [getattr(tensor, "shape", None) for tensor in tensors.values()]

    names = {bare(key): key for key in like}
    renamed = {key if key in like else names.get(bare(key), key): t for key, t in named.items()}
    if renamed.keys() != like.keys() and shapes(named) == shapes(like):
        return dict(zip(like, named.values(), strict=True))
    return renamed


def _state_pairs(actual: Any, expected: Any, name: str) -> Iterator[Pair]:
    first, second = (
        [p for group in side.param_groups for p in group["params"]] for side in (actual, expected)
    )
    labels = [label for group in actual.param_groups for label in group.get("param_names", ())]
    if len(first) != len(second):
        yield Pair(name, note=f"holds {len(first)} parameters against {len(second)}")
        return
    for index, owners in enumerate(zip(first, second, strict=True)):
        label = labels[index] if len(labels) == len(first) else f"state[{index}]"
        states = actual.state.get(owners[0], {}), expected.state.get(owners[1], {})
        for pair in pair_up(*states, f"{name}.{label}" if name else label):
            yield Pair(pair.name, pair.actual, pair.expected, pair.note, owners)
