"""Reads autograd nodes through PyTorch's private attributes, and never unpacks a saved tensor."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..graph.ops import SINGULAR, op_of_node
from .old_saved import raw_saved

Node = Any
Edge = tuple[Node, int]  # one output of the op that a node stands for

_RAW, _PLAIN = "_raw_saved_", "_saved_"
_OPAQUE_CLASSES = ("CppFunction", "CppNode")
_PRODUCTS = ("mm", "addmm", "bmm", "convolution")
_SAVED_TENSOR: Any = torch._C._autograd.SavedTensor
_UINT64 = 1 << 64


class Packed:
    """A saved tensor that a hook has turned into something else."""

    def __init__(self, saved: Any) -> None:
        self.holder = saved.data
        self.checkpoint = checkpoint_of(saved.unpack_hook)

    def recomputed(self) -> Tensor | None:
        """Its value, while a non-reentrant checkpoint holds it for the running pass."""
        if self.checkpoint is None:
            return None
        for group, handle in self.holder.handles.items():
            if handle is not None:
                return self.checkpoint.recomputed[group].get(handle)
        return None


def checkpoint_of(unpack_hook: Any) -> Any:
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
    held = [s.data for s in saved if type(s) is _SAVED_TENSOR]
    return [tensor for tensor in held if isinstance(tensor, Tensor)]


def op(node: Node) -> str:
    return op_of_node(type(node).__name__)


def is_leaf(node: Node) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def is_custom(node: Node) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def is_opaque(node: Node) -> bool:
    """It stands for code that the graph does not show."""
    return is_custom(node) or type(node).__name__ in _OPAQUE_CLASSES


def can_fail(node: Node) -> bool:
    """Its op, or that op's backward, can give NaN or Inf from values of ordinary size."""
    name = op(node)
    if name == "pow":
        exponent = saved_settings(node).get("exponent")
        return not (isinstance(exponent, int | float) and exponent >= 1 and exponent % 1 == 0)
    if name == "div":  # a Python number is saved as a 64-bit scalar on the CPU
        divisor = saved_tensors(node).get("other")
        if type(divisor) is Tensor and divisor.dim() == 0 and divisor.is_cpu:
            return divisor.element_size() < 8 or divisor.requires_grad or not divisor.item()
    return name in SINGULAR or is_opaque(node)


def is_float16(node: Node) -> bool:
    return op(node) in _PRODUCTS and node._input_metadata[0].dtype == torch.float16


def is_reentrant_checkpoint(node: Node) -> bool:
    return type(node).__name__ == "CheckpointFunctionBackward"


def is_compiled(node: Node) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def forward_name(node: Node) -> str:
    return type(node).__name__.removesuffix("Backward") if is_custom(node) else op(node)


def running_node() -> Node | None:
    return torch._C._current_autograd_node()


def output_like(edge: Edge) -> tuple[list[int], torch.dtype]:
    metadata = edge[0]._input_metadata[edge[1]]
    return list(metadata.shape), metadata.dtype


def edge_of(tensor: Tensor) -> Edge | None:
    try:
        node = tensor.grad_fn
    except RuntimeError:  # a view whose base was changed in a way that autograd forbids
        return None
    return None if node is None else (node, tensor.output_nr)


def walk(roots: Iterable[Node]) -> list[Node]:
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for node in found:
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                found.append(parent)
    return found


@functools.lru_cache(maxsize=4096)
def saved_names(kind: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The tensors, and the other values, that this class of node saves."""
    names = dir(kind)
    tensors = tuple(n.removeprefix(_RAW) for n in names if n.startswith(_RAW))
    plain = (n.removeprefix(_PLAIN) for n in names if n.startswith(_PLAIN))
    return tensors, tuple(n for n in plain if n not in tensors)


def saved_tensors(node: Node) -> dict[str, Any]:
    """Each is a tensor, a `Packed` or a list of those. Freed and unsaved ones are left out."""
    found = {}
    for name in saved_names(node.__class__)[0]:
        try:
            raw = raw_saved(node, _RAW + name)
        except RuntimeError:  # a list that an earlier pass has freed
            continue
        value = [_held(item) for item in raw] if type(raw) is tuple else _held(raw)
        if value is not None:
            found[name] = value
    return found


def _held(saved: Any) -> Any:
    if saved is None:
        return None
    return saved.data if saved.unpack_hook is None else Packed(saved)


def flattened(saved: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in saved.items():
        for item in value if isinstance(value, list) else [value]:
            if item is not None:
                yield name, item


def saved_settings(node: Node) -> dict[str, Any]:
    return {name: _signed(getattr(node, _PLAIN + name)) for name in saved_names(node.__class__)[1]}


def _signed(value: Any) -> Any:
    """Nodes hand back negative integers, such as `dim=-1`, as unsigned ones."""
    if isinstance(value, tuple):
        return [_signed(item) for item in value]
    return value - _UINT64 if isinstance(value, int) and value >= _UINT64 // 2 else value


def transposed_backward(edge: Edge, inputs: list[Tensor | None], device: torch.device) -> Tensor:
    """The output of a linear op, found by differentiating its backward."""
    node, output = edge
    with torch.enable_grad():
        upstream = [
            torch.zeros(m.shape, dtype=m.dtype, device=device, requires_grad=True)
            for m in node._input_metadata
        ]
        grads = node(*upstream)
    grads = grads if isinstance(grads, tuple) else (grads,)
    pairs = [(g, x) for g, x in zip(grads, inputs, strict=True) if g is not None and x is not None]
    roots, directions = zip(*pairs, strict=True)
    (result,) = torch.autograd.Variable._execution_engine.run_backward(
        roots, directions, False, False, (upstream[output],), True, accumulate_grad=False
    )
    return result
