"""Follows a sequence from its loss back to its tokens, and reads what each attention may see."""

import math
from collections import deque
from collections.abc import Set
from typing import Any, NamedTuple

from torch import Tensor

from ..compat import nodes, saved
from ..compat.nodes import Edge, Node
from ..tensors.readable import readable
from .ops import names
from .sources import (
    DROPOUTS,
    RESHAPES,
    input_of,
    inputs_of,
    is_from_leaf,
    op_at,
    shape_at,
    source,
)

MASKED_LOGIT = 20.0  # a key that lies this far below its row's best gets no attention
MAX_NEARBY = 64  # nodes that are searched between a softmax, its scores and their projections

_SOFTMAXES = names("softmax safe_softmax")
_MIXERS = names("bmm baddbmm")
_PROJECTIONS = names("mm addmm convolution")
_TO_SOFTMAX = RESHAPES | DROPOUTS | names("expand div masked_fill")
# Past these, a position may hold another position's token.
_SHIFTS = names("""
    convolution constant_pad_nd roll flip index index_select gather copy_slices unfold embedding_bag
""")


class Size(NamedTuple):
    rows: int
    length: int

    def is_in(self, shape: tuple[int, ...]) -> bool:
        """The tensor still has a value for each position, but perhaps for the last."""
        sizes = [size for size in shape if size > 1]
        has_axes = len(sizes) > 1 + (self.rows > 1)
        return any(
            self.rows * length in sizes[:-1]
            or (has_axes and length in sizes and math.prod(sizes) % (self.rows * length) == 0)
            for length in (self.length, self.length - 1)
        )


class Attention(NamedTuple):
    node: Node  # the fused op, or the softmax
    query: Edge | None
    key: Edge | None
    mixer: Node | None = None  # the product with the values, where it is written by hand


class Path(NamedTuple):
    reaches_tokens: bool  # position by position, with no shift and no pooling on the way
    attentions: list[Attention]  # those of the tokens over themselves, the earliest first
    is_partly_hidden: bool


def follow(scores: Edge, size: Size, tokens: Set[int]) -> Path:
    """`tokens` are the numbers of the nodes that have embedded them. A frozen embedding makes no
    node, and the tokens are then taken to be where the graph begins."""
    inputs: dict[Edge, list[Edge]] = {}
    carrying: set[Edge] = set()
    attentions: dict[Edge, Attention] = {}
    waiting = [scores]
    while waiting:
        edge = waiting.pop()
        if edge in inputs or not _is_sequence(edge, size):
            continue
        node, inputs[edge] = edge[0], []
        if attention := _attention_at(node):
            attentions[edge] = attention
            inputs[edge] = [attention.query] if attention.query else []  # keys may be an encoder's
        elif nodes.number(node) in tokens:
            carrying.add(edge)
        elif _keeps_positions(edge, size):
            own = input_of(node, edge[1]) if nodes.is_opaque(node) else None
            inputs[edge] = [own] if own else inputs_of(node)
            if not tokens and _takes_frozen_tokens(inputs[edge], size):
                carrying.add(edge)
        waiting += inputs[edge]
    in_order = sorted(inputs, key=lambda edge: nodes.number(edge[0]))
    for edge in in_order:
        if not carrying.isdisjoint(inputs[edge]):
            carrying.add(edge)
    found = (attentions[edge] for edge in in_order if edge in attentions and edge in carrying)
    return Path(
        scores in carrying,
        [attention for attention in found if _is_over_itself(attention, size)],
        any(nodes.is_compiled(node) or nodes.is_reentrant_checkpoint(node) for node, _ in inputs),
    )


def _is_sequence(edge: Edge, size: Size) -> bool:
    """A weight may have such a shape by chance."""
    return size.is_in(shape_at(edge)) and not is_from_leaf(edge)


def _takes_frozen_tokens(inputs: list[Edge], size: Size) -> bool:
    """All else that the op takes is weights, or a table of positions. Or the embedded tokens were
    made a leaf, as `enable_input_require_grads` does for checkpoints."""
    if any(nodes.is_leaf(edge[0]) and shape_at(edge)[:-1] in (size, size[::-1]) for edge in inputs):
        return True
    return all(
        is_from_leaf(edge)
        or (op_at(source(edge)) == "embedding" and not size.is_in(shape_at(edge)))
        for edge in inputs
    )


def _keeps_positions(edge: Edge, size: Size) -> bool:
    node, op = edge[0], op_at(edge)
    if op not in ("cat", "slice"):
        return op not in _SHIFTS and op not in _MIXERS
    shape, dim = shape_at(edge), saved.setting(node, "dim")
    if dim in (-1, len(shape) - 1):
        return True
    is_along_time = shape[dim] in (size.length, size.length - 1)
    return not is_along_time or (op == "slice" and not saved.setting(node, "start"))


def _attention_at(node: Node) -> Attention | None:
    op = op_at((node, 0))
    if "attention" in op:  # each backend has an op of its own, and all begin with these inputs
        return Attention(node, input_of(node, 0), input_of(node, 1))
    weights = source(input_of(node), _TO_SOFTMAX) if op == "bmm" else None
    if weights is None or op_at(weights) not in _SOFTMAXES:
        return None
    softmax = weights[0]
    scores = next((e[0] for e in _nearby(input_of(softmax)) if op_at(e) in _MIXERS), None)
    if scores is None or saved.setting(softmax, "dim") not in (-1, len(shape_at(weights)) - 1):
        return None
    return Attention(softmax, input_of(scores, -2), input_of(scores, -1), node)


def _nearby(start: Edge | None) -> list[Edge]:
    """What leads to it since the last product of matrices, those products included."""
    found: list[Edge] = []
    waiting = deque([start] if start else [])
    while waiting and len(found) < MAX_NEARBY:
        if (edge := waiting.popleft()) not in found:
            found.append(edge)
            op = op_at(edge)
            if op not in _PROJECTIONS and op not in _MIXERS and "attention" not in op:
                waiting += inputs_of(edge[0])
    return found


def _is_over_itself(attention: Attention, size: Size) -> bool:
    """Its query and its key are projections of one sequence."""

    def origins(start: Edge | None) -> set[Node]:
        edges = _nearby(start)
        projected = (e for edge in edges if op_at(edge) in _PROJECTIONS for e in inputs_of(edge[0]))
        edges += filter(None, [source(edge, RESHAPES) for edge in projected])
        return {edge[0] for edge in edges if _is_sequence(edge, size)}

    return not origins(attention.query).isdisjoint(origins(attention.key))


def sees_next(attention: Attention, size: Size) -> Tensor | bool | None:
    """Whether each position but the last attends to the next, as (rows or 1, length - 1), or as
    one answer for all. None if that cannot be read."""
    node = attention.node
    if attention.mixer:
        # The product has the weights as they were used, since a mask may follow the softmax.
        used = readable(saved.tensors(attention.mixer).get("self"))
        if used is None or used.shape[-2] != size.length:
            used = readable(saved.tensors(node).get("result"))
        weights = _to_next(used, size)
        return None if weights is None else _by_row(weights > math.exp(-MASKED_LOGIT), size)
    if saved.setting(node, "is_causal") or saved.setting(node, "custom_mask_type"):
        return False
    if saved.setting(node, "window_size_right") == 0:
        return False
    held = saved.tensors(node)
    given: Any = next((held[n] for n in ("attn_mask", "attn_bias", "bias") if n in held), None)
    if given is None:
        return True
    if (mask := readable(given)) is None or mask.dim() < 2:
        return None
    mask = mask[:, :1] if mask.dim() == 4 else mask  # one head stands for all
    if mask.shape[-2] == 1:
        mask = mask.expand(*mask.shape[:-2], size.length, -1)
    logits = _to_next(mask, size)
    if logits is None:
        return None
    return _by_row(logits > mask[..., :-1, :].amax(-1) - MASKED_LOGIT, size)


def _to_next(matrices: Tensor | None, size: Size) -> Tensor | None:
    """Keys beyond the queries' number are a memory in front of them."""
    if matrices is None or matrices.dim() < 2 or matrices.shape[-2] != size.length:
        return None
    extra = matrices.shape[-1] - size.length
    return None if extra < 0 else matrices.diagonal(1 + extra, -2, -1)


def _by_row(is_open: Tensor, size: Size) -> Tensor:
    """A position is open if it is so for any head."""
    rows = size.rows if is_open.dim() > 1 and len(is_open) % size.rows == 0 else 1
    return is_open.reshape(rows, -1, size.length - 1).any(1)
