"""Sees module calls, and reads what modules hold without running any of their code."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FrameType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from .compiler import never_compiled
from .features import Feature, has, private
from .patches import Observer, Patches

REGISTRIES = ("_modules", "_parameters", "_buffers")
# The attributes under which torch's wrappers keep the user's module.
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module")

_call = private("nn.Module._call_impl", Feature.MODULE_CALLS)
_CALLER = getattr(private("nn.Module._wrapped_call_impl", Feature.MODULE_CALLS), "__code__", None)


class _Thread(threading.local):
    inside_root = False


class _ModuleCall:
    """Stands in for `Module._call_impl`, which each call of a module looks up.

    Only the outermost call gets a wrapper. The others get torch's own method, so a model's depth
    costs no further frames, and Dynamo finds the method that it expects. Forward hooks would
    disturb `torch.compile`, and turn off the transformer fast path.
    """

    def __init__(self, patches: Patches, root: Observer, called: set[int]) -> None:
        self._guard, self._called, self._thread = patches.guard, called, _Thread()
        self._root = root
        self.observer = Observer(self._enter, self._leave, self._fail)
        self._root_call = patches.wrap(_call, self.observer)

    @never_compiled
    def __get__(self, module: nn.Module | None, owner: Any = None) -> Any:
        if module is None:
            return _call
        if not is_compiling() and self._guard.active:
            self._called.add(id(module))
            if not self._thread.inside_root and sys._getframe(1).f_code is _CALLER:
                return MethodType(self._root_call, module)
        return MethodType(_call, module)

    def _enter(self, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any] | None:
        if self._thread.inside_root:
            return None
        token = self._root.before(args, kwargs)
        self._thread.inside_root = True
        return (token,)

    def _leave(self, entered: tuple[Any], output: Any) -> None:
        self._thread.inside_root = False
        if entered[0] is not None and self._root.after:
            self._root.after(entered[0], output)

    def _fail(self, entered: tuple[Any], error: BaseException) -> None:
        self._thread.inside_root = False


def observe_modules(patches: Patches, root: Observer, called: set[int]) -> None:
    """`root` sees each outermost call, and `called` gets the id of every module that is called."""
    if not has(Feature.MODULE_CALLS):
        return
    stand_in = _ModuleCall(patches, root, called)

    def after_compile(module: nn.Module, _: Any) -> None:
        """`Module.compile` gives a module a call of its own, which bypasses `_call_impl`."""
        if compiled := vars(module).get("_compiled_call_impl"):
            call = patches.wrap(lambda _, *a, **k: compiled(*a, **k), stand_in.observer)
            vars(module)["_compiled_call_impl"] = MethodType(call, module)

    patches.set(nn.Module, "_call_impl", stand_in)
    patches.observe(nn.Module, "compile", Observer(lambda args, _: args[0], after_compile))


def observe_deletions(patches: Patches, ids: set[int], deleted: Callable[[Any], None]) -> None:
    """`deleted` gets each module with one of these ids, while it still holds its tensors. The
    callback of a weak reference would come too late for that."""
    enter, identity = patches.guard.enter, id  # builtins may be gone as the interpreter ends

    @never_compiled
    def finalize(module: nn.Module) -> None:
        if identity(module) in ids:
            enter(deleted, module)

    patches.set(nn.Module, "__del__", finalize)


def called_in(frame: FrameType) -> nn.Module | None:
    """The module, if this is the frame in which torch calls one."""
    return frame.f_locals["self"] if frame.f_code is _CALLER else None


def children(module: nn.Module) -> Mapping[str, Any]:
    """As with the next two, a value may be None."""
    return vars(module).get("_modules", {})


def parameters(module: nn.Module) -> Mapping[str, Any]:
    held = vars(module).get("_parameters", {})
    return held if isinstance(held, dict) else dict(held.items())  # TorchScript's is no mapping


def buffers(module: nn.Module) -> Mapping[str, Any]:
    held = vars(module).get("_buffers", {})
    return held if isinstance(held, dict) else dict(held.items())


def persistent_tensors(module: nn.Module) -> dict[str, Tensor]:
    """What its `state_dict` would hold, children aside."""
    left_out = vars(module).get("_non_persistent_buffers_set", ())
    held = {**parameters(module), **buffers(module)}
    return {name: t for name, t in held.items() if t is not None and name not in left_out}


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in children(module)


def is_a(module: nn.Module, base: str) -> bool:
    """Tests for a private base class: "batch norm", "norm" (instance norm too) or "dropout"."""
    name = {"norm": "_NormBase", "batch norm": "_BatchNorm", "dropout": "_DropoutNd"}[base]
    return any(kind.__name__ == name for kind in type(module).__mro__)


def fsdp_pairs(module: Any) -> Iterator[tuple[Tensor | None, Tensor, Any, str]]:
    """For an FSDP unit: each parameter's unsharded stand-in, shard, module and attribute. Under
    FSDP1 with `use_orig_params`, they all have one stand-in, the flat parameter."""
    if (handle := _fsdp1_handle(module)) and (flat := handle.flat_param)._params:
        for shard, where in zip(flat._params, flat._param_infos, strict=True):
            yield flat, shard, where.module, where.param_name
    if not hasattr(type(module), "_get_fsdp_state"):
        return
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    for param in (param for group in groups if group for param in group.fsdp_params):
        where = param._module_info
        stand_in = getattr(param, "_unsharded_param", None)
        yield stand_in, param.sharded_param, where.module, where.param_name


def fsdp1_shards(module: nn.Module) -> tuple[Any, list[Tensor]]:
    """For an FSDP1 unit: the process group across which it is sharded, and its shards."""
    handle = _fsdp1_handle(module)
    if handle is None or not handle.uses_sharded_strategy:
        return None, []
    return handle.process_group, [handle.flat_param, *(handle.flat_param._params or ())]


def _fsdp1_handle(module: nn.Module) -> Any:
    handle = vars(module).get("_handle")
    return handle if type(handle).__name__ == "FlatParamHandle" else None


def replicas_part_by_design(ddp: nn.Module) -> bool:
    """It is under `join()`, or has the hook for local SGD."""
    hooks = [getattr(hook, "__name__", "") for hook, _ in vars(ddp).get("_comm_hooks", ())]
    return getattr(vars(ddp).get("_join_config"), "enable", False) or "post_localSGD_hook" in hooks
