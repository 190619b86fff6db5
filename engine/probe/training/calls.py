"""Turns the loop's other calls, beside backward and step, into facts and events."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module

from ...records.base import Place
from ..compat import modules, nodes
from ..compat.modes import is_recording, unobserved
from ..script.frames import PlaceFinder, user_place
from .accumulation import PendingBackward
from .batches import Pass
from .events import Clip, LayerCall, LoopCall, LossCall, ModuleCall
from .rows import NOTED_CALLS
from .state import LoopState


class Calls:
    def __init__(self, state: LoopState, notify: Callable[..., None]) -> None:
        self._state = state
        self._notify, self._notify_plainly = unobserved(notify), notify
        self.models: set[int] = set()  # the ids of the live modules that were called outermost
        self._is_evaluating = False
        self._find_loss = PlaceFinder().find

    @unobserved
    def batch_loaded(
        self, current: Pass, indices: Sequence[int] | None, worker: int | None, content: Any
    ) -> None:
        batch = self._state.batches.loaded(current, indices, worker, content)
        self._state.feed.calls_left = NOTED_CALLS
        self._notify_plainly("batch_loaded", batch)

    def forward_began(
        self, module: Module, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> ModuleCall:
        inputs, first_node = [*args, *kwargs.values()], nodes.next_number()
        call = ModuleCall(module, inputs, torch.is_grad_enabled(), first_node, tuple(kwargs))
        self._state.inside.clear()
        self._state.batches.grad_modes.add(call.grad_enabled)
        self.models.add(id(module))
        if call.grad_enabled:
            # A loss module may be called after the `no_grad` block.
            if self._is_evaluating and (modules.children(module) or modules.parameters(module)):
                self.end_evaluation()
        elif not self._is_evaluating:
            self._is_evaluating = self._state.logbook.is_evaluating = True
            self._notify("evaluation_began")
        self._notify("forward_began", call)
        return call

    @unobserved
    def forward_ended(self, call: ModuleCall, output: Any) -> None:
        self._notify_plainly("forward_ended", call, output)
        if not call.grad_enabled:  # an evaluation may be long, and the last step should show
            self._state.readback.collect()
        elif made := range(call.first_node, nodes.next_number()):
            if self._state.feed.calls_left:
                self._state.feed.graph_built(call, made)
            self._state.logbook.graph_built()

    def layer_began(
        self, module: Module, args: Sequence[Any], kwargs: Mapping[str, Any], depth: int
    ) -> LayerCall:
        call = LayerCall(module, args, kwargs, depth, nodes.next_number())
        self._notify_inside("layer_began", call)
        return call

    def layer_ended(self, call: LayerCall, output: Any) -> None:
        self._notify_inside("layer_ended", call, output)

    @unobserved
    def _notify_inside(self, hook: str, *args: Any) -> None:
        for notify in self._state.inside:
            notify(hook, *args)

    def end_evaluation(self) -> None:
        if self._is_evaluating:
            self._is_evaluating = self._state.logbook.is_evaluating = False
            self._notify("evaluation_ended")
            self._state.logbook.release()

    def loss_computed(self, function: str, arguments: Mapping[str, Any], loss: Any) -> None:
        self._notify("loss_computed", LossCall(function, arguments, loss, self._find_loss()))

    def model_deleted(self, model: Module) -> None:
        self.models.discard(id(model))
        # A forked worker, which has not trained, must not touch the device.
        if self._state.clock.started and not is_recording():
            self._notify("model_deleted", model)

    def gradients_cleared(self) -> None:
        state = self._state
        state.gradients_were_cleared = True
        if state.latest_backward and state.unstepped:
            is_recovering = _is_out_of_memory(sys.exc_info()[1])
            state.readback.then(self._cleared, state.latest_backward, user_place(), is_recovering)

    def _cleared(self, latest: PendingBackward, place: Place | None, is_recovering: bool) -> None:
        if latest.waiting and not latest.fed:
            latest.cleared_at = latest.cleared_at or place
            if is_recovering:
                self._state.accumulator.give_up(latest.tracks)

    def clipped(self, clip: Clip) -> None:
        if latest := self._state.latest_backward:
            latest.was_clipped, latest.clip_limit = True, clip.limit
        self._notify("clipped", clip)

    def loop_call(self, call: LoopCall) -> None:
        self._notify("loop_call", call)


def _is_out_of_memory(error: BaseException | None) -> bool:
    if type(error) is RuntimeError:  # as the CPU's and Apple's allocators raise it
        return "memory" in str(error)
    return isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
