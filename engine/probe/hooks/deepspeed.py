"""Follows DeepSpeed: its flat master weights, loss scale and clipping, and the steps it skips."""

import functools
import sys
import weakref
from typing import Any

import torch

from ..compat import deepspeed
from ..compat.imports import after_import
from ..compat.modes import unobserved
from ..compat.patches import Observer, Patches
from ..training.state import LoopState
from ..training.steps import Steps
from .safe_point import SafePoint


def install(patches: Patches, state: LoopState, steps: Steps, safe_point: SafePoint) -> None:
    def adopt(known: weakref.ref[Any]) -> None:
        if (engine := known()) is not None:
            parts = list(deepspeed.partitions(engine))
            state.tracks.adopt(deepspeed.inner_optimizer(engine), parts)

    def built(engine: Any, _: Any) -> None:
        state.tracks.on_settle.append(functools.partial(adopt, weakref.ref(engine)))

    def before_step(args: list[Any], _: Any) -> tuple[Any, int]:
        state.clipping.ask_library = functools.partial(deepspeed.clipping, args[0])
        return args[0], args[0].skipped_steps

    def step_left(*_: Any) -> None:
        state.clipping.ask_library = None

    def after_step(token: tuple[Any, int], _: Any) -> None:
        step_left()
        engine, skipped = token
        if engine.skipped_steps > skipped:
            for track in state.tracks:
                if track.optimizer() is deepspeed.inner_optimizer(engine):
                    steps.skip(track)
            safe_point("backward")

    @unobserved
    def after_scale(args: list[Any], scaled: torch.Tensor) -> None:
        scaler, loss = args
        if scaler.dynamic or scaler.loss_scale != 1:
            scale = torch.tensor(scaler.loss_scale, dtype=torch.float64, device="cpu")
            state.scaling.mark(loss, scaled, scale, by_grad_scaler=False)

    def observe() -> None:
        engine = sys.modules[deepspeed.ENGINE].DeepSpeedEngine
        patches.observe(engine, "__init__", Observer(lambda args, _: args[0], built))
        patches.observe(engine, "step", Observer(before_step, after_step, step_left))
        # Without this method, the scale is found in the graph like any other.
        scaler: Any = getattr(sys.modules.get(deepspeed.SCALERS), "LossScalerBase", None)
        if hasattr(scaler, "scale_loss"):
            given = Observer(lambda args, kwargs: [*args, *kwargs.values()], after_scale)
            patches.observe(scaler, "scale_loss", given)

    after_import(deepspeed.ENGINE, functools.partial(patches.guard.enter, observe))
