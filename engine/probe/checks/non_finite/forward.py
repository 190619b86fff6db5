"""Follows a non-finite value back through the graph, to where it arose.

Only non-finite inputs are followed, so masks and NaN labels that were left out on the way are
never met. An Inf that a later op turned into NaN is the first cause, unless it was a mask.
"""

from dataclasses import dataclass, field, replace
from typing import Literal

from torch import Tensor

from ...compat import nodes
from ...compat.nodes import Edge, Node
from ...graph.ops import ADDS_MASK, FILLS, LINEAR, SINGULAR, SOFTMAXES, can_fail
from ...tensors.non_finite import Level, level, looks_like_mask, same_places
from .recompute import Operand, Recomputation, Value

_MASK_ARGUMENTS = ("attn_mask", "attn_bias")


@dataclass
class Blame:
    """`tensor` is the constant or leaf for those kinds, and otherwise an output at or after `node`.

    "dropped" is a constant that the graph did not keep. "lost" means that the trail ends at `node`.
    """

    kind: Literal["op", "mask", "leaf", "constant", "dropped", "block", "lost"]
    node: Node
    tensor: Tensor
    operands: list[Operand] = field(default_factory=list)
    exact: bool = True
    doubts: tuple[Node, ...] = ()  # nodes whose dropped constants could be the cause instead
    turned_by: "Blame | None" = None  # the op that made a NaN of this Inf


def blame(values: Recomputation, edge: Edge, tensor: Tensor) -> Blame:
    value, exact = Value(tensor), True
    turned_by = None
    while not nodes.is_leaf(node := edge[0]):
        values.trim()
        operands = values.operands(node)
        worst = _worst(operands)
        unseen: list[Node] = []
        if worst is None or worst.level < value.level:
            beyond, unseen = _look_past_unknowns(values, operands)
            if beyond and (worst is None or beyond[1].level > worst.level):
                (node, worst), exact = beyond, False
        if worst is None or worst.value is None:
            found = _settle(values, edge, value, operands, unseen)
            if found.kind == "mask" and turned_by and value.level == Level.INF:
                found = replace(turned_by, kind="mask")
            else:
                found.turned_by = turned_by
            return replace(found, exact=found.exact and exact)
        if worst.level < value.level and node is edge[0]:
            turned_by = Blame("op", node, value.tensor, operands, exact=not unseen)
        if worst.edge is None:
            return Blame("constant", node, worst.value.tensor, [worst], exact, turned_by=turned_by)
        edge, value = worst.edge, worst.value
    return Blame("leaf", node, value.tensor, exact=exact, turned_by=turned_by)


def _worst(operands: list[Operand]) -> Operand | None:
    """Of several bad inputs: NaN before Inf, masks last, and the graph's own before constants."""

    def rank(operand: Operand) -> tuple[int, bool, bool]:
        masked = operand.value is not None and looks_like_mask(operand.value.tensor)
        return operand.level, not masked, operand.edge is not None

    bad = [
        o for o in operands if o.level and not (o.name in _MASK_ARGUMENTS and o.level == Level.INF)
    ]
    return max(bad, key=rank) if len(bad) > 1 else next(iter(bad), None)


def _look_past_unknowns(
    values: Recomputation, operands: list[Operand]
) -> tuple[tuple[Node, Operand] | None, list[Node]]:
    """A bad value that feeds the inputs which could not be recovered, and the nodes on the way."""
    unseen = list(dict.fromkeys(o.edge[0] for o in operands if o.edge and o.value is None))
    visited = set(unseen)
    for node in unseen:
        inputs = values.operands(node)
        worst = _worst(inputs)
        if worst and worst.value and not looks_like_mask(worst.value.tensor):
            return (node, worst), unseen
        for operand in inputs:
            if operand.edge and operand.value is None and operand.edge[0] not in visited:
                visited.add(operand.edge[0])
                unseen.append(operand.edge[0])
    return None, unseen


def _settle(
    values: Recomputation, edge: Edge, value: Value, operands: list[Operand], unseen: list[Node]
) -> Blame:
    """The output is bad, and no input is known to be."""
    node, op = edge[0], nodes.op(edge[0])
    here = Blame("op", node, value.tensor, operands)
    if unseen or nodes.is_opaque(node) or any(o.value is None for o in operands):
        return _only_suspect(values, here, [node, *unseen])
    again = values.execute(edge, operands)
    doubts = (
        again.guesses if again else tuple(g for o in operands if o.value for g in o.value.guesses)
    )
    if again and same_places(again.tensor, value.tensor):
        return here
    if op.endswith("_norm") and level(values.saved.get(node, {}).get("result2")):
        return here  # one over the spread
    if not doubts:
        if again and not again.level or op in LINEAR:  # changed in place, unseen by autograd
            return replace(here, kind="lost")
        if op in FILLS and looks_like_mask(value.tensor) and _writes_constant(node):
            return replace(here, kind="mask", exact=False)
        if op in FILLS:
            return replace(here, kind="dropped", doubts=(node,))
        if again is None and not _all_inputs_kept(values, node):
            return replace(here, kind="lost")
        return replace(here, exact=again is not None or op in SINGULAR)
    masks = [guess for guess in doubts if nodes.op(guess) in ADDS_MASK]
    if masks and op in SOFTMAXES and value.level == Level.NAN:
        return replace(here, kind="mask", exact=False, doubts=doubts)
    if masks and looks_like_mask(value.tensor) and (op not in SINGULAR or op in SOFTMAXES):
        return Blame("mask", masks[0], value.tensor, exact=False)
    if _could_give(op, value, operands):
        return replace(here, exact=False, doubts=doubts)
    return Blame("dropped", doubts[0], value.tensor, exact=False, doubts=doubts)


def _writes_constant(node: Node) -> bool:
    return nodes.fills_a_view(node) or any(parent is None for parent, _ in node.next_functions[1:])


def _all_inputs_kept(values: Recomputation, node: Node) -> bool:
    constants = sum(parent is None for parent, _ in node.next_functions)
    return constants == 0 or bool(values.saved.get(node))


def _could_give(op: str, output: Value, operands: list[Operand]) -> bool:
    """For some finite value of the inputs that were guessed."""
    if op == "div":
        divisor = operands[-1].value
        return divisor is not None and (bool(divisor.guesses) or not divisor.tensor.all())
    if op.startswith("exp"):
        return output.level == Level.INF
    return op in SINGULAR and op not in SOFTMAXES and not op.endswith(("norm", "dist"))


def _only_suspect(values: Recomputation, here: Blame, region: list[Node]) -> Blame:
    suspects = [node for node in region if can_fail(node)]
    if len(suspects) > 1:
        # Hooks, FSDP and the like wrap values in Functions that keep nothing and change nothing.
        suspects = [node for node in suspects if not _passes_through(values, node)] or suspects
    if len(suspects) != 1:
        return replace(here, kind="lost")
    (node,) = suspects
    if nodes.is_opaque(node):
        return Blame("block", node, here.tensor, values.operands(node), exact=node is here.node)
    if any(nodes.op(n) not in LINEAR for n in region if n is not node):
        return replace(here, kind="lost")
    if any(o.value is None and o.edge is None for o in values.operands(node)):
        return replace(here, kind="lost")
    return Blame("op", node, here.tensor, values.operands(node), exact=False)


def _passes_through(values: Recomputation, node: Node) -> bool:
    return (
        nodes.is_torchs_function(node)
        and not nodes.is_compiled(node)
        and not values.saved.get(node)
    )
