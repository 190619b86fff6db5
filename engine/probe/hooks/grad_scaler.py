"""Follows GradScaler: which losses it scales, which gradients it unscales, which steps it skips."""

import functools
import sys
from typing import Any

import torch

from ..compat.imports import after_import
from ..compat.modes import is_recording, unobserved
from ..compat.patches import Observer, Patches
from ..compat.training_calls import loss_scale
from ..training.state import LoopState
from ..training.steps import Steps
from .safe_point import SafePoint

_SHARDED = "torch.distributed.fsdp.sharded_grad_scaler"  # its scaler overrides some methods


def install(patches: Patches, state: LoopState, steps: Steps, safe_point: SafePoint) -> None:
    def given(args: list[Any], kwargs: dict[str, Any], keyword: str) -> Any:
        return args[1] if len(args) > 1 else kwargs.get(keyword)

    def before_scale(args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        return args[0], given(args, kwargs, "outputs")

    @unobserved
    def after_scale(token: tuple[Any, Any], scaled: Any) -> None:
        scaler, losses = token
        if (scale := loss_scale(scaler)) is not None:
            is_many = isinstance(scaled, list | tuple)
            for loss, product in (
                zip(losses, scaled, strict=True) if is_many else [(losses, scaled)]
            ):
                if isinstance(product, torch.Tensor):
                    state.scaling.mark(loss, product, scale, by_grad_scaler=True)

    @unobserved
    def before_unscale(args: list[Any], kwargs: dict[str, Any]) -> None:
        if track := state.tracks.behind(given(args, kwargs, "optimizer")):
            state.scaling.unscaled.add(track)

    def before_step(args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, int] | None:
        if loss_scale(args[0]) is None or is_recording():
            return None
        return given(args, kwargs, "optimizer"), steps.attempts

    def after_step(token: tuple[Any, int], _: Any) -> None:
        optimizer, attempts = token
        if steps.attempts == attempts and (track := unobserved(state.tracks.behind)(optimizer)):
            steps.skip(track)
            safe_point("backward")

    observers = {
        "scale": Observer(before_scale, after_scale),
        "unscale_": Observer(before_unscale),
        "step": Observer(before_step, after_step),
    }

    def observe(scaler: type) -> None:
        for name in observers.keys() & vars(scaler).keys():
            patches.observe(scaler, name, observers[name])

    def observe_sharded() -> None:
        observe(sys.modules[_SHARDED].ShardedGradScaler)

    observe(torch.amp.GradScaler)
    after_import(_SHARDED, functools.partial(patches.guard.enter, observe_sharded))
