"""Reads saved tensors on releases such as torch 2.9, whose `SavedTensor` does not show its data.

The only way in is then to unpack them, which runs the unpack hook if there is one. So we note which
nodes are made under hooks, and leave those alone.
"""

import bisect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import nodes
from .features import Feature, has, private
from .patches import Observer, Patches

IS_NEEDED = private("_C._autograd.SavedTensor.data", Feature.OPTIONAL) is None
HIDDEN = object()
MAX_SPANS = 10_000  # the oldest two are then joined, which only hides more

_IDENTITY = (lambda tensor: tensor).__code__.co_code
_starts: list[int] = []  # the numbers of nodes
_ends: list[int] = []


class Saved(NamedTuple):
    data: Any
    unpack_hook: Any = None


def read_slot(node: Any, slot: str) -> Any:
    """What `getattr(node, slot)` gives on later releases."""
    raw, number = getattr(node, slot), nodes.number(node)
    at = bisect.bisect_right(_starts, number) - 1
    if at >= 0 and (number < _ends[at] or not has(Feature.NODE_ORDER)):
        hidden = Saved(HIDDEN, HIDDEN)
        return tuple(hidden for _ in raw) if type(raw) is tuple else hidden
    value = getattr(node, "saved_tensors" if nodes.is_custom(node) else slot.removeprefix("_raw"))
    if type(raw) is tuple:
        return tuple(_saved(node, tensor) for tensor in value)
    return _saved(node, value)


def _saved(node: Any, tensor: Any) -> Saved:
    return Saved(tensor.detach() if tensor is not None and tensor.grad_fn is node else tensor)


def observe_pack_hooks(patches: Patches, unchecked: Callable[[str, str], None]) -> None:
    depth = least_end = 0

    def entering(args: list[Any], _: Any) -> None:
        nonlocal depth, least_end
        if _is_identity(args[0]):
            return
        depth += 1
        if depth > 1:
            return
        start, least_end = nodes.next_number(), _ends[-1] if _ends else 0
        if _ends and start < _ends[-1]:  # another thread's numbers: hide all that they overlap
            at = bisect.bisect_right(_ends, start)
            start = min(start, _starts[at])
            del _starts[at:], _ends[at:]
        _starts.append(start)
        _ends.append(sys.maxsize)
        if len(_starts) > MAX_SPANS:
            del _starts[1], _ends[0]
        text = f"tensors saved under hooks or checkpoints: torch {torch.__version__} hides them"
        unchecked("hidden saved tensors", text)

    def leaving(args: list[Any], _: Any) -> None:
        nonlocal depth
        if depth and not _is_identity(args[0]):
            depth -= 1
            if not depth:
                _ends[-1] = max(nodes.next_number(), least_end)

    if IS_NEEDED:
        del _starts[:], _ends[:]
        patches.observe(torch.autograd.graph.saved_tensors_hooks, "__enter__", Observer(entering))
        patches.observe(torch.autograd.graph.saved_tensors_hooks, "__exit__", Observer(leaving))


def _is_identity(hooks: Any) -> bool:
    return getattr(getattr(hooks.unpack_hook, "__code__", None), "co_code", None) == _IDENTITY
