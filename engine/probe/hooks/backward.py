"""Sees each backward pass, whoever starts it."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..compat import saved
from ..compat.modes import in_backward, is_recording, unobserved
from ..compat.patches import Observer, Patches
from ..compat.training_calls import observe_backward
from ..training.backwards import Backwards
from ..training.calls import Calls
from ..training.events import Differentiation, LiveBackward, NestedBackward
from ..training.gradient_calls import GradientCalls
from ..training.state import LoopState
from ..training.steps import Steps
from .safe_point import SafePoint, enter_step


class _Pass(NamedTuple):
    backward: LiveBackward | None  # None for `autograd.grad`, and for a nested pass
    creates_graph: bool
    undo: list[Callable[[], None]]
    asked: tuple[Any, Any] | None = (
        None  # the roots and inputs of an `autograd.grad` that may train
    )


class BackwardHook:
    def __init__(
        self,
        state: LoopState,
        backwards: Backwards,
        steps: Steps,
        calls: Calls,
        gradient_calls: GradientCalls,
        safe_point: SafePoint,
    ) -> None:
        self._state, self._backwards, self._steps = state, backwards, steps
        self._calls, self._gradient_calls, self._safe_point = calls, gradient_calls, safe_point

    def install(self, patches: Patches) -> None:
        self._patches = patches
        observe_backward(patches, Observer(self._before, self._after, self._failed))

    def _before(self, args: list[Any], kwargs: dict[str, Any]) -> _Pass:
        backward, undo, asked = None, [], None
        if kwargs.get("accumulate_grad"):
            inputs = args[4] if len(args) > 4 else ()
            event = self._patches.guard.run(self._open, args[0], args[1], inputs)
            if event and event.layout.checkpoints:
                undo = self._stamp_recomputations(event)
            if isinstance(event, LiveBackward):
                backward = event
        elif self._state.latest_backward is None and len(args) > 4:
            asked = args[0], args[4]
            self._calls.loop_call(Differentiation())
        self._state.sites.stamper.hold(1)
        return _Pass(backward, len(args) > 3 and bool(args[3]), undo, asked)

    def _open(
        self, roots: Sequence[Any], seeds: Sequence[Any], inputs: Sequence[Any]
    ) -> LiveBackward | NestedBackward | None:
        state, outer = self._state, self._backwards.running.get(threading.get_ident())
        if is_recording():
            state.note_recording()
            return None
        if outer or in_backward():
            # On an accelerator, a nested pass runs on one of autograd's own threads.
            outer = outer or next(iter(self._backwards.running.values()), None)
            return outer and self._backwards.nest(outer, roots)
        self._calls.end_evaluation()
        state.timing.backward_began()
        if state.latest_backward is None:
            self._gradient_calls.forget()
        reach = self._backwards.reach_of(roots, inputs)
        begins_step = state.clock.backward_begins_step(reach.params, reach.tracks)
        enter_step(state, self._safe_point, begins_step)
        return self._backwards.begin(reach, seeds, self._steps.is_reevaluating)

    def _stamp_recomputations(
        self, event: LiveBackward | NestedBackward
    ) -> list[Callable[[], None]]:
        """No node is stamped during a pass, but for those that reentrant checkpoints make."""
        sites = self._state.sites
        if isinstance(event, LiveBackward) and not math.isfinite(event.facts.loss or 0.0):
            sites.set_stamping(True)  # the NaN may have arisen in one of them
        if not sites.is_stamping:
            return []

        def release(*_: Any) -> bool:
            sites.stamper.hold(-1)
            return True

        def hold(*_: Any) -> None:
            sites.stamper.hold(1)

        wrap = functools.partial(self._patches.wrap, observer=Observer(release, hold, hold))
        graph = event.graph.nodes
        return [saved.wrap_recomputation(graph[at], wrap) for at in event.layout.checkpoints]

    def _close(self, ended: _Pass) -> None:
        self._state.sites.stamper.hold(-1)
        for undo in ended.undo:
            undo()

    def _after(self, ended: _Pass, result: Any) -> None:
        self._close(ended)
        if ended.creates_graph:
            self._stamp_gradients(ended.backward, result)
        if ended.backward:
            self._state.timing.backward_ended(ended.backward.tensors)
            self._backwards.end(ended.backward, self._steps.pass_ended(ended.backward))
            self._safe_point("backward")
        elif ended.asked and self._gradient_calls.ended(*ended.asked, result, ended.creates_graph):
            self._safe_point("backward")

    @unobserved
    def _stamp_gradients(self, backward: LiveBackward | None, result: Any) -> None:
        if not is_recording():
            made = [tensor.grad for tensor in backward.tensors] if backward else result or ()
            self._state.sites.stamp_gradients(made)

    def _failed(self, ended: _Pass, error: BaseException) -> None:
        self._close(ended)
        if ended.backward:
            self._state.timing.backward_ended([])
            self._steps.pass_ended(ended.backward)
            self._backwards.fail(ended.backward, error)
