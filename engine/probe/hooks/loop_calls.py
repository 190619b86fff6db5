"""Sees the loop's other calls: clearing gradients, `eval()`, saving."""

from collections.abc import Callable
from typing import Any

import torch

from ..compat.patches import Observer, Patches, argument
from ..compat.training_calls import observe_functions
from ..script.frames import user_frame, user_place
from ..training.calls import Calls
from ..training.events import FunctionCall, Save, ScaleRead, SwitchToEval


def install(
    patches: Patches, calls: Calls, note_written: Callable[[object], None], with_functions: bool
) -> None:
    def switch_to_eval(args: list[Any], _: Any) -> None:
        frame = user_frame()
        calls.loop_call(SwitchToEval(args[0], user_place(), frame and frame.f_code))

    def save(args: list[Any], kwargs: dict[str, Any]) -> None:
        note_written(argument(args, kwargs, 1, "f"))
        calls.loop_call(Save(args[0] if args else kwargs.get("obj")))

    def applied(function: Any, arguments: Any, keywords: dict[str, Any]) -> None:
        if torch.is_grad_enabled():
            calls.loop_call(FunctionCall(function, arguments, keywords))

    for owner in (torch.optim.Optimizer, torch.nn.Module):
        patches.observe(owner, "zero_grad", Observer(lambda *_: calls.gradients_cleared()))
    scale_read = Observer(lambda *_: calls.loop_call(ScaleRead()))
    patches.observe(torch.amp.GradScaler, "get_scale", scale_read)
    patches.observe(torch.nn.Module, "eval", Observer(switch_to_eval))
    patches.observe(torch, "save", Observer(save))
    if with_functions:
        observe_functions(patches, applied)
