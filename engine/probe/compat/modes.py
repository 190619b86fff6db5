"""What the current thread is in the middle of, and how to work unseen by the script's modes."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch

from .features import Feature, private

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_NO_CONTEXT = contextlib.nullcontext
_is_grad_enabled = torch.is_grad_enabled
_graph_task = private("_C._current_graph_task_id", Feature.NESTED_PASSES, lambda: -1)
_is_tracing = private("_C._get_tracing_state", Feature.OPTIONAL, lambda: None)
_set_grad = private("_C._set_grad_enabled", Feature.OPTIONAL, torch.set_grad_enabled)
_is_autocasting = private("_C._is_any_autocast_enabled", Feature.OPTIONAL, lambda: True)
_count_modes = private("_C._len_torch_dispatch_stack", Feature.TRACE, lambda: 1)
_no_function_modes = private("_C.DisableTorchFunction", Feature.UNOBSERVED, _NO_CONTEXT)
_no_dispatch_modes = private("_C._DisableTorchDispatch", Feature.UNOBSERVED, _NO_CONTEXT)
no_autocast = private("_C._DisableAutocast", Feature.UNOBSERVED, _NO_CONTEXT)
_is_profiling = private("_C._autograd._profiler_enabled", Feature.UNOBSERVED, lambda: False)
_show_to_profiler = private("_C._autograd._enable_record_function", Feature.UNOBSERVED, bool)
_mode_with_key = private("_C._get_dispatch_mode", Feature.UNOBSERVED, lambda _: None)
_ModeKey = private("_C._TorchDispatchModeKey", Feature.UNOBSERVED)
_TRACING_KEYS = (_ModeKey.PROXY, _ModeKey.FAKE) if _ModeKey else ()
_push_mode = private("utils._python_dispatch._push_mode", Feature.TRACE)
_pop_mode = private("utils._python_dispatch._pop_mode", Feature.TRACE)
_Mode: Any = private("utils._python_dispatch.TorchDispatchMode", Feature.TRACE, _NO_CONTEXT)
_set_excluded = private("_C._SetExcludeDispatchKeyGuard", Feature.GRADCHECK)
_Key = private("_C.DispatchKey", Feature.GRADCHECK)


def in_backward() -> bool:
    return bool(_graph_task() != -1)


def is_capturing() -> bool:
    """A CUDA graph is being captured, which any wait for the device would ruin."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_recording() -> bool:
    """Ops are being recorded rather than run, as by `jit.trace`, `make_fx` or fake tensors."""
    if _count_modes() and any(_mode_with_key(key) is not None for key in _TRACING_KEYS):
        return True
    return bool(_is_tracing()) or is_capturing()


def unobserved(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes `function` run with no grad and no autocast, and unseen by the script's modes, tensor
    subclasses and profiler."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with _no_function_modes():
            if grad_was_enabled := _is_grad_enabled():
                _set_grad(False)
            try:
                if _count_modes() or _is_autocasting() or _is_profiling():
                    with _no_dispatch_modes(), no_autocast(), _unprofiled():
                        return function(*args, **kwargs)
                return function(*args, **kwargs)
            finally:
                if grad_was_enabled:
                    _set_grad(True)

    return call


_unprofiled_depth = 0  # torch has no getter for that switch, so nested calls are counted


@contextlib.contextmanager
def _unprofiled() -> Iterator[None]:
    global _unprofiled_depth
    if not _is_profiling():
        yield
        return
    _unprofiled_depth += 1
    _show_to_profiler(False)
    try:
        yield
    finally:
        _unprofiled_depth -= 1
        _show_to_profiler(not _unprofiled_depth)


class DispatchMode(_Mode):
    """Sees each ATen op of its thread through `__torch_dispatch__`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else torch would import Dynamo to wrap the handler

    def push_beneath(self) -> None:
        """Goes beneath the script's own modes, whose blocks may end before ours does."""
        above = [_pop_mode() for _ in range(_count_modes())]
        for mode in [self, *reversed(above)]:
            _push_mode(mode)

    def remove(self) -> None:
        for mode in reversed([_pop_mode() for _ in range(_count_modes())]):
            if mode is not self:
                _push_mode(mode)

    @contextlib.contextmanager
    def while_unobserved(self) -> Iterator[None]:
        """Enters the mode inside an `unobserved` call, which may have switched all modes off."""
        with _set_excluded(_Key.Python, False), self:
            yield
