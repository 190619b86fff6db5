"""Reads what modules hold without running any of their code."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

REGISTRIES = ("_modules", "_parameters", "_buffers")
# The attributes under which torch's wrappers keep the user's module.
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module")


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


def is_replica(module: nn.Module) -> bool:
    """A copy that `nn.DataParallel` has made for one call on one device."""
    return vars(module).get("_is_replica") is True


def is_closed(module: nn.Module) -> bool:
    """The calls of its parts cannot be seen, since it runs compiled code or replicas of them."""
    if issubclass(type(module), nn.DataParallel):
        return len(vars(module).get("device_ids", ())) > 1
    return is_compiled(module)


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
