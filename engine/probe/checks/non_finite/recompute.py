"""Recovers the values of a forward pass from its graph, with no user code run.

A value is either held (saved by some node, a leaf, or in a variable) or computed again from
the op's inputs. The graph drops constants that backward does not need, such as the mask in
`scores + mask`. Those are replaced by zero, and the result is marked as a guess.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...compat import nodes, saved
from ...compat.nodes import Edge, Node
from ...compat.saved import Packed
from ...compat.schemas import Signature, arguments_of, signature
from ...graph.ops import LINEAR
from ...graph.walk import walk
from ...tensors.non_finite import Level, level
from ...tensors.readable import floating, local

# Recomputed values are dropped past this size, since the script's own activations are alive too.
BUDGET_BYTES = 512 << 20
_RESULT_NAMES = ("result", "result0", "output")
_CASTS = ("to_copy",)
_USUAL_SETTINGS = {
    "eps": 1e-5,
    "momentum": 0.0,
    "exponential_average_factor": 0.0,  # cuDNN's name for the momentum
    "half_to_float": False,
}


@dataclass
class Value:
    tensor: Tensor
    guesses: tuple[Node, ...] = ()  # nodes whose constant was taken as zero, nearest first

    def __post_init__(self) -> None:
        self.level: Level = level(self.tensor)


@dataclass
class Operand:
    name: str
    edge: Edge | None  # None for a tensor from outside the graph
    value: Value | None  # None if it cannot be recovered

    @property
    def level(self) -> Level:
        return self.value.level if self.value else Level.FINITE


class Recomputation:
    def __init__(self, roots: Iterable[Node], live: Iterable[Tensor] = ()) -> None:
        self.saved = {node: saved.tensors(node) for node in walk(roots).nodes}
        self._held: dict[Edge, Tensor] = {}
        self._values: dict[Edge, Value | None] = {}
        self._computed_bytes = 0
        self.checkpoints: set[Any] = set()
        self._index()
        for tensor in live:
            self._hold(nodes.edge_of(tensor), tensor)

    def reveal(self) -> None:
        """Takes in what a checkpoint has just recomputed for the running backward pass."""
        for kept in self.saved.values():
            for name, item in kept.items():
                if isinstance(item, Packed) and (tensor := item.recomputed()) is not None:
                    kept[name] = tensor.detach()
        self._values.clear()
        self._computed_bytes = 0
        self._index()

    def _index(self) -> None:
        for node, kept in self.saved.items():
            if nodes.is_leaf(node):
                self._hold((node, 0), node.variable)
            for name, item in saved.flattened(kept):
                if isinstance(item, Tensor):
                    self._hold((node, 0) if name in _RESULT_NAMES else nodes.edge_of(item), item)
                elif isinstance(item, Packed) and item.checkpoint is not None:
                    self.checkpoints.add(item.checkpoint)
            if kept and (known := self._signature(node)):
                for name, edge in zip(known.edges, node.next_functions, strict=True):
                    self._hold(edge, kept.get(name))
        for frame in self.checkpoints:
            for tensor in saved.checkpoint_inputs(frame):
                self._hold(nodes.edge_of(tensor), tensor)

    def _hold(self, edge: Edge | None, value: Any) -> None:
        if edge is not None and edge[0] is not None and (tensor := floating(value)) is not None:
            self._held.setdefault(edge, tensor)

    def _signature(self, node: Node) -> Signature | None:
        return (
            None if nodes.is_opaque(node) else signature(node.__class__, len(node.next_functions))
        )

    def trim(self) -> None:
        if self._computed_bytes > BUDGET_BYTES // 2:
            self._values.clear()
            self._computed_bytes = 0

    def value(self, edge: Edge) -> Value | None:
        pending = [edge]  # graphs are deeper than Python's stack
        while pending:
            current = pending[-1]
            if current in self._values:
                pending.pop()
            elif current in self._held:
                self._values[current] = Value(self._held[current])
            elif nodes.is_opaque(current[0]) or self._computed_bytes > BUDGET_BYTES:
                self._values[current] = None
            elif needed := self._unvalued_inputs(current[0]):
                pending += needed
            else:
                self._values[current] = self._trusted(current)
        return self._values[edge]

    def _unvalued_inputs(self, node: Node) -> list[Edge]:
        return [e for e in node.next_functions if e[0] is not None and e not in self._values]

    def _trusted(self, edge: Edge) -> Value | None:
        operands = self.operands(edge[0])
        value = self.execute(edge, operands)
        if value is None:
            return None
        self._computed_bytes += value.tensor.numel() * value.tensor.element_size()
        if value.guesses and value.level > max((o.level for o in operands), default=Level.FINITE):
            # The guess itself may be what went wrong, unless a true zero was divided by.
            divisor = operands[-1].value if nodes.op(edge[0]) == "div" else None
            return value if divisor and not divisor.guesses else None
        return value

    def operands(self, node: Node) -> list[Operand]:
        """The floating-point inputs of a node's op, but for constants that it did not keep."""
        kept = self.saved.get(node, {})
        known = self._signature(node)
        edges = node.next_functions
        names = known.edges if known else [f"input {i}" for i in range(len(edges))]
        found = {
            name: Operand(name, edge, self.value(edge))
            for name, edge in zip(names, edges, strict=True)
            if edge[0] is not None
        }
        if known is None and not nodes.is_opaque(node):
            return [*found.values(), *_constants(kept)]
        for name in known.tensors if known else ():
            item = kept.get(name)
            if name in found or name.startswith("running_") and _is_training(node):
                continue
            if name == "other" and isinstance(item, int | float | Tensor):
                item = torch.as_tensor(item)  # a count, or a Python number
                item = item if item.is_floating_point() or item.is_complex() else item.float()
            if (tensor := floating(item)) is not None:
                found[name] = Operand(name, None, Value(tensor))
            elif isinstance(item, Packed) and name in names:
                found[name] = Operand(name, None, None)
        return [found[name] for name in (known.tensors if known else names) if name in found]

    def execute(self, edge: Edge, operands: list[Operand]) -> Value | None:
        """Runs a node's op again. None if that cannot be done."""
        node = edge[0]
        values = {o.name: o.value for o in operands if o.value is not None}
        if not values or len(values) < len(operands) or nodes.is_opaque(node):
            return None
        try:
            shape, dtype = nodes.output_like(edge)
            if nodes.op(node) in _CASTS:
                tensor, guessed = next(iter(values.values())).tensor, False
            elif nodes.op(node) == "native_dropout":
                tensor, guessed = self._dropped_out(node, operands[0]), False
            elif nodes.op(node) in LINEAR and not saved.is_freed(node):
                tensor, guessed = self._transposed(edge, operands)
            else:
                tensor, guessed = self._by_schema(edge, values)
            tensor = tensor.to(dtype).expand(shape)
        except Exception:  # any op may refuse these arguments; the value is then just unknown
            return None
        inherited = [guess for value in values.values() for guess in value.guesses]
        return Value(tensor, tuple(dict.fromkeys([node] * guessed + inherited)))

    def _dropped_out(self, node: Node, given: Any) -> Tensor:
        kept_share = 1 - saved.settings(node)["p"]
        return given.value.tensor * _usable(self.saved[node]["result1"]) / kept_share

    def _transposed(self, edge: Edge, operands: list[Operand]) -> tuple[Tensor, bool]:
        node = edge[0]
        if any(isinstance(item, Packed) for _, item in saved.flattened(saved.tensors(node))):
            raise LookupError("calling the node would run its unpack hook")
        by_edge = {o.edge: o.value.tensor for o in operands if o.value}
        inputs = [by_edge.get(e) for e in node.next_functions]
        device = next(iter(by_edge.values())).device
        return _transposed_backward(edge, inputs, device), any(x is None for x in inputs)

    def _by_schema(self, edge: Edge, values: dict[str, Value]) -> tuple[Tensor, bool]:
        node = edge[0]
        known = self._signature(node)
        if known is None or known.draws_random_numbers:
            raise LookupError("no op to run")
        given = {**_USUAL_SETTINGS, **self.saved.get(node, {}), **saved.settings(node)}
        given.update((name, value.tensor) for name, value in values.items())
        if _is_training(node):
            given.update(running_mean=None, running_var=None)  # the op would write to them
        like = next(iter(values.values())).tensor
        if "correction" in given:  # with too few values, std and var print a warning
            correction = 1 if given["correction"] is None else given["correction"]
            if like.numel() <= correction * math.prod(nodes.output_like(edge)[0]):
                return like.new_full((), math.nan), False
        positional, keywords, guessed = [], {}, False
        for argument in arguments_of(known.overload):
            if argument.name in given:
                item = _usable(given[argument.name])
            elif argument.has_default_value():
                item = argument.default_value
            elif str(argument.type).startswith("Optional"):
                item = None
            else:
                item, guessed = like.new_zeros(()) if argument.name in known.tensors else 0, True
            if argument.kwarg_only:
                keywords[argument.name] = item
            else:
                positional.append(item)
        result = known.overload(*positional, **keywords)
        return result if isinstance(result, Tensor) else result[edge[1]], guessed


def _transposed_backward(edge: Edge, inputs: list[Tensor | None], device: torch.device) -> Tensor:
    """The output of a linear op, found by differentiating its backward."""
    node, output = edge
    with torch.enable_grad():
        upstream = [
            torch.zeros(like.shape, dtype=like.dtype, device=device, requires_grad=True)
            for like in nodes.outputs(node)
        ]
        grads = node(*upstream)
    grads = grads if isinstance(grads, tuple) else (grads,)
    pairs = [(g, x) for g, x in zip(grads, inputs, strict=True) if g is not None and x is not None]
    roots, directions = zip(*pairs, strict=True)
    result: Any = nodes.gradients(roots, directions, [upstream[output]], again=False)[0]
    return result


def _constants(kept: dict[str, Any]) -> list[Operand]:
    """For an op with no known signature: whatever it saved that is neither input nor result."""
    return [
        Operand(name, None, Value(tensor))
        for name, item in saved.flattened(kept)
        if not name.startswith(_RESULT_NAMES)
        and (tensor := floating(item)) is not None
        and not item.requires_grad
    ]


def _is_training(node: Node) -> bool:
    return bool(saved.settings(node).get("training"))


def _usable(item: Any) -> Any:
    if isinstance(item, list):
        return [_usable(part) for part in item]
    if isinstance(item, Packed) or isinstance(item, Tensor) and local(item) is None:
        raise LookupError("an argument is hidden")
    return item
