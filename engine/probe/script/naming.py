"""Finds the models that hold parameters, and the names that the script knows them by."""

import gc
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from ..compat.state import fsdp_pairs
from .frames import user_frames, variables

# Wrappers' own attributes, which the user never wrote.
_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module"}
_REGISTRIES = {"_modules", "_parameters", "_buffers"}
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_MAX_LISTED = 1024  # a longer plain list holds data, not layers


def all_modules() -> list[nn.Module]:
    """Every live module, called or not. It costs a pass over the collector's objects."""
    classes: list[type] = [nn.Module]
    for known in classes:
        classes += type.__subclasses__(known)
    objects = gc.get_objects()
    return list(itertools.compress(objects, map(set(classes).__contains__, map(type, objects))))


def _children(module: nn.Module, unregistered: bool) -> Iterator[tuple[str, nn.Module]]:
    registered = vars(module).get("_modules")
    for name, child in registered.items() if registered is not None else ():
        if child is not None:
            hidden = name in _WRAPPED or (name == "module" and isinstance(module, _PARALLEL))
            yield "" if hidden else name, child
    if unregistered:
        yield from _in_plain_containers(module, nn.Module)


def _in_plain_containers(module: nn.Module, kind: type) -> Iterator[tuple[str, Any]]:
    for name, value in list(vars(module).items()):
        if name in _REGISTRIES or type(value) not in (list, tuple, dict):
            continue
        items = value.items() if type(value) is dict else enumerate(value)
        for key, item in itertools.islice(items, _MAX_LISTED):
            if issubclass(type(item), kind):
                yield f"{name}[{key}]", item


def submodules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`, then those kept in plain lists and dicts. It runs no user code."""
    found, seen = [("", model)], {id(model)}
    for unregistered in (False, True):
        for path, module in found:
            for name, child in _children(module, unregistered):
                if id(child) not in seen:
                    seen.add(id(child))
                    found.append((join(path, name), child))
    return iter(found)


def own_parameters(module: nn.Module) -> Iterator[tuple[str, Tensor, nn.Module]]:
    """Each with its name and the module that holds it: an FSDP2 unit lists its children's too."""
    registered = vars(module).get("_parameters")
    for name, tensor in registered.items() if registered is not None else ():
        if tensor is not None:
            yield name, tensor, module
    for name, tensor in _in_plain_containers(module, nn.Parameter):
        yield name, tensor, module
    for _, shard, holder, name in fsdp_pairs(module):
        yield name, shard, holder


def models_among(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Those that are part of no other, the largest first. A bare ModuleList is no model."""
    candidates = {id(m): m for m in modules if type(m) not in _CONTAINERS}
    sizes = {}
    parts: set[int] = set()
    for key, module in candidates.items():
        if key not in parts:
            inside = [id(part) for _, part in submodules(module)]
            sizes[key] = len(inside)
            parts.update(inside[1:])
            parts.discard(key)  # a child may point back at its parent
    return [candidates[key] for key in sorted(sizes.keys() - parts, key=lambda k: -sizes[k])]


def variable_names(objects: Iterable[Any]) -> dict[int, str]:
    """By id, what the frames of the user's code call these objects. Outer frames win."""
    wanted = {id(item) for item in objects}
    names: dict[int, str] = {}
    for frame in user_frames():
        local = variables(frame)
        owner = local.pop("self", None)
        attributes = vars(owner) if _has_vars(owner) else {}
        for scope in (attributes, local, dict(frame.f_globals)):
            found = {id(v): k for k, v in reversed(scope.items()) if id(v) in wanted}
            names.update({key: name for key, name in found.items() if name != "_"})
    return names


def _has_vars(owner: Any) -> bool:
    return type(owner).__dictoffset__ != 0 and not isinstance(owner, type)


def class_name(model: nn.Module) -> str:
    inner = [child for name, child in _children(model, False) if not name]
    return class_name(inner[0]) if inner else type(model).__name__


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name
