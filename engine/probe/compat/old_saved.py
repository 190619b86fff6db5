"""Reads saved tensors on releases such as torch 2.9, whose `SavedTensor` does not show its data.

The only way in is then to unpack them, which runs the unpack hook if there is one. So we note which
nodes are made under hooks, and leave those alone.
"""

import bisect
import sys
from typing import Any, NamedTuple

import torch

from ..training.check import Check
from .state import sequence_nr

IS_NEEDED = not hasattr(torch._C._autograd.SavedTensor, "data")
HIDDEN = object()
MAX_SPANS = 10_000  # the oldest two are then joined, which only hides more

_IDENTITY = (lambda tensor: tensor).__code__.co_code
_starts: list[int] = []  # sequence numbers
_ends: list[int] = []


class Saved(NamedTuple):
    data: Any
    unpack_hook: Any = None


def _unpacked(node: Any, slot: str) -> Any:
    """What `getattr(node, slot)` gives on later releases."""
    raw, number = getattr(node, slot), node._sequence_nr()
    at = bisect.bisect_right(_starts, number) - 1
    if at >= 0 and number < _ends[at]:
        hidden = Saved(HIDDEN, HIDDEN)
        return tuple(hidden for _ in raw) if type(raw) is tuple else hidden
    is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
    value = getattr(node, "saved_tensors" if is_custom else slot.removeprefix("_raw"))
    if type(raw) is tuple:
        return tuple(_saved(node, tensor) for tensor in value)
    return _saved(node, value)


def _saved(node: Any, tensor: Any) -> Saved:
    return Saved(tensor.detach() if tensor is not None and tensor.grad_fn is node else tensor)


raw_saved = _unpacked if IS_NEEDED else getattr


class HookSpans(Check):
    name = "saved tensors under hooks"

    def install(self) -> None:
        if IS_NEEDED:
            self._depth = self._least_end = 0
            del _starts[:], _ends[:]
            hooks = torch.autograd.graph.saved_tensors_hooks
            self.probe.patches.observe(hooks, "__enter__", self._entering)
            self.probe.patches.observe(hooks, "__exit__", self._leaving)

    def _entering(self, hooks: Any) -> None:
        if _is_identity(hooks):
            return
        self._depth += 1
        if self._depth > 1:
            return
        start, self._least_end = sequence_nr(), _ends[-1] if _ends else 0
        if _ends and start < _ends[-1]:  # another thread's numbers: hide all that they overlap
            at = bisect.bisect_right(_ends, start)
            start = min(start, _starts[at])
            del _starts[at:], _ends[at:]
        _starts.append(start)
        _ends.append(sys.maxsize)
        if len(_starts) > MAX_SPANS:
            del _starts[1], _ends[0]
        text = f"tensors saved under hooks or checkpoints: torch {torch.__version__} hides them"
        self.probe.unchecked("hidden saved tensors", text)

    def _leaving(self, hooks: Any, *_: Any) -> None:
        if self._depth and not _is_identity(hooks):
            self._depth -= 1
            if not self._depth:
                _ends[-1] = max(sequence_nr(), self._least_end)


def _is_identity(hooks: Any) -> bool:
    return getattr(getattr(hooks.unpack_hook, "__code__", None), "co_code", None) == _IDENTITY
