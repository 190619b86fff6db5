"""Wraps every optimizer's `step`, inside torch's own wrapper and so inside the script's hooks."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.compiler import is_compiling
from torch.optim import Optimizer

from ..compat.imports import after_import
from ..compat.state import never_compiled, transparent
from ..script.frames import hide_our_frames, user_place

if TYPE_CHECKING:
    from ..session import Probe
    from ..training.steps import Call

# These move the weights around an inner optimizer's step, and torch does not wrap their own.
_WRAPPERS = {
    "schedulefree": ("base", ("ScheduleFreeWrapper", "ScheduleFreeWrapperReference")),
    "pytorch_optimizer": ("optimizer", ("Lookahead", "ScheduleFreeWrapper")),
}
_MARK = "_seen_by_torch_tui"
_probes: list[Probe] = []  # a wrapper stays on its class for good, and looks here for the probe


def install(probe: Probe) -> None:
    hook_step = Optimizer.profile_hook_step

    def profile_hook_step(step: Callable[..., Any]) -> Callable[..., Any]:
        return hook_step(step if getattr(step, _MARK, False) else _watched(step))

    def built(optimizer: Optimizer) -> None:
        probe.guarded(None, probe.tracks.register, optimizer, user_place())
        probe.guarded(None, probe.notify, "optimizer_built")

    _probes[:] = [probe]
    probe.patches.set(Optimizer, "profile_hook_step", staticmethod(profile_hook_step))
    probe.patches.observe(Optimizer, "_patch_step_function", built)
    classes: list[Any] = [Optimizer]
    for kind in classes:  # those in use before the probe came
        classes += kind.__subclasses__()
        step = vars(kind).get("step")
        if getattr(step, "hooked", False) and not getattr(step, _MARK, False):
            kind.step = profile_hook_step(step.__wrapped__)
            kind.step.hooked = True
    for package in _WRAPPERS:
        after_import(package, functools.partial(_watch_wrappers, package))


def _watch_wrappers(package: str) -> None:
    attribute, names = _WRAPPERS[package]
    for kind in filter(None, (getattr(sys.modules[package], name, None) for name in names)):
        if not getattr(kind.step, _MARK, False):
            kind.step = _watched(kind.step, attribute)


def _watched(step: Callable[..., Any], inner: str | None = None) -> Callable[..., Any]:
    @functools.wraps(step)
    @transparent
    def watched_step(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return step(*args, **kwargs)
        call = None
        try:
            call, args, kwargs = _enter(args, kwargs, inner)
            result = step(*args, **kwargs)
            if call:
                finished, call = call, None
                _leave(finished, True)
            return result
        except BaseException as error:
            hide_our_frames(error)
            if call:
                _leave(call, False)
            raise

    setattr(watched_step, _MARK, True)
    return watched_step


@never_compiled
def _enter(
    args: tuple[Any, ...], kwargs: dict[str, Any], inner: str | None
) -> tuple[Call | None, tuple[Any, ...], dict[str, Any]]:
    probe = _probes[0]
    if not probe.active or not args:
        return None, args, kwargs
    optimizer = getattr(args[0], inner, None) if inner else args[0]
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    # A step may take a model or a loss in that place.
    has_closure = callable(closure) and not hasattr(closure, "parameters")
    call = probe.updates.enter(optimizer, has_closure, args[0] if inner else None)
    if call and call.update and has_closure:
        closure = _Closure(closure, call)
        if len(args) > 1:
            args = (args[0], closure, *args[2:])
        else:
            kwargs = {**kwargs, "closure": closure}
    return call, args, kwargs


@never_compiled
def _leave(call: Call, completed: bool) -> None:
    _probes[0].updates.leave(call, completed)


@never_compiled
def _closure_returned(call: Call) -> None:
    _probes[0].updates.closure_returned(call)


class _Closure:
    """The script's closure, after which the step's gradients are known."""

    def __init__(self, closure: Any, call: Call) -> None:
        self.__wrapped__, self._call = closure, call

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)

    @transparent
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return self.__wrapped__(*args, **kwargs)
        try:
            loss = self.__wrapped__(*args, **kwargs)
            _closure_returned(self._call)
        except BaseException as error:
            hide_our_frames(error)
            raise
        return loss
