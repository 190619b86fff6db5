"""The private places at which backward passes, optimizers and custom Functions can be seen."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from .compiler import never_compiled
from .features import Feature, has, private
from .patches import Observer, Patches, is_wrapper, reduced_to

_run_backward = private("autograd._engine_run_backward", Feature.BACKWARD)
_hook_step = private("optim.Optimizer.profile_hook_step", Feature.STEPS)
private("optim.Optimizer._patch_step_function", Feature.STEPS)
_clip_by = private("nn.utils.clip_grad._clip_grads_with_norm_", Feature.OPTIONAL)
_APPLY_IS_PYTHON = hasattr(torch.autograd.Function.apply, "__func__")
_functorch = private("_functorch.utils", Feature.GRADCHECK) if _APPLY_IS_PYTHON else None
_unwrap: Any = _functorch and private("_functorch.utils.unwrap_dead_wrappers", Feature.GRADCHECK)


def observe_backward(patches: Patches, observer: Observer) -> None:
    """For `backward` and `autograd.grad` alike. The arguments are the roots, their gradients,
    `retain_graph`, `create_graph` and the inputs; the keyword `accumulate_grad` tells which it is.
    """
    if _run_backward:
        run = torch.autograd._engine_run_backward
        patches.set(torch.autograd, "_engine_run_backward", patches.wrap(run, observer))


def observe_clip_factors(patches: Patches, observer: Observer) -> bool:
    """For the second half of `clip_grad_norm_`: `(parameters, max_norm, total_norm)`. False on a
    torch where it has none."""
    if _clip_by:
        patches.observe(torch.nn.utils.clip_grad, "_clip_grads_with_norm_", observer)
    return bool(_clip_by)


class _Step(functools.partial[Any]):
    """A wrapped `step`. Cloudpickle and dill save a script's own optimizer class with its methods,
    so it is pickled as the bare method."""

    __wrapped__: Callable[..., Any]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return reduced_to(self.__wrapped__)


def observe_optimizers(patches: Patches, built: Observer, step: Observer) -> None:
    """Torch wraps a class's `step` when its first instance is built. Ours goes inside that wrapper,
    and so inside the script's own step hooks."""
    if not has(Feature.STEPS):
        return

    def profile_hook_step(method: Callable[..., Any]) -> Callable[..., Any]:
        if is_wrapper(method):  # it only steps another optimizer, and is seen already
            return _hook_step(method)
        return _hook_step(functools.update_wrapper(_Step(patches.wrap(method, step)), method))

    patches.set(Optimizer, "profile_hook_step", staticmethod(profile_hook_step))
    patches.observe(Optimizer, "_patch_step_function", built)
    classes: list[Any] = [Optimizer]
    for kind in classes:  # some may have been in use before this probe came
        classes += kind.__subclasses__()
        if getattr(vars(kind).get("step"), "hooked", False):
            method = kind.step.__wrapped__
            kind.step = profile_hook_step(method.__wrapped__ if type(method) is _Step else method)
            kind.step.hooked = True


def observe_functions(patches: Patches, applied: Callable[[Any, Any, Any], None]) -> None:
    """`applied` gets the class, the arguments and the keywords of each `Function.apply`."""
    if not has(Feature.GRADCHECK):
        return
    function: Any = torch.autograd.Function
    if not _APPLY_IS_PYTHON:  # from torch 2.14 on
        observer = Observer(lambda args, kwargs: applied(args[0], args[1:], kwargs))
        patches.set(function, "apply", classmethod(patches.wrap(vars(function)["apply"], observer)))
        return
    # Dynamo knows `apply` by its identity, so we replace a helper that it passes its arguments to.
    apply_code = function.apply.__func__.__code__

    @functools.wraps(_unwrap)
    @never_compiled
    def unwrap_dead_wrappers(arguments: Any) -> Any:
        arguments = _unwrap(arguments)
        if not torch.compiler.is_compiling() and sys._getframe(1).f_code is apply_code:
            given = sys._getframe(1).f_locals
            patches.guard.enter(applied, given["cls"], arguments, given["kwargs"])
        return arguments

    patches.set(_functorch, "unwrap_dead_wrappers", unwrap_dead_wrappers)


def wrap_spawned_function(wrap: Callable[[Any], Any]) -> None:
    """In a child of `mp.spawn`, which finds the runner of its function by name."""
    spawn: Any = sys.modules.get("torch.multiprocessing.spawn")
    if run := getattr(spawn, "_wrap", None):
        spawn._wrap = functools.wraps(run)(lambda function, *rest: run(wrap(function), *rest))


def loss_scale(scaler: Any) -> torch.Tensor | None:
    """GradScaler's scale, or None if it is disabled. `get_scale` costs a device sync."""
    if hasattr(scaler, "_scale") or not scaler.is_enabled():
        return getattr(scaler, "_scale", None)
    return torch.tensor(scaler.get_scale())
