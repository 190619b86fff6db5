"""Finds the layer in which a spike began.

Nobody knows of a spike before its loss, when the layers have run. But what they saved for the
backward pass is still there, and can be compared with the same tensors of an ordinary step.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from ...compat import nodes, saved
from ...compat.nodes import Node
from ...compat.tensors import view_base
from ...graph.layouts import Layout
from ...graph.ops import PRODUCTS
from ...graph.walk import walk
from ...tensors.norms import Norms
from ...tensors.readable import floating
from ...training.context import Context
from ...training.events import LiveBackward
from ...training.parameters import Param

JUMP_TIMES = 3.0  # training itself may double a layer's output between two profiles
MAX_NODES = 5_000  # the first ones of a larger graph
NEARBY_NODES = 16  # from a value back to the weights that made it

Slot = tuple[int, str]  # a position in the graph, and the name of what is saved there


class Profile(NamedTuple):
    """How large the values saved by one pass were."""

    layout: Layout
    rms: dict[Slot, float]


class Origin(NamedTuple):
    layer: str
    times: float  # its usual size


class _Value(NamedTuple):
    slot: Slot
    tensor: Tensor
    maker: Node


def _values(backward: LiveBackward) -> list[_Value]:
    """The outputs of ops, and the data that goes into the first layers, in the order of making."""
    found: dict[int, _Value] = {}
    for position in backward.layout.order[:MAX_NODES]:
        node = backward.graph.nodes[position]
        for name, tensor in saved.tensors(node).items():
            if not isinstance(tensor, Tensor):
                continue
            whole = tensor if (base := view_base(tensor)) is None else base
            edge = nodes.edge_of(whole)
            values = floating(whole if edge else tensor)  # a batch may be a view of all the data
            if values is None or not values.dim() or not values.numel():
                continue
            is_data = nodes.op(node) in PRODUCTS and not isinstance(whole, nn.Parameter)
            if edge or is_data or name == "result":
                value = _Value((position, name), values, edge[0] if edge else node)
                found.setdefault(values.data_ptr(), value)
    return sorted(found.values(), key=lambda value: nodes.number(value.maker))


def _measure(
    context: Context, values: list[_Value], then: Callable[[dict[Slot, float]], None]
) -> None:
    sizes = [(value.slot, value.tensor.numel()) for value in values]

    def arrived(norms: Norms) -> None:
        pairs = zip(sizes, norms, strict=True)
        then({slot: norm / math.sqrt(elements) for (slot, elements), norm in pairs if norm})

    context.read_norms([value.tensor for value in values], arrived)


def take_profile(context: Context, backward: LiveBackward, then: Callable[[Profile], None]) -> None:
    layout = backward.layout
    _measure(context, _values(backward), lambda rms: then(Profile(layout, rms)))


def find_first_jump(
    context: Context, backward: LiveBackward, usual: Profile, then: Callable[[Origin], None]
) -> None:
    """The layer is the last one with weights before the first value that is far above its usual."""
    if backward.layout is not usual.layout:
        return
    values = _values(backward)
    params = dict(zip(map(id, backward.tensors), backward.facts.params, strict=True))
    layers: dict[Slot, Param] = {}  # worked out now, since the graph must not be kept
    for value in values:
        leaves = walk([value.maker], NEARBY_NODES).leaves
        if param := next(filter(None, map(params.get, map(id, leaves))), None):
            layers[value.slot] = param

    def arrived(rms: dict[Slot, float]) -> None:
        for slot, param in layers.items():
            if (times := rms.get(slot, 0.0) / usual.rms.get(slot, math.inf)) > JUMP_TIMES:
                then(Origin(_layer_of(param, list(params.values())), times))
                break

    _measure(context, values, arrived)


def first_gradient_jump(norms: dict[Param, float], usual: dict[Param, float]) -> Origin | None:
    """A gradient flows back from the last layer, so this is the last one whose gradient has jumped.
    None if even the model's last has, since the jump then came from the loss."""
    growth = {
        param: norm / usual[param]
        for param, norm in norms.items()
        if param in usual and param.info and len(param.info.shape) > 1
    }
    if not growth:
        return None
    last, *earlier = sorted(growth, key=lambda param: -param.id)  # ids follow the model's order
    if growth[last] > JUMP_TIMES:
        return None
    bar = max(JUMP_TIMES * max(growth[last], 1.0), math.sqrt(max(growth.values())))
    first = next((param for param in earlier if growth[param] > bar), None)
    return Origin(_layer_of(first, list(norms)), growth[first]) if first else None


def _layer_of(param: Param, among: Sequence[Param]) -> str:
    """Its module's path, led by the model's name where there are several, as in `Layers`."""
    path = param.name.removesuffix(param.attribute).removesuffix(".")
    if param.model and (not path or len({other.model for other in among} - {None}) > 1):
        return f"{param.model.label}.{path}".removesuffix(".")
    return path
