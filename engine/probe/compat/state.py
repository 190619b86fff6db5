"""The private torch APIs on which the probe's core rests."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])
_C: Any = torch._C

# What goes unseen without each.
NEEDED = {
    "autograd._engine_run_backward": "backward passes",
    "_C._current_graph_task_id": "backward passes",
    "_C._AutoDispatchBelowADInplaceOrView": "the norms of small tensors",
    "nn.Module._call_impl": "module calls",
    "optim.Optimizer.profile_hook_step": "optimizer steps",
    "optim.Optimizer._patch_step_function": "optimizer steps",
    "_C._dynamo.eval_frame.set_code_exec_strategy": "anything under torch.compile",
}


def missing() -> dict[str, str]:
    def exists(path: str) -> bool:
        found: Any = torch
        for name in path.split("."):
            found = getattr(found, name, None)
        return found is not None

    return {path: unseen for path, unseen in NEEDED.items() if not exists(path)}


def _skip_in_dynamo(function: Function, callees: str) -> Function:
    frames = getattr(_C._dynamo, "eval_frame", None)
    if frames and hasattr(frames, "set_code_exec_strategy"):
        action = frames._FrameAction
        strategy = frames._FrameExecStrategy(action.SKIP, getattr(action, callees))
        frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def transparent(function: Function) -> Function:
    """For a wrapper: Dynamo leaves its frame alone, and still compiles what it calls."""
    return _skip_in_dynamo(function, "DEFAULT")


def never_compiled(function: Function) -> Function:
    """For a callback: Dynamo leaves its frame alone, and all that it calls."""
    return _skip_in_dynamo(function, "SKIP")


def in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def sequence_nr() -> int:
    """The number that this thread's next autograd node will get."""
    return _C._autograd._get_sequence_nr()


def is_recording() -> bool:
    """True while ops are being recorded rather than run, when reading a value would do harm."""
    if _C._get_tracing_state():
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def unobserved(function: Callable[..., Any], *args: Any) -> Any:
    """Call with no grad and no autocast, and unseen by the script's own modes and subclasses."""
    with _C.DisableTorchFunction():
        grad_was_enabled = _C.is_grad_enabled()
        _C._set_grad_enabled(False)
        try:
            if _C._len_torch_dispatch_stack() or _C._is_any_autocast_enabled():
                with _C._DisableTorchDispatch(), _C._DisableAutocast():
                    return function(*args)
            return function(*args)
        finally:
            _C._set_grad_enabled(grad_was_enabled)


def untracked_views() -> Any:
    """A context in which a view costs half as much. No such view may outlive it."""
    return _C._AutoDispatchBelowADInplaceOrView()


def loss_scale(scaler: Any) -> torch.Tensor | None:
    """GradScaler's scale with no device sync, which `get_scale` would cost."""
    return getattr(scaler, "_scale", None)


def local_shard(tensor: torch.Tensor) -> torch.Tensor | None:
    """This rank's part of a DTensor; None for any other tensor."""
    return getattr(tensor, "_local_tensor", None)


def fsdp_pairs(module: Any) -> Iterator[tuple[torch.Tensor | None, torch.Tensor, Any, str]]:
    """For an FSDP2 unit: each parameter's unsharded stand-in, shard, module and attribute."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    for param in (param for group in groups if group for param in group.fsdp_params):
        where = param._module_info
        stand_in = getattr(param, "_unsharded_param", None)
        yield stand_in, param.sharded_param, where.module, where.param_name
