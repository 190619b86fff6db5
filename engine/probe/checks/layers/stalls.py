"""Examines the activations that follow weights with no gradient: the evidence for `dead-units`."""

import functools
from collections.abc import Iterator, Set
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ....records.base import Place
from ....records.layers import NIL_GRADIENT, FlatActivation, StalledWeights
from ...compat import nodes
from ...compat.nodes import Node
from ...graph.ops import PRODUCTS
from ...graph.walk import walk
from ...tensors.pieces import pieces
from ...training.context import Context
from ...training.events import BackwardFacts, LiveBackward
from ...training.parameters import Param
from .look import Look, Output
from .readings import DEVICE_PIECE_ELEMENTS, Reading, saved_by

NEARBY_NODES = 48  # enough to get back to the layer past a norm, views and autocast's copies
_INPUT_SLOTS = ("mat1", "input", "self")  # of the ops in `PRODUCTS`


def stalled_weights(facts: BackwardFacts) -> set[Param]:
    """Biases are left out, since a norm or a softmax may cancel one."""
    return {
        param
        for param, norm in zip(facts.params, facts.grad_norms, strict=False)
        if norm is not None and norm < NIL_GRADIENT and param.info and len(param.info.shape) > 1
    }


@dataclass(slots=True, eq=False)
class _Suspect:
    output: Output
    param: Param
    place: Place | None
    is_hidden: bool
    given: Reading = field(default_factory=Reading)  # the input of the layer before
    is_pulled: bool | None = None


class Examination:
    """Of one backward pass, which is about to run."""

    def __init__(
        self, context: Context, look: Look, backward: LiveBackward, stalled: Set[Param]
    ) -> None:
        self._context, self._look, self._step = context, look, backward.facts.step
        self.suspects: list[_Suspect] = []
        graph, layout = backward.graph.nodes, backward.layout
        params = dict(zip(map(id, backward.tensors), backward.facts.params, strict=True))
        by_number = dict(zip(nodes.numbers(graph), graph, strict=True))
        hidden = set(walk(graph[at] for at in layout.positions_of(PRODUCTS)).nodes)
        sites = context.loop.sites_in(graph, layout)
        for output in look.outputs:
            if output.node is None or (node := by_number.get(output.node)) is None:
                continue
            before = walk([node], NEARBY_NODES)
            param = next((params.get(id(leaf)) for leaf in before.leaves if leaf.dim() > 1), None)
            if param is None or param not in stalled:
                continue
            suspect = _Suspect(output, param, sites.site(node).place, node in hidden)
            self.suspects.append(suspect)
            look.on_gradient((node, 0), functools.partial(self._read_pull, suspect))
            if product := next((n for n in before.nodes if nodes.op(n) in PRODUCTS), None):
                look.on_gradient((product, 0), functools.partial(self._read_input, suspect))

    def _read_input(self, suspect: _Suspect, _: Tensor) -> None:
        given = saved_by(nodes.running_node(), *_INPUT_SLOTS)
        if given is not None and not suspect.given.elements:
            self._look.reader.output(suspect.given, given)

    def _read_pull(self, suspect: _Suspect, gradient: Tensor) -> None:
        """A hinge that is met is flat too, but there the loss pushes it further, if at all."""

        def arrived(extremes: list[Tensor]) -> None:
            if any(map(float, extremes)):
                suspect.is_pulled = max(map(float, extremes)) > 0

        pulls = _pulls(nodes.running_node(), suspect.output.reading, gradient)
        self._context.read_tensors(
            [value for pull in pulls for value in torch.aminmax(pull)], arrived
        )

    def evidence(self, rows: dict[str, list[Output]]) -> StalledWeights:
        """Call it once the readings have arrived. A layer is flat if it is so in all its calls."""
        suspects = {id(suspect.output): suspect for suspect in self.suspects}
        flat = []
        for name, outputs in rows.items():
            calls = [suspects[id(output)] for output in outputs if id(output) in suspects]
            if calls and all(_is_flat(suspect.output.reading) for suspect in calls):
                flat.append(_describe(name, calls))
        params = sorted({suspect.param.id for suspect in self.suspects})
        return StalledWeights(step=self._step, params=params, flat=flat)


def _pulls(node: Node, reading: Reading, gradient: Tensor) -> Iterator[Tensor]:
    """Positive where the loss would fall if that output moved towards the activation's slope."""
    if reading.limits is None:
        yield from map(torch.neg, pieces(gradient, DEVICE_PIECE_ELEMENTS))
    elif (values := saved_by(node, "result", "self")) is not None:
        middle = 0.0 if nodes.op(node) == "hardsigmoid" else sum(reading.limits) / 2  # its input's
        cuts = (pieces(tensor, DEVICE_PIECE_ELEMENTS) for tensor in (gradient, values))
        yield from (part * (piece - middle).sign() for part, piece in zip(*cuts, strict=True))


def _is_flat(reading: Reading) -> bool:
    return reading.elements == (reading.saturated if reading.limits else reading.zeros)


def _describe(name: str, calls: list[_Suspect]) -> FlatActivation:
    first = calls[0]
    reading = first.output.reading
    inputs = [call.given.abs_max for call in calls if call.given.elements]
    pulls = [call.is_pulled for call in calls if call.is_pulled is not None]
    return FlatActivation(
        name=name,
        op=first.output.op,
        is_saturated=reading.zeros < reading.elements,
        param=first.param.id,
        input_max=max(inputs, default=None),
        is_pulled=max(pulls, default=None),
        is_hidden=first.is_hidden,
        place=first.place,
    )
