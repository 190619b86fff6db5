"""Reads what a node has saved for its backward, and never unpacks it.

`_raw_saved_*` gives what was packed. `_saved_*` would run the unpack hook, and so re-run a
checkpointed block.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from . import nodes, old_saved
from .features import Feature, has, private
from .nodes import Node

_RAW, _PLAIN = "_raw_saved_", "_saved_"
_UINT64 = 1 << 64
_stand_ins: dict[Node, dict[str, Any]] = {}

private(f"{nodes.ANY_NODE}._raw_saved_self", Feature.SAVED_TENSORS)
_SavedTensor = private("_C._autograd.SavedTensor", Feature.SAVED_TENSORS)
# Takes a node and one of its `slots`. Each entry has `data` and `unpack_hook`.
read_slot: Callable[[Node, str], Any] = old_saved.read_slot if old_saved.IS_NEEDED else getattr


class Packed:
    """A saved tensor that a hook has turned into something else."""

    def __init__(self, saved: Any) -> None:
        self.holder = saved.data
        self.checkpoint = _checkpoint_of(saved.unpack_hook)

    def recomputed(self) -> Tensor | None:
        """Its value, while a non-reentrant checkpoint holds it for the running pass."""
        if self.checkpoint is None:
            return None
        for group, handle in self.holder.handles.items():
            if handle is not None:
                return self.checkpoint.recomputed[group].get(handle)
        return None


def _checkpoint_of(unpack_hook: Any) -> Any:
    """The frame of the non-reentrant checkpoint that made this hook, or None."""
    if getattr(unpack_hook, "__module__", None) != "torch.utils.checkpoint":
        return None
    cells = dict(zip(unpack_hook.__code__.co_freevars, unpack_hook.__closure__ or (), strict=True))
    frame = cells["frame"].cell_contents if "frame" in cells else None
    return frame if hasattr(frame, "recompute_fn") else None


def checkpoint_inputs(frame: Any) -> list[Tensor]:
    saved = getattr(frame, "saved_args", None)
    if saved is None:  # older releases keep them on a node of their own
        saved = getattr(frame.input_saver.grad_fn, "_raw_saved_tensors", ())
    held = [getattr(entry, "data", None) for entry in saved if type(entry) is _SavedTensor]
    return [tensor for tensor in held if isinstance(tensor, Tensor)]


def wrap_recomputation(block: Any, wrap: Callable[[Any], Any]) -> Callable[[], None]:
    """Wraps the function that a checkpoint runs again in backward. The result undoes that.

    `block` is a non-reentrant checkpoint's frame, or a reentrant one's node.
    """
    name = "recompute_fn" if hasattr(block, "recompute_fn") else "run_function"
    function = getattr(block, name, None)
    if function is None:
        return lambda: None
    setattr(block, name, wrapper := wrap(function))
    return lambda: setattr(block, name, function) if getattr(block, name, None) is wrapper else None


def names(node: Node) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The tensors, and the other values, that this kind of node saves."""
    # A cache must not hold a custom Function's class, which may close over tensors.
    kind: Any = BackwardCFunction if nodes.is_custom(node) else type(node)
    return names_in_class(kind)


@functools.lru_cache(maxsize=4096)
def names_in_class(kind: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    found = dir(kind) if has(Feature.SAVED_TENSORS) else []
    tensors = tuple(n.removeprefix(_RAW) for n in found if n.startswith(_RAW))
    plain = (n.removeprefix(_PLAIN) for n in found if n.startswith(_PLAIN))
    return tensors, tuple(n for n in plain if n not in tensors)


def slots(node: Node) -> tuple[str, ...]:
    return tuple(_RAW + name for name in names(node)[0])


@contextlib.contextmanager
def standing_in(held: Iterable[tuple[Node, str, Any]]) -> Iterator[None]:
    """In this block, `tensors` gives what was held for a node, though a pass may have freed it.
    Each entry is a node, the name or slot of what it saved, and that value."""
    for node, slot, value in held:
        _stand_ins.setdefault(node, {})[slot.removeprefix(_RAW)] = value
    try:
        yield
    finally:
        _stand_ins.clear()


def tensors(node: Node) -> dict[str, Any]:
    """Each is a tensor, a `Packed` or a list of those. Freed and unsaved ones are left out."""
    if node in _stand_ins:
        return dict(_stand_ins[node])
    found = {}
    for name in names(node)[0]:
        try:
            raw = read_slot(node, _RAW + name)
        except RuntimeError:  # an earlier pass has freed it
            continue
        value = [_held(item) for item in raw] if type(raw) is tuple else _held(raw)
        if value is not None:
            found[name] = value
    return found


def is_freed(node: Node) -> bool:
    """Only what stands in for its saved tensors is left, so it can no longer be called."""
    return node in _stand_ins


def _held(saved: Any) -> Any:
    if saved is None or (data := saved.data) is None:
        return None
    return data if saved.unpack_hook is None else Packed(saved)


def flattened(saved: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in saved.items():
        for item in value if isinstance(value, list) else [value]:
            if item is not None:
                yield name, item


def settings(node: Node) -> dict[str, Any]:
    """The op's arguments that are no tensors."""
    return {name: _signed(getattr(node, _PLAIN + name)) for name in names(node)[1]}


def setting(node: Node, name: str) -> Any:
    """One of `settings`, or None if the op has no such argument."""
    return _signed(getattr(node, _PLAIN + name)) if name in names(node)[1] else None


def _signed(value: Any) -> Any:
    """Nodes hand back negative integers, such as `dim=-1`, as unsigned ones."""
    if isinstance(value, tuple):
        return [_signed(item) for item in value]
    return value - _UINT64 if isinstance(value, int) and value >= _UINT64 // 2 else value
