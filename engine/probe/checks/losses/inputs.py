"""Gathers what a loss got where it wants logits or log-probabilities.

The graph shows which op computed the input. Where there is no graph, the values tell.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ....bounded import BoundedDict
from ....records.losses import InputValues, LossInput, Wanted
from ...compat import nodes, saved
from ...compat.nodes import Edge, Node
from ...graph.layouts import SiteMap
from ...graph.ops import names
from ...graph.sources import (
    MAX_LINKS,
    PICKS,
    input_of,
    is_from_leaf,
    op_at,
    shape_at,
    source,
    trail,
)
from ...graph.walk import walk
from ...tensors.host import exp
from ...tensors.readable import readable
from ...training.check import Check
from ...training.context import Context
from ...training.events import Exit, LiveBackward, LoopCall, LossCall, SwitchToEval
from .looks import MAX_SITES, NEEDS, Looks, list_as_hidden, step_of

FIRST_LOOKS = 3
SAMPLED_VALUES = 1 << 14  # in whole rows, and at least one
ROUNDING = 1e-3  # a row of log-probabilities that is this close to a total of 1 is not sent

# What each function wants, and the axis of the classes in a batch.
_FUNCTIONS: dict[str, tuple[Wanted, int]] = {
    "cross_entropy": ("logits", 1),
    "binary_cross_entropy_with_logits": ("binary logits", -1),
    "multilabel_soft_margin_loss": ("binary logits", -1),
    "nll_loss": ("log-probabilities", 1),
    "kl_div": ("log-probabilities", -1),
    "ctc_loss": ("log-probabilities", -1),
}
# The ops of a loss that apply a softmax or a sigmoid themselves.
_APPLIES = {
    "log_softmax": "softmax",
    "logsumexp": "softmax",
    "log_sigmoid": "sigmoid",
    "binary_cross_entropy_with_logits": "sigmoid",
}
_WANTS: dict[str, Wanted] = {"softmax": "logits", "sigmoid": "binary logits"}
_TAKES_LOG = names("log binary_cross_entropy")
_LAYERS = names("addmm mm convolution relu tanh native_batch_norm cudnn_batch_norm")


class LossInputCheck(Check):
    name = "wrong-loss-input"
    needs = NEEDS

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._looks = Looks(context)
        # The calls since the last backward, which may yet show their cause or clear them. Each
        # comes with the number of the node that computed its input.
        self._suspects: BoundedDict[Any, tuple[LossInput, int | None]] = BoundedDict(MAX_SITES)
        self._meant: BoundedDict[Any, None] = BoundedDict(MAX_SITES)  # sites that a graph cleared
        self._has_layer_input = False  # since the last backward

    def evaluation_began(self) -> None:
        self._looks.wake_for("evaluation")

    def loop_call(self, call: LoopCall) -> None:
        if type(call) is SwitchToEval:  # where a teacher runs on each step, only this marks a test
            self._looks.wake_for(SwitchToEval)

    def loss_computed(self, call: LossCall) -> None:
        if call.function == "linear_cross_entropy" and _is_opaque(call.loss):
            list_as_hidden(self.context)
        given = readable(call.arguments.get("input", call.arguments.get("log_probs")))
        if call.function not in _FUNCTIONS or given is None or not given.is_floating_point():
            return
        site, edge = (call.place, call.function), nodes.edge_of(given)
        is_gather = call.function == "nll_loss" and call.loss.dim() > 0
        if is_gather or not given.numel() or not self._looks.is_due((site, not edge), FIRST_LOOKS):
            return
        wants, axis = _FUNCTIONS[call.function]
        step = step_of(self.loop, has_graph=edge is not None)
        record = LossInput(step=step, function=call.function, wants=wants, place=call.place)
        given = given.reshape(1, -1) if given.dim() < 2 else given
        origin, number = source(edge), None
        if origin and op_at(origin):
            kind, origin = _kind_of(origin, wants)
            if not kind and wants == "log-probabilities" and op_at(origin) != "log":
                self._meant[site] = None
            if not kind or not _is_judged(call, kind, origin, given.shape, edge):
                return
            # A `log_softmax` is as a rule right, so its own stamp must do, with no walk.
            graph = () if kind == "log_softmax" else walk([given]).nodes
            record = _with_source(record, kind, origin, self.loop.sites_in(graph))
            number = nodes.number(origin[0])
            self._has_layer_input |= kind == "layer"
        elif site in self._meant:
            return
        then = functools.partial(self._sampled, site, record, number)
        self.context.read_tensors([_first_rows(given.detach(), axis)], then)

    def _sampled(self, site: Any, record: LossInput, number: Any, read: list[Tensor]) -> None:
        values = _describe(read[0])
        if record.source == "log_softmax":
            is_odd = max(abs(total - 1) for total in values.exp_sums) > ROUNDING
        elif record.wants == "log-probabilities":
            is_odd = values.high > 0
        else:
            is_odd = values.low >= 0 and values.high <= 1
        if is_odd:
            self._suspects[site, number is None] = replace(record, values=values), number

    def backward_began(self, backward: LiveBackward) -> None:
        graph, layout = backward.graph.nodes, backward.layout
        # Scores are a fair input where the loss normalizes them by itself, and in an attack.
        is_plain = not (backward.facts.pending.reaches_inputs or layout.positions_of({"logsumexp"}))
        trained = set(nodes.numbers(graph)) if is_plain and self._has_layer_input else set()
        self._has_layer_input = False
        self.context.later(self._send_suspects, trained)
        if self._looks.is_graph_due(backward, FIRST_LOOKS):
            if any(nodes.is_compiled(graph[at]) for at in layout.opaque):
                list_as_hidden(self.context)
            for record in self._applied_twice(backward):
                self.context.emit(record)

    def _applied_twice(self, backward: LiveBackward) -> Iterator[LossInput]:
        graph, sites = backward.graph.nodes, None
        for at in backward.layout.positions_of(_APPLIES.keys() | _TAKES_LOG):
            outer: Edge | None = (graph[at], 0)
            function = op_at(outer)
            if function in _TAKES_LOG:
                outer = source(input_of(graph[at]))
                function = applied = op_at(outer)
            else:
                applied = _APPLIES.get(function, "")
            inner = source(input_of(outer[0])) if outer and applied in _WANTS else None
            if outer and inner and op_at(inner) == applied and _is_over_classes(inner, outer[0]):
                sites = sites or self.loop.sites_in(graph, backward.layout)
                step, place = backward.facts.step, sites.site(outer[0]).place
                record = LossInput(step=step, function=function, wants=_WANTS[applied], place=place)
                yield _with_source(record, applied, inner, sites)

    def _send_suspects(self, trained: set[int]) -> None:
        suspects = list(self._suspects.items())
        self._suspects.clear()
        for (site, _), (record, number) in suspects:
            if record.source == "layer" and number not in trained:
                self._meant[site] = None
        for (site, _), (record, _) in sorted(suspects, key=lambda item: item[0][1]):
            if site not in self._meant:
                self.context.emit(record)

    def backward_ended(self, backward: LiveBackward) -> None:
        self._looks.backward_ended()

    def script_ended(self, ending: Exit) -> None:
        self.context.later(self._send_suspects, set())


def _is_opaque(loss: Any) -> bool:
    edge = nodes.edge_of(loss) if isinstance(loss, Tensor) else None
    return edge is not None and nodes.is_opaque(edge[0])


def _kind_of(origin: Edge, wants: Wanted) -> tuple[Any, Edge]:
    """The input's `source` for the record, and the op behind that. It is "" where the op is fine.
    A product or a sum of two computed values is a gate, and what comes of it is not judged."""
    op = op_at(origin)
    if wants != "log-probabilities":
        return op if _WANTS.get(op) == wants else "", origin
    if op == "log" and (inner := source(input_of(origin[0]))) and op_at(inner) == "softmax":
        return "log_softmax", inner
    if op in ("log_softmax", "softmax", "sigmoid"):
        return op, origin
    edge: Edge | None = origin
    for _ in range(MAX_LINKS):
        if edge is None or not _is_bias_or_temperature(edge[0]):
            break
        edge = source(input_of(edge[0]))
    return "layer" if op_at(edge) in _LAYERS else "", origin


def _is_bias_or_temperature(node: Node) -> bool:
    op, other = nodes.op(node), input_of(node, 1)
    return (op == "add" and is_from_leaf(other)) or (op == "div" and other is None)


def _is_over_classes(inner: Edge, outer: Node) -> bool:
    edge, dims = input_of(outer), saved.setting(outer, "dim")
    if edge is None or dims is None:  # a sigmoid has no axis
        return True
    if isinstance(dims, int):
        return _is_over(inner, shape_at(edge), dims)
    # A `logsumexp` along another axis pools the probabilities of several instances.
    return _size_along(shape_at(edge), dims[-1]) == _classes_of(inner) if dims else False


def _is_over(softmax: Edge, shape: Sequence[int], axis: int) -> bool:
    """A loss over one class's probability, as of each candidate in a ranking, is not judged."""
    return tuple(shape) == shape_at(softmax) or _size_along(shape, axis) == _classes_of(softmax)


def _classes_of(softmax: Edge) -> int:
    return _size_along(shape_at(softmax), saved.setting(softmax[0], "dim"))


def _size_along(shape: Sequence[int], axis: int) -> int:
    return shape[axis] if shape else 1


def _is_judged(
    call: LossCall, kind: str, origin: Edge, shape: Sequence[int], edge: Edge | None
) -> bool:
    """A `log_softmax` is judged by whether each row adds up to 1. That need not hold for `kl_div`,
    which has no axis of classes, after some classes were cut off, or for a square of pairs."""
    wants, axis = _FUNCTIONS[call.function]
    if kind != "log_softmax":
        return wants != "logits" or _is_over(origin, shape, axis)
    classes = shape[axis]
    if call.function == "kl_div" or tuple(shape) == (classes, classes):
        return False
    picks = ((link, input_of(link[0])) for link in trail(edge) if op_at(link) in PICKS)
    return all(
        whole and shape_at(whole).count(classes) >= shape_at(part).count(classes)
        for part, whole in picks
    )


def _with_source(record: LossInput, kind: Any, origin: Edge, sites: SiteMap) -> LossInput:
    site, is_softmax = sites.site(origin[0]), kind.endswith("softmax")
    return replace(
        record,
        source=kind,
        source_place=site.place,
        source_module=site.module,
        source_dim=saved.setting(origin[0], "dim") if is_softmax else None,
        source_shape=list(shape_at(origin)),
    )


def _first_rows(tensor: Tensor, axis: int) -> Tensor:
    """A copy, with the classes last."""
    tensor = tensor.movedim(axis, -1)
    rows, window = max(SAMPLED_VALUES // tensor.shape[-1], 1), []
    for size in tensor.shape[:-1]:
        window.append(slice(rows))
        rows = max(rows // size, 1)
    return tensor[tuple(window)].clone()


def _describe(rows: Tensor) -> InputValues:
    sums, exp_sums = rows.sum(-1), exp(rows).sum(-1)
    return InputValues(
        count=rows.numel(),
        low=float(rows.min()),
        high=float(rows.max()),
        sums=(float(sums.min()), float(sums.max())),
        exp_sums=(float(exp_sums.min()), float(exp_sums.max())),
    )
