"""Reads autograd's nodes, and runs backward passes of our own."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from . import anomaly, old_outputs
from .features import Feature, find, private, private_attribute

Node = Any
Edge = tuple[Node, int]  # one output of the op that a node stands for

ANY_NODE = "_C._functions.SinBackward0"  # the class on which attributes of nodes are looked for
COMPILED, REENTRANT_CHECKPOINT = "CompiledFunctionBackward", "CheckpointFunctionBackward"
_LEAF = "AccumulateGrad"
_OPAQUE_CLASSES = ("CppFunction", "CppNode")
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])")

# Each thread numbers its nodes as it makes them.
next_number = private("_C._autograd._get_sequence_nr", Feature.NODE_ORDER, lambda: 0)
_number_getter = private_attribute(f"{ANY_NODE}._sequence_nr", Feature.NODE_ORDER, lambda: 0)
running_node = private("_C._current_autograd_node", Feature.ORIGINS, lambda: None)
# For each output of a node's op: its `shape` and `dtype`.
_OUTPUTS = f"{ANY_NODE}._input_metadata"
_old_reader = None if find(_OUTPUTS) else old_outputs.reader()
outputs: Callable[[Node], Any] = _old_reader or private_attribute(_OUTPUTS, Feature.ORIGINS, ())
_engine = private("autograd.Variable._execution_engine", Feature.OPTIONAL)


def number(node: Node) -> int:
    """A leaf's is higher than any other."""
    return int(_number_getter(node)())


def numbers(graph: Sequence[Node]) -> list[int]:
    return [number() for number in map(_number_getter, graph)]


@functools.lru_cache(maxsize=4096)
def op_of_class(name: str) -> str:
    """`MaxPool2DWithIndicesBackward0` gives ATen's name, `max_pool2d_with_indices`."""
    return _WORD_START.sub("_", re.sub(r"Backward\d*$", "", name)).lower()


def op(node: Node) -> str:
    return op_of_class(type(node).__name__)


def fills_a_view(node: Node) -> bool:
    """As `x[:, 2] = 0.0` does on later releases. Earlier ones copy a constant tensor instead."""
    return op(getattr(node, "_wrapped_node", None)) == "fill"


def is_leaf(node: Node) -> bool:
    return type(node).__name__ == _LEAF


def leaves_among(graph: Sequence[Node]) -> Iterator[Node]:
    kinds = list(map(type, graph))
    of_leaves = {kind for kind in set(kinds) if kind.__name__ == _LEAF}
    return itertools.compress(graph, map(of_leaves.__contains__, kinds))


def is_custom(node: Node) -> bool:
    return isinstance(node, BackwardCFunction)


def custom_function(node: Node) -> Any:
    """The `autograd.Function` that made the node, or None."""
    return getattr(type(node), "_forward_cls", None)


def is_torchs_function(node: Node) -> bool:
    return getattr(custom_function(node), "__module__", "").startswith("torch.")


def is_opaque(node: Node) -> bool:
    """It stands for code that the graph does not show."""
    return is_custom(node) or type(node).__name__ in _OPAQUE_CLASSES


def is_reentrant_checkpoint(node: Node) -> bool:
    return type(node).__name__ == REENTRANT_CHECKPOINT


def is_compiled(node: Node) -> bool:
    return type(node).__name__ == COMPILED


def forward_name(node: Node) -> str:
    return type(node).__name__.removesuffix("Backward") if is_custom(node) else op(node)


def output_like(edge: Edge) -> tuple[list[int], torch.dtype]:
    metadata = outputs(edge[0])[edge[1]]
    return list(metadata.shape), metadata.dtype


def output_dtype(node: Node) -> torch.dtype:
    """Of the first output of its op."""
    return outputs(node)[0].dtype


def edge_of(tensor: Tensor) -> Edge | None:
    try:
        node = tensor.grad_fn
    except RuntimeError:  # a view whose base was changed in a way that autograd forbids
        return None
    return None if node is None else (node, tensor.output_nr)


def gradients(
    roots: Sequence[Tensor], upstream: Sequence[Tensor], inputs: Sequence[Tensor], again: bool
) -> Sequence[Tensor | None]:
    """As `autograd.grad`, which imports sympy to compare shapes. `again` is `create_graph`."""
    with anomaly.switched_off():
        if _engine is None:
            return torch.autograd.grad(roots, inputs, upstream, again, again, allow_unused=True)
        return _engine.run_backward(
            tuple(roots), tuple(upstream), again, again, tuple(inputs), True, accumulate_grad=False
        )
