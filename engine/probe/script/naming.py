"""Finds the models that hold parameters, and the paths of their parts."""

import gc
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from ..compat import modules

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
    for name, child in modules.children(module).items():
        if child is not None:
            hidden = name in modules.WRAPPED or (name == "module" and _is_parallel(module))
            yield "" if hidden else name, child
    if unregistered:
        yield from _in_plain_containers(module, nn.Module)


def _is_parallel(module: nn.Module) -> bool:
    return isinstance(module, _PARALLEL) or type(module).__name__ == "DeepSpeedEngine"


def _in_plain_containers(module: nn.Module, kind: type) -> Iterator[tuple[str, Any]]:
    for name, value in list(vars(module).items()):
        if name in modules.REGISTRIES or type(value) not in (list, tuple, dict):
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
    """Each with its name and the module that holds it: an FSDP unit lists its children's too."""
    for name, tensor in modules.parameters(module).items():
        if tensor is not None:
            yield name, tensor, module
    for name, tensor in _in_plain_containers(module, nn.Parameter):
        yield name, tensor, module
    for _, shard, holder, name in modules.fsdp_pairs(module):
        yield name, shard, holder


def models_among(found: Iterable[nn.Module]) -> list[tuple[nn.Module, int]]:
    """Those that are part of no other, with their sizes. A bare ModuleList is no model."""
    candidates = {id(m): m for m in found if type(m) not in _CONTAINERS}
    sizes = {}
    parts: set[int] = set()
    for key, module in candidates.items():
        if key not in parts:
            inside = [id(part) for _, part in submodules(module)]
            sizes[key] = len(inside)
            parts.update(inside[1:])
            parts.discard(key)  # a child may point back at its parent
    return [(candidates[key], size) for key, size in sizes.items() if key not in parts]


def class_name(model: nn.Module) -> str:
    inner = [child for name, child in _children(model, False) if not name]
    return class_name(inner[0]) if inner else type(model).__name__


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name
