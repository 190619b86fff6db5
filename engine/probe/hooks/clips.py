"""Sees gradients being clipped by `torch.nn.utils`, which trainers use too, or by FSDP1."""

import functools
import sys
from typing import Any

import torch

from ..compat.imports import after_import
from ..compat.modes import is_recording, unobserved
from ..compat.patches import Observer, Patches
from ..compat.training_calls import observe_clip_factors
from ..script.frames import user_place
from ..training.calls import Calls
from ..training.clipping import Clipping
from ..training.events import Clip

_FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel"


def _given(args: list[Any], kwargs: dict[str, Any], position: int, name: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(name)


def install(patches: Patches, calls: Calls, clipping: Clipping) -> None:
    explain = unobserved(clipping.explain)

    def called(keyword: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        limit = _given(args, kwargs, 1, keyword)
        clipping.called(limit)
        calls.loop_call(Clip(limit if isinstance(limit, int | float) else None, user_place()))

    def norm_known(args: list[Any], kwargs: dict[str, Any]) -> None:
        tensors = _given(args, kwargs, 0, "parameters")
        if type(tensors) in (list, tuple) and not is_recording():  # a generator is left alone
            limit = _given(args, kwargs, 1, "max_norm")
            explain(tensors, limit, _given(args, kwargs, 2, "total_norm"))

    def called_with_norm(args: list[Any], kwargs: dict[str, Any]) -> None:
        called("max_norm", args, kwargs)
        norm_known(args, kwargs)

    utils = torch.nn.utils
    for name, before in (
        ("clip_grad_norm_", functools.partial(called, "max_norm")),
        ("clip_grad_value_", functools.partial(called, "clip_value")),
        ("clip_grads_with_norm_", called_with_norm),
    ):
        if hasattr(utils, name):
            patches.observe(utils, name, Observer(before))
        if hasattr(utils.clip_grad, name):
            patches.set(utils.clip_grad, name, getattr(utils, name))
    observe_clip_factors(patches, Observer(norm_known))

    def fsdp1_clipped(limit: Any, norm: Any) -> None:
        clipping.called(limit)
        if not is_recording():
            explain(None, limit, norm)

    def observe_fsdp1() -> None:
        limit = Observer(lambda args, kwargs: _given(args, kwargs, 1, "max_norm"), fsdp1_clipped)
        patches.observe(sys.modules[_FSDP1].FullyShardedDataParallel, "clip_grad_norm_", limit)

    after_import(_FSDP1, functools.partial(patches.guard.enter, observe_fsdp1))
