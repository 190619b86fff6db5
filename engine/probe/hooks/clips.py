"""Sees gradients being clipped by `torch.nn.utils`, which trainers use too, or by FSDP1."""

import functools
import itertools
import sys
from collections.abc import Sequence
from types import GeneratorType
from typing import Any

import torch

from ..compat.accelerate import observe_accelerate_clip
from ..compat.imports import after_import
from ..compat.modes import is_recording, unobserved
from ..compat.patches import Observer, Patches, argument
from ..compat.training_calls import observe_clip_factors
from ..script.frames import PlaceFinder
from ..script.variables import is_a
from ..training.calls import Calls
from ..training.clipping import Clipping
from ..training.events import Clip

_FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel"
_NUMBERS = (int, float)
_ITERATORS = (GeneratorType, filter, map, itertools.chain)


def _listed(parameters: Any) -> Sequence[Any] | None:
    """None for an iterator, which must be left for the script's own call."""
    if type(parameters) in (list, tuple):
        return parameters
    return [parameters] if is_a(parameters, torch.Tensor) else None


@unobserved
def _may_have_gradients(tensors: Sequence[Any]) -> bool:
    """To read `.grad` of a tensor that is no leaf would give a warning."""
    return any(not tensor.is_leaf or tensor.grad is not None for tensor in tensors)


def install(patches: Patches, calls: Calls, clipping: Clipping) -> None:
    explain, find_place = unobserved(clipping.explain), PlaceFinder().find

    def tell(given: tuple[Any, Sequence[Any] | None], norm: Any = None) -> None:
        limit, tensors = given
        if is_recording():
            return
        if tensors is not None and norm is not None:
            explain(tensors, limit, norm)
        calls.clipped(Clip(limit if isinstance(limit, _NUMBERS) else None, find_place(), tensors))

    def by_norm(args: list[Any], kwargs: dict[str, Any]) -> None:
        clipping.called(limit := argument(args, kwargs, 1, "max_norm"))
        tensors = _listed(argument(args, kwargs, 0, "parameters"))
        tell((limit, tensors), argument(args, kwargs, 2, "total_norm"))

    def began(name: str, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Gives the limit, which has that name, and the tensors."""
        clipping.called(limit := argument(args, kwargs, 1, name))
        if not args or type(args[0]) not in _ITERATORS:
            return limit, _listed(argument(args, kwargs, 0, "parameters"))
        # Each item is noted as torch takes it. All pass, since `append` returns None.
        seen: list[Any] = []
        args[0] = itertools.filterfalse(seen.append, args[0])
        return limit, seen

    by_value = Observer(functools.partial(began, "clip_value"), tell)
    observers = {"clip_grad_value_": by_value, "clip_grads_with_norm_": Observer(by_norm)}
    # Halfway through, `clip_grad_norm_` has made a list of its parameters, and knows their norm.
    if not observe_clip_factors(patches, Observer(by_norm)):
        observers["clip_grad_norm_"] = Observer(functools.partial(began, "max_norm"), tell)
    utils = torch.nn.utils
    for name, observer in observers.items():
        if hasattr(utils, name):
            patches.observe(utils, name, observer)
        if hasattr(utils.clip_grad, name):
            patches.set(utils.clip_grad, name, getattr(utils, name))

    def accelerate_began(args: list[Any], kwargs: dict[str, Any]) -> None:
        """With no gradients, it calls none of torch's functions."""
        tensors = _listed(argument(args, kwargs, 1, "parameters"))
        if tensors is not None and not _may_have_gradients(tensors):
            tell((argument(args, kwargs, 2, "max_norm"), tensors))

    observe_accelerate_clip(patches, Observer(accelerate_began))

    def fsdp1_clipped(limit: Any, norm: Any) -> None:
        clipping.called(limit)
        if not is_recording():
            explain(None, limit, norm)

    def observe_fsdp1() -> None:
        limit = Observer(lambda args, kwargs: argument(args, kwargs, 1, "max_norm"), fsdp1_clipped)
        patches.observe(sys.modules[_FSDP1].FullyShardedDataParallel, "clip_grad_norm_", limit)

    after_import(_FSDP1, functools.partial(patches.guard.enter, observe_fsdp1))
