"""Turns the loop's other calls, beside backward and step, into facts and events."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import Module

from ..compat import nodes
from ..compat.modes import unobserved
from ..script.frames import user_place
from .events import Clip, LoopCall, ModuleCall
from .state import LoopState


class Calls:
    def __init__(self, state: LoopState, notify: Callable[..., None]) -> None:
        self._state = state
        self._notify = unobserved(notify)

    def forward_began(self, module: Module, inputs: Sequence[Any]) -> ModuleCall:
        call = ModuleCall(module, inputs, torch.is_grad_enabled(), nodes.next_number())
        self._notify("forward_began", call)
        return call

    def forward_ended(self, call: ModuleCall, output: Any) -> None:
        self._notify("forward_ended", call, output)

    def gradients_cleared(self) -> None:
        accumulator = self._state.accumulator
        latest = accumulator.latest
        if latest and latest.waiting and not latest.fed:
            latest.cleared_at = latest.cleared_at or user_place()
            if _is_out_of_memory(sys.exception()):
                accumulator.give_up(latest.tracks)

    def loop_call(self, call: LoopCall) -> None:
        if isinstance(call, Clip) and (latest := self._state.accumulator.latest):
            latest.was_clipped = True
        self._notify("loop_call", call)


def _is_out_of_memory(error: BaseException | None) -> bool:
    if type(error) is RuntimeError:  # as the CPU's and Apple's allocators raise it
        return "memory" in str(error)
    return isinstance(error, MemoryError | torch.OutOfMemoryError)
