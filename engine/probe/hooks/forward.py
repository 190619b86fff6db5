"""Sees the outermost call of each model, and its deletion."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import get_worker_info

from ..compat.modes import in_backward, is_recording
from ..compat.module_calls import Layers, observe_deletions, observe_modules
from ..compat.modules import is_replica
from ..compat.patches import Observer, Patches
from ..training.calls import Calls
from ..training.events import LayerCall, ModuleCall
from ..training.state import LoopState

_IN_REPLICAS = "inside DataParallel's replicas: layers, token labels, attention and unused weights"


def install(
    patches: Patches, state: LoopState, calls: Calls, switch_off: Callable[[], None]
) -> None:
    def before(args: list[Any], kwargs: dict[str, Any]) -> ModuleCall | None:
        if get_worker_info():  # a DataLoader's worker, whose modules only transform data
            switch_off()
            return None
        if in_backward():
            return None
        module, *inputs = args
        if is_replica(module):  # its thread is new, but it runs within DataParallel's own call
            state.outbox.unchecked("replicas", _IN_REPLICAS)
            return None
        state.catalog.note_called(module)
        if is_recording():
            return None
        state.timing.forward_began(torch.is_grad_enabled())
        return calls.forward_began(module, inputs, kwargs)

    def layer_began(args: list[Any], kwargs: dict[str, Any], depth: int) -> LayerCall | None:
        if in_backward() or is_recording():
            return None
        return calls.layer_began(args[0], args[1:], kwargs, depth)

    layers = Layers(state.inside, layer_began, calls.layer_ended)
    observe_modules(patches, Observer(before, calls.forward_ended), layers, state.called)
    observe_deletions(patches, calls.models, calls.model_deleted)
