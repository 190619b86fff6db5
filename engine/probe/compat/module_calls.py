"""Sees the calls of modules, and their deletion."""

import sys
import threading
from collections.abc import Callable, Sized
from types import MethodType
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_compiling

from .compiler import never_compiled
from .features import Feature, has, private
from .modules import is_compiled
from .patches import Observer, Patches

MAX_DEPTH = 12  # of the layers that are seen: each costs a frame of the script's recursion limit

_call = private("nn.Module._call_impl", Feature.MODULE_CALLS)
# The code in which torch calls a module, whose `self` is that module.
CALLER = getattr(private("nn.Module._wrapped_call_impl", Feature.MODULE_CALLS), "__code__", None)


class Layers(NamedTuple):
    """Observes the calls within an outermost one, if there are `watchers` once that has begun."""

    watchers: Sized
    before: Callable[[list[Any], dict[str, Any], int], Any]  # also gets the depth
    after: Callable[[Any, Any], None]


class _Thread(threading.local):
    inside_root = False
    depth = MAX_DEPTH  # of the next call; from `MAX_DEPTH` on it gets no wrapper


class _ModuleCall:
    """Stands in for `Module._call_impl`, which each call of a module looks up.

    As a rule only the outermost call gets a wrapper. The others get torch's own, so a model's depth
    costs no further frames, and Dynamo finds the method that it expects. Forward hooks would
    disturb `torch.compile`, and turn off the transformer fast path.
    """

    def __init__(self, patches: Patches, root: Observer, layers: Layers, called: set[int]) -> None:
        self._guard, self._called, self._thread = patches.guard, called, _Thread()
        self._root, self._layers = root, layers
        self._layer_call = patches.wrap(_call, Observer(self._descend, self._ascend, self._abandon))
        self.observer = Observer(self._enter, self._leave, self._fail)
        self._root_call = patches.wrap(_call, self.observer)

    @never_compiled
    def __get__(self, module: nn.Module | None, owner: Any = None) -> Any:
        if module is None:
            return _call
        if not is_compiling() and self._guard.active:
            self._called.add(id(module))
            thread = self._thread
            if not thread.inside_root:
                if sys._getframe(1).f_code is CALLER:
                    return MethodType(self._root_call, module)
            elif thread.depth < MAX_DEPTH and sys._getframe(1).f_code is CALLER:
                return MethodType(self._layer_call, module)
        return MethodType(_call, module)

    def _enter(self, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        thread = self._thread
        if thread.inside_root:
            return None
        token, as_layer = self._root.before(args, kwargs), None
        if token is not None and self._layers.watchers:
            thread.depth = 0
            as_layer = self._descend(args, kwargs)
        thread.inside_root = True
        return token, as_layer

    def _leave(self, entered: tuple[Any, Any], output: Any) -> None:
        token, as_layer = entered
        self._thread.inside_root = False
        if as_layer:
            self._ascend(as_layer, output)
            self._thread.depth = MAX_DEPTH
        if token is not None and self._root.after:
            self._root.after(token, output)

    def _fail(self, entered: tuple[Any, Any], error: BaseException) -> None:
        self._thread.inside_root, self._thread.depth = False, MAX_DEPTH

    def _descend(self, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, int]:
        module, depth = args[0], self._thread.depth
        is_closed = is_compiled(module) or vars(module).get("_compiled_call_impl")
        self._thread.depth = MAX_DEPTH if is_closed else depth + 1
        return self._layers.before(args, kwargs, depth), depth

    def _ascend(self, entered: tuple[Any, int], output: Any) -> None:
        token, self._thread.depth = entered
        if token is not None:
            self._layers.after(token, output)

    def _abandon(self, entered: tuple[Any, int], error: BaseException) -> None:
        self._thread.depth = entered[1]


def observe_modules(patches: Patches, root: Observer, layers: Layers, called: set[int]) -> None:
    """`root` sees each outermost call, and `called` gets the id of every module that is called."""
    if not has(Feature.MODULE_CALLS):
        return
    stand_in = _ModuleCall(patches, root, layers, called)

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
