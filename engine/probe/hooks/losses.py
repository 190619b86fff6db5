"""Sees each call of a loss function of torch's, which the loss modules call too."""

import inspect
import threading
from typing import Any

import torch

from ..compat.modes import in_backward, is_recording
from ..compat.patches import Observer, Patches
from ..training.calls import Calls

_ENDINGS = ("_loss", "cross_entropy", "cross_entropy_with_logits", "kl_div")


class _Thread(threading.local):
    is_inside = False  # a function mode or a tensor subclass calls the function again


def install(patches: Patches, calls: Calls) -> None:
    thread = _Thread()

    def observer(name: str, function: Any) -> Observer:
        parameters = inspect.signature(function).parameters
        defaults = {key: p.default for key, p in parameters.items() if p.default is not p.empty}
        names = tuple(parameters)

        def before(args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any] | None:
            if thread.is_inside or in_backward() or is_recording():
                return None
            thread.is_inside = True
            return {**defaults, **dict(zip(names, args, strict=False)), **kwargs}

        def after(arguments: dict[str, Any], loss: Any) -> None:
            thread.is_inside = False
            calls.loss_computed(name, arguments, loss)

        return Observer(before, after, lambda *_: setattr(thread, "is_inside", False))

    functional = torch.nn.functional
    for name, function in list(vars(functional).items()):
        if name.endswith(_ENDINGS) and not name.startswith("_"):
            patches.observe(functional, name, observer(name, function))
            # TorchScript would look for the function's globals in the wrapper's.
            getattr(functional, name).__prepare_scriptable__ = lambda bare=function: bare
