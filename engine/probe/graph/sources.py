"""Follows a value back to the op that computed it, past those that only move it about."""

from collections.abc import Iterator, Set

from ..compat import nodes
from ..compat.nodes import Edge, Node
from .ops import names

# These keep every value, and casts are among them since autocast adds some.
RESHAPES = names("""
    view unsafe_view reshape_alias alias clone lazy_clone t transpose permute squeeze unsqueeze
    to_copy
""")
PICKS = names("select slice split split_with_sizes unbind index index_select masked_select")
MOVES = RESHAPES | PICKS
# Dropout is a product on the CPU, and an op of its own on an accelerator.
DROPOUTS = names("mul native_dropout")
MAX_LINKS = 32


def op_at(edge: Edge | None) -> str:
    """It is "" for no edge and for a custom Function, whose name says nothing certain."""
    return "" if edge is None or nodes.is_opaque(edge[0]) else nodes.op(edge[0])


def shape_at(edge: Edge) -> tuple[int, ...]:
    """It is () for a nested tensor, which has no one shape."""
    try:
        shape = tuple(nodes.output_like(edge)[0])
    except RuntimeError:
        return ()
    return shape if all(type(size) is int for size in shape) else ()


def input_of(node: Node, index: int = 0) -> Edge | None:
    """None if the op has no such input, or if that needs no gradient."""
    edges = node.next_functions
    return edges[index] if -len(edges) <= index < len(edges) and edges[index][0] else None


def inputs_of(node: Node) -> list[Edge]:
    return [edge for edge in node.next_functions if edge[0] is not None]


def trail(edge: Edge | None, through: Set[str] = MOVES) -> Iterator[Edge]:
    """The edge, and the first input that needs a gradient of each op among `through`."""
    for _ in range(MAX_LINKS):
        if edge is None:
            return
        yield edge
        edge = next(iter(inputs_of(edge[0])), None) if op_at(edge) in through else None


def source(edge: Edge | None, through: Set[str] = MOVES) -> Edge | None:
    """Where `trail` ends."""
    return [None, *trail(edge, through)][-1]


def is_from_leaf(edge: Edge | None) -> bool:
    found = source(edge, MOVES | {"expand"})
    return found is not None and nodes.is_leaf(found[0])
