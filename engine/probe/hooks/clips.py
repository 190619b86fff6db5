"""Sees gradients being clipped by `torch.nn.utils`, which trainers use too, or by FSDP1."""

import functools
import itertools
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from types import GeneratorType
from typing import Any

import torch

from ..compat.accelerate import observe_accelerate_clip
from ..compat.imports import after_import
from ..compat.modes import is_recording, unobserved
from ..compat.patches import Observer, Patches
from ..compat.training_calls import observe_clip_factors
from ..script.frames import user_place
from ..script.variables import is_a
from ..training.calls import Calls
from ..training.clipping import Clipping
from ..training.events import Clip

_FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel"
_ITERATORS = (GeneratorType, filter, map, itertools.chain)


def _given(args: list[Any], kwargs: dict[str, Any], position: int, name: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(name)


@dataclass(slots=True)
class _Running:
    limit: Any
    tensors: Sequence[Any] | None


class _Thread(threading.local):
    clip: _Running | None = None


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
    explain, thread = unobserved(clipping.explain), _Thread()

    def began(keyword: str, args: list[Any], kwargs: dict[str, Any]) -> _Running:
        limit = _given(args, kwargs, 1, keyword)
        clipping.called(limit)
        thread.clip = _Running(limit, _listed(_given(args, kwargs, 0, "parameters")))
        return thread.clip

    def ended(clip: _Running, _: Any = None) -> None:
        thread.clip = None
        limit = clip.limit if isinstance(clip.limit, int | float) else None
        calls.loop_call(Clip(limit, user_place(), clip.tensors))

    def failed(*_: Any) -> None:
        thread.clip = None

    def norm_known(args: list[Any], kwargs: dict[str, Any]) -> None:
        """By now `clip_grad_norm_` has made a list of its parameters."""
        tensors = _listed(_given(args, kwargs, 0, "parameters"))
        if tensors is not None and not is_recording():
            if thread.clip:
                thread.clip.tensors = tensors
            limit = _given(args, kwargs, 1, "max_norm")
            explain(tensors, limit, _given(args, kwargs, 2, "total_norm"))

    def began_with_norm(args: list[Any], kwargs: dict[str, Any]) -> _Running:
        clip = began("max_norm", args, kwargs)
        norm_known(args, kwargs)
        return clip

    def began_by_value(args: list[Any], kwargs: dict[str, Any]) -> _Running:
        clip = began("clip_value", args, kwargs)
        if args and type(args[0]) in _ITERATORS:
            # Each item is noted as torch takes it. All pass, since `append` returns None.
            seen = clip.tensors = []
            args[0] = itertools.filterfalse(seen.append, args[0])
        return clip

    utils = torch.nn.utils
    for name, before in (
        ("clip_grad_norm_", functools.partial(began, "max_norm")),
        ("clip_grad_value_", began_by_value),
        ("clip_grads_with_norm_", began_with_norm),
    ):
        if hasattr(utils, name):
            patches.observe(utils, name, Observer(before, ended, failed))
        if hasattr(utils.clip_grad, name):
            patches.set(utils.clip_grad, name, getattr(utils, name))
    observe_clip_factors(patches, Observer(norm_known))

    def accelerate_began(args: list[Any], kwargs: dict[str, Any]) -> None:
        """With no gradients, it calls none of torch's functions."""
        tensors = _listed(_given(args, kwargs, 1, "parameters"))
        if tensors is not None and not _may_have_gradients(tensors):
            ended(_Running(_given(args, kwargs, 2, "max_norm"), tensors))

    observe_accelerate_clip(patches, Observer(accelerate_began))

    def fsdp1_clipped(limit: Any, norm: Any) -> None:
        clipping.called(limit)
        if not is_recording():
            explain(None, limit, norm)

    def observe_fsdp1() -> None:
        limit = Observer(lambda args, kwargs: _given(args, kwargs, 1, "max_norm"), fsdp1_clipped)
        patches.observe(sys.modules[_FSDP1].FullyShardedDataParallel, "clip_grad_norm_", limit)

    after_import(_FSDP1, functools.partial(patches.guard.enter, observe_fsdp1))
