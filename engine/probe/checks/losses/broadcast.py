"""Finds a prediction that is broadcast against its target, in torch's losses and by hand."""

import math
from collections.abc import Sequence
from itertools import zip_longest

from ....bounded import BoundedDict
from ....records.losses import LossShapes
from ...compat import nodes, saved
from ...compat.nodes import Node
from ...graph.ops import names
from ...graph.sources import RESHAPES, inputs_of, is_from_leaf, op_at, shape_at
from ...tensors.readable import readable
from ...training.check import Check
from ...training.context import Context
from ...training.events import LiveBackward, LossCall
from .looks import MAX_SITES, NEEDS, Looks, step_of

FIRST_LOOKS = 3
MAX_LINKS = 16  # from a difference to the one number that comes of it

_FUNCTIONS = names("mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss gaussian_nll_loss")
_MAGNITUDES = names("pow abs linalg_vector_norm norm")
_PASSES = RESHAPES | names("mean sum neg")

Users = dict[Node, list[Node]]


class LossBroadcastCheck(Check):
    name = "loss-broadcast"
    needs = NEEDS

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._looks = Looks(context)
        # Calls with `reduction="none"`, by the number of their node. The graph shows what follows.
        self._unreduced: BoundedDict[int, LossShapes] = BoundedDict(MAX_SITES)

    def evaluation_began(self) -> None:
        self._looks.wake_for("evaluation")

    def loss_computed(self, call: LossCall) -> None:
        if call.function not in _FUNCTIONS:
            return
        prediction, target = (readable(call.arguments.get(name)) for name in ("input", "target"))
        if prediction is None or target is None or prediction.shape == target.shape:
            return
        if target.requires_grad:
            prediction, target = target, prediction
        edge = nodes.edge_of(call.loss)
        is_pairwise = target.requires_grad
        if is_pairwise or not self._looks.is_due((call.place, not edge), FIRST_LOOKS):
            return
        sizes = zip_longest(prediction.shape[::-1], target.shape[::-1], fillvalue=1)
        record = LossShapes(
            step=step_of(self.loop, has_graph=edge is not None),
            function=call.function,
            prediction=list(prediction.shape),
            target=list(target.shape),
            result=list(map(max, sizes))[::-1],
            has_graph=edge is not None,
            place=call.place,
        )
        if record.result in (record.prediction, record.target):
            return
        if call.loss.dim() == 0:
            self.context.emit(record)
        elif edge:
            self._unreduced[nodes.number(edge[0])] = record

    def backward_began(self, backward: LiveBackward) -> None:
        graph, layout = backward.graph.nodes, backward.layout
        is_due = self._looks.is_graph_due(backward, FIRST_LOOKS)
        differences = [graph[at] for at in layout.positions_of({"sub", "rsub"})] if is_due else []
        widened = [node for node in differences if op_at((node, 0)) and _is_widened(node)]
        if not (widened or self._unreduced):
            return
        users = _users_in(graph)
        for node, number in zip(graph, nodes.numbers(graph), strict=True):
            if number in self._unreduced and _is_added_up(node, users, is_magnitude=True):
                self.context.emit(self._unreduced[number])
        self._unreduced.clear()
        # Beside pairs of predictions, as in an energy distance, pairs with targets are meant too.
        if any(len(inputs_of(node)) > 1 for node in widened):
            return
        sites = self.loop.sites_in(graph, layout)
        for node in widened:
            (prediction,) = inputs_of(node)
            is_meant = op_at(prediction) == "unsqueeze" or is_from_leaf(prediction)
            if not is_meant and _is_added_up(node, users, is_magnitude=False):
                record = LossShapes(
                    step=backward.facts.step,
                    function="",
                    prediction=list(shape_at(prediction)),
                    result=list(shape_at((node, 0))),
                    place=sites.site(node).place,
                )
                self.context.emit(record)

    def backward_ended(self, backward: LiveBackward) -> None:
        self._looks.backward_ended()


def _is_widened(node: Node) -> bool:
    """Its result is larger than each input that has a graph."""
    size = math.prod(shape_at((node, 0)))
    return all(1 < math.prod(shape_at(edge)) < size for edge in inputs_of(node))


def _users_in(graph: Sequence[Node]) -> Users:
    users: Users = {}
    for node in graph:
        for child in dict.fromkeys(child for child, _ in inputs_of(node)):
            users.setdefault(child, []).append(node)
    return users


def _is_added_up(node: Node, users: Users, is_magnitude: bool) -> bool:
    """Only a square, an `abs` or a constant factor lies between it and one number. A weight, a
    kernel or a `min` on the way would show that the pairs are meant."""
    for _ in range(MAX_LINKS):
        if math.prod(shape_at((node, 0))) == 1:
            return is_magnitude
        if len(users.get(node, ())) != 1:
            return False
        (node,) = users[node]
        op, edges = op_at((node, 0)), inputs_of(node)
        if op in _MAGNITUDES and not is_magnitude or (op == "mul" and edges[1:] == edges[:1]):
            is_magnitude = True
        elif not (op in _PASSES or op in ("mul", "div") and _has_one_factor(node)):
            return False
    return False


def _has_one_factor(node: Node) -> bool:
    held = saved.tensors(node)
    factor = readable(held.get("other" if node.next_functions[0][0] else "self"))
    is_number = not held and len(node.next_functions) == 1
    return len(inputs_of(node)) == 1 and (is_number or factor is not None and factor.numel() == 1)
