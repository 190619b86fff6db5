"""Sees checkpoints being read, and their weights and optimizer states being put in place."""

import functools
import sys
from collections.abc import Collection
from typing import Any

import torch

from ..compat import pretrained
from ..compat.imports import after_import
from ..compat.patches import Observer, Patches, argument
from ..script.frames import user_place
from ..script.variables import is_a
from ..training.calls import Calls
from ..training.checkpoints import saved_optimizer
from ..training.events import FileLoad, OptimizerLoad, WeightsLoad


def _owner_and_state(args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    return (args[0], argument(args, kwargs, 1, "state_dict")) if args else None


def install(patches: Patches, calls: Calls) -> None:
    def file_loaded(_: Any, content: Any) -> None:
        if is_a(content, dict):
            calls.loop_call(FileLoad(content))

    def weights_loaded(call: tuple[Any, Any], keys: Any) -> None:
        module, given = call
        given = given if is_a(given, dict) else None
        missing, unexpected = (getattr(keys, f"{k}_keys", ()) for k in ("missing", "unexpected"))
        calls.loop_call(WeightsLoad(module, given, missing, unexpected, user_place()))

    def optimizer_loaded(call: tuple[Any, Any], _: Any) -> None:
        if saved := saved_optimizer(call[1]):
            calls.loop_call(OptimizerLoad(call[0], saved, user_place()))

    def pretrained_loaded(model: Any, missing: Collection[str], unused: Collection[str]) -> None:
        if is_a(model, torch.nn.Module):
            calls.loop_call(WeightsLoad(model, None, missing, unused, user_place()))

    def observe_transformers() -> None:
        pretrained.observe_pretrained(patches, sys.modules[pretrained.MODULE], pretrained_loaded)

    patches.observe(torch, "load", Observer(lambda *_: True, file_loaded))
    for owner, after in (
        (torch.nn.Module, weights_loaded),
        (torch.optim.Optimizer, optimizer_loaded),
    ):
        patches.observe(owner, "load_state_dict", Observer(_owner_and_state, after))
    after_import(pretrained.MODULE, functools.partial(patches.guard.enter, observe_transformers))
