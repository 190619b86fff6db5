"""Sees optimizers being built, and each call of their `step`."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from ..compat.imports import after_import
from ..compat.modes import is_recording
from ..compat.patches import Observer, Patches, argument, reduced_to
from ..compat.training_calls import observe_optimizers
from ..script.frames import user_place
from ..training.calls import Calls
from ..training.events import OptimizerBuilt
from ..training.gradient_calls import GradientCalls
from ..training.state import LoopState
from ..training.steps import StepCall, Steps
from .safe_point import SafePoint, enter_step

# These move the weights around an inner optimizer's step, and torch does not wrap their own.
# By package: the attribute that holds the inner optimizer, and the classes.
_WRAPPERS = {
    "schedulefree": ("base", ("ScheduleFreeWrapper", "ScheduleFreeWrapperReference")),
    "pytorch_optimizer": ("optimizer", ("Lookahead", "ScheduleFreeWrapper")),
}


class OptimizerHook:
    def __init__(
        self,
        state: LoopState,
        steps: Steps,
        calls: Calls,
        gradient_calls: GradientCalls,
        safe_point: SafePoint,
    ) -> None:
        self._calls, self._gradient_calls = calls, gradient_calls
        self._state, self._steps, self._safe_point = state, steps, safe_point

    def install(self, patches: Patches) -> None:
        self._patches = patches
        observe_optimizers(patches, Observer(self._appeared), self._observer(None))
        patches.observe(Optimizer, "__init__", Observer(self._built))
        for package in _WRAPPERS:
            after_import(package, functools.partial(patches.guard.enter, self._wrap, package))

    def _observer(self, inner: str | None) -> Observer:
        return Observer(functools.partial(self._before, inner), self._after, self._failed)

    def _wrap(self, package: str) -> None:
        inner, names = _WRAPPERS[package]
        for kind in filter(None, (getattr(sys.modules[package], name, None) for name in names)):
            self._patches.observe(kind, "step", self._observer(inner))

    def _built(self, args: list[Any], _: Any) -> None:
        self._calls.loop_call(OptimizerBuilt(args[0], user_place()))

    def _appeared(self, args: list[Any], _: Any) -> None:
        """It may also have been unpickled or copied, which calls no constructor."""
        self._state.tracks.register(args[0], user_place())

    def _before(self, inner: str | None, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if not args:
            return None
        if is_recording():
            self._state.note_recording()
            return None
        optimizer = getattr(args[0], inner) if inner else args[0]
        closure = argument(args, kwargs, 1, "closure")
        # A step may take a model or a loss in that place.
        has_closure = callable(closure) and not hasattr(type(closure), "parameters")
        call = self._steps.open(optimizer, has_closure, args[0] if inner else None)
        if call is None or call.is_wrapper:
            return call
        if not has_closure:
            try:
                self._begin(call)
            except BaseException:  # such as the SystemExit that stops the script
                self._steps.leave(call)
                raise
        elif len(args) > 1:
            args[1] = self._watched(closure, call)
        else:
            kwargs["closure"] = self._watched(closure, call)
        return call

    def _watched(self, closure: Any, call: StepCall) -> Any:
        """A step's gradients are known only when its closure has returned."""
        key = id(call)  # the optimizer may keep the closure, which must not keep the call

        def returned(*_: Any) -> None:
            if running := self._steps.running(key):
                running.closure_calls += 1
                self._state.timing.closure_returned()
                if running.closure_calls == 1:
                    self._begin(running)

        return _Closure(closure, self._patches.wrap(closure, Observer(lambda *_: True, returned)))

    def _begin(self, call: StepCall, is_late: bool = False) -> None:
        if call.is_main:
            begins_step = self._state.clock.update_begins_step(call.track)
            enter_step(self._state, self._safe_point, begins_step)
            if self._gradient_calls.waiting:
                self._gradient_calls.feed_step()
        self._steps.begin(call, is_late)
        if not is_late:
            self._safe_point("before-update")

    def _after(self, call: StepCall, _: Any) -> None:
        main = self._steps.leave(call)
        is_late = call.is_main and not call.event  # it ignored its closure
        if is_late:
            self._begin(call, is_late)
        self._steps.end(call, main, is_late)
        if main:
            self._safe_point("step")

    def _failed(self, call: StepCall, _: BaseException) -> None:
        self._steps.leave(call)


class _Closure:
    """Stands in for the script's closure. All but a call goes to the closure itself."""

    __slots__ = ("closure", "__call__")

    def __init__(self, closure: Any, call: Callable[..., Any]) -> None:
        object.__setattr__(self, "closure", closure)
        object.__setattr__(self, "__call__", call)

    def __getattribute__(self, name: str) -> Any:
        if name == "__call__":
            return object.__getattribute__(self, name)
        if name == "__reduce_ex__":
            return lambda _: reduced_to(_closure_in(self))
        return getattr(_closure_in(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_closure_in(self), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_closure_in(self), name)

    def __eq__(self, other: Any) -> bool:
        return bool(_closure_in(self) == (_closure_in(other) if type(other) is _Closure else other))

    def __hash__(self) -> int:
        return hash(_closure_in(self))

    def __repr__(self) -> str:
        return repr(_closure_in(self))


def _closure_in(stand_in: _Closure) -> Any:
    return object.__getattribute__(stand_in, "closure")
