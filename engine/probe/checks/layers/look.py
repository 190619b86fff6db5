"""Follows one step through its layers: their outputs going forward, their gradients coming back.

Modules are seen as they return. Functions, such as `F.relu`, are found in the graph, and placed
among the modules by the numbers of their nodes. Gradients come from hooks on the nodes.
"""

import bisect
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from ....records.layers import MAX_LAYER_CALLS, MAX_PRINTS
from ...compat import compiler, modules, nodes, transforms
from ...compat.compiler import never_compiled
from ...compat.modes import unobserved
from ...compat.nodes import Edge, Node
from ...compat.tensors import version, view_base
from ...tensors.fingerprints import tensors_of
from ...tensors.patterns import MIN_ELEMENTS, Waves
from ...training.context import Context
from ...training.events import BackwardFacts, LayerCall, LiveBackward
from .readings import ACTIVATIONS, Reader, Reading, dense, limits_of


@dataclass(slots=True, eq=False)
class Call:
    module: weakref.ref[nn.Module]
    kind: str  # the module's class
    caller: "Call | None"
    after: "Call | None"  # the one that began or ended last before it


class Mark(NamedTuple):
    """A call began or ended. The nodes from here to the next mark are named after it."""

    node: int
    call: Call | None  # None: what follows was not watched


class Output(NamedTuple):
    order: tuple[int, int]  # a mark, and a node after it
    call: Call | None  # None in a script with no modules
    function: str  # applied after that call; "" for the call's own output
    op: str  # the activation that it is, if any
    node: int | None
    reading: Reading


class Look:
    """It keeps no tensor and no node, so a graph that never runs backward is freed as usual."""

    def __init__(self, context: Context, takes_prints: bool) -> None:
        self.takes_prints = takes_prints
        self.inputs: list[Output] = []  # the models' data, only for prints
        self.outputs: list[Output] = []
        self.reader = Reader(context, is_exact=takes_prints)
        self.is_truncated = False
        self._context = context
        self._waves = Waves()
        self._marks: list[Mark] = []
        self._running: list[Call] = []  # by depth
        self._latest: tuple[weakref.ref[Tensor], int, Reading] | None = None
        self._placed: set[int | None] = set()  # the nodes that have an output already
        self._hooks: list[Any] = []
        self._pass: BackwardFacts | None = None
        self._error: Exception | None = None

    def began(self, layer: LayerCall) -> None:
        if self.is_truncated:
            return
        del self._running[layer.depth :]
        caller = self._running[-1] if self._running else None
        after = self._marks[-1].call if self._marks else None
        call = Call(weakref.ref(layer.module), type(layer.module).__name__, caller, after)
        self._running.append(call)
        self._marks.append(Mark(layer.first_node, call))
        if self.takes_prints and not layer.depth:
            with transforms.switched_off():
                self._take_inputs(call, [*layer.args, *layer.kwargs.values()])

    def _take_inputs(self, call: Call, arguments: list[Any]) -> None:
        for _, tensor in tensors_of(arguments):
            values = None if tensor.requires_grad else dense(tensor)
            if values is not None and values.numel() >= MIN_ELEMENTS:
                reading = Reading(elements=values.numel())
                self.reader.norm(reading, values)
                self.inputs.append(Output((len(self._marks) - 1, -1), call, "", "", None, reading))

    def ended(self, layer: LayerCall, returned: Any) -> None:
        call = self._running[layer.depth] if layer.depth < len(self._running) else None
        if self.is_truncated or call is None or call.module() is not layer.module:
            return  # the last two: another thread's calls have come between
        self._marks.append(Mark(nodes.next_number(), call))
        with transforms.switched_off():
            if found := _first_output(returned):
                self._take(call, layer, *found)
        if not layer.depth:  # even a weak reference would stand in the way of `swap_tensors`
            self._latest = None
        if len(self._marks) >= 2 * MAX_LAYER_CALLS:
            self.is_truncated, self._latest = True, None
            self.look_away(nodes.next_number())

    def look_away(self, first_node: int) -> None:
        if not self._marks or self._marks[-1].call:
            self._marks.append(Mark(first_node, None))

    def _take(self, call: Call, layer: LayerCall, tensor: Tensor, values: Tensor) -> None:
        """A container that only hands on what a layer or a function gave it gets no row."""
        order, is_container = (len(self._marks) - 1, -1), bool(modules.children(layer.module))
        base = view_base(tensor)
        whole = base if base is not None and base.numel() == tensor.numel() else tensor
        writes = 0 if tensor.is_inference() else version(tensor)
        if self._latest and self._latest[0]() is whole and self._latest[1] == writes:
            if not is_container:
                self.outputs.append(Output(order, call, "", "", None, self._latest[2]))
            return
        edge = nodes.edge_of(tensor)
        node = edge[0] if edge else None
        op = _activation(layer.module, node)
        if is_container and op:
            return
        reading = Reading(limits=limits_of(op, node))
        self.reader.output(reading, values)
        if self.takes_prints and len(self.outputs) < MAX_PRINTS:
            self.reader.pattern(reading, values, self._waves)
        self._latest = weakref.ref(whole), writes, reading
        is_own = edge and op and nodes.number(node) >= layer.first_node  # dropout may hand one on
        number = nodes.number(node) if is_own else None
        self._placed.add(number)
        self.outputs.append(Output(order, call, "", op, number, reading))
        self._await_gradient(reading, edge)
        if whole is not tensor:  # a later in-place ReLU leads the gradient past a view's node
            self._await_gradient(reading, nodes.edge_of(whole))

    def _await_gradient(self, reading: Reading, edge: Edge | None) -> None:
        if edge:
            self.on_gradient(edge, functools.partial(self._read_gradient, reading))

    def _read_gradient(self, reading: Reading, gradient: Tensor) -> None:
        if self._pass and not reading.grad_elements:
            self.reader.gradient(reading, gradient, self._pass)

    def backward_began(self, backward: LiveBackward) -> None:
        if compiler.is_autograd_compiled():
            self.close()  # or else Dynamo would trace the hooks
            return
        self._pass, self._waves = backward.facts, Waves()  # which frees the earlier ones
        has_modules = bool(self._marks or self._context.loop.called_models)
        starts = [mark.node for mark in self._marks]
        for position in backward.layout.positions_of(ACTIVATIONS)[:MAX_LAYER_CALLS]:
            node = backward.graph.nodes[position]
            number = nodes.number(node)
            at = bisect.bisect_right(starts, number) - 1
            call = self._marks[at].call if at >= 0 else None
            if number in self._placed or nodes.is_custom(node) or (has_modules and not call):
                continue
            self._placed.add(number)
            op = nodes.op(node)
            reading = Reading(limits=limits_of(op, node))
            self.outputs.append(Output((at, number), call, op, op, number, reading))
            self.on_gradient((node, 0), functools.partial(self._read_function, reading))

    def _read_function(self, reading: Reading, gradient: Tensor) -> None:
        """Only now does a checkpoint have its block's values."""
        if not reading.elements:
            self.reader.activation(reading, nodes.running_node())
        self._read_gradient(reading, gradient)

    def backward_ended(self) -> None:
        self._pass = None
        if self._error:
            raise self._error

    def on_gradient(self, edge: Edge, then: Callable[[Tensor], None]) -> None:
        """`then` is called in a training pass, just before that node runs."""
        node, index = edge
        self._hooks.append(node.register_prehook(functools.partial(self._hook, index, then)))

    @never_compiled
    def _hook(self, index: int, then: Callable[[Tensor], None], given: Sequence[Any]) -> None:
        try:
            if self._pass:  # and not in the script's own `autograd.grad`
                _hand_over(given[index], then)
        except Exception as error:  # it would be raised from the script's `backward()`
            self._pass, self._error = None, error

    def close(self) -> None:
        self._pass = self._latest = None
        while self._hooks:
            self._hooks.pop().remove()


@unobserved
def _hand_over(gradient: Any, then: Callable[[Tensor], None]) -> None:
    if (values := dense(gradient)) is not None:
        then(values)


def _first_output(returned: Any) -> tuple[Tensor, Tensor] | None:
    """With its values. Scalars are losses."""
    for _, tensor in tensors_of(returned):
        if (values := dense(tensor)) is not None and values.dim():
            return tensor, values
    return None


def _activation(module: nn.Module, node: Node | None) -> str:
    """The class tells where the node cannot: in a frozen part, or after a write to a view."""
    if node is not None and not nodes.is_custom(node) and nodes.op(node) in ACTIVATIONS:
        return nodes.op(node)
    kind = type(module)
    is_torchs = kind.__module__.startswith("torch.")
    return kind.__name__.lower() if is_torchs and kind.__name__.lower() in ACTIVATIONS else ""
